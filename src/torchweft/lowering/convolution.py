"""Convolution as a matrix product with the windows of its input, channels last.

The windows are only a view of the padded input, which the product reads in place.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from torchweft.ir import index as ix
from torchweft.ir.dtypes import DType
from torchweft.ir.expr import Expr
from torchweft.ir.index import Shape, Size
from torchweft.ir.stages import Read
from torchweft.lowering.builder import Builder, Declined, Rules
from torchweft.lowering.matmul import contract, leave_to_library
from torchweft.lowering.narrow_groups import NarrowGroups, narrow_groups
from torchweft.lowering.values import Value, lazy
from torchweft.lowering.windows import Windows, channels_first, channels_last, per_dim
from torchweft.lowering.winograd import Winograd, winograd

aten = torch.ops.aten
RULES = Rules()

# Only a left operand is read in place, which leaves a weight's gradient transposed. With fewer
# windows than this for each filter, copying the windows costs less than transposing it back.
_WINDOWS_PER_FILTER = 16
# Of the taps, times the phases of the strides.
_MOST_UNROLLED = 256
# The reverse of a convolution that shrinks its input further would mostly multiply padding.
_MOST_SHRINKING = 3
# With its smallest tiles.
_WINOGRAD_SHORTCUT = 2.25


def _by_group(x: Value, groups: int) -> Value:
    """Splits the last dimension into groups, and puts the groups first."""
    width = ix.exact_quotient(x.shape[-1], groups)
    if width is None:
        raise Declined
    return x.reshape((*x.shape[:-1], groups, width)).permute(
        [x.rank - 1, *range(x.rank - 1), x.rank]
    )


def _ungrouped(x: Value, shape: Shape) -> Value:
    return x.permute([*range(1, x.rank - 1), 0, x.rank - 1]).reshape(shape)


def _matrices(x: Value, rows: Size) -> Value:
    return x.reshape((x.shape[0], rows, ix.floordiv(ix.product(x.shape[1:]), rows)))


class _Convolution:
    """Values are channels last; the weight is (out channel, *taps, in channel of the group)."""

    def __init__(self, b: Builder, windows: Windows, groups: int, batch: Size) -> None:
        self._b, self._windows, self._groups = b, windows, groups
        self._outer = (batch, *windows.places)
        self._rows = ix.product(self._outer)

    def _patches(self, x: Value) -> Value:
        """(group, window, tap and channel)."""
        windows = self._windows.gather_padded(x, self._as_a_read)
        return _matrices(_by_group(windows, self._groups), self._rows)

    def _as_a_read(self, x: Value) -> Value:
        return x if isinstance(x.at(*ix.axes(x.shape)), Read) else self._b.stage(x)

    def _filters(self, weight: Value) -> Value:
        """(group, out channel, tap and channel)."""
        width = ix.floordiv(weight.shape[0], self._groups)
        return weight.reshape((self._groups, width, ix.product(weight.shape[1:])))

    def _special(self, weight: Shape) -> NarrowGroups | Winograd | None:
        """A faster way than the product with the windows, if there is one."""
        settings = self._b, self._windows, self._outer[0]
        fast = winograd(*settings, weight) if self._groups == 1 else None
        return fast or narrow_groups(*settings, self._groups, weight)

    def consider_library(self, weight: Shape, dtype: DType) -> None:
        """`weight` is channels first. Narrow groups would leave a library's units idle too."""
        work = self._rows * ix.product(weight)
        if self._b.machine.leaves_product_to_library(dtype, ix.hint(work)):
            special = self._special((weight[0], *weight[2:], weight[1]))
            if not isinstance(special, NarrowGroups):
                leave_to_library(self._b, dtype, work, _WINOGRAD_SHORTCUT if special else 1)

    def forward(self, x: Value, weight: Value, is_flipped: bool = False) -> Value:
        b, shape = self._b, (*self._outer, weight.shape[0])
        if special := self._special(weight.shape):
            return special.forward(x, weight, is_flipped)
        return _ungrouped(
            contract(b, self._patches(x), self._filters(weight).permute([0, 2, 1])), shape
        )

    def input_gradient(self, grad: Value, weight: Value) -> Value:
        b, windows, groups = self._b, self._windows, self._groups
        before, after = (ix.hint(ix.product(x)) for x in (windows.extents, windows.places))
        if set(windows.strides) == {1} and before <= _MOST_SHRINKING * after:
            return self._reversed(grad.shape[0]).forward(grad, self._flipped(weight), True)
        special, taps = self._special(weight.shape), ix.product(windows.taps)
        is_short = isinstance(taps, int) and taps * math.prod(windows.strides) <= _MOST_UNROLLED
        if is_short and isinstance(special, NarrowGroups) and special.is_across_groups:
            return special.input_gradient(grad, weight)
        shares = contract(b, _matrices(_by_group(grad, groups), self._rows), self._filters(weight))
        shape = (*self._outer, *windows.taps, weight.shape[-1])
        return windows.scatter(
            b, _ungrouped(shares.reshape((groups, *shape)), (*shape[:-1], groups * shape[-1]))
        )

    def _reversed(self, batch: Size) -> _Convolution:
        """With strides of one, the input's gradient is a convolution too."""
        old = self._windows
        padding = [
            (n - 1) * gap - pad
            for n, gap, pad in zip(old.taps, old.dilation, old.padding, strict=True)
        ]
        windows = replace(old, extents=old.places, places=old.extents, padding=padding)
        return _Convolution(self._b, windows, self._groups, batch)

    def _flipped(self, weight: Value) -> Value:
        taps, inner = self._windows.taps, weight.shape[-1]
        width = ix.floordiv(weight.shape[0], self._groups)

        def source(channel: ix.Index, *at: ix.Index) -> Sequence[ix.Index]:
            group, within = ix.unravel(channel, (self._groups, inner))
            return (
                group * width + at[-1],
                *(n - 1 - i for n, i in zip(taps, at, strict=False)),
                within,
            )

        return weight.view((self._groups * inner, *taps, width), source)

    def weight_gradient(self, grad: Value, x: Value, shape: Shape) -> Value:
        if special := self._special(shape):
            return special.weight_gradient(grad, x)
        grad, patches = _matrices(_by_group(grad, self._groups), self._rows), self._patches(x)
        if ix.hint(self._rows) < _WINDOWS_PER_FILTER * ix.hint(grad.shape[-1]):
            return contract(self._b, grad.permute([0, 2, 1]), patches).reshape(shape)
        return contract(self._b, patches.permute([0, 2, 1]), grad).permute([0, 2, 1]).reshape(shape)


