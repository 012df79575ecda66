"""Which keys an attention's mask lets any query see."""

from __future__ import annotations

import functools
import math
from collections import deque
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from torchweft.graph.rows.emitter import Emitter
from torchweft.graph.rows.masks import ALL, Mask, where_true
from torchweft.ir import index as ix
from torchweft.ir.index import Index, Shape, Size
from torchweft.lowering import views
from torchweft.lowering.builder import Declined, require
from torchweft.lowering.sizes import Sizes

aten = torch.ops.aten
# A key whose bias is this far below another's gets no weight, unless the scores are as large.
_MASKING_GAP = 1e8
_COMBINATIONS = (aten.add.Tensor, aten.masked_fill.Scalar, aten.where.self)
_COPIES = (aten._to_copy.default, aten.clone.default, aten.expand.default)
_SCALINGS = (aten.mul, aten.div, aten.tanh, aten._to_copy)
_SCORES = (aten.bmm.default, aten.embedding.default)


class Bias(NamedTuple):
    """What a softmax gets if all scores are zero."""

    formula: Any
    """A node that follows from the inputs, a number, or an operator, a dtype and formulas."""
    causal_queries: Size | None
    """How many queries there are, if each sees only the keys up to its own position."""
    rank: int


@dataclass(eq=False)
class VisibleKeys:
    """A source: for each sequence, the keys to which any of these biases lets a query give weight.

    The layers of one stack share it, though each may have been handed a mask of its own.
    """

    shape: Shape
    biases: list[Bias] = field(default_factory=list)

    def build(self, emit: Emitter) -> Node:
        each = (emit.reshape(_visible(emit, bias), self.shape) for bias in self.biases)
        return functools.reduce(functools.partial(emit.each, aten.logical_or.default), each)


def _visible(emit: Emitter, given: Bias) -> Node:
    def value(formula: Any, dtype: Any = None) -> Node:
        if isinstance(formula, tuple):
            op, dtype, (first, second, *rest) = formula
            rest = rest if op is aten.masked_fill.Scalar else [value(x, dtype) for x in rest]
            return emit.each(op, value(first, dtype), value(second, dtype), *rest, dtype=dtype)
        if not isinstance(formula, Node):
            return emit.full((1,) * given.rank, formula, dtype)
        shape = emit.shape(formula)
        return emit.expand(emit.copy(formula), (1,) * (given.rank - len(shape)) + shape)

    bias, last = value(given.formula), given.rank - 1
    if given.causal_queries is not None:
        query, key = ix.axes((given.causal_queries, emit.shape(bias)[-1]), last - 1)
        is_ahead = emit.each(aten.gt.Scalar, emit.index(key - query, last + 1), 0, dtype=torch.bool)
        bias = emit.each(aten.masked_fill.Scalar, bias, is_ahead, -math.inf)
    gap = emit.each(aten.sub.Tensor, emit.reduce(aten.amax.default, bias, [last]), bias)
    is_far = emit.each(aten.ge.Scalar, gap, _MASKING_GAP, dtype=torch.bool)
    is_barred = emit.each(aten.eq.Scalar, bias, -math.inf, dtype=torch.bool)
    is_hidden = emit.each(aten.logical_or.default, is_far, is_barred)
    is_seen = emit.each(aten.logical_not.default, is_hidden)
    return emit.reduce(aten.any.dims, is_seen, range(1, last))


class KeyMasks:
    """`known` has the nodes whose values follow cheaply from the inputs."""

    def __init__(self, known: set[Node], sizes: Sizes) -> None:
        self._known, self._sizes = known, sizes
        self._of_bias: dict[Bias, VisibleKeys] = {}
        self._of_node: dict[Node, VisibleKeys] = {}

    def source(
        self, node: Node, biased: Node | None, scores: Shape, is_causal: bool = False
    ) -> VisibleKeys | None:
        """For a node that takes a softmax of scores, to which `biased` is added or is equal."""
        leaves: list[Shape] = []
        try:
            formula = self._formula(biased, leaves) if biased else 0
        except Declined:
            return None
        shape = scores[0], scores[-1]
        # A mask that all sequences share says nothing of their lengths.
        if 1 in shape or shape not in {(x[0], x[-1]) for x in leaves if len(x) == len(scores)}:
            return None
        bias = Bias(formula, scores[-2] if is_causal else None, len(scores))
        if bias not in self._of_bias:
            self._of_bias[bias] = self._upstream(node, shape) or VisibleKeys(shape)
            self._of_bias[bias].biases.append(bias)
        self._of_node[node] = self._of_bias[bias]
        return self._of_bias[bias]

    def of(self, node: Node) -> VisibleKeys | None:
        return self._of_node.get(node)

    def _formula(self, x: Any, leaves: list[Shape]) -> Any:
        """Declines unless every mask in `x` is accounted for."""
        if not isinstance(x, Node):
            require(isinstance(x, int | float))
            return x
        if x in self._known:
            leaves.append(self._sizes.shape(x.meta["type"].shape))
            return x
        if x.target in _COMBINATIONS and not x.kwargs:
            condition = {aten.where.self: 0, aten.masked_fill.Scalar: 1}.get(x.target)
            require(condition is None or x.args[condition] in self._known)
            parts = tuple(self._formula(arg, leaves) for arg in x.args)
            is_plus_zero = condition is None and 0 in parts
            return parts[parts[0] == 0] if is_plus_zero else (x.target, _dtype(x), parts)
        if x.target in _COPIES:
            require(torch.promote_types(_dtype(x), _dtype(x.args[0])) is _dtype(x))
            return self._formula(x.args[0], leaves)
        while x.target not in _SCORES:
            is_scaling = getattr(x.target, "overloadpacket", None) in _SCALINGS
            require((is_scaling or x.target in views.RULES) and len(x.all_input_nodes) == 1)
            require(x.target is not aten.constant_pad_nd.default)
            (x,) = x.all_input_nodes
        return 0

    def _upstream(self, node: Node, shape: Shape) -> VisibleKeys | None:
        seen, pending = set(), deque([node])
        while pending:
            if (found := self._of_node.get(node := pending.popleft())) and found.shape == shape:
                return found
            pending += (x for x in node.all_input_nodes if x not in seen)
            seen.update(node.all_input_nodes)
        return None


def _dtype(node: Any) -> torch.dtype:
    return node.meta["type"].dtype


def visible_at(source: VisibleKeys | None, sequence: Index, key: Index) -> Mask:
    return where_true(source, sequence * source.shape[1] + key) if source else ALL
