"""A segment as the tables that `launch.c` walks: where each argument is, at given sizes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torchweft.ir.plan import Buffer, Segment
from torchweft.runtime.arena import ALIGNMENT, Lifetimes, aligned
from torchweft.runtime.frame import SizeOf, bytes_of
from torchweft.targets.cpu.tiling import choose_tiling, should_sort

NOTHING, SCALARS, ARENA = range(3)
Place = tuple[int, int]
"""A slot in the table of base addresses, and a number of bytes past that base."""


@dataclass(frozen=True)
class Tables:
    """Each row has the fields of the structure in `launch.c`. A step starts with a name."""

    head: tuple[int, int, int]
    kernels: list[tuple[int, ...]]
    steps: list[tuple[Any, ...]]
    arguments: list[tuple[int, ...]]
    arena_bytes: int


def buffers_of(segment: Segment) -> list[int]:
    nests = (nest for kernel in segment.kernels for nest in kernel.nests)
    return list(dict.fromkeys(number for nest in nests for number in nest.buffers))


def make_tables(
    segment: Segment, buffers: Sequence[Buffer], outside: Mapping[int, Place], size: SizeOf
) -> Tables:
    """The arena holds the status, the buffers that are not `outside`, and then each thread's
    workspace and scratch. A kernel that sorts does so after its own scratch."""
    threads, length = segment.threads, {n: bytes_of(buffers[n], size) for n in buffers_of(segment)}
    in_arena: list[list[int]] = []
    for kernel in segment.kernels:  # What a loop uses is alive for all of its trips.
        in_arena += [[]] if kernel.body_length else []
        used = (n for nest in kernel.nests for n in nest.buffers)
        in_arena[-1] += (n for n in used if n not in outside and n not in kernel.scratch)
    offsets, end = Lifetimes([[*dict.fromkeys(x)] for x in in_arena]).place(length.__getitem__)
    places = {n: (ARENA, ALIGNMENT + at) for n, at in offsets.items()} | dict(outside)
    workspace = ALIGNMENT + end
    scratch_start = arena_bytes = workspace + threads * segment.workspace_bytes
    kernels: list[tuple[int, ...]] = []
    steps: list[tuple[Any, ...]] = []
    arguments: list[tuple[int, ...]] = []
    for kernel in segment.kernels:
        tiling = choose_tiling(kernel, segment, size)
        rows = max(tiling.rows, 1)
        per_row = {n: length[n] // rows for n in kernel.scratch}
        lifetimes = Lifetimes([[n for n in nest.buffers if n in per_row] for nest in kernel.nests])
        scratch, per_thread = lifetimes.place(lambda n: per_row[n] * tiling.tile_rows)  # noqa: B023
        end = scratch_start + tiling.threads * per_thread
        own, loop = (len(steps), len(kernel.nests)), (size(kernel.trips), kernel.body_length)
        kernels.append((*tiling, *own, *loop))
        for nest in kernel.nests:
            count = len(nest.pointers) + len(nest.sizes)
            sortable, sorting_offset = size(nest.sortable_steps), 0
            if should_sort(nest, kernel, tiling, segment, size):
                sorting_offset = end
                end += aligned(8 * (2 * sortable + tiling.threads * (tiling.row_tasks + 1)))
            step = nest.function, size(nest.tiled_extent) // rows, len(arguments), count
            steps.append((*step, sortable, sorting_offset))
            for n, offset, advance in nest.pointers:
                width = buffers[n].element_bytes
                if n in scratch:
                    at = scratch_start + scratch[n] + size(offset) * width
                    per_column = width if kernel.blocks else 0
                    arguments.append((ARENA, at, per_thread, 0, per_row[n], per_column, 0))
                else:
                    slot, at = places[n]
                    per_task = length[n] // threads if n in nest.partial else 0
                    per_trip = size(advance) * width
                    arguments.append((slot, at + size(offset) * width, 0, per_task, 0, 0, per_trip))
            arguments += ((NOTHING, size(value), 0, 0, 0, 0, 0) for value in nest.sizes)
        arena_bytes = max(arena_bytes, end)
    head = threads, workspace, segment.workspace_bytes
    return Tables(head, kernels, steps, arguments, aligned(arena_bytes))
