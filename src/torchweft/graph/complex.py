"""Writes arithmetic on complex tensors as arithmetic on their real and imaginary parts.

A complex tensor remains only where it meets PyTorch: as an input, as an output, and around an
operator with no rule here, such as a Fourier transform.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple, cast

import torch
from torch.fx import Graph, Node, map_arg
from torch.fx.node import map_aggregate

from torchweft.compat.private import OpOverload
from torchweft.compat.schemas import by_name
from torchweft.core import graph as aten_graph
from torchweft.core.devices import has_target
from torchweft.core.graph import TensorType, add_node, tensor_types
from torchweft.graph.simplify import simplify
from torchweft.graph.spectra import prune_transforms
from torchweft.lowering.builder import Declined, Rules, require, schema_arguments

aten = torch.ops.aten
RULES = Rules()
_PART_TYPES = {torch.complex64: torch.float32, torch.complex128: torch.float64}

# Each of these does the same to both parts.
_LINEAR = """
    _unsafe_view alias cat clone constant_pad_nd cumsum detach diagonal diagonal_backward expand
    flip full gather index index_put index_select lift_fresh_copy masked_fill mean neg permute
    repeat scalar_tensor scatter_add select select_backward slice slice_backward squeeze stack sum
    t transpose tril triu unsqueeze zeros
