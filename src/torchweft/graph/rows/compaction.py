"""Runs each operator that can on a list of its rows.

Every old node gets a dense copy, which is right wherever the node is needed and may hold anything
elsewhere. A packed copy has a row for each entry of a list, and is right in the same places. A list
ends in fillers, whose rows may hold anything too. Copies that nothing reads are dropped afterwards.

The analysis drops a need where a zero cancels it. What stands there now might be a NaN, so the zero
is put in by hand: in the result, or in the operands if the operator sums over those steps.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg

from torchweft.core import graph as aten_graph
from torchweft.graph.rows.analysis import Analysis, has_many_results, is_view, maker
from torchweft.graph.rows.emitter import Emitter, dense_type
from torchweft.graph.rows.masks import ALL, Mask, Rows
from torchweft.graph.rows.rules import RESHAPES
from torchweft.graph.rows.signatures import Access, Signature
from torchweft.ir import index as ix
from torchweft.ir.index import Shape, Size
from torchweft.lowering.lower import schema_arguments
from torchweft.lowering.sizes import Sizes, source

aten = torch.ops.aten
_PHASE = ("backward", "in_autograd", "checkpoint")


@dataclass(frozen=True)
class _List:
    rows: Rows
    count: Size
    entries: Node
    places: Node
    is_real: Node
    """False for the fillers."""


@dataclass(frozen=True)
class _Packing:
    """An operator whose `loops` become one loop over a list."""

    signature: Signature
    loops: range
    on: _List

    def has_rows(self, access: Access) -> bool:
        return not self.signature.shares(access, self.loops)

    def shape(self, dense: Shape) -> Shape:
        """The rank stays, so that dimensions among the operator's arguments keep their meaning."""
        return (self.on.count, *[1] * (len(self.loops) - 1), *dense[len(self.loops) :])


