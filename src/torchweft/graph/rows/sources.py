"""The boolean tensors that masks read.

A source depends only on the step's inputs, so it can be computed before any product is.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from torchweft.graph.rows.emitter import Emitter
from torchweft.ir.index import Shape

aten = torch.ops.aten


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
