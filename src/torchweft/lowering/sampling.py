"""Linear interpolation: each result mixes the two nearest elements along every dimension."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from torchweft.core.devices import HOST
from torchweft.ir import expr as ex
from torchweft.ir import index as ix
from torchweft.ir.dtypes import DType
from torchweft.ir.expr import Expr
from torchweft.ir.index import Index, Size
from torchweft.lowering.builder import BetterInPyTorch, Builder, Rules, require, write
from torchweft.lowering.pointwise import maximum, minimum
from torchweft.lowering.values import Value, filled, lazy, replaced
from torchweft.lowering.views import narrow
from torchweft.lowering.windows import channels_first, channels_last

aten = torch.ops.aten
RULES = Rules()
_BILINEAR, _ZEROS, _BORDER = 0, 0, 1
# With fewer, most lanes are idle, and PyTorch's kernel is faster.
_FEWEST_CHANNELS = 8
Tap = tuple[Callable[..., Sequence[Index]], Value]
"""For each result, the coordinates of an element that it reads, and that element's weight."""


def _place(position: Expr, extent: Size) -> Index:
    return ex.Indirect(position.to(DType.I64), extent, False, None).index


def _resizing_taps(
    b: Builder, dim: int, old: Size, new: Size, aligns: bool, scale: Any
) -> list[Tap]:
    """Eager's formula, rounding included. Only on a CPU does it ignore a scale that is idle."""
    require(b.out.dtype.is_float and (scale is None or b.device == HOST))
    require(scale is None or (isinstance(scale, int | float) and scale > 0))
    dtype, shape = b.out.dtype.compute, (new, *[1] * (len(b.out.shape) - 1 - dim))
    before, after = b.number(old, dtype), b.number(new, dtype)

    def source(at: Index, *_: Index) -> Expr:
        target = ex.position(at).to(dtype)
        if aligns:
            return (before - 1) / maximum(after - 1, 1) * target
        step = b.number(1 / scale, dtype) if scale else before / after
        exact = maximum(ex.apply("fma", step, target + 0.5, -0.5), 0)
        return ex.select(before.eq(after), target, exact)

    exact = b.map(shape, source)
    low = lazy(lambda at: minimum(ex.apply("floor", at), before - 1), exact)
    high = lazy(lambda at: ex.select(before.eq(after), at, minimum(at + 1, before - 1)), low)
    share = lazy(lambda at, start: minimum(at - start, 1), exact, low)

    def tap(position: Value, weight: Value) -> Tap:
        places = b.stored(position.to(DType.I64).reshape([new]))
        return lambda *at: replaced(at, dim, _place(places.at(at[dim]), old)), b.stored(weight)

    return [tap(low, lazy(lambda part: 1 - part, share)), tap(high, share)]


_RESIZERS = ("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d")


@RULES(*(getattr(aten, name).default for name in _RESIZERS))
def resize(b: Builder, x: Value, _: Any, aligns: bool, *scales: Any) -> Value:
    """One dimension at a time, the fastest first, while the tensor is likely still small."""
    x = x.widened
    for dim in reversed(range(2, x.rank)):
        shape = replaced(x.shape, dim, b.out.shape[dim])
        taps = _resizing_taps(b, dim, x.shape[dim], shape[dim], aligns, scales[dim - 2])
        terms = (lazy(Expr.__mul__, x.view(shape, source), weight) for source, weight in taps)
        x = b.each(Expr.__add__, *terms)
    return x.to(b.out.dtype)


@RULES(*(getattr(aten, f"{name}_backward").default for name in _RESIZERS))
def resize_backward(b: Builder, grad: Value, _: Any, __: Any, aligns: bool, *scales: Any) -> Value:
    grad = grad.widened
    for dim in range(2, grad.rank):
        taps = _resizing_taps(b, dim, b.out.shape[dim], grad.shape[dim], aligns, scales[dim - 2])
        shares = [write(lazy(Expr.__mul__, grad, weight), source, True) for source, weight in taps]
        shape = replaced(grad.shape, dim, b.out.shape[dim])
        grad = b.update(filled(shape, ex.const(0, grad.dtype)), *shares)
    return grad.to(b.out.dtype)


class _Axis(NamedTuple):
    """Where the points of a grid lie along one dimension of an image, in pixels."""

    start: Value
    share: Value
    """Of the way to the next pixel."""
    slope: Value
    """How fast it moves with the grid."""


