"""The signatures of attention and its backward, as one operator or as a softmax and products."""

from __future__ import annotations

import math
import operator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Node

from torchweft.core import graph as aten_graph
from torchweft.graph.rows.keys import VisibleKeys, visible_at
from torchweft.graph.rows.masks import ALL, NONE, Mask
from torchweft.graph.rows.rules import along
from torchweft.graph.rows.signatures import Access, Signature, Site, Term
from torchweft.ir import index as ix
from torchweft.ir.index import Shape
from torchweft.lowering.builder import Rules, require

aten = torch.ops.aten
RULES = Rules()
_FLASH = aten._scaled_dot_product_flash_attention_for_cpu.default
_FORWARDS = (_FLASH, aten_graph.attention)
# As the peak of a query's scores, this leaves no weight for any key.
_ABOVE_ALL_SCORES = 1e30


@dataclass(frozen=True)
class _Keys(Access):
    """Any query may read any visible key. `loops` pair a key with the query at its position."""

    def steps(self, elements: Mask) -> Mask:
        return NONE if elements == NONE else ALL

    def elements(self, steps: Mask) -> Mask:
        """In self-attention the queries' rows are added, so that one list serves for both."""
        return self.inside if self.loops[2] is None else self.inside | steps.at(self.loops)


class _Attention:
    """The loops are over sequences, heads and queries."""

    def __init__(self, site: Site, heads: Shape, q: Node, bias: Any, is_causal: bool) -> None:
        require(heads)
        self._site, self._bias, self._heads_shape = site, bias, heads
        self.extents = heads[0], ix.product(heads[1:]), site.shape(q)[-2]
        self._is_causal, self._lead = is_causal, site.shape(q)[:-2]
        require(ix.product(self._lead) == ix.product(heads))

    def _heads(self, lead: Shape) -> tuple[ix.Index, ix.Index]:
        """The sequence and the head, from the coordinates of a stack of matrices."""
        count: Any = ix.exact_quotient(ix.product(lead), self.extents[0])
        require(count is not None)
        place = ix.flat_offset(ix.axes(lead), ix.dense_strides(lead))
        return ix.floordiv(place, count), ix.modulo(place, count)

    def queries(self, shape: Shape, neutral: float | None = 0) -> Access:
        (sequence, head, query), rank = ix.axes(self.extents), len(self._lead)
        lead = ix.unravel(sequence * self.extents[1] + head, self._lead)
        coordinates = [*lead, query, None][: len(shape)]
        require(shape[: rank + 1] == (*self._lead, self.extents[2]))
        loops = *self._heads(self._lead), ix.axes(shape)[rank]
        return Access(shape, coordinates, loops, neutral=neutral)

    def keys(self, shape: Shape) -> Access:
        (sequence, _), key = self._heads(shape[:-2]), ix.axes(shape)[-2]
        scores = *self._heads_shape, self.extents[2], shape[-2]
        source = self._site.keys.source(self._site.node, self._bias, scores, self._is_causal)
        loops = sequence, None, key if shape[-2] == self.extents[2] else None
        return _Keys(shape, [None] * len(shape), loops, inside=visible_at(source, sequence, key))

    def of_operands(self, q: Node, k: Node, v: Node) -> list[Access]:
        shape = self._site.shape
        return [self.queries(shape(q)), self.keys(shape(k)), self.keys(shape(v))]

    def forward(self, sparing: Any, *operands: Node) -> Signature:
        accesses, results = self.of_operands(*operands), [*map(self.queries, self._site.results)]
        return Signature(self.extents, accesses, results, reads_all=True, sparing=sparing)

    def saved(self, out: Node, statistics: Node) -> list[Access]:
        """A forward's result is finite in every row, since its own operands were made so."""
        is_result = out.target is operator.getitem and out.all_input_nodes[0].target in _FORWARDS
        return [
            self.queries(self._site.shape(out), None if is_result else 0),
            self.queries(self._site.shape(statistics), _ABOVE_ALL_SCORES),
        ]

    def backward(self, grad: Node, others: list[Access], *operands: Node) -> Signature:
        accesses = [self.queries(self._site.shape(grad)), *others]
        results = self.of_operands(*operands)
        return Signature(self.extents, accesses, results, [Term([0])], reads_all=True)


@RULES(aten_graph.attention)
def _attention(site: Site, q: Node, k: Node, v: Node, bias: Any, how: Any) -> Signature:
    loops = _Attention(site, site.sizes.shape(how.heads), q, bias, how.is_causal)
    return loops.forward(aten_graph.attention, q, k, v)


@RULES(aten_graph.attention_backward)
def _backward(site: Site, grad: Node, out: Node, statistics: Node, *rest: Any) -> Signature:
    *operands, bias, how = rest
    loops = _Attention(site, site.sizes.shape(how.heads), operands[0], bias, how.is_causal)
    others = loops.saved(out, statistics) + loops.of_operands(*operands)
    return loops.backward(grad, others, *operands)


@RULES(_FLASH)
def _flash(site: Site, q: Node, k: Node, v: Node, *rest: Any) -> Signature:
    _, is_causal, bias, _ = rest
    sparing = None if q.meta["type"].dtype is torch.float64 else aten_graph.flash_attention
    return _Attention(site, site.shape(q)[:2], q, bias, is_causal).forward(sparing, q, k, v)


@RULES(aten._scaled_dot_product_flash_attention_for_cpu_backward)
def _flash_backward(site: Site, grad: Node, *rest: Any) -> Signature:
    *operands, out, statistics, _, is_causal, bias, _ = rest
    loops = _Attention(site, site.shape(grad)[:2], grad, bias, is_causal)
    others = loops.of_operands(*operands) + loops.saved(out, statistics)
    return loops.backward(grad, others, *operands)


def _seen(access: Access, source: VisibleKeys | None, **more: Any) -> Access:
    sequence, *_, key = ix.axes(access.shape)
    return replace(access, inside=visible_at(source, sequence, key), **more)


@RULES(aten._softmax, aten._safe_softmax)
def _softmax(site: Site, x: Node, dim: int, *_: Any) -> Signature:
    """For attention in several operators, whose products follow from the weights that are zero."""
    found, shape = along(site, 1, dim), site.shape(x)
    is_over_keys = len(shape) > 2 and dim % len(shape) == len(shape) - 1
    if not (source := is_over_keys and site.keys.source(site.node, x, shape)):
        return found
    (scores,), weights = found.operands, _seen(found.operands[0], source)
    operands = [_seen(scores, source, neutral=-math.inf)]
    return replace(found, operands=operands, results=[weights], reads_all=True)


@RULES(aten._softmax_backward_data)
def _softmax_backward(site: Site, _: Node, weights: Node, dim: int, __: Any) -> Signature:
    found = along(site, 2, dim, [Term([0])])
    while weights.target in (aten.alias.default, aten.detach.default):
        (weights,) = weights.all_input_nodes
    if not (source := site.keys.of(weights)):
        return found
    seen = _seen(found.operands[0], source)
    return replace(found, operands=[seen, seen], results=[seen], reads_all=True)
