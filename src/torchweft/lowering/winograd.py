"""Winograd's 3 x 3 convolution with strides of one: tiles are transformed, multiplied and put back.

A tile of 4 x 4 results takes 36 multiplications for each pair of channels, in place of 144. Values
are channels last, as in `convolution.py`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from torchweft.ir import expr as ex
from torchweft.ir import index as ix
from torchweft.ir.expr import Expr
from torchweft.ir.index import Shape, Size
from torchweft.lowering.builder import Builder
from torchweft.lowering.matmul import contract
from torchweft.lowering.values import Value
from torchweft.lowering.windows import Windows

# Where the polynomials are evaluated, besides infinity, by the side of a tile. Those of the larger
# tile are exact in binary, and round a few times less than the usual 1 and 2.
_POINTS = {2: (0, 1, -1), 4: (0, 0.625, -0.625, 1.5, -1.5)}
# Less work would not repay compiling the transforms.
_FEWEST_MULTIPLY_ADDS = 1 << 26
# In one cycle; and each product takes as long to start as this many of its rows take.
_MULTIPLY_ADDS_PER_LANE, _ROWS_TO_START = 1.8, 4
# To lay weights out and read them back costs as much as reading them this often.
_PASSES_OVER_WEIGHTS = 6
Matrix = Any


class _Matrices(NamedTuple):
    """Toom and Cook's. Each takes a row or a column of a tile to the points."""

    inputs: Matrix
    weights: Matrix
    results: Matrix


def _matrices(side: int) -> _Matrices:
    points = np.array(_POINTS[side], float)
    others = [np.delete(points, n) for n in range(len(points))]
    inputs = [[*np.poly(roots)[::-1], 0] for roots in others] + [np.poly(points)[::-1]]
    scales = np.array([[np.prod(point - rest)] for point, rest in zip(points, others, strict=True)])

    def powers(count: int, scale: Any = 1) -> Matrix:
        return np.vstack([np.vander(points, count, increasing=True) / scale, np.eye(count)[-1]])

    return _Matrices(np.array(inputs), powers(3, scales), powers(side))


def _combined(factors: Sequence[float], terms: Sequence[Expr]) -> Expr:
    pairs = [(float(factor), term) for factor, term in zip(factors, terms, strict=True) if factor]
    (factor, first), *rest = sorted(pairs, key=lambda pair: pair[0] != 1)
    return functools.reduce(lambda total, pair: ex.apply("fma", *pair, total), rest, first * factor)


def _transformed(matrix: Matrix, element: Callable[[int, int], Expr]) -> dict[Any, Expr]:
    """The elements of `matrix @ tile @ matrix.T`, by their row and column."""
    side = range(len(matrix[0]))
    rows = [[element(i, j) for j in side] for i in side]
    columns = [[_combined(factors, row) for row in rows] for factors in matrix]
    return {
        (i, j): _combined(factors, column)
        for i, factors in enumerate(matrix)
        for j, column in enumerate(columns)
    }


def winograd(b: Builder, windows: Windows, batch: Size, weight: Shape) -> Winograd | None:
    """The fastest plan for an ungrouped convolution, unless the plain product is about as fast."""
    is_plain = windows.taps == (3, 3) and {*windows.strides, *windows.dilation} == {1}
    if not (is_plain and b.machine.uses_winograd):
        return None
    machine, (outer, _, _, inner) = b.machine, map(ix.hint, weight)
    rate, pairs = _MULTIPLY_ADDS_PER_LANE * machine.lanes, outer * inner
    plain = 9 * pairs * ix.hint(batch * ix.product(windows.places))
    if plain < _FEWEST_MULTIPLY_ADDS:
        return None

    def cycles(plan: Winograd) -> float:
        blocks, rows = ix.hint(plan.blocks), ix.hint(plan.strips * plan.across)
        filters, tiles = 4 * plan.points * pairs, 4 * plan.points * rows * (outer + inner)
        moved = _PASSES_OVER_WEIGHTS * filters + 4 * tiles * blocks * (tiles > machine.l2_bytes)
        moved += filters * (blocks - 1) * (filters + tiles > machine.l2_bytes)
        work = plan.points * (rows + _ROWS_TO_START) * pairs / rate + 4 * tiles / machine.lanes
        return blocks * work + moved * machine.cycles_per_byte

    plans: list[Winograd] = []
    for side in _POINTS:
        strips = batch * ix.floordiv(windows.places[0] + side - 1, side)
        lengths = [n for n in range(1, 65) if ix.exact_quotient(strips, n) is not None]
        plans += (Winograd(b, windows, batch, side, n) for n in (*lengths, strips))
    best = min(plans, key=cycles)
    moved = 2 * _PASSES_OVER_WEIGHTS * 4 * 9 * pairs  # The plain product transposes, then packs.
    return best if cycles(best) < 0.9 * (plain / rate + moved * machine.cycles_per_byte) else None