class Compaction:
    def __init__(self, analysis: Analysis, sizes: Sizes) -> None:
        self._analysis, self._emit = analysis, Emitter(sizes)
        self._lists: dict[Rows, _List] = {}
        self._dense = self._emit.copies
        self._packed: dict[tuple[Node, _List], Node] = {}
        self._made_on: dict[Node, _List] = {}
        self._inexact: set[Node] = set()
        """The old nodes whose dense copy may be wrong where it is not needed."""
        self._lacks_zeros: set[Node] = set()
        self._cleaned: dict[Node, Node] = {}

    def run(self, graph: Graph, chosen: Mapping[Rows, Node]) -> Graph:
        """`chosen` has each list to make, with the node whose line it gets."""
        emit, masks = self._emit, {}
        for node in aten_graph.placeholders(graph):
            emit.copy(node)
        for rows, node in chosen.items():  # Together, so that they are one native call.
            emit.like = node
            masks[rows] = emit.mask(rows.mask, 1)
        for rows, node in chosen.items():
            emit.like = node
            self._lists[rows] = self._list(rows, masks[rows])
        for node in emit.graph.nodes:  # They come before any backward or checkpoint.
            if node.op != "placeholder":
                node.meta = {key: x for key, x in node.meta.items() if key not in _PHASE}
        # A forward must not come to share a gather with a backward that runs later.
        for node in sorted(graph.nodes, key=lambda x: "backward" in x.meta or x.op == "output"):
            if node not in self._dense:
                emit.like = node
                self._visit(node)
        return emit.graph

    def _list(self, rows: Rows, mask: Node) -> _List:
        emit = self._emit
        count = emit.sizes.new_count(len(self._lists), rows.total)
        call = emit.call(aten_graph.list_rows, mask, shape=())
        call.meta["type"] = tuple(dense_type((n,), torch.int64) for n in (count, rows.total))
        call.meta["binds"] = frozenset({source(count).name})
        entries, places = emit.result(call, 0), emit.result(call, 1)
        is_real = emit.each(aten.ge.Scalar, entries, 0, dtype=torch.bool)
        return _List(rows, count, entries, places, is_real)

    def _visit(self, node: Node) -> None:
        analysis, parent = self._analysis, maker(node)
        if node in analysis.signatures and not is_view(node):
            self._compute(node)
        elif on := self._made_on.get(parent):
            self._packed[node, on] = self._emit.result(self._packed[parent, on], node.args[1])
        else:
            self._emit.copy(node)
        is_whole = has_many_results(node)
        if not is_whole and (parent in self._made_on or parent in self._lacks_zeros):
            self._finish(node, parent)
        is_changed = parent in self._made_on or not self._inexact.isdisjoint(node.all_input_nodes)
        if is_changed and (is_whole or analysis.need[node] != ALL):
            self._inexact.add(node)

    def _compute(self, node: Node) -> None:
        analysis, signature = self._analysis, self._analysis.signatures[node]
        active, wanted = analysis.active(node), analysis.wanted[node]
        if packing := self._packing(signature, active):
            wanted &= signature.steps_of(packing.loops, packing.on.rows)
        reads_garbage = any(
            signature.reads_all or not access.elements(wanted) <= analysis.need[x]
            for x, access in analysis.accesses(node)
            if access and x in self._inexact
        )
        zeroes_operands = signature.reads_all or signature.sums_over(analysis.nonzero[node].dims)
        if reads_garbage and not zeroes_operands:
            self._lacks_zeros.add(node)

        def operand(x: Node, access: Access | None) -> Node:
            value = self._dense[x]
            if access and reads_garbage and zeroes_operands and access.neutral is not None:
                value = self._emit.only(value, access.elements(active), access.neutral)
            if access and packing and packing.has_rows(access):
                return self._rows_of(x, value, access, packing)
            return value

        made = self._call(node, [operand(*each) for each in analysis.accesses(node)], packing)
        if signature.sparing and reads_garbage and active != ALL:  # So it counts as inexact.
            self._spare(made, signature, active)
        if packing:
            self._made_on[node], self._packed[node, packing.on] = packing.on, made
        else:
            self._dense[node] = made

    def _spare(self, call: Node, signature: Signature, active: Mask) -> None:
        first = signature.operands[0]
        with self._emit.graph.inserting_before(call):
            needed = self._emit.mask(first.elements(active), len(first.shape))
        arguments = schema_arguments(call.target, call.args, call.kwargs)
        call.target, call.args, call.kwargs = signature.sparing, (*arguments, needed), {}

    def _packing(self, signature: Signature, active: Mask) -> _Packing | None:
        for loops in signature.row_loops if active != ALL else ():
            on = self._lists.get(signature.rows_along(loops, active))
            if on and signature.can_pack(loops):
                return _Packing(signature, loops, on)
        return None

    def _call(self, node: Node, operands: Sequence[Node], packing: _Packing | None) -> Node:
        remaining = iter(operands)
        call = self._emit.graph.create_node("call_function", node.target, name=node.name)
        call.args, call.kwargs = map_arg((node.args, node.kwargs), lambda _: next(remaining))
        call.meta = dict(node.meta)
        if packing:
            kinds = node.meta["type"] if has_many_results(node) else [node.meta["type"]]
            packed = [
                dense_type(packing.shape(access.shape), kind.dtype)
                if access and packing.has_rows(access)
                else kind
                for kind, access in zip(kinds, packing.signature.results, strict=True)
            ]
            call.meta["type"] = tuple(packed) if has_many_results(node) else packed[0]
            if packing.signature.takes_shape:
                call.update_arg(1, [*packed[0].shape])
        return call

    def _finish(self, node: Node, parent: Node) -> None:
        """Gives a packed result its dense copy, and puts in the zeros that a result lacks."""
        emit, on = self._emit, self._made_on.get(parent)
        value = self._packed[node, on] if on else self._dense[node]
        is_packed = emit.shape(value) != emit.shape(node)  # A sum over the rows is not.
        if on and is_packed:
            value = emit.take(value, on.count, on.places, emit.shape(node))
        if parent in self._lacks_zeros:
            value = emit.only(value, self._analysis.support[node], 0)
        if on and (parent in self._lacks_zeros or not is_packed):
            del self._packed[node, on]
        self._dense[node], value.meta["type"] = value, node.meta["type"]

    def _rows_of(self, x: Node, value: Node, access: Access, packing: _Packing) -> Node:
        """The listed rows of the operand `x`, for which `value` is the dense tensor to use."""
        emit, signature, on, shape = self._emit, packing.signature, packing.on, access.shape
        is_transposed = not (signature.broadcasts or signature.leads(access, packing.loops))
        if is_transposed and value is self._dense[x] and x.target is aten.t.default:
            x = x.all_input_nodes[0]
            value = self._dense[x]
        elif is_transposed:
            value = emit.transpose(value)
        elif signature.broadcasts:
            rank, rows = len(signature.extents), len(packing.loops)
            padded = (1,) * (rank - len(shape)) + shape
            value = emit.expand(value, signature.extents[:rows] + padded[rows:])
        elif access.limit:
            extent, exempt = access.limit
            value = emit.call(aten_graph.checked_index, value, source(extent), exempt, shape=shape)
        shape = packing.shape(emit.shape(value))
        if value is self._dense[x]:
            packed = self._pack(x, on)
        else:
            packed = emit.take(value, on.rows.total, on.entries, shape)
        if signature.sums_over(packing.loops) and access.neutral is not None:
            packed = self._without_fillers(packed, on, access.neutral)
        packed = emit.reshape(packed, shape)
        return emit.transpose(packed) if is_transposed else packed

    def _pack(self, x: Node, on: _List) -> Node:
        """The listed rows of `x`, counted in row-major order. Each row may have any shape."""
        while x.target in RESHAPES:
            x = x.all_input_nodes[0]
        if (x, on) not in self._packed:
            self._packed[x, on] = self._view_of_packed(x, on) or self._gathered(x, on)
        return self._cleaned.get(self._packed[x, on], self._packed[x, on])

    def _gathered(self, x: Node, on: _List) -> Node:
        width: Any = ix.exact_quotient(ix.product(self._emit.shape(x)), on.rows.total)
        return self._emit.take(self._dense[x], on.rows.total, on.entries, (on.count, width))

    def _view_of_packed(self, x: Node, on: _List) -> Node | None:
        """If `x` is a view that leaves the rows where they are."""
        view = maker(x)
        if not is_view(view) or not (signature := self._analysis.signatures.get(view)):
            return None
        (base,), (access,) = view.all_input_nodes, signature.operands
        for loops in signature.row_loops:
            has_all_rows = ix.product(signature.extents[: loops.stop]) == on.rows.total
            if has_all_rows and signature.leads(access, loops):
                packing = _Packing(signature, loops, on)
                rows = self._emit.reshape(self._pack(base, on), packing.shape(access.shape))
                made = self._call(view, [rows], packing)
                return made if view is x else self._emit.result(made, x.args[1])
        return None

    def _without_fillers(self, packed: Node, on: _List, neutral: float) -> Node:
        """Every user of the rows reads the new ones, so that they are not stored twice."""
        if packed in self._cleaned or (packed.target is aten_graph.take_rows and neutral == 0):
            return self._cleaned.get(packed, packed)
        emit, users = self._emit, [*packed.users]
        with emit.after(packed):
            is_real = emit.reshape(on.is_real, (on.count, *[1] * (len(emit.shape(packed)) - 1)))
            cleaned = emit.where(is_real, packed, neutral)
        for user in users:
            user.replace_input_with(packed, cleaned)
        self._cleaned[packed] = self._cleaned[cleaned] = cleaned
        return cleaned
