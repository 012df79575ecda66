"""Convolutions with too few channels in a group to fill a product's vectors, depthwise included.

A step works on a run of neighbouring windows, which share most of their loads. A vector holds the
same channel of several groups, or else several out channels of one group. Values are channels last,
as in `convolution.py`.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Iterable, Sequence
from typing import Any

from torchweft.ir import expr as ex
from torchweft.ir import index as ix
from torchweft.ir.expr import Expr
from torchweft.ir.index import Index, Shape, Size
from torchweft.lowering.builder import Builder
from torchweft.lowering.values import Value
from torchweft.lowering.windows import Windows

_WIDEST_GROUP = 16
_MOST_SUMS, _LONGEST_RUN, _MOST_UNROLLED_TAPS = 16, 8, 11
# A weight's gradient has one partial result for about this many windows, or for each image.
_WINDOWS_PER_PARTIAL = 256
# Less work would not repay compiling it in the place of a product.
_FEWEST_MULTIPLY_ADDS = 1 << 24


def narrow_groups(
    b: Builder, windows: Windows, batch: Size, groups: int, weight: Shape
) -> NarrowGroups | None:
    outer, inner, lanes = ix.exact_quotient(weight[0], groups), weight[-1], b.machine.lanes
    if not isinstance(outer, int):
        return None
    if groups > 1 and max(outer, ix.hint(inner)) <= _WIDEST_GROUP and min(groups, lanes) >= outer:
        return NarrowGroups(b, windows, groups, outer, inner, is_across_groups=True)
    plan = NarrowGroups(b, windows, groups, outer, inner, is_across_groups=False)
    work = ix.hint(batch * ix.product(windows.places) * ix.product(weight))
    shares_loads = plan.run >= 4 and plan.taps > windows.strides[-1] * windows.dilation[-1]
    is_narrow = 2 * outer <= b.machine.product_columns
    return plan if is_narrow and shares_loads and work >= _FEWEST_MULTIPLY_ADDS else None


def _divisor(size: Size, most: int) -> int:
    return next((n for n in range(most, 1, -1) if ix.exact_quotient(size, n) is not None), 1)


def _dot(pairs: Iterable[tuple[Expr, Expr]]) -> Expr:
    (left, right), *rest = pairs
    return functools.reduce(lambda total, pair: ex.apply("fma", *pair, total), rest, left * right)


def _spread(counters: Sequence[Index], count: int) -> list[tuple[Index, ...]]:
    """The coordinates that one step covers, where the last counter steps by `count`."""
    return [(*counters[:-1], counters[-1] * count + n) for n in range(count)]


class NarrowGroups:
    """Each group has `outer` channels in the result and `inner` in the input."""

    def __init__(
        self,
        b: Builder,
        windows: Windows,
        groups: int,
        outer: int,
        inner: Size,
        is_across_groups: bool,
    ) -> None:
        self._b, self._windows, self._groups = b, windows, groups
        self._outer, self._inner, self.is_across_groups = outer, inner, is_across_groups
        # One step has these many out channels, in channels, and windows and taps along a row.
        self._outs = _divisor(outer, 4) if is_across_groups else 1
        self._ins = 1 if is_across_groups else _divisor(inner, 2)
        self.run = _divisor(windows.places[-1], min(_MOST_SUMS // self._outs, _LONGEST_RUN))
        self.taps = _divisor(windows.taps[-1], _MOST_UNROLLED_TAPS)
        self._runs = *windows.places[:-1], ix.floordiv(windows.places[-1], self.run)
        tap_runs = *windows.taps[:-1], ix.floordiv(windows.taps[-1], self.taps)
        self._terms = *tap_runs, ix.floordiv(inner, self._ins)
        self._channels = self._vector_last(groups, outer // self._outs)

    def _vector_last(self, group: Any, channel: Any) -> tuple[Any, Any]:
        return (channel, group) if self.is_across_groups else (group, channel)

    def _laid_out(self, x: Value) -> Value:
        """From (..., group, channel) to the order of the loops, or back."""
        return x.permute([*range(x.rank - 2), *self._vector_last(-2, -1)])

    def _by_group(self, x: Value) -> Value:
        """An image as (..., group, channel), stored in the order of the loops."""
        split = x.reshape((*x.shape[:-1], self._groups, ix.floordiv(x.shape[-1], self._groups)))
        return self._laid_out(self._b.stored(self._laid_out(split), may_alias=True))

    def _windows_of(self, x: Value) -> Value:
        image = self._by_group(x)
        windows = self._windows.gather(image.reshape(x.shape), 0)
        return windows.reshape((*windows.shape[:-1], *image.shape[-2:]))

    def _filters(self, weight: Value) -> Value:
        """(*taps, in channel, group, out channel)."""
        split = weight.reshape((self._groups, self._outer, *weight.shape[1:]))
        moved = self._laid_out(split.permute([*range(2, split.rank), 0, 1]))
        return self._laid_out(self._b.stored(moved))

    def _terms_of(self, counters: Sequence[Index]) -> list[tuple[Any, Any]]:
        """The in channel and the tap of each term of a step."""
        ins = (inner for (inner,) in _spread(counters[-1:], self._ins))
        return [*itertools.product(ins, _spread(counters[:-1], self.taps))]

    def forward(self, x: Value, weight: Value, is_flipped: bool) -> Value:
        windows, filters, rank = self._windows_of(x), self._filters(weight), self._windows.rank
        extents = x.shape[0], *self._runs, *self._channels, *self._terms
        image, *at = ix.axes(extents)
        group, block = self._vector_last(*at[rank : rank + 2])
        elements = {
            (image, *place, group * self._outer + out): _dot(
                (windows.at(image, *place, *tap, group, inner), filters.at(*tap, inner, group, out))
                for inner, tap in self._terms_of(at[rank + 2 :])
            )
            for (out,) in _spread([block], self._outs)
            for place in _spread(at[:rank], self.run)
        }
        shape = x.shape[0], *self._windows.places, weight.shape[0]
        return self._b.unrolled(shape, extents, elements, folded=rank + 1)

    def weight_gradient(self, grad: Value, x: Value) -> Value:
        windows, rank = self._windows_of(x), self._windows.rank
        grads = self._by_group(grad)
        images = _divisor(x.shape[0], _WINDOWS_PER_PARTIAL // ix.hint(ix.product(grad.shape[1:-1])))
        partials = ix.floordiv(x.shape[0], images)
        extents = partials, *self._terms, *self._channels, images, *self._runs
        partial, *at = ix.axes(extents)
        group, block = self._vector_last(*at[rank + 1 : rank + 3])
        image = partial * images + at[rank + 3]
        elements = {
            (partial, *tap, inner, *self._vector_last(group, out)): _dot(
                (windows.at(image, *place, *tap, group, inner), grads.at(image, *place, group, out))
                for place in _spread(at[rank + 4 :], self.run)
            )
            for (out,) in _spread([block], self._outs)
            for inner, tap in self._terms_of(at[: rank + 1])
        }
        shape = *self._windows.taps, self._inner, *self._vector_last(self._groups, self._outer)
        each = self._b.unrolled((partials, *shape), extents, elements, folded=rank + 1)
        total = self._laid_out(self._b.reduce("add", each, [0]).reshape(shape))
        return total.permute([-2, -1, *range(rank + 1)]).reshape((grad.shape[-1], *shape[:-2]))

    def input_gradient(self, grad: Value, weight: Value) -> Value:
        """With strides, across groups. A step has one pixel of each phase, with the taps on it."""
        old, filters = self._windows, self._filters(weight)
        grads = self._by_group(grad)
        cells = [ix.floordiv(n + s - 1, s) for n, s in zip(old.extents, old.strides, strict=True)]
        extents = grad.shape[0], *cells, self._inner, self._groups, self._outer
        image, *cell, inner, group, out = ix.axes(extents)
        corner, channel = [*map(operator.mul, cell, old.strides)], group * self._inner + inner
        phases = itertools.product(*map(range, old.strides))
        totals = dict.fromkeys(phases, ex.const(0, grad.dtype))
        for tap in itertools.product(*(range(ix.hint(n)) for n in old.taps)):
            covered: Any = old.covered([0] * old.rank + [*tap])
            shifts, phase = zip(*map(divmod, covered, old.strides), strict=True)
            place = [*map(operator.sub, cell, shifts)]
            is_inside = functools.reduce(Expr.__and__, map(ex.within, place, old.places))
            share = grads.at(image, *map(ix.masked, place, old.places), group, out)
            factors = ex.select(is_inside, share, 0), filters.at(*tap, inner, group, out)
            totals[phase] = ex.apply("fma", *factors, totals[phase])
        elements = {(image, *map(operator.add, corner, n), channel): x for n, x in totals.items()}
        shape = grad.shape[0], *map(operator.mul, cells, old.strides), self._groups * self._inner
        total = self._b.unrolled(shape, extents, elements, folded=1)
        return total.view((shape[0], *old.extents, shape[-1]), lambda *at: at)
