"""Average and max pooling."""

from __future__ import annotations

import functools
import math
from dataclasses import replace
from typing import Any

import torch

from torchweft.ir import expr as ex
from torchweft.ir import index as ix
from torchweft.ir.dtypes import DType
from torchweft.ir.expr import Expr
from torchweft.ir.index import Index, Shape, Size
from torchweft.lowering.builder import Builder, Declined, Rules, write
from torchweft.lowering.values import Value
from torchweft.lowering.views import zeros
from torchweft.lowering.windows import Windows, channels_first, channels_last, per_dim

aten = torch.ops.aten
RULES = Rules()


def _windows(rank: int, x: Shape, y: Shape, taps: Any, strides: Any, *rest: Any) -> Windows:
    settings = (per_dim(setting, rank) for setting in (strides or taps, *rest))
    return Windows(x[-rank:], y[-rank:], tuple(per_dim(taps, rank)), *settings)


def _trimmed(b: Builder, windows: Windows) -> Windows:
    """Without the taps that lie past the end in every window. Some models pool globally so."""

    def used(taps: Size, extent: Size, pad: Size, gap: int) -> Size:
        passes_the_end = gap == 1 and ix.hint(extent + pad) < ix.hint(taps)
        return extent + pad if passes_the_end and b.is_at_most(extent + pad, taps) else taps

    settings = windows.taps, windows.extents, windows.padding, windows.dilation
    return replace(windows, taps=tuple(map(used, *settings)))


def _batched(x: Value, rank: int) -> Value:
    if not x.dtype.is_float:
        raise Declined
    return channels_last(x.widened.reshape((1,) * (rank + 2 - x.rank) + x.shape))


def _pooled(x: Value, windows: Windows, shape: Shape) -> Value:
    return channels_first(x.reshape((x.shape[0], *windows.places, x.shape[-1]))).reshape(shape)


def _tap_dims(rank: int) -> range:
    return range(1 + rank, 1 + 2 * rank)


def _divisors(windows: Windows, dtype: DType, counts_padding: bool, override: int | None) -> Value:
    """For each window. One that passes even the padding never counts that part."""

    def count(*places: Index) -> Expr:
        starts = windows.covered([*places[: windows.rank], *[0] * windows.rank])
        lengths = []
        for start, taps, extent, pad in zip(
            starts, windows.taps, windows.extents, windows.padding, strict=True
        ):
            margin = pad if counts_padding else 0
            if ix.is_within(start + margin, extent + 2 * margin - taps + 1):
                lengths.append(ex.position(taps))
                continue
            stop = ex.apply("min", ex.position(start + taps), ex.position(extent + margin))
            lengths.append(stop - ex.apply("max", ex.position(start), ex.position(-margin)))
        return (
            ex.const(override, dtype)
            if override
            else functools.reduce(Expr.__mul__, lengths).to(dtype)
        )

    return Value((*windows.places, *[1] * (windows.rank + 1)), dtype, count)


def _average(rank: int, b: Builder, x: Value, *settings: Any) -> Value:
    windows, x = _windows(rank, x.shape, b.out.shape, *settings[:3], 1), _batched(x, rank)
    total = b.reduce("add", _trimmed(b, windows).gather(x, 0), _tap_dims(rank))
    divisors, dtype = _divisors(windows, x.dtype, *settings[4:]), b.out.dtype
    return _pooled(b.each(lambda s, n: (s / n).to(dtype), total, divisors), windows, b.out.shape)


def _average_backward(rank: int, b: Builder, grad: Value, x: Value, *settings: Any) -> Value:
    windows, grad = _windows(rank, x.shape, grad.shape, *settings[:3], 1), _batched(grad, rank)
    divisors = _divisors(windows, grad.dtype, *settings[4:]).reshape((*windows.places, 1))
    shares = _covering(windows, b.each(Expr.__truediv__, grad, divisors))
    is_disjoint = ix.product(shares.shape[1 + rank : -1]) == 1
    total = b.stage(shares) if is_disjoint else b.reduce("add", shares, _tap_dims(rank))
    total = total.reshape((grad.shape[0], *windows.extents, grad.shape[-1]))
    return channels_first(total).to(x.dtype).reshape(x.shape)


