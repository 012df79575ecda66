"""Gives each nest of a kernel one loop for tiles to cut, finds its scratch, and sizes its tiles."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from torchweft.ir import expr as ex
from torchweft.ir import index as ix
from torchweft.ir.buffer import Buffer
from torchweft.ir.dependences import live_ranges, slices, stays_in_tile
from torchweft.ir.index import Index, Size
from torchweft.ir.loops import Kernel, Microkernel, Nest, Program
from torchweft.ir.machine import Machine, Machines, TileLimits
from torchweft.ir.simplify import simplified


def tile(program: Program, machines: Machines) -> Program:
    lives = live_ranges(step.buffers for step in program.steps)
    private = {buffer for buffer, (first, last) in lives.items() if first == last}
    private.difference_update(view.buffer for view in program.inputs + program.outputs)
    steps = [
        _tiled(step, private, machines(step.device)) if isinstance(step, Kernel) else step
        for step in program.steps
    ]
    return replace(program, steps=tuple(steps))


def _tiled(kernel: Kernel, private: set[Buffer], machine: Machine) -> Kernel:
    """`private` holds the buffers that only one step uses."""
    nests = kernel.nests
    if not machine.tiles_every_loop:
        nests = tuple(_with_one_tiled_loop(nest, kernel.rows) for nest in nests)
    local = kernel.written & private
    for nest in kernel.nests:
        for place, _ in nest.accesses():
            if place.buffer in local and not stays_in_tile(nest, place, kernel.rows):
                local.remove(place.buffer)
    scratch = {buffer: buffer for buffer in kernel.buffers if buffer in local}
    if kernel.columns is not None:
        width = _block_limits(kernel, machine).most_columns
        scratch = {buffer: replace(buffer, size=kernel.rows * width) for buffer in scratch}
        nests = tuple(_in_narrow_rows(nest, scratch, width) for nest in nests)
    return replace(kernel, nests=nests, scratch=tuple(scratch.values()))


def _block_limits(kernel: Kernel, machine: Machine) -> TileLimits:
    """Those of the nest that makes tiles cut the kernel's columns."""
    return machine.tile_limits(next(n for n in kernel.nests if n.tiled_columns is not None))


def _with_one_tiled_loop(nest: Nest, rows: Size) -> Nest:
    """Runs as one the fewest leading tiled loops that hold a whole number of rows."""
    if isinstance(nest, Microkernel) or len(nest.tiled_loops) < 2:
        return nest
    start, extents = nest.tiled_loops[0], nest.extents
    stops = range(start + 1, nest.tiled_loops[-1] + 2)
    stop = next(
        (n for n in stops if ix.exact_quotient(ix.product(extents[start:n]), rows)), stops[-1]
    )
    if stop == start + 1:
        return replace(nest, tiled_loops=(start,))
    joined = (*extents[:start], ix.product(extents[start:stop]), *extents[stop:])
    new, fewer = ix.axes(joined), stop - start - 1
    old = (*new[:start], *ix.unravel(new[start], extents[start:stop]), *new[start + 1 :])
    is_folded = start >= len(extents) - nest.folded
    return nest.rewritten(
        ex.Rewriter(dict(enumerate(old)), simplified),
        extents=joined,
        tiled_loops=(start,),
        vector=nest.vector - fewer * (nest.vector > start),
        folded=nest.folded - fewer * is_folded,
    )


def _in_narrow_rows(nest: Nest, scratch: dict[Buffer, Buffer], width: int) -> Nest:
    row, column = ix.axes(nest.extents)[nest.vector - 1 : nest.vector + 1]
    offset: Index = row * width + column

    def rule(expr: ex.Expr) -> ex.Expr:
        is_scratch = isinstance(expr, ex.Load) and expr.buffer in scratch
        return ex.load(scratch[expr.buffer], offset) if is_scratch else expr  # type: ignore[attr-defined]

    return nest.rewritten(ex.Rewriter(rule=rule))


