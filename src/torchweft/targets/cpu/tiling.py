"""The size of a kernel's tiles, chosen once its own sizes are known."""

from __future__ import annotations

import math
from typing import NamedTuple

from torchweft.ir.plan import Blocks, Kernel, Nest, Segment
from torchweft.runtime.frame import SizeOf

_LEAST_CYCLES_A_THREAD = 6_000
"""With less work, a thread mostly fetches what other cores have in their caches."""
_CYCLES_TO_SKIP, _CYCLES_TO_SORT = 2, 14
"""One step of a scatter."""
FEWEST_SORTING_THREADS = _CYCLES_TO_SORT // _CYCLES_TO_SKIP + 1


class Tiling(NamedTuple):
    """A task is what one thread takes at a time: `task_rows` rows, in tiles."""

    rows: int
    columns: int
    task_rows: int
    tile_rows: int
    tile_columns: int
    row_tasks: int
    threads: int
    """Those that take tasks."""


def choose_tiling(kernel: Kernel, segment: Segment, size: SizeOf) -> Tiling:
    rows = size(kernel.rows)
    cycles = sum(nest.cycles_per_step * size(nest.steps) for nest in kernel.nests)
    cycles *= size(kernel.trips) if kernel.body_length == 1 else 1
    is_parallel = cycles > segment.serial_cycles
    threads = min(segment.threads, math.ceil(cycles / _LEAST_CYCLES_A_THREAD)) if is_parallel else 1
    if kernel.blocks:
        return _in_blocks(kernel.blocks, rows, size(kernel.blocks.columns), threads)
    if kernel.cut == "destinations":
        # Each task walks every step, so more tasks are more work.
        share = max(math.ceil(rows / threads), 1)
        return Tiling(rows, 1, share, share, 1, threads, threads)
    most, multiple = _row_limits(kernel, size, max(rows, 1))
    if kernel.cut == "terms":
        tasks = segment.threads  # Each has its slice of the partial results.
        share = math.ceil(rows / tasks)
        return Tiling(rows, 1, share, _even_pieces(share, most, multiple, 1), 1, tasks, threads)
    height = _even_pieces(rows, most, multiple, threads)
    return Tiling(rows, 1, height, height, 1, math.ceil(rows / height), threads)


def should_sort(nest: Nest, kernel: Kernel, tiling: Tiling, segment: Segment, size: SizeOf) -> bool:
    """Whether to sort a scatter's steps by task first, so that a task need not walk them all."""
    saving = (_CYCLES_TO_SKIP * tiling.row_tasks - _CYCLES_TO_SORT) / tiling.threads
    is_plain = kernel.trips == 1 and kernel.body_length == 1 and not kernel.blocks
    pays = saving * size(nest.sortable_steps) > segment.serial_cycles
    return is_plain and pays and size(nest.tiled_extent) > 0


def _row_limits(kernel: Kernel, size: SizeOf, rows: int) -> tuple[int, int]:
    """The most rows in a tile, and the number that they should be a multiple of."""
    least = multiple = 1
    for nest in kernel.nests:
        steps = max(size(nest.tiled_extent), 1)
        least = max(least, math.ceil(nest.least_rows * rows / steps))
        multiple = max(multiple, math.ceil(nest.row_multiple * rows / steps))
    fitting = kernel.cache_bytes * rows // max(size(kernel.streamed_bytes), 1)
    return max(round(max(fitting, least) * kernel.stretch), multiple), multiple


def _in_blocks(limits: Blocks, rows: int, columns: int, threads: int) -> Tiling:
    height = _even_pieces(rows, limits.most_rows, limits.row_multiple, 1)
    row_tasks = math.ceil(rows / height)
    count = threads // math.gcd(threads, max(row_tasks, 1))
    if columns < count * limits.column_multiple:
        height, count = _even_pieces(rows, limits.most_rows, limits.row_multiple, threads), 1
    width = _even_pieces(columns, limits.most_columns, limits.column_multiple, count)
    return Tiling(rows, columns, height, height, width, math.ceil(rows / height), threads)


def _even_pieces(length: int, most: int, quantum: int, multiple: int) -> int:
    """A size near `most` that cuts `length` into a multiple of `multiple` pieces, nearly equal."""
    count = math.ceil(length / max(most, 1) / multiple) * multiple
    size = math.ceil(length / max(count, 1))
    rounded = math.ceil(size / quantum) * quantum
    return max(rounded if 8 * (rounded - size) <= size or count > 4 * multiple else size, 1)
