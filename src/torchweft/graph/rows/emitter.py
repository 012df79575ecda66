"""Writes typed nodes into a new graph, among them those that compute a mask."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Graph, Node

from torchweft.core import graph as aten_graph
from torchweft.core.devices import HOST
from torchweft.core.graph import TensorType, add_node
from torchweft.graph.rows.masks import ALL, Bit, Mask, Window
from torchweft.ir import index as ix
from torchweft.ir.index import Index, Shape
from torchweft.lowering.sizes import Sizes, source

aten = torch.ops.aten
_DEVICE = torch.device(HOST)


class Emitter:
    """Adds nodes to a new graph, on the line and in the phase of the old node `like`."""

    like: Node

    def __init__(self, sizes: Sizes) -> None:
        self.graph, self.sizes = Graph(), sizes
        self.copies: dict[Node, Node] = {}
        self.mask, self.only = functools.cache(self._mask), functools.cache(self._only)
        self._source = functools.cache(lambda source: source.build(self))

    def copy(self, node: Node) -> Node:
        """Of an old node, ahead of its turn if need be."""
        if node not in self.copies:
            self.copies[node] = self.graph.node_copy(node, self.copy)
        return self.copies[node]

    @contextlib.contextmanager
    def after(self, node: Node) -> Iterator[None]:
        """New nodes go straight after this one of the new graph, and are like it."""
        like, self.like = self.like, node
        with self.graph.inserting_before(node.next):
            yield
        self.like = like

    def shape(self, node: Node) -> Shape:
        return self.sizes.shape(node.meta["type"].shape)

    def call(self, op: Any, *args: Any, shape: Shape, dtype: torch.dtype | None = None) -> Node:
        """Unless a dtype is given, the result has that of the first operand."""
        dtype = dtype or next(x for x in args if isinstance(x, Node)).meta["type"].dtype
        return add_node(self.graph, op, *args, like=self.like, type=dense_type(shape, dtype))

    def result(self, call: Node, n: Any) -> Node:
        kind = call.meta["type"][n]
        node = add_node(self.graph, operator.getitem, call, n, like=call, type=kind)
        node.meta["view"] = aten_graph.is_view(call)
        return node

    def make(self, op: Any, *args: Any, shape: Shape, dtype: torch.dtype) -> Node:
        node = self.call(op, *args, shape=shape, dtype=dtype)
        node.kwargs = {"dtype": dtype, "device": _DEVICE}
        return node

    def full(self, shape: Shape, value: float, dtype: torch.dtype) -> Node:
        return self.make(aten.full.default, numbers(shape), value, shape=shape, dtype=dtype)

    def view(self, op: Any, x: Node, *args: Any, shape: Shape) -> Node:
        node = self.call(op, x, *args, shape=shape)
        node.meta["view"] = True
        return node

    def transpose(self, x: Node) -> Node:
        node, kind = self.view(aten.t.default, x, shape=()), x.meta["type"]
        node.meta["type"] = replace(kind, shape=kind.shape[::-1], strides=kind.strides[::-1])
        return node

    def expand(self, x: Node, shape: Shape) -> Node:
        is_same = self.shape(x) == shape
        return x if is_same else self.view(aten.expand.default, x, numbers(shape), shape=shape)

    def reshape(self, x: Node, shape: Shape) -> Node:
        """For a node that is laid out in row-major order."""
        is_same = self.shape(x) == tuple(shape)
        return x if is_same else self.view(aten.view.default, x, numbers(shape), shape=shape)

    def each(self, op: Any, *args: Any, dtype: torch.dtype | None = None) -> Node:
        """A pointwise operator on tensors of one rank."""
        shapes = [self.shape(x) for x in args if isinstance(x, Node)]
        shape = tuple(max(sizes, key=lambda n: n != 1) for sizes in zip(*shapes, strict=True))
        return self.call(op, *args, shape=shape, dtype=dtype)

    def reduce(self, op: Any, x: Node, dims: Sequence[int]) -> Node:
        shape = tuple(1 if dim in dims else n for dim, n in enumerate(self.shape(x)))
        return self.call(op, x, list(dims), True, shape=shape)

    def take(self, x: Node, count: ix.Size, rows: Node, shape: Shape) -> Node:
        args = x, source(count), rows, numbers(shape)
        return self.call(aten_graph.take_rows, *args, shape=shape)

    def where(self, inside: Node, x: Node, fill: float) -> Node:
        dtype = x.meta["type"].dtype
        rest = self.full((), fill, dtype)
        return self.call(aten.where.self, inside, x, rest, shape=self.shape(x), dtype=dtype)

    def _only(self, x: Node, mask: Mask, fill: float) -> Node:
        """`x` inside the mask, and `fill` outside."""
        return x if mask == ALL else self.where(self.mask(mask, len(self.shape(x))), x, fill)

    def index(self, index: Index, rank: int) -> Node:
        """Its value at each coordinate, in a tensor that has size one where it does not vary."""
        parts = []
        for atoms, factor in ix.terms(index) or [((), 0)]:
            sizes = [atom.index for atom in atoms if ix.is_size(atom.index)]
            part = self.full((1,) * rank, source(ix.product(sizes, factor)), torch.int64)
            for atom in (atom for atom in atoms if not ix.is_size(atom.index)):
                part = self.each(aten.mul.Tensor, part, self._atom(atom, rank))
            parts.append(part)
        return functools.reduce(functools.partial(self.each, aten.add.Tensor), parts)

    def _atom(self, atom: ix.Atom, rank: int) -> Node:
        extent = source(atom.extent)
        if isinstance(atom, ix.Axis):
            steps = self.make(aten.arange.default, extent, shape=(atom.extent,), dtype=torch.int64)
            shape = tuple(atom.extent if dim == atom.position else 1 for dim in range(rank))
            return self.reshape(steps, shape)
        op = aten.floor_divide.default if isinstance(atom, ix.Quotient) else aten.remainder.Scalar
        return self.each(op, self.index(atom.operands[0], rank), extent)

    def _bit(self, bit: Bit, rank: int) -> Node:
        if isinstance(bit.source, Window):
            bits = self.full((bit.source.length,), True, torch.bool)
        else:
            bits = self._source(bit.source)
        places = self.index(bit.index, rank)
        return self.take(bits, ix.product(self.shape(bits)), places, self.shape(places))

    def _mask(self, mask: Mask, rank: int) -> Node:
        """Bits are sorted, so that the same program always gives the same code."""
        found = self.full((1,) * rank, False, torch.bool)
        for term in sorted((sorted(term, key=repr) for term in mask.terms), key=repr):
            part = self.full((1,) * rank, True, torch.bool)
            for bit in term:
                part = self.each(aten.logical_and.default, part, self._bit(bit, rank))
            found = self.each(aten.logical_or.default, found, part)
        return found


def numbers(shape: Shape) -> list[Any]:
    return [*map(source, shape)]


def dense_type(shape: Shape, dtype: torch.dtype) -> TensorType:
    return TensorType(tuple(numbers(shape)), (), dtype, _DEVICE).contiguous()
