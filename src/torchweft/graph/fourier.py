"""A Fourier transform between some modes and a whole signal, as real matrix products.

Each transformed dimension takes one batched product. The columns are the last dimension that is not
transformed, where a network has its channels. The real and the imaginary part lie along one more
dimension, which each product moves past the one that it transforms, so no step needs a copy.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from torchweft.core.graph import TensorType, add_node

aten = torch.ops.aten
TRANSFORMS = (aten._fft_r2c.default, aten._fft_c2r.default, aten._fft_c2c.default)

Runs = tuple[range, ...]
"""Positions along one dimension, in order."""

# Costs, in a product's multiply-adds: of a fast transform for each point and each doubling of its
# size, and of one element of a matrix of waves.
_PER_POINT_AND_DOUBLING, _PER_WAVE_ELEMENT = 8, 1000
_COLUMNS_IN_A_VECTOR = 16
# A float64 cosine that is this small stands for an exact zero.
_ROUNDED_ZERO = 1e-10


def count(runs: Runs) -> int:
    return sum(map(len, runs))


class _Side(NamedTuple):
    """The rows or the columns of a matrix of waves. Part 0 is real, and part 1 imaginary."""

    positions: Runs
    parts: range
    parts_first: bool


@dataclass(frozen=True)
class Transform:
    dims: tuple[int, ...]
    signal: tuple[int, ...]
    """The shape, with no dimension halved."""
    sign: int
    normalisation: int
    from_real: bool
    to_real: bool

    @classmethod
    def of(cls, node: Node) -> Transform | None:
        """None unless it is a transform on the CPU whose sizes are all known."""
        if node.target not in TRANSFORMS or len(node.args) != 4:
            return None
        arguments: Any = node.args
        x, dims, normalisation, setting = arguments
        given, made = x.meta["type"], node.meta["type"]
        is_known = all(isinstance(n, int) and n > 0 for n in (*given.shape, *made.shape))
        if not (is_known and dims and given.shape) or made.device.type != "cpu":
            return None
        dims = tuple(dim % len(given.shape) for dim in dims)
        from_real, to_real = not given.dtype.is_complex, not made.dtype.is_complex
        signal = made.shape if to_real else given.shape
        is_halved = given.shape[dims[-1]] == signal[dims[-1]] // 2 + 1
        if given.dtype.to_real() not in (torch.float32, torch.float64) or to_real > is_halved:
            return None
        sign = -1 if from_real or (not to_real and setting) else 1
        return cls(dims, signal, sign, normalisation, from_real, to_real)

    @property
    def others(self) -> list[int]:
        return [dim for dim in range(len(self.signal)) if dim not in self.dims]

    @property
    def fast_cost(self) -> float:
        doublings = math.log2(math.prod(self.signal[dim] for dim in self.dims))
        parts = 1 if self.from_real or self.to_real else 2
        return _PER_POINT_AND_DOUBLING * doublings * parts * math.prod(self.signal)

    def cost(self, modes: Sequence[Runs]) -> int:
        """Of the products, in either direction. `modes` has an entry for every dimension."""
        batch = math.prod(count(modes[dim]) for dim in self.others[:-1])
        columns, total = math.prod(count(modes[dim]) for dim in self.others[-1:]), 0
        for n, dim in reversed(list(enumerate(self.dims))):
            is_real = dim == self.dims[-1] and (self.from_real or self.to_real)
            waves = (2 if is_real else 4) * count(modes[dim]) * self.signal[dim]
            products = batch * math.prod(self.signal[earlier] for earlier in self.dims[:n])
            total += waves * (products * max(columns, _COLUMNS_IN_A_VECTOR) + _PER_WAVE_ELEMENT)
            columns *= count(modes[dim])
        return total


class Products:
    """Adds nodes that stand for `like`, a transform, where its graph is inserting."""

    def __init__(self, like: Node, transform: Transform) -> None:
        self._like, self._transform = like, transform
        others = transform.others
        self._order = [*others[:-1], *transform.dims, *others[-1:]]
        self._leading = len(others[:-1])
        self._real = like.meta["type"].dtype.to_real()

    def analyse(self, x: Node, modes: Sequence[Runs]) -> Node:
        """Those modes of the transform of a whole signal."""
        t, first = self._transform, self._leading
        x = self._permuted(x, self._order)
        sizes, parts = list(_shape(x)), range(1 if t.from_real else 2)
        x = x if t.from_real else self._stacked(x, first + len(t.dims))
        for place, dim in reversed(list(enumerate(t.dims, first))):
            whole = _Side((range(t.signal[dim]),), parts, parts_first=False)
            waves = self._waves(dim, _Side(modes[dim], range(2), parts_first=True), whole)
            x = self._multiplied(waves, x, math.prod(sizes[:place]))
            sizes[place], parts = count(modes[dim]), range(2)
        x = self._reshaped(x, [*sizes[:first], 2, *sizes[first:]])
        return self._result([self._selected(x, first, part) for part in parts])

    def synthesise(self, x: Node, modes: Sequence[Runs]) -> Node:
        """The whole transform of a spectrum that is zero but for those modes, which `x` holds."""
        t, first = self._transform, self._leading
        x = self._permuted(x, self._order)
        sizes, results = list(_shape(x)), [self._stacked(x, first)]
        for place, dim in enumerate(t.dims, first):
            # Often only the real part is used, so the last step makes each part by itself.
            wanted = [range(2)] if dim != t.dims[-1] else [range(1), range(1, 2)][: 2 - t.to_real]
            given, batch = _Side(modes[dim], range(2), parts_first=True), math.prod(sizes[:place])
            rows = (_Side((range(t.signal[dim]),), parts, parts_first=False) for parts in wanted)
            results = [
                self._multiplied(self._waves(dim, r, given), results[0], batch) for r in rows
            ]
            sizes[place] = t.signal[dim]
        return self._result([self._reshaped(part, sizes) for part in results])

    def _result(self, parts: list[Node]) -> Node:
        back = [self._order.index(dim) for dim in range(len(self._order))]
        parts = [self._permuted(part, back) for part in parts]
        if len(parts) == 1:
            return parts[0]
        dtype = self._real.to_complex()
        return self._dense(aten.complex.default, *parts, shape=_shape(parts[0]), dtype=dtype)

    def _waves(self, dim: int, rows: _Side, columns: _Side) -> Node:
        t, length = self._transform, self._transform.signal[dim]
        (row, row_part), (column, column_part) = self._axes(rows, 0), self._axes(columns, 2)
        turns = self._each(aten.remainder.Scalar, self._times(row, column), length)
        quarters = self._each(aten.sub.Tensor, column_part, row_part)
        angles = self._times(turns, t.sign * 2 * math.pi / length)
        angles = self._each(aten.add.Tensor, angles, self._times(quarters, math.pi / 2))
        waves = self._each(aten.cos.default, angles)
        heights = self._each(aten.abs.default, waves)
        is_nonzero = self._each(aten.gt.Scalar, heights, _ROUNDED_ZERO, dtype=torch.bool)
        waves = self._times(waves, is_nonzero)
        waves = self._times(waves, length ** (-t.normalisation / 2))
        if t.to_real and dim == t.dims[-1]:
            # A mode stands for its mirror image too, unless it is its own.
            apart = self._each(aten.remainder.Scalar, self._times(column, 2), length)
            copies = self._each(aten.add.Tensor, self._each(aten.sign.default, apart), 1)
            waves = self._times(waves, copies)
        shape = _shape(waves)
        waves = self._dense(aten._to_copy.default, waves, shape=shape, dtype=self._real)
        waves.kwargs = {"dtype": self._real}
        return self._reshaped(waves, [1, shape[0] * shape[1], shape[2] * shape[3]])

    def _axes(self, side: _Side, first: int) -> tuple[Node, Node]:
        """Its positions and its parts, each along one of four dimensions."""

        def along(runs: Runs, dim: int) -> Node:
            each = [self._counting(run) for run in runs]
            joined = self._dense(aten.cat.default, each, shape=[count(runs)], dtype=torch.float64)
            shape = [count(runs) if n == dim else 1 for n in range(4)]
            return self._reshaped(joined if each[1:] else each[0], shape)

        positions = along(side.positions, first + side.parts_first)
        return positions, along((side.parts,), first + (not side.parts_first))

    def _counting(self, run: range) -> Node:
        wide = torch.float64
        node = self._dense(aten.arange.start, run.start, run.stop, shape=[len(run)], dtype=wide)
        node.kwargs = {"dtype": wide, "device": node.meta["type"].device}
        return node

    def _multiplied(self, waves: Node, x: Node, batch: int) -> Node:
        _, rows, depth = _shape(waves)
        columns = math.prod(_shape(x)) // (batch * depth)
        shape = batch, rows, depth
        left = self._view(aten.expand.default, waves, shape, shape=shape, strides=(0, depth, 1))
        right = self._reshaped(x, [batch, depth, columns])
        return self._dense(aten.bmm.default, left, right, shape=[batch, rows, columns])

    def _stacked(self, z: Node, dim: int) -> Node:
        shape, strides = _shape(z), (*(2 * stride for stride in z.meta["type"].strides), 1)
        pairs = self._view(aten.view_as_real.default, z, shape=(*shape, 2), strides=strides)
        parts = [self._selected(pairs, len(shape), part) for part in range(2)]
        return self._dense(aten.stack.default, parts, dim, shape=[*shape[:dim], 2, *shape[dim:]])

    def _selected(self, x: Node, dim: int, index: int) -> Node:
        kind = x.meta["type"]
        shape, strides = ((*each[:dim], *each[dim + 1 :]) for each in (kind.shape, kind.strides))
        return self._view(aten.select.int, x, dim, index, shape=shape, strides=strides)

    def _permuted(self, x: Node, order: list[int]) -> Node:
        kind = x.meta["type"]
        shape, strides = (tuple(each[dim] for dim in order) for each in (kind.shape, kind.strides))
        return self._view(aten.permute.default, x, order, shape=shape, strides=strides)

    def _reshaped(self, x: Node, shape: list[int]) -> Node:
        kind = x.meta["type"]
        if kind != kind.contiguous():
            x = self._dense(aten.clone.default, x, shape=kind.shape, dtype=kind.dtype)
            x.kwargs = {"memory_format": torch.contiguous_format}
        strides = kind.contiguous(*shape).strides
        return self._view(aten.view.default, x, shape, shape=tuple(shape), strides=strides)

    def _times(self, x: Node, factor: Node | float) -> Node:
        return self._each(aten.mul.Tensor, x, factor)

    def _each(self, op: Any, *args: Any, dtype: torch.dtype = torch.float64) -> Node:
        shapes = (_shape(x) for x in args if isinstance(x, Node))
        shape = [max(sizes) for sizes in zip(*shapes, strict=True)]
        return self._dense(op, *args, shape=shape, dtype=dtype)

    def _dense(self, op: Any, *args: Any, shape: Sequence[int], dtype: Any = None) -> Node:
        kind = TensorType((), (), dtype or self._real, self._like.meta["type"].device)
        return add_node(self._like.graph, op, *args, like=self._like, type=kind.contiguous(*shape))

    def _view(self, op: Any, x: Node, *args: Any, **layout: Any) -> Node:
        kind = replace(x.meta["type"], **layout)
        if op is aten.view_as_real.default:
            kind = replace(kind, dtype=self._real)
        node = add_node(self._like.graph, op, x, *args, like=self._like, type=kind)
        node.meta["view"] = True
        return node


def _shape(node: Node) -> tuple[int, ...]:
    return node.meta["type"].shape
