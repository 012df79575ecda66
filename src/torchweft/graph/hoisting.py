"""Moves out of each scan whatever need not wait for the trip before.

Before the loop go the nodes that are the same on every trip, and the products of a sequence's
slices. After it go the products that no carry needs. A sum over the trips is pulled through linear
operators: at a product it becomes one deep product, which is a weight's gradient, and anywhere else
it becomes one more carry. So no sum is left, and no result that nothing reads.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Graph, Node

from torchweft.compat.pytree import tree_leaves
from torchweft.core import graph as aten_graph
from torchweft.core.graph import Body, TensorType, add_node, copy_graph, needed_for
from torchweft.graph.simplify import simplify

aten = torch.ops.aten

_LINEAR_NAMES = "t transpose permute view _unsafe_view squeeze unsqueeze clone _to_copy neg sum mul"
_LINEAR = frozenset(getattr(aten, name) for name in _LINEAR_NAMES.split())
"""In any one of their operands."""


def hoist_from_loops(graph: Graph) -> Graph:
    if not graph.find_nodes(op="call_function", target=aten_graph.scan):
        return graph
    graph = copy_graph(graph)
    # The last goes first, as it may then need less from the others.
    for loop in graph.find_nodes(op="call_function", target=aten_graph.scan)[::-1]:
        with graph.inserting_before(loop):
            _Hoister(loop).replace()
    return simplify(graph)


def _type(node: Node) -> TensorType:
    return node.meta["type"]


class _Hoister:
    """Its tables go from nodes of the body to nodes of the graph round it."""

    def __init__(self, loop: Node) -> None:
        args: Any = loop.args
        body, self._trips, carries, sequences, invariants = args
        self._old, self._graph, self._body = loop, loop.graph, copy_graph(body.graph)
        self._settings: Body = body
        inputs, self._outputs = (
            iter(aten_graph.placeholders(self._body)),
            aten_graph.outputs(self._body),
        )
        self._initial, self._sliced, self._fixed = (
            {next(inputs): operand for operand in group}
            for group in (carries, sequences, invariants)
        )
        self._next = dict(zip(self._initial, self._outputs, strict=False))
        self._recurrent = needed_for(self._next.values())
        for node in self._body.nodes:
            if node.op != "call_function":
                continue
            if all(operand in self._fixed for operand in node.all_input_nodes):
                self._fixed[node] = self._copy(node, self._fixed)
            elif self._rows_of(node) in self._sliced:
                self._sliced[node] = self._by_rows(node, self._sliced[self._rows_of(node)])
        self._loop = self._add(aten_graph.scan, type=())
        self._finals: dict[Node, Node] = {}
        self._stacks: dict[Node, Node] = {}

    def replace(self) -> None:
        carries, stacked = list(self._next), self._settings.stacked
        for user in list(self._old.users):
            place: Any = user.args[1]
            if place < len(carries):
                value = self._result(self._finals, carries[place], _type(user))
            elif place < len(carries) + stacked:
                value = self._stacked(self._outputs[place])
            else:
                value = self._summed(self._outputs[place])
            user.replace_all_uses_with(self._add(aten.clone.default, value, type=_type(user)))

        given = {*self._sliced, *self._fixed}
        live = needed_for([*self._finals, *self._stacks], given)
        while more := {self._next[x] for x in live & self._next.keys()} - live:
            live |= needed_for(more, given)
        tables = [
            {x: table[x] for x in table if x in live}
            for table in (self._initial, self._sliced, self._fixed)
        ]
        outputs = [*map(self._next.__getitem__, tables[0]), *self._stacks]
        graph = aten_graph.subgraph([x for table in tables for x in table], outputs)
        body: Any = Body(simplify(graph), len(self._stacks), self._settings.is_reversed)
        self._loop.args = body, self._trips, *(list(table.values()) for table in tables)
        results = [*map(self._finals.get, tables[0]), *self._stacks.values()]
        kinds = [_type(x).contiguous() for x in tables[0]] + [*map(_type, self._stacks.values())]
        self._loop.meta["type"] = tuple(kinds)
        for place, result in enumerate(results):
            if result:
                result.args = self._loop, place

    def _add(self, target: Any, *args: Any, type: Any) -> Node:
        return add_node(self._graph, target, *args, like=self._old, type=type)

    def _copy(self, node: Node, operands: Any) -> Node:
        return aten_graph.copy_node(self._graph, node, operands.__getitem__)

    def _result(self, table: dict[Node, Node], node: Node, kind: TensorType) -> Node:
        """Its place among the results is filled in once they are all known."""
        if node not in table:
            table[node] = self._add(operator.getitem, self._loop, 0, type=kind)
        return table[node]

    def _rows_of(self, node: Node) -> Any:
        """The left operand, of a product that does the same to each row on each trip."""
        if node.target not in (aten.mm.default, aten.addmm.default):
            return None
        *bias, left, right = tree_leaves(node.args)
        is_alike = all(x in self._fixed and len(_type(x).shape) < 2 for x in bias)
        return left if is_alike and right in self._fixed else None

    def _as_matrix(self, stack: Node) -> Node:
        kind = _type(stack).contiguous()
        trips, rows, columns = kind.shape
        dense = self._add(aten.clone.default, stack, type=kind)
        shape = trips * rows, columns
        return self._add(aten.view.default, dense, shape, type=kind.contiguous(*shape))

    def _by_rows(self, product: Node, stack: Node) -> Node:
        kind = self._stack_type(product)
        operands = {x: self._fixed.get(x) for x in product.all_input_nodes}
        flat = self._copy(product, operands | {self._rows_of(product): self._as_matrix(stack)})
        flat.meta["type"] = kind.contiguous(kind.shape[0] * kind.shape[1], kind.shape[2])
        return self._add(aten.view.default, flat, kind.shape, type=kind)

    def _stack_type(self, node: Node) -> TensorType:
        return _type(node).contiguous(self._trips, *_type(node).shape)

    def _stacked(self, node: Node) -> Node:
        kind = self._stack_type(node)
        if node in self._sliced:
            return self._sliced[node]
        if node in self._fixed:
            spread = replace(kind, strides=(0, *_type(node).strides))
            return self._add(aten.expand.default, self._fixed[node], kind.shape, type=spread)
        if node not in self._recurrent and (rows := self._rows_of(node)):
            return self._by_rows(node, self._stacked(rows))
        return self._result(self._stacks, node, kind)

    def _summed(self, node: Node) -> Node:
        varying = self._varying_operands(node)
        if node.target is aten.mm.default and len(varying) == 2:
            return self._deep_product(node, *varying)
        is_linear = getattr(node.target, "overloadpacket", None) in _LINEAR and len(varying) == 1
        if is_linear or (node.target is aten.add.Tensor and len(varying) == 2):
            operands = {x: self._fixed.get(x) or self._summed(x) for x in node.all_input_nodes}
            return self._copy(node, operands)
        return self._accumulated(node)

    def _varying_operands(self, node: Node) -> Sequence[Node]:
        """With repeats. Of a node that the loop computes anyway, a sum is best taken as it is."""
        if node in self._recurrent or node in self._sliced:
            return ()
        found = [x for x in tree_leaves(node.args) if isinstance(x, Node) and x not in self._fixed]
        is_real = all(
            isinstance(_type(x), TensorType) and _type(x).dtype.is_floating_point for x in found
        )
        return found if is_real else ()

    def _deep_product(self, product: Node, left: Node, right: Node) -> Node:
        def transposed(x: Node) -> Node:
            if x.target is aten.t.default:
                return x.all_input_nodes[0]
            kind = _type(x)
            with x.graph.inserting_after(x):
                flipped = replace(kind, shape=kind.shape[::-1], strides=kind.strides[::-1])
                return add_node(x.graph, aten.t.default, x, like=x, type=flipped)

        first, second = (self._as_matrix(self._stacked(x)) for x in (transposed(left), right))
        return self._add(aten.mm.default, transposed(first), second, type=_type(product))

    def _accumulated(self, node: Node) -> Node:
        kind = _type(node).contiguous()
        wide = replace(kind, dtype=torch.promote_types(kind.dtype, torch.float32))
        with self._body.inserting_before(next(iter(self._body.nodes))):
            total = self._body.placeholder("total")
        total.meta = {"type": wide, "line": node.meta.get("line", "?")}
        with self._body.inserting_before(self._body.output_node()):
            self._next[total] = add_node(
                self._body, aten.add.Tensor, total, node, like=node, type=wide
            )
        with self._graph.inserting_before(self._loop):
            self._initial[total] = self._add(aten.full.default, wide.shape, 0, type=wide)
        self._initial[total].kwargs = {"dtype": wide.dtype, "device": wide.device}
        result = self._add(
            aten._to_copy.default, self._result(self._finals, total, wide), type=kind
        )
        result.kwargs = {"dtype": kind.dtype}
        return result
