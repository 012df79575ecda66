"""Sliding windows over the trailing dimensions: what convolution and pooling share."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torchweft.ir import expr as ex
from torchweft.ir import index as ix
from torchweft.ir.index import Index, Shape
from torchweft.lowering.builder import Builder, Declined, write
from torchweft.lowering.values import Value, filled
from torchweft.lowering.views import placed


def per_dim(setting: int | Sequence[int], rank: int) -> list[int]:
    """One number may stand for every dimension."""
    numbers = [setting] if isinstance(setting, int) else list(setting)
    if not all(isinstance(number, int) for number in numbers):
        raise Declined
    return numbers * rank if len(numbers) == 1 else numbers


@dataclass(frozen=True)
class Windows:
    """Windows of `taps` over `extents`, one at each of `places`.

    Values are (batch, *extents, channel), and as windows (batch, *places, *taps, channel).
    """

    extents: Shape
    places: Shape
    taps: Shape
    strides: Sequence[int]
    padding: Sequence[ix.Size]
    dilation: Sequence[int]

    @property
    def rank(self) -> int:
        return len(self.taps)

    def covered(self, at: Sequence[Index]) -> list[Index]:
        """Where a tap of a window lies, given the coordinates of both. It may be in the padding."""
        places, taps = at[: self.rank], at[self.rank :]
        settings = zip(places, taps, self.strides, self.dilation, self.padding, strict=True)
        return [place * stride + tap * gap - pad for place, tap, stride, gap, pad in settings]

    def is_inside(self, at: Sequence[Index]) -> ex.Expr:
        tests = list(map(ex.within, self.covered(at), self.extents))
        return functools.reduce(ex.Expr.__and__, tests)

    def gather(self, x: Value, fill: float) -> Value:
        def element(batch: Index, *at: Index) -> ex.Expr:
            value = x.at(batch, *map(ix.masked, self.covered(at[:-1]), self.extents), at[-1])
            return ex.select(self.is_inside(at[:-1]), value, fill)

        return Value((x.shape[0], *self.places, *self.taps, x.shape[-1]), x.dtype, element)

    def gather_padded(self, x: Value, store: Callable[[Value], Value]) -> Value:
        """Like `gather` with zeros, from a padded copy that no load needs a mask for."""
        last = self.covered([extent - 1 for extent in self.places + self.taps])
        room = (
            x.shape[0],
            *(end + 1 + pad for end, pad in zip(last, self.padding, strict=True)),
            x.shape[-1],
        )
        padded = store(placed(x, room, (0, *self.padding, 0), filled(room, ex.const(0, x.dtype))))
        return padded.view(
            (x.shape[0], *self.places, *self.taps, x.shape[-1]),
            lambda n, *at: (n, *self._with_padding(self.covered(at[:-1])), at[-1]),
        )

    def _with_padding(self, at: Sequence[Index]) -> list[Index]:
        return [index + pad for index, pad in zip(at, self.padding, strict=True)]

    def scatter(self, b: Builder, windows: Value) -> Value:
        """The sum of all that the windows hold for each element."""
        last = self.covered([extent - 1 for extent in self.places + self.taps])
        # Room for the padding, and for a last window that passes even that.
        room = [
            pad + extent + b.sizes.at_least_zero(end + 1 - extent)
            for pad, extent, end in zip(self.padding, self.extents, last, strict=True)
        ]
        batch, channels, padded = windows.shape[0], windows.shape[-1], self._with_padding
        zeros = filled((batch, *room, channels), ex.const(0, windows.dtype))
        added = write(windows, lambda n, *at: (n, *padded(self.covered(at[:-1])), at[-1]), True)
        total = b.update(zeros, added)
        return total.view(
            (batch, *self.extents, channels), lambda n, *at: (n, *padded(at[:-1]), at[-1])
        )


def channels_last(x: Value) -> Value:
    return x.permute([0, *range(2, x.rank), 1])


def channels_first(x: Value) -> Value:
    return x.permute([0, x.rank - 1, *range(1, x.rank - 1)])
