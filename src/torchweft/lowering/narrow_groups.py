"""Depthwise convolutions, and others whose groups are too narrow to fill a product's vectors.

A vector holds the same channel of several groups. A step works on a run of neighbouring windows,
which share most of their loads. Values are channels last, as in `convolution.py`.
"""

from __future__ import annotations

import functools
import itertools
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


def narrow_groups(b: Builder, windows: Windows, groups: int, weight: Shape) -> NarrowGroups | None:
    outer, lanes = ix.exact_quotient(weight[0], groups), b.machine.lanes
    if not isinstance(outer, int) or max(outer, ix.hint(weight[-1])) > _WIDEST_GROUP:
        return None
    is_fuller = 2 * min(groups, lanes) > outer  # A product needs a few vectors of columns.
    return NarrowGroups(b, windows, groups, outer, weight[-1]) if is_fuller else None


def _divisor(size: Size, most: int) -> int:
    return next((n for n in range(most, 1, -1) if ix.exact_quotient(size, n) is not None), 1)


def _dot(pairs: Iterable[tuple[Expr, Expr]]) -> Expr:
    (left, right), *rest = pairs
    return functools.reduce(lambda total, pair: ex.apply("fma", *pair, total), rest, left * right)


class NarrowGroups:
    """Each group has `outer` channels in the result and `inner` in the input."""

    def __init__(self, b: Builder, windows: Windows, groups: int, outer: int, inner: Size) -> None:
        self._b, self._windows, self._groups = b, windows, groups
        self._outer, self._inner = outer, inner
        # One step has these many out channels, windows and taps, the last two along a row.
        self._channels = _divisor(outer, 4)
        self._run = _divisor(windows.places[-1], min(_MOST_SUMS // self._channels, _LONGEST_RUN))
        self._taps = _divisor(windows.taps[-1], _MOST_UNROLLED_TAPS)
        self._runs = (*windows.places[:-1], ix.floordiv(windows.places[-1], self._run))
        self._tap_runs = (*windows.taps[:-1], ix.floordiv(windows.taps[-1], self._taps))

    def _groups_last(self, x: Value) -> Value:
        """The channels of a pixel, in the order of their place in a group and then of the group."""
        width = ix.floordiv(x.shape[-1], self._groups)
        split = x.reshape((*x.shape[:-1], self._groups, width))
        return split.permute([*range(x.rank - 1), x.rank, x.rank - 1]).reshape(x.shape)

    def _filters(self, weight: Value) -> Value:
        """(*taps, in channel, out channel, group)."""
        split = weight.reshape((self._groups, self._outer, *weight.shape[1:]))
        return self._b.stored(split.permute([*range(2, split.rank), 1, 0]))

    def _windows_of(self, x: Value) -> Value:
        windows = self._windows.gather_padded(self._groups_last(x), self._b.stored)
        return windows.reshape((*windows.shape[:-1], self._inner, self._groups))

    def _gradients(self, grad: Value) -> Value:
        store = self._b.as_a_read if self._outer == 1 else self._b.stored
        return store(self._groups_last(grad)).reshape((*grad.shape[:-1], self._outer, self._groups))

    def _in_step(
        self, places: Sequence[Index], taps: Sequence[Index], block: Index
    ) -> list[list[Any]]:
        """The coordinates of a step's windows, taps and out channels, given its counters."""
        each = (places, self._run), (taps, self._taps), ((block,), self._channels)
        return [[(*at[:-1], at[-1] * count + n) for n in range(count)] for at, count in each]

    def forward(self, x: Value, weight: Value, is_flipped: bool) -> Value:
        windows, filters, rank = self._windows_of(x), self._filters(weight), self._windows.rank
        blocks = self._outer // self._channels
        extents = x.shape[0], *self._runs, blocks, self._groups, *self._tap_runs, self._inner
        image, *at, inner = ix.axes(extents)
        block, group = at[rank : rank + 2]
        places, taps, channels = self._in_step(at[:rank], at[rank + 2 :], block)
        elements = {
            (image, *place, group * self._outer + outer): _dot(
                (
                    windows.at(image, *place, *tap, inner, group),
                    filters.at(*tap, inner, outer, group),
                )
                for tap in taps
            )
            for (outer,), place in itertools.product(channels, places)
        }
        shape = x.shape[0], *self._windows.places, weight.shape[0]
        return self._b.unrolled(shape, extents, elements, folded=rank + 1)

    def input_gradient(self, grad: Value, weight: Value) -> Value:
        grads, filters, rank = self._gradients(grad), self._filters(weight), self._windows.rank

        def share(*at: Index) -> Expr:
            inner, group = ix.unravel(at[-1], (self._inner, self._groups))
            return _dot(
                (
                    grads.at(*at[: rank + 1], n, group),
                    filters.at(*at[rank + 1 : -1], inner, n, group),
                )
                for n in range(self._outer)
            )

        shape = *grad.shape[:-1], *self._windows.taps, self._inner * self._groups
        total = self._windows.scatter(self._b, Value(shape, grad.dtype, share))
        if self._inner == 1:
            return total
        extents = *total.shape[:-1], self._inner, self._groups
        *at, inner, group = ix.axes(extents)
        moved = {(*at, group * self._inner + inner): total.at(*at, inner * self._groups + group)}
        return self._b.unrolled(total.shape, extents, moved)

    def weight_gradient(self, grad: Value, x: Value) -> Value:
        windows, grads, rank = self._windows_of(x), self._gradients(grad), self._windows.rank
        images = _divisor(x.shape[0], _WINDOWS_PER_PARTIAL // ix.hint(ix.product(grad.shape[1:-1])))
        partials, blocks = ix.floordiv(x.shape[0], images), self._outer // self._channels
        extents = partials, *self._tap_runs, self._inner, blocks, self._groups, images, *self._runs
        partial, *at = ix.axes(extents)
        inner, block, group, image = at[rank : rank + 4]
        places, taps, channels = self._in_step(at[rank + 4 :], at[:rank], block)
        image += partial * images
        elements = {
            (partial, outer, *tap, inner, group): _dot(
                (
                    windows.at(image, *place, *tap, inner, group),
                    grads.at(image, *place, outer, group),
                )
                for place in places
            )
            for (outer,), tap in itertools.product(channels, taps)
        }
        shape = self._outer, *self._windows.taps, self._inner, self._groups
        each = self._b.unrolled((partials, *shape), extents, elements, folded=rank + 1)
        total = self._b.reduce("add", each, [0]).reshape(shape).permute([-1, *range(rank + 2)])
        return total.reshape((self._groups * self._outer, *shape[1:-1]))
