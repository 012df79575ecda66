"""Tensors while they are lowered: a shape, and a function from coordinates to an expression.

A view only wraps that function, so it costs nothing.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from torchweft.core.devices import has_target
from torchweft.core.graph import TensorType
from torchweft.ir import index as ix
from torchweft.ir.dtypes import DType
from torchweft.ir.expr import Expr
from torchweft.ir.index import Index, Shape, Size
from torchweft.ir.stages import Stage

ELEMENT_TYPES = {
    torch.bool: DType.BOOL,
    torch.uint8: DType.U8,
    torch.int8: DType.I8,
    torch.int16: DType.I16,
    torch.int32: DType.I32,
    torch.int64: DType.I64,
    torch.float16: DType.F16,
    torch.bfloat16: DType.BF16,
    torch.float32: DType.F32,
    torch.float64: DType.F64,
}
TORCH_TYPES = {ours: theirs for theirs, ours in ELEMENT_TYPES.items()}


def element_type(kind: TensorType) -> DType | None:
    """None where generated code cannot read the tensor."""
    return ELEMENT_TYPES.get(kind.dtype) if has_target(kind.device) else None


@dataclass(frozen=True, eq=False)
class Value:
    shape: Shape
    dtype: DType
    at: Callable[..., Any]
    stage: Stage | None = None
    """Set where the value is exactly this stage."""

    @classmethod
    def of(cls, stage: Stage) -> Value:
        assert stage.dtype is not None
        return cls(stage.shape, stage.dtype, stage.at, stage)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def count(self) -> Size:
        return ix.product(self.shape)

    def dim(self, dim: int) -> int:
        return dim % max(self.rank, 1)

    def view(self, shape: Sequence[Size], source: Callable[..., Iterable[Index]]) -> Value:
        """`source` maps the view's coordinates to this value's."""
        return Value(tuple(shape), self.dtype, lambda *at: self.at(*source(*at)))

    def reshape(self, shape: Sequence[Size]) -> Value:
        groups = _matching_groups(self.shape, tuple(shape))

        def source(*at: Index) -> Iterator[Index]:
            for old, new in groups:
                if len(self.shape[old]) == len(shape[new]) == 1:
                    yield at[new.start]
                else:
                    position = ix.flat_offset(at[new], ix.dense_strides(shape[new]))
                    yield from ix.unravel(position, self.shape[old])

        return self.view(shape, source)

    def permute(self, dims: Sequence[int]) -> Value:
        """Dimension `n` of the result is dimension `dims[n]` of this value."""
        dims = [self.dim(dim) for dim in dims]
        places = [dims.index(dim) for dim in range(self.rank)]
        return self.view([self.shape[d] for d in dims], lambda *at: [at[n] for n in places])

    def expand(self, shape: Sequence[Size]) -> Value:
        if tuple(shape) == self.shape:
            return self.view(shape, lambda *at: at)
        added = len(shape) - self.rank
        return self.view(
            shape,
            lambda *at: [0 if n == 1 else i for i, n in zip(at[added:], self.shape, strict=True)],
        )

    def to(self, dtype: DType) -> Value:
        if dtype is self.dtype:
            return self
        return Value(self.shape, dtype, lambda *at: self.at(*at).to(dtype))

    @property
    def widened(self) -> Value:
        return self.to(self.dtype.compute)


def _matching_groups(old: Shape, new: Shape) -> list[tuple[slice, slice]]:
    """The shortest runs of dimensions that hold as many elements in one shape as in the other."""
    groups, start = [], (0, 0)
    i = j = 0
    while i < len(old) and j < len(new):
        left, right = ix.product(old[start[0] : i + 1]), ix.product(new[start[1] : j + 1])
        if left == right:
            i, j = i + 1, j + 1
            groups.append((slice(start[0], i), slice(start[1], j)))
            start = i, j
        elif ix.hint(left) < ix.hint(right):
            i += 1
        else:
            j += 1
    return [*groups, (slice(start[0], None), slice(start[1], None))]


def replaced(items: Sequence[Index], dim: int, *new: Index) -> tuple[Index, ...]:
    return (*items[:dim], *new, *items[dim + 1 :])


def broadcast_shape(values: Sequence[Value]) -> Shape:
    rank = max(value.rank for value in values)
    padded = [(1,) * (rank - value.rank) + value.shape for value in values]
    return tuple(next((n for n in sizes if n != 1), 1) for sizes in zip(*padded, strict=True))


def lazy(function: Callable[..., Expr], *values: Value) -> Value:
    """`function` of each element, after broadcasting, computed again wherever it is read."""
    shape = broadcast_shape(values)
    expanded = [value.expand(shape) for value in values]
    dtype = function(*(Expr(value.dtype, (), ()) for value in values)).dtype
    return Value(shape, dtype, lambda *at: function(*(value.at(*at) for value in expanded)))


def filled(shape: Sequence[Size], element: Expr) -> Value:
    return Value(tuple(shape), element.dtype, lambda *at: element)