"""
_PLACES = ("index", "indices", "condition", "mask")
_NUMBERS = ("value", "fill_value", "s")


class Parts(NamedTuple):
    real: Node
    imag: Node


def split_complex(graph: Graph) -> Graph:
    if not any(kind.dtype in _PART_TYPES for node in graph.nodes for kind in tensor_types(node)):
        return graph
    splitter = _Splitter(graph := prune_transforms(graph))
    for node in graph.nodes:
        splitter.rewrite(node)
    return simplify(splitter.graph)


class _Splitter:
    node: Node
    """That of the old graph which is being rewritten."""

    def __init__(self, old: Graph) -> None:
        self.graph = Graph()
        self._exposed = {aten_graph.viewed(x) for x in old.output_node().all_input_nodes}
        self._whole: dict[Node, Node] = {}
        self._parts: dict[Node, Parts] = {}
        self._pairs: dict[Node, Node] = {}

    def rewrite(self, node: Node) -> None:
        self.node = node
        if part := self._selected_part(node):
            self._whole[node] = self.clone(part)
            return
        kinds = [kind for x in (node, *node.all_input_nodes) for kind in tensor_types(x)]
        try:
            require(node.target in RULES and "binds" not in node.meta)
            require(all(has_target(k.device) and k.dtype is not torch.complex32 for k in kinds))
            require(any(kind.dtype in _PART_TYPES for kind in kinds))
            result = RULES[node.target](
                self, *schema_arguments(node.target, node.args, node.kwargs)
            )
        except Declined:
            result = aten_graph.copy_node(self.graph, node, self.whole)
        (self._parts if isinstance(result, Parts) else self._whole)[node] = result

    def _selected_part(self, node: Node) -> Node | None:
        """`z.real` or `z.imag`, which then needs neither the other part nor their interleaving."""
        if node.target is not aten.select.int or aten_graph.viewed(node) in self._exposed:
            return None
        pairs, dim, index = cast(Any, node.args)
        if pairs.target is not aten.view_as_real.default or pairs.args[0] not in self._parts:
            return None
        is_last = dim in (-1, len(node.meta["type"].shape))
        return self._parts[pairs.args[0]][index] if is_last and isinstance(index, int) else None

    def emit(self, op: Any, *args: Any, kind: Any = None, **kwargs: Any) -> Node:
        """Unless `kind` says otherwise, the result is a part of the node at hand."""
        node = add_node(self.graph, op, *args, like=self.node, type=kind or _part_of(self.node))
        node.kwargs, node.meta["view"] = kwargs, getattr(op, "is_view", False)
        if "repeat" in self.node.meta:
            node.meta["repeat"] = True
        return node

    def whole(self, old: Node) -> Node:
        if old not in self._whole:
            self._whole[old] = self.view_as_complex(self._zip(old), kind=old.meta["type"])
        return self._whole[old]

    def pairs(self, old: Node) -> Node:
        """What `view_as_real` gives."""
        if old in self._parts and old not in self._pairs:
            return self._zip(old)
        if old not in self._pairs:
            # A kernel might read a view of an input after PyTorch has overwritten it.
            is_written = any(user.target is aten_graph.write_back for user in old.users)
            see = self.view_as_real_copy if is_written else self.view_as_real
            self._pairs[old] = see(self._whole[old], kind=_pairs_of(old))
        return self._pairs[old]

    def _zip(self, old: Node) -> Node:
        """A spectrum is often a few modes among zeros, which need no interleaving."""
        (inner, starts), kind = _amid_zeros(old), _pairs_of(old)
        pairs = self.stack(list(self.own_parts(inner)), -1, kind=_pairs_of(inner))
        if inner is old:
            return pairs
        place = kind.strides, sum(map(operator.mul, starts, kind.strides))
        return self.emit(aten_graph.strided_scatter, self._full(kind, 0), pairs, *place, kind=kind)

    def unzip(self, pairs: Node, old: Node) -> Parts:
        return Parts(
            *(self.emit(aten.select.int, pairs, -1, n, kind=_part_of(old)) for n in (0, 1))
        )

    def parts(self, old: Any) -> Parts:
        """Of a tensor or a number, which may be real, in the precision of the node at hand."""
        own = _part_of(self.node)
        if not isinstance(old, Node):
            kind = TensorType((), (), own.dtype, own.device)
            return Parts(*(self._full(kind, number) for number in _numbers(old)))
        kind = replace(old.meta["type"], dtype=own.dtype)
        if old.meta["type"].dtype not in _PART_TYPES:
            return Parts(self._cast(self.whole(old), kind), self._full(kind, 0))
        return Parts(*(self._cast(part, kind) for part in self.own_parts(old)))

    def own_parts(self, old: Node) -> Parts:
        if old not in self._parts:
            self._parts[old] = self.unzip(self.pairs(old), old)
        return self._parts[old]

    def spread(self, old: Any) -> Parts:
        """The parts, broadcast to the shape of the node at hand."""
        shape = self.node.meta["type"].shape
        return Parts(*(self.expand(part, shape) for part in self.parts(old)))

    def _full(self, kind: TensorType, number: Any) -> Node:
        settings = {"dtype": kind.dtype, "device": kind.device}
        return self.full(kind.shape, number, kind=kind, **settings)

    def _cast(self, x: Node, kind: TensorType) -> Node:
        is_cast = x.meta["type"].dtype != kind.dtype
        return self.emit(aten._to_copy.default, x, kind=kind, dtype=kind.dtype) if is_cast else x

    def __getattr__(self, name: str) -> Callable[..., Node]:
        """The ATen operator of that name, as in `s.mul(a, b)`."""
        packet = getattr(aten, name)
        overload = packet.Tensor if "Tensor" in packet.overloads() else packet.default
        return functools.partial(self.emit, overload)

    def choose(self, test: Callable[..., Node], a: Node, b: Node, *either: Node) -> Node:
        """The first of `either` where `test(a, b)` holds, and elsewhere the second."""
        holds = test(a, b, kind=replace(a.meta["type"], dtype=torch.bool))
        return self.emit(aten.where.self, holds, *either)


def _part_of(node: Node) -> TensorType:
    kind: TensorType = node.meta["type"]
    return replace(kind, dtype=_PART_TYPES.get(kind.dtype, kind.dtype))


def _pairs_of(node: Node) -> TensorType:
    kind = _part_of(node)
    return replace(kind, shape=(*kind.shape, 2), strides=(*(2 * s for s in kind.strides), 1))


def _amid_zeros(node: Node) -> tuple[Node, list[int]]:
    """The smallest tensor that this one only surrounds with zeros, and where it starts."""
    kind, args = node.meta["type"], schema_arguments(node.target, node.args, node.kwargs)
    starts = [0] * len(kind.shape)
    match node.target, args:
        case aten.constant_pad_nd.default, [inner, pads, 0] if all(map(_is_count, pads)):
            starts[len(starts) - len(pads) // 2 :] = pads[::2][::-1]
        case aten.slice_backward.default, [inner, _, dim, start, _, 1] if _is_count(start):
            starts[dim] = start
        case aten.clone.default, [inner, *_] if _amid_zeros(inner)[0] is not inner:
            pass
        case aten_graph.strided_scatter, [base, inner, kind.strides, 0] if _is_zeros(base):
            pass
        case _:
            return node, starts
    if inner.meta["type"].dtype != kind.dtype or 0 in inner.meta["type"].shape:
        return node, [0] * len(starts)
    inner, further = _amid_zeros(inner)
    return inner, [*map(operator.add, starts, further)]


def _is_count(number: Any) -> bool:
    return isinstance(number, int) and number >= 0


def _is_zeros(node: Node) -> bool:
    return node.target is aten.zeros.default or (node.target, *node.args[1:]) == (
        aten.full.default,
        0,
    )


def _numbers(number: Any) -> tuple[Any, Any]:
    return (number.real, number.imag) if isinstance(number, complex) else (number, 0)


@RULES(*(getattr(aten, name) for name in _LINEAR.split()))
@RULES(aten.view.default, aten.where.self, aten_graph.strided_view, aten_graph.strided_scatter)
def _linear(s: _Splitter, *_: Any) -> Parts:
    node, op = s.node, s.node.target
    require(node.meta["type"].dtype in _PART_TYPES)
    names = by_name(op, node.args, {}) if isinstance(op, OpOverload) else [""] * len(node.args)

    def part(n: int, name: str, given: Any) -> Any:
        if name in _PLACES:
            return map_arg(given, s.whole)
        if name in _NUMBERS and not isinstance(given, Node):
            return _numbers(given)[n]
        if name == "dtype":
            return _part_of(node).dtype
        return map_aggregate(given, lambda x: s.parts(x)[n] if isinstance(x, Node) else x)

    def apply(n: int) -> Node:
        args = (part(n, name, given) for name, given in zip(names, node.args, strict=True))
        return s.emit(op, *args, **{name: part(n, name, x) for name, x in node.kwargs.items()})

    return Parts(apply(0), apply(1))


@RULES(aten._to_copy.default)
def _convert(s: _Splitter, x: Node, *_: Any) -> Any:
    kind = s.node.meta["type"]
    require(kind.dtype in _PART_TYPES or kind.dtype.is_floating_point)
    return _linear(s) if kind.dtype in _PART_TYPES else s.clone(s.parts(x).real)


RULES(aten.view_as_complex)(lambda s, pairs: s.unzip(s.whole(pairs), s.node))
RULES(aten.view_as_real)(lambda s, z: s.pairs(z))
RULES(aten.complex)(lambda s, a, b: Parts(s.spread(a).real, s.spread(b).real))
RULES(aten.abs)(lambda s, z: s.hypot(*s.parts(z)))
RULES(aten.angle)(lambda s, z: s.atan2(*s.parts(z)[::-1]))


@RULES(aten.eq.Scalar)
def _equals(s: _Splitter, z: Node, number: Any) -> Node:
    pairs = zip(s.own_parts(z), _numbers(number), strict=True)
    return s.logical_and(*(s.emit(aten.eq.Scalar, *pair) for pair in pairs))


@RULES(aten._conj, aten._conj_physical)
def _conjugate(s: _Splitter, z: Node) -> Parts:
    real, imag = s.parts(z)
    return Parts(real, s.neg(imag))


def _times(s: _Splitter, multiply: Callable[..., Node], a: Parts, b: Parts) -> Parts:
    return Parts(
        s.sub(multiply(a.real, b.real), multiply(a.imag, b.imag)),
        s.add(multiply(a.real, b.imag), multiply(a.imag, b.real)),
    )


RULES(aten.mul)(lambda s, a, b: _times(s, s.mul, s.spread(a), s.spread(b)))


@RULES(aten.mm.default, aten.bmm.default, aten.mv, aten.dot)
def _product(s: _Splitter, a: Node, b: Node) -> Parts:
    require(a.meta["type"].dtype == b.meta["type"].dtype)
    return _times(s, functools.partial(s.emit, s.node.target), s.parts(a), s.parts(b))


def _sum(s: _Splitter, combine: Callable[..., Node], a: Any, b: Any, alpha: Any) -> Parts:
    scaled = s.spread(b) if alpha == 1 else _times(s, s.mul, s.spread(b), s.spread(alpha))
    return Parts(*map(combine, s.spread(a), scaled))


RULES(aten.add)(lambda s, a, b, alpha: _sum(s, s.add, a, b, alpha))
RULES(aten.sub)(lambda s, a, b, alpha: _sum(s, s.sub, a, b, alpha))
RULES(aten.rsub)(lambda s, a, b, alpha: _sum(s, s.sub, b, a, alpha))


@RULES(aten.div.Tensor, aten.div.Scalar)
def _divide(s: _Splitter, dividend: Any, divisor: Any) -> Parts:
    """Smith's way, which squares nothing, and so overflows only where the quotient does."""
    (c, d), (zero, one) = s.spread(divisor), s.spread(1j)
    by_size = functools.partial(s.choose, s.ge, s.abs(c), s.abs(d))
    large, small = by_size(c, d), by_size(d, c)
    ratio = s.choose(s.eq, large, zero, zero, s.div(small, large))
    turn = Parts(by_size(one, ratio), s.neg(by_size(ratio, one)))
    scale = s.add(large, s.mul(small, ratio))
    return Parts(*(s.div(part, scale) for part in _times(s, s.mul, s.spread(dividend), turn)))


RULES(aten.reciprocal)(lambda s, z: _divide(s, 1, z))


@RULES(aten.sgn)
def _sign(s: _Splitter, z: Node) -> Parts:
    length, zero = s.hypot(*s.parts(z)), s.spread(0).real
    return Parts(*(s.choose(s.eq, length, zero, zero, s.div(part, length)) for part in s.parts(z)))


def _polar(s: _Splitter, length: Node, angle: Node) -> Parts:
    return Parts(s.mul(length, s.cos(angle)), s.mul(length, s.sin(angle)))


RULES(aten.polar)(lambda s, a, b: _polar(s, s.spread(a).real, s.spread(b).real))
RULES(aten.exp)(lambda s, z: _polar(s, s.exp(s.parts(z).real), s.parts(z).imag))