class Tiling(NamedTuple):
    """A task is what one thread takes at a time: `task_rows` rows, in tiles."""

    rows: int
    columns: int
    task_rows: int
    tile_rows: int
    tile_columns: int
    row_tasks: int
    is_parallel: bool


def _even_pieces(length: int, most: int, quantum: int, multiple: int) -> int:
    """A size near `most` that cuts `length` into a multiple of `multiple` pieces, nearly equal."""
    count = math.ceil(length / max(most, 1) / multiple) * multiple
    size = math.ceil(length / max(count, 1))
    rounded = math.ceil(size / quantum) * quantum
    return max(rounded if 8 * (rounded - size) <= size or count > 4 * multiple else size, 1)


class TileSizer:
    """What is known of a kernel before its sizes are, so that a new size costs little."""

    def __init__(self, kernel: Kernel, machine: Machine) -> None:
        self._kernel, self._machine = kernel, machine
        self._is_split = any(nest.is_split for nest in kernel.nests)
        self._limits = [(machine.tile_limits(nest), nest.tiled_extent) for nest in kernel.nests]
        self._streamed = max(
            (
                ix.total(
                    b.bytes for b in {at.buffer for at, _ in n.accesses() if slices(n, at) != 1}
                )
                for n in kernel.nests
            ),
            key=ix.hint,
        )
        self._steps = [
            (machine.cycles_per_step(nest), ix.product(nest.extents)) for nest in kernel.nests
        ]

    def __call__(self, size: Callable[[Size], int]) -> Tiling:
        kernel, machine = self._kernel, self._machine
        rows = size(kernel.rows)
        is_parallel = machine.is_worth_threads(sum(cost * size(n) for cost, n in self._steps))
        threads = machine.threads if is_parallel else 1
        if kernel.columns is not None:
            return self._blocks(rows, size(kernel.columns), threads)
        if all(nest.owner for nest in kernel.nests):
            # Each task walks every step, so more tasks are more work.
            share = max(math.ceil(rows / threads), 1)
            return Tiling(rows, 1, share, share, 1, threads, is_parallel)
        most, quantum = self._row_limits(size, max(rows, 1))
        if self._is_split:
            tasks = machine.threads  # Each has its slice of the partial results.
            share = math.ceil(rows / tasks)
            return Tiling(
                rows, 1, share, _even_pieces(share, most, quantum, 1), 1, tasks, is_parallel
            )
        height = _even_pieces(rows, most, quantum, threads)
        return Tiling(rows, 1, height, height, 1, math.ceil(rows / height), is_parallel)

    def _row_limits(self, size: Callable[[Size], int], rows: int) -> tuple[int, int]:
        """The most rows in a tile, and the number that they should be a multiple of."""
        least = quantum = 1
        for limits, extent in self._limits:
            steps = max(size(extent), 1)
            least = max(least, math.ceil(limits.least_rows * rows / steps))
            quantum = max(quantum, math.ceil(limits.row_multiple * rows / steps))
        asked = [limits.cache_bytes for limits, _ in self._limits if limits.cache_bytes]
        budget = min(asked, default=2 * self._machine.l1_bytes)
        fitting = budget * rows // max(size(self._streamed), 1)
        return max(round(max(fitting, least) * self._kernel.stretch[0]), quantum), quantum

    def _blocks(self, rows: int, columns: int, threads: int) -> Tiling:
        limits, (taller, wider) = _block_limits(self._kernel, self._machine), self._kernel.stretch
        most_rows = round(limits.most_rows * taller)
        most_columns = round(limits.most_columns * min(wider, 1))
        height = _even_pieces(rows, most_rows, limits.row_multiple, 1)
        row_tasks = math.ceil(rows / height)
        multiple = threads // math.gcd(threads, max(row_tasks, 1))
        if columns < multiple * limits.column_multiple:
            height, multiple = _even_pieces(rows, most_rows, limits.row_multiple, threads), 1
        width = _even_pieces(columns, most_columns, limits.column_multiple, multiple)
        return Tiling(rows, columns, height, height, width, math.ceil(rows / height), threads > 1)
