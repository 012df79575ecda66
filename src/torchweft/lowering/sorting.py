"""Sorting of short rows, such as a router's scores, and histograms.

An element's place is the number of those that go before it, so ties keep their order.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from torchweft.ir import expr as ex
from torchweft.ir.dtypes import DType
from torchweft.ir.expr import Expr
from torchweft.ir.index import Index
from torchweft.lowering.builder import BetterInPyTorch, Builder, Rules, require, write
from torchweft.lowering.pointwise import minimum
from torchweft.lowering.values import Value, filled, lazy, replaced
from torchweft.lowering.views import narrow, zeros

aten = torch.ops.aten
RULES = Rules()

# Comparing all pairs pays for rows this short, or while it takes no longer than a call to PyTorch.
_LONGEST_ROW, _MOST_PAIRS = 32, 1 << 18


def _is_less(a: Expr, b: Expr) -> Expr:
    """NaN is the greatest."""
    return (a < b) | (a.eq(a) & b.ne(b)) if a.dtype.is_float else a < b


@RULES(aten.sort.default)
def sort(b: Builder, given: Value, dim: int, descending: bool) -> tuple[Value, Value]:
    require(given.rank)
    x, dim = given.widened, given.dim(dim)
    length, pairs = x.shape[dim], x.shape[dim] * x.count
    if not (
        (isinstance(pairs, int) and pairs <= _MOST_PAIRS) or b.is_at_most(length, _LONGEST_ROW)
    ):
        raise BetterInPyTorch

    def goes_before(*at: Index) -> Expr:
        own, other = x.at(*at[:-1]), x.at(*replaced(at[:-1], dim, at[-1]))
        first, second = (own, other) if descending else (other, own)
        is_earlier = ex.within(at[dim] - at[-1] - 1, length)
        return ex.select(is_earlier, ~_is_less(second, first), _is_less(first, second)).to(
            DType.I32
        )

    ranks = b.reduce("add", Value((*x.shape, length), DType.I32, goes_before), [x.rank])

    def moved(source: Value) -> Callable[..., tuple[Index, ...]]:
        return lambda *at: replaced(
            at, dim, ex.Indirect(source.at(*at).to(DType.I64), length, False, None).index
        )

    places = Value(x.shape, DType.I64, lambda *at: ex.position(at[dim]))
    order = b.update(
        filled(x.shape, ex.const(0, DType.I64)), write(places, moved(ranks.reshape(x.shape)))
    )
    return given.view(x.shape, moved(order)), order


RULES(aten.sort.stable)(lambda b, x, _, dim, descending: sort(b, x, dim, descending))


@RULES(aten.topk.default)
def topk(b: Builder, x: Value, _: Any, dim: int, largest: bool, __: bool) -> list[Value]:
    results, dim = sort(b, x, dim, largest), x.dim(dim)
    return [b.stage(narrow(result, dim, 0, b.out.shape[dim])) for result in results]


@RULES(aten.histc.default)
def histogram(b: Builder, x: Value, bins: int, least: Any, most: Any) -> Value:
    require(isinstance(least, int | float) and isinstance(most, int | float))
    require(x.dtype in (DType.F32, DType.F64) and -math.inf < least < most < math.inf)
    x, low, high = x.reshape([x.count]), b.number(least, x.dtype), b.number(most, x.dtype)

    def bin_of(at: Index) -> list[Index]:
        place = minimum((x.at(at) - low) * bins / (high - low), bins - 1)
        return [ex.Indirect(place.to(DType.I64), bins, False, None).index]

    counts = lazy(lambda value: ((value >= low) & (value <= high)).to(DType.I64), x)
    return b.update(zeros(b.out).to(DType.I64), write(counts, bin_of, True)).to(x.dtype)