def _axis(point: Value, extent: Expr, is_clamped: bool, aligns: bool) -> _Axis:
    slope = (extent - 1 if aligns else extent) * 0.5
    pixel = lazy(lambda p: (p + 1) * slope - (0 if aligns else 0.5), point)
    slopes = filled(point.shape, slope)
    if is_clamped:
        slopes = lazy(lambda p: ex.select((p > 0) & (p < extent - 1), slope, 0), pixel)
        pixel = lazy(lambda p: minimum(ex.select(p > 0, p, 0), extent - 1), pixel)
    start = lazy(lambda p: ex.apply("floor", p), pixel)
    return _Axis(start, lazy(Expr.__sub__, pixel, start), slopes)


def _where_inside(pixels: Value, x: Value) -> Value:
    return lazy(lambda pixel, value: ex.select(pixel >= 0, value, 0), pixels, x)


class _Corner(NamedTuple):
    """One of the four pixels round each point of a grid."""

    pixels: Value
    """Its number in the image, or -1 outside."""
    source: Callable[..., Sequence[Index]]
    values: Value
    weight: Value


def _corners(
    b: Builder, x: Value, grid: Value, *settings: Any
) -> tuple[list[_Axis], list[_Corner]]:
    """Values are channels last, so that one index serves a whole vector."""
    (mode, edge, aligns), (batch, channels, height, width) = settings, x.shape
    require(mode == _BILINEAR and edge in (_ZEROS, _BORDER))
    require(x.dtype is grid.dtype and x.dtype.is_float)
    if ix.hint(channels) < _FEWEST_CHANNELS and not b.machine.is_accelerator:
        raise BetterInPyTorch
    image = b.stored(channels_last(x.widened)).reshape((batch, height * width, channels))
    extents = [b.number(extent, image.dtype) for extent in (width, height)]
    across, down = (
        _axis(narrow(grid.widened, 3, n, 1), extents[n], edge == _BORDER, aligns) for n in (0, 1)
    )

    def corner(right: int, below: int) -> _Corner:
        def number(left: Expr, top: Expr) -> Expr:
            i, j = top + below, left + right
            is_inside = (j >= 0) & (j < extents[0]) & (i >= 0) & (i < extents[1])
            i, j = (ex.select(is_inside, at, 0).to(DType.I64) for at in (i, j))
            return ex.select(is_inside, i * ex.position(width) + j, -1)

        def source(*at: Index) -> tuple[Index, ...]:
            return at[0], _place(pixels.at(*at[:3], 0), height * width), at[3]

        def area(u: Expr, v: Expr) -> Expr:
            return (u if right else 1 - u) * (v if below else 1 - v)

        pixels = b.stored(lazy(number, across.start, down.start))
        values = _where_inside(pixels, image.view((*grid.shape[:3], channels), source))
        return _Corner(pixels, source, values, b.stored(lazy(area, across.share, down.share)))

    return [across, down], [corner(right, below) for below in (0, 1) for right in (0, 1)]


@RULES(aten.grid_sampler_2d.default)
def sample(b: Builder, x: Value, grid: Value, *settings: Any) -> Value:
    terms = (lazy(Expr.__mul__, c.values, c.weight) for c in _corners(b, x, grid, *settings)[1])
    return channels_first(b.stored(lazy(lambda p, q, r, s: (p + q + r + s).to(x.dtype), *terms)))


@RULES(aten.grid_sampler_2d_backward.default)
def sample_backward(b: Builder, grad: Value, x: Value, grid: Value, *settings: Any) -> Any:
    (across, down), corners = _corners(b, x, grid, *settings[:3])
    grad, (batch, channels, height, width) = b.stored(channels_last(grad.widened)), x.shape
    shares = (
        write(_where_inside(c.pixels, lazy(Expr.__mul__, grad, c.weight)), c.source, True)
        for c in corners
    )
    image = b.update(filled((batch, height * width, channels), ex.const(0, grad.dtype)), *shares)

    def pull(axis: _Axis, other: _Axis, order: Sequence[int]) -> Value:
        def rise(g: Expr, share: Expr, p: Expr, q: Expr, r: Expr, s: Expr) -> Expr:
            return g * ((q - p) * (1 - share) + (s - r) * share)

        rises = lazy(rise, grad, other.share, *(corners[n].values for n in order))
        return lazy(Expr.__mul__, b.reduce("add", rises, [3]), axis.slope)

    pulls = pull(across, down, (0, 1, 2, 3)), pull(down, across, (0, 2, 1, 3))
    writes = (write(x, lambda *at, n=n: (*at[:3], n)) for n, x in enumerate(pulls))
    return (
        channels_first(image.reshape((batch, height, width, channels))).to(x.dtype),
        b.update(grid.widened, *writes, covered=True).to(x.dtype),
    )
