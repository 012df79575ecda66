"""Gives each nest of a kernel one loop for tiles to cut, finds its scratch, and sizes its tiles."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from torchweft.core.devices import uses_triton
from torchweft.ir import expr as ex
from torchweft.ir import index as ix
from torchweft.ir.index import Index, Size
from torchweft.ir.loops import Attention, Blocking, Buffer, Kernel, Matmul, Nest, Program
from torchweft.ir.simplify import tidied
from torchweft.schedule.blocking import BLOCK_COLUMNS
from torchweft.schedule.costs import Machine
from torchweft.schedule.grain import grain

# The rows that a product wants in a tile: a multiple of every register tile's.
_PRODUCT_ROWS = 24
_BLOCK_ROWS = 264
_COLUMN_QUANTUM = 64


def tile(program: Program) -> Program:
    users = Counter(buffer for step in program.steps for buffer in set(step.buffers))
    users.update(view.buffer for view in program.inputs + program.outputs)
    steps = [_tiled(step, users) if isinstance(step, Kernel) else step for step in program.steps]
    return replace(program, steps=tuple(steps))


def _tiled(kernel: Kernel, users: Counter[Buffer]) -> Kernel:
    nests = kernel.nests
    if not uses_triton(kernel.device):  # Its target joins all the loops by itself.
        nests = tuple(_with_one_cut_loop(nest, kernel.rows) for nest in nests)
    local = {buffer for buffer in kernel.written if users[buffer] == 1}
    for nest in kernel.nests:
        for place, _ in nest.accesses():
            if place.buffer in local and ix.exact_quotient(grain(nest, place), kernel.rows) is None:
                local.remove(place.buffer)
    scratch = {buffer: buffer for buffer in kernel.buffers if buffer in local}
    if kernel.columns is not None:
        scratch = {buffer: replace(buffer, size=kernel.rows * BLOCK_COLUMNS) for buffer in scratch}
        nests = tuple(_in_narrow_rows(nest, scratch) for nest in nests)
    return replace(kernel, nests=nests, scratch=tuple(scratch.values()))


def _with_one_cut_loop(nest: Nest, rows: Size) -> Nest:
    """Runs as one the fewest leading loops of the sweep that hold a whole number of rows."""
    if isinstance(nest, Matmul | Attention) or len(nest.sweep) < 2:
        return nest
    start, extents = nest.sweep[0], nest.extents
    stops = range(start + 1, nest.sweep[-1] + 2)
    stop = next(
        (n for n in stops if ix.exact_quotient(ix.product(extents[start:n]), rows)), stops[-1]
    )
    if stop == start + 1:
        return replace(nest, sweep=(start,))
    joined = (*extents[:start], ix.product(extents[start:stop]), *extents[stop:])
    new, fewer = ix.axes(joined), stop - start - 1
    old = (*new[:start], *ix.unravel(new[start], extents[start:stop]), *new[start + 1 :])
    is_folded = start >= len(extents) - nest.folded
    return nest.rewritten(
        ex.Rewriter(dict(enumerate(old)), tidied),
        extents=joined,
        sweep=(start,),
        vector=nest.vector - fewer * (nest.vector > start),
        folded=nest.folded - fewer * is_folded,
    )


def _in_narrow_rows(nest: Nest, scratch: dict[Buffer, Buffer]) -> Nest:
    row, column = ix.axes(nest.extents)[nest.vector - 1 : nest.vector + 1]
    offset: Index = row * BLOCK_COLUMNS + column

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
        self._products = [nest for nest in kernel.nests if isinstance(nest, Matmul)]
        self._vectorised = [nest for nest in kernel.nests if nest.sweep == (nest.vector,)]
        self._streamed = max(
            (
                ix.total(
                    b.bytes for b in {at.buffer for at, _ in n.accesses() if grain(n, at) != 1}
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

        def rows_for(steps: int, nests: list[Nest] | list[Matmul]) -> int:
            return max((math.ceil(steps * rows / max(size(n.span), 1)) for n in nests), default=1)

        machine = self._machine
        budget = machine.l2_bytes // 4 if self._products else 2 * machine.l1_bytes
        fitting = budget * rows // max(size(self._streamed), 1)
        deep = [nest for nest in self._products if nest.blocking is Blocking.DEPTH]
        least = max(rows_for(2 * _PRODUCT_ROWS, self._products), rows_for(4 * _PRODUCT_ROWS, deep))
        quantum = max(rows_for(_PRODUCT_ROWS, self._products), rows_for(16, self._vectorised))
        return max(round(max(fitting, least) * self._kernel.stretch[0]), quantum), quantum

    def _blocks(self, rows: int, columns: int, threads: int) -> Tiling:
        taller, wider = self._kernel.stretch
        most_rows, most_columns = round(_BLOCK_ROWS * taller), round(BLOCK_COLUMNS * min(wider, 1))
        height = _even_pieces(rows, most_rows, _PRODUCT_ROWS, 1)
        row_tasks = math.ceil(rows / height)
        multiple = threads // math.gcd(threads, max(row_tasks, 1))
        if columns < multiple * _COLUMN_QUANTUM:
            height, multiple = _even_pieces(rows, most_rows, _PRODUCT_ROWS, threads), 1
        width = _even_pieces(columns, most_columns, _COLUMN_QUANTUM, multiple)
        return Tiling(rows, columns, height, height, width, math.ceil(rows / height), threads > 1)