def _prepare(b: Builder, large: Shape, small: Shape, weight: Value, *settings: Any) -> _Convolution:
    """`large` is the shape that the windows slide over, and `small` has one place for each."""
    *geometry, groups = settings
    if not weight.dtype.is_float or not isinstance(groups, int) or len(large) != weight.rank:
        raise Declined
    numbers = (per_dim(setting, weight.rank - 2) for setting in geometry)
    windows = Windows(large[2:], small[2:], weight.shape[2:], *numbers)
    conv = _Convolution(b, windows, groups, large[0])
    conv.consider_library(weight.shape, weight.dtype)
    return conv


@RULES(aten.convolution)
def convolution(b: Builder, x: Value, weight: Value, bias: Value | None, *rest: Any) -> Value:
    *geometry, is_transposed, _, groups = rest
    shapes = (b.out.shape, x.shape) if is_transposed else (x.shape, b.out.shape)
    conv = _prepare(b, *shapes, weight, *geometry, groups)
    apply = conv.input_gradient if is_transposed else conv.forward
    y = apply(channels_last(x.widened), channels_last(weight.widened))
    if bias or y.dtype is not b.out.dtype:
        y = b.stage((lazy(Expr.__add__, y, bias.widened) if bias else y).to(b.out.dtype))
    return channels_first(y)


@RULES(aten.convolution_backward)
def convolution_backward(
    b: Builder, grad: Value, x: Value, weight: Value, _: Any, *rest: Any
) -> Any:
    *geometry, is_transposed, _, groups, _ = rest
    large, small = (grad, x) if is_transposed else (x, grad)
    conv, dtype = _prepare(b, large.shape, small.shape, weight, *geometry, groups), grad.dtype
    grad, weight, large, small = (channels_last(v.widened) for v in (grad, weight, large, small))
    to_input = conv.forward if is_transposed else conv.input_gradient
    return (
        channels_first(to_input(grad, weight)).to(dtype),
        channels_first(conv.weight_gradient(small, large, weight.shape)).to(dtype),
        b.reduce("add", grad, range(grad.rank - 1)).reshape(grad.shape[-1:]).to(dtype),
    )
