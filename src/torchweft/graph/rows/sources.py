"""The boolean tensors that masks read.

A source depends only on the step's inputs, so it can be computed before any product is.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from torchweft.graph.rows.emitter import Emitter
from torchweft.ir import index as ix
from torchweft.ir.index import Shape

aten = torch.ops.aten
# A key whose bias is this far below another's gets no weight, unless the scores are as large.
_MASKING_GAP = 1e8


@dataclass(frozen=True)
class Comparison:
    """Where `op(tensor, value)` holds. With `by_row`, anywhere along the last dimension."""

    tensor: Node
    op: Any
    value: Any
    by_row: bool = False

    def build(self, emit: Emitter) -> Node:
        holds = emit.each(self.op, emit.copy(self.tensor), self.value, dtype=torch.bool)
        last = len(emit.shape(holds)) - 1
        return emit.reduce(aten.any.dims, holds, [last]) if self.by_row else holds


@dataclass(frozen=True)
class VisibleKeys:
    """For each sequence, the keys to which an attention's bias lets any query give weight."""

    bias: Node
    causal_queries: ix.Size | None
    """How many queries there are, if each sees only the keys up to its own position."""

    def build(self, emit: Emitter) -> Node:
        bias = emit.copy(self.bias)
        last = len(shape := emit.shape(bias)) - 1
        if self.causal_queries is not None:
            query, key = ix.axes((self.causal_queries, shape[-1]), last - 1)
            ahead = emit.each(
                aten.gt.Scalar, emit.index(key - query, last + 1), 0, dtype=torch.bool
            )
            bias = emit.each(aten.masked_fill.Scalar, bias, ahead, -math.inf)
        peak = emit.reduce(aten.amax.default, bias, [last])
        gap = emit.each(aten.sub.Tensor, peak, bias)
        is_far = emit.each(aten.ge.Scalar, gap, _MASKING_GAP, dtype=torch.bool)
        is_barred = emit.each(aten.eq.Scalar, bias, -math.inf, dtype=torch.bool)
        is_hidden = emit.each(aten.logical_or.default, is_far, is_barred)
        is_seen = emit.each(aten.logical_not.default, is_hidden)
        return emit.reduce(aten.any.dims, is_seen, range(1, last))


@dataclass(frozen=True)
class Picked:
    """The places, in a tensor of this shape, that `tensor[indices]` reads."""

    shape: Shape
    indices: tuple[Node, ...]

    def build(self, emit: Emitter) -> Node:
        nothing, true = emit.full(self.shape, False, torch.bool), emit.full((), True, torch.bool)
        indices = [*map(emit.copy, self.indices)]
        return emit.call(aten.index_put.default, nothing, indices, true, shape=self.shape)


@dataclass(frozen=True)
class Gathered:
    """The rows of a tensor of this shape from which `gather` reads any element."""

    shape: Shape
    dim: int
    index: Node

    def build(self, emit: Emitter) -> Node:
        nothing, index = emit.full(self.shape, False, torch.bool), emit.copy(self.index)
        read = emit.call(aten.scatter.value, nothing, self.dim, index, True, shape=self.shape)
        return emit.reduce(aten.any.dims, read, [len(self.shape) - 1])