def _covering(windows: Windows, values: Value) -> Value:
    """For each element, the values of the windows that may hold it, or zero where one does not.

    Those are the nearest few windows, or all of them if there are no more than that.
    """
    rank, settings = windows.rank, (windows.places, windows.taps, windows.strides, windows.padding)
    nearest = [ix.floordiv(n + step - 1, step) for n, step in zip(*settings[1:3], strict=True)]
    counts = [min(pair, key=ix.hint) for pair in zip(windows.places, nearest, strict=True)]

    def element(batch: Index, *at: Index) -> Expr:
        chosen, tests = list[Index](), list[Expr]()
        for dim, (places, taps, stride, pad) in enumerate(zip(*settings, strict=True)):
            position, n = at[dim] + pad, at[rank + dim]
            if counts[dim] == places:
                place, tap = n, position - n * stride
            else:
                place = ix.floordiv(position, stride) - n
                tap = ix.modulo(position, stride) + n * stride
            chosen.append(ix.masked(place, places))
            tests += ex.within(place, places), ex.within(tap, taps)
        holds = functools.reduce(Expr.__and__, tests)
        return ex.select(holds, values.at(batch, *chosen, at[-1]), 0)

    shape = values.shape[0], *windows.extents, *counts, values.shape[-1]
    return Value(shape, values.dtype, element)


def _maximum(rank: int, b: Builder, x: Value, *settings: Any) -> tuple[Value, Value]:
    windows = _trimmed(b, _windows(rank, x.shape, b.out.shape, *settings[:4]))
    seen = windows.gather(_batched(x, rank), -math.inf)
    best = b.reduce("max", seen, _tap_dims(rank))
    area, strides = ix.product(windows.extents), ix.dense_strides(windows.extents)
    dtype = DType.I32 if isinstance(area, int) and area < 2**31 else DType.I64

    def rank_of(*at: Index) -> Expr:
        """Least for eager's choice: the last NaN, or else the first of the greatest."""
        value = seen.at(*at)
        place = ex.position(ix.flat_offset(windows.covered(at[1:-1]), strides)).to(dtype)
        wins = value.eq(best.expand(seen.shape).at(*at)) & windows.is_inside(at[1:-1])
        return ex.select(value.ne(value), ~place, ex.select(wins, place, dtype.limits[1]))

    def place_of(chosen: Expr) -> Expr:
        return ex.select(chosen < 0, ~chosen, chosen).to(DType.I64)

    places = b.reduce("min", Value(seen.shape, dtype, rank_of), _tap_dims(rank), place_of)
    return _pooled(best.to(x.dtype), windows, b.out.shape), _pooled(places, windows, b.out.shape)


def _maximum_backward(rank: int, b: Builder, grad: Value, x: Value, *settings: Any) -> Value:
    area, grad = ix.product(x.shape[-rank:]), _batched(grad, rank)
    places = channels_last(settings[-1].reshape(channels_first(grad).shape))
    result = _batched(x, rank)

    def target(*at: Index) -> tuple[Index, ...]:
        return at[0], ex.Indirect(places.at(*at), area, False, None).index, at[-1]

    flat = zeros(result).reshape((result.shape[0], area, result.shape[-1]))
    total = b.update(flat, write(grad, target, accumulates=True)).reshape(result.shape)
    return channels_first(total).to(x.dtype).reshape(x.shape)


for _rank in (2, 3):
    for _name, _rule in (
        (f"avg_pool{_rank}d", _average),
        (f"avg_pool{_rank}d_backward", _average_backward),
        (f"max_pool{_rank}d_with_indices", _maximum),
        (f"max_pool{_rank}d_with_indices_backward", _maximum_backward),
    ):
        RULES(getattr(aten, _name))(functools.partial(_rule, _rank))
