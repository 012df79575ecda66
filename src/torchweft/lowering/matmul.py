"""Matrix products. A bias or a scale is a stage of its own, which fuses as an epilogue."""

from __future__ import annotations

from typing import Any

import torch

from torchweft.ir import index as ix
from torchweft.ir import stages
from torchweft.ir.dtypes import DType
from torchweft.ir.expr import Expr
from torchweft.ir.index import Size
from torchweft.ir.microkernels import GroupedMatmul, Matmul
from torchweft.lowering.builder import BetterInPyTorch, Builder, Rules, require
from torchweft.lowering.values import Value, lazy

aten = torch.ops.aten
RULES = Rules()

# A product this shallow is a few multiplications per element, which fuse with their neighbours.
_MOST_UNROLLED_TERMS = 2


def contract(b: Builder, left: Value, right: Value) -> Value:
    """The product of (batch, m, k) and (batch, k, n), in the operands' compute type."""
    left, right = left.widened, right.widened
    (batches, rows, depth), columns = left.shape, right.shape[2]
    shape = batches, rows, columns
    terms = Value(
        (*shape, depth), left.dtype, lambda n, i, j, k: left.at(n, i, k) * right.at(n, k, j)
    )
    if isinstance(depth, int) and depth <= _MOST_UNROLLED_TERMS:
        return b.map(
            shape, lambda *at: sum((terms.at(*at, k) for k in range(1, depth)), terms.at(*at, 0))
        )
    if 1 in (rows, columns) or not left.dtype.is_float or Matmul not in b.machine.microkernels:
        return b.reduce("add", terms, [3]).reshape(shape)
    n, i, j, k = ix.axes((*shape, depth))
    fields = depth, left.at(n, i, k), right.at(n, k, j)
    return Value.of(b.add(stages.Contract, shape, left.dtype, *fields))


def leave_to_library(b: Builder, dtype: DType, multiplications: Size, shortcut: float = 1) -> None:
    if b.machine.leaves_product_to_library(dtype, ix.hint(multiplications), shortcut):
        raise BetterInPyTorch


def _product(b: Builder, left: Value, right: Value) -> Value:
    """A vector on the left is a row, and on the right a column."""
    require(left.dtype is right.dtype and left.dtype is not DType.BOOL)
    leave_to_library(b, left.dtype, ix.product(b.out.shape) * left.shape[-1])
    left = left.reshape((1,) * (3 - left.rank) + left.shape)
    right = right.reshape((1, *right.shape, 1)[:3] if right.rank < 3 else right.shape)
    return contract(b, left, right).reshape(b.out.shape)


@RULES(aten.mm.default, aten.bmm.default, aten.mv, aten.dot, aten.vdot)
def product(b: Builder, left: Value, right: Value) -> Value:
    result = _product(b, left, right)
    return result if result.dtype is b.out.dtype else b.stage(result.to(b.out.dtype))


@RULES(aten.addmm.default, aten.baddbmm.default, aten.addmv)
def add_product(b: Builder, bias: Value, left: Value, right: Value, beta: Any, alpha: Any) -> Value:
    def scaled(x: Value, factor: Any) -> Value:
        return x if factor == 1 else lazy(lambda v: v * b.number(factor, x.dtype), x)

    require(bias.dtype is left.dtype)
    result = scaled(_product(b, left, right), alpha)
    if beta != 0:  # With no weight, not even a NaN in the bias counts.
        result = lazy(Expr.__add__, result, scaled(bias.to(result.dtype), beta))
    return b.stage(result.to(b.out.dtype))


@RULES(aten._grouped_mm.default)
def grouped_product(b: Builder, left: Value, right: Value, ends: Value | None, *rest: Any) -> Value:
    bias, _ = rest
    require(bias is None and left.dtype is right.dtype is b.out.dtype)
    if ends is None:
        return product(b, left, right)
    cuts_depth, cuts_columns = left.rank == right.rank, left.rank == 3
    if cuts_columns:
        left, right = right.permute([1, 0]), left.permute([0, 2, 1])
    (rows, depth), columns, (groups,) = left.shape, right.shape[-1], ends.shape
    require(depth == right.shape[-2])
    leave_to_library(b, left.dtype, rows * depth * columns)
    require(GroupedMatmul in b.machine.microkernels)
    shape = groups if cuts_depth else 1, rows, columns
    _, i, j, k, group = ix.axes((*shape, depth, groups))
    factors = left.widened.at(i, k), right.widened.at(*(group, k, j)[-right.rank :])
    fields = depth, *factors, groups, ends.at(group), cuts_depth
    result = Value.of(b.add(stages.GroupedContract, shape, left.dtype.compute, *fields))
    return (
        result.permute([0, 2, 1] if cuts_columns else range(3)).reshape(b.out.shape).to(left.dtype)
    )