class Winograd:
    """Tiles have `side` x `side` results. A block of `strips` rows of them is to stay in cache."""

    def __init__(self, b: Builder, windows: Windows, batch: Size, side: int, strips: Size) -> None:
        self._b, self._windows, self._batch, self._side = b, windows, batch, side
        self._down, self.across = (ix.floordiv(n + side - 1, side) for n in windows.places)
        self.strips, self.blocks = strips, ix.floordiv(batch * self._down, strips)
        self.points = (side + 2) ** 2

    def _tiles(self, matrix: Matrix, x: Value, padding: Sequence[Size]) -> Value:
        """An image's tiles at the points, as (block, tile, point, channel)."""
        x, side = self._b.stored(x, may_alias=True), self._side
        extents = self.blocks, self.strips, self.across, x.shape[-1]
        block, strip, tile, channel = ix.axes(extents)
        image, top = ix.unravel(block * self.strips + strip, (self._batch, self._down))

        def element(i: int, j: int) -> Expr:
            at = top * side + i - padding[0], tile * side + j - padding[1]
            is_inside = ex.within(at[0], x.shape[1]) & ex.within(at[1], x.shape[2])
            return ex.select(is_inside, x.at(image, *map(ix.masked, at, x.shape[1:]), channel), 0)

        place, found = strip * self.across + tile, _transformed(matrix, element).values()
        elements = {(block, place, point, channel): value for point, value in enumerate(found)}
        shape = self.blocks, self.strips * self.across, self.points, x.shape[-1]
        return self._b.unrolled(shape, extents, elements)

    def _filters(self, weight: Value) -> Value:
        """From (row, *taps, column) to (point, row, column)."""
        extents = weight.shape[0], weight.shape[-1]
        row, column = ix.axes(extents)
        found = _transformed(_matrices(self._side).weights, lambda *at: weight.at(row, *at, column))
        elements = {(point, row, column): value for point, value in enumerate(found.values())}
        return self._b.unrolled((self.points, *extents), extents, elements)

    def forward(self, x: Value, weight: Value, is_flipped: bool) -> Value:
        """A flipped weight has its out channels closer together in memory."""
        b, side, matrices = self._b, self._side, _matrices(self._side)
        if is_flipped or self.blocks != 1:
            filters = self._filters(weight.permute([3, 1, 2, 0]))
        else:  # The product transposes faster, but would do so for every block.
            filters = self._filters(weight).permute([0, 2, 1])
        tiles = self._tiles(matrices.inputs, x, self._windows.padding).permute([0, 2, 1, 3])
        operands = tiles, filters.expand((self.blocks, *filters.shape))
        products = contract(
            b, *(v.reshape((self.blocks * self.points, *v.shape[2:])) for v in operands)
        )

        extents = self.blocks, self.strips, self.across, weight.shape[0]
        block, strip, tile, channel = ix.axes(extents)
        products = products.reshape((self.blocks, side + 2, side + 2, *extents[1:]))
        found = _transformed(
            matrices.results.T, lambda *at: products.at(block, *at, strip, tile, channel)
        )
        elements = {(block, strip, i, tile, j, channel): y for (i, j), y in found.items()}
        y = b.unrolled((*extents[:2], side, self.across, side, extents[3]), extents, elements)
        y = y.reshape((self._batch, self._down * side, self.across * side, extents[3]))
        return y.view((self._batch, *self._windows.places, extents[3]), lambda *at: at)

    def weight_gradient(self, grad: Value, x: Value) -> Value:
        span, matrices = self._side + 2, _matrices(self._side)
        grads, tiles = (
            v.reshape((v.shape[0] * v.shape[1], *v.shape[2:]))
            for v in (
                self._tiles(matrices.results, grad, (0, 0)),
                self._tiles(matrices.inputs, x, self._windows.padding),
            )
        )
        products = contract(self._b, grads.permute([1, 2, 0]), tiles.permute([1, 0, 2]))
        extents = products.shape[1:]
        row, column = ix.axes(extents)
        found = _transformed(
            matrices.weights.T, lambda i, j: products.at(i * span + j, row, column)
        )
        elements = {(row, *tap, column): total for tap, total in found.items()}
        return self._b.unrolled((extents[0], 3, 3, extents[1]), extents, elements)
