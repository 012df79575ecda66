"""A segment as the tables that `launch.c` walks: where each argument is, at given sizes.

Real batches bring new sizes all the time, so the work for each is kept small. Kernels that differ
only in their buffers, as those of repeated layers do, share a template whose rows are made once.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from torchweft.ir.plan import Buffer, Kernel, Segment, Size
from torchweft.runtime.arena import ALIGNMENT, Lifetimes, aligned
from torchweft.runtime.frame import SizeOf, bytes_of
from torchweft.targets.cpu.tiling import choose_tiling, should_sort

NOTHING, SCALARS, ARENA = range(3)
Place = tuple[int, int]
"""A slot in the table of base addresses, and a number of bytes past that base."""
Table = NDArray[np.int64]
_FIRST_STEP, _FIRST_ARGUMENT, _SORTING_OFFSET = 7, 2, 5
"""Columns of a kernel, and of a step."""
_AT_NOTHING, _AT_SCRATCH = -1, -2
"""Beside the numbers of buffers: what a size counts from, and what scratch does."""


@dataclass(frozen=True)
class Tables:
    """Each row has the fields of the structure in `launch.c`."""

    head: tuple[int, int, int]
    functions: Sequence[str]
    """A step starts with a position in this list."""
    kernels: Table
    steps: Table
    arguments: Table
    arena_bytes: int

    @property
    def named_steps(self) -> list[tuple[Any, ...]]:
        return [(self.functions[n], *fields) for n, *fields in self.steps.tolist()]


def buffers_of(segment: Segment) -> list[int]:
    return _buffers_of(*segment.kernels)


def _buffers_of(*kernels: Kernel) -> list[int]:
    return [*dict.fromkeys(n for kernel in kernels for nest in kernel.nests for n in nest.buffers)]


class _Rows(NamedTuple):
    """One kernel's, as if it were the first and its scratch and each buffer began at zero."""

    kernel: Table
    steps: Table
    arguments: Table
    scratch_bytes: int


class _Template(NamedTuple):
    """A kernel whose buffers are numbered from zero, with the size and the element of each."""

    kernel: Kernel
    buffers: tuple[tuple[Size, int], ...]

    @classmethod
    def of(cls, kernel: Kernel, buffers: Sequence[Buffer]) -> _Template:
        own = dict(zip(_buffers_of(kernel), itertools.count()))
        nests = (
            replace(
                nest,
                pointers=tuple([(own[n], *rest) for n, *rest in nest.pointers]),  # type: ignore[misc]
                buffers=tuple(map(own.__getitem__, nest.buffers)),
                partial=tuple(map(own.__getitem__, nest.partial)),
            )
            for nest in kernel.nests
        )
        scratch = tuple(map(own.__getitem__, kernel.scratch))
        kinds = tuple((buffers[n].size, buffers[n].element_bytes) for n in own)
        return cls(replace(kernel, label="", nests=tuple(nests), scratch=scratch), kinds)

    def rows(self, segment: Segment, functions: Mapping[str, int], size: SizeOf) -> _Rows:
        """A kernel that sorts does so after its own scratch."""
        kernel, length = self.kernel, [size(count) * width for count, width in self.buffers]
        tiling = choose_tiling(kernel, segment, size)
        rows = max(tiling.rows, 1)
        per_row = {n: length[n] // rows for n in kernel.scratch}
        lifetimes = Lifetimes([[n for n in nest.buffers if n in per_row] for nest in kernel.nests])
        scratch, per_thread = lifetimes.place(lambda n: per_row[n] * tiling.tile_rows)
        end, steps, arguments = tiling.threads * per_thread, [], list[tuple[int, ...]]()
        for nest in kernel.nests:
            count = len(nest.pointers) + len(nest.sizes)
            sortable, sorting_offset = size(nest.sortable_steps), -1
            if should_sort(nest, kernel, tiling, segment, size):
                sorting_offset = end
                end += aligned(8 * (2 * sortable + tiling.threads * (tiling.row_tasks + 1)))
            step = functions[nest.function], size(nest.tiled_extent) // rows, 0, count
            steps.append((*step, sortable, sorting_offset))
            for n, offset, advance in nest.pointers:
                width = self.buffers[n][1]
                at = size(offset) * width
                if n in scratch:
                    per_column = width if kernel.blocks else 0
                    arguments.append((0, scratch[n] + at, per_thread, 0, per_row[n], per_column, 0))
                else:
                    per_task = length[n] // segment.threads if n in nest.partial else 0
                    arguments.append((0, at, 0, per_task, 0, 0, size(advance) * width))
            arguments += ((0, size(value), 0, 0, 0, 0, 0) for value in nest.sizes)
        head = *tiling, 0, len(steps), size(kernel.trips), kernel.body_length
        return _Rows(_table([head]), _table(steps), _table(arguments), end)


def _table(rows: Sequence[Any]) -> Table:
    return np.array(rows, np.int64)


class TableMaker:
    """Holds all that does not depend on the sizes. The buffers `outside` are not in the arena."""

    def __init__(self, segment: Segment, buffers: Sequence[Buffer], outside: Collection[int]):
        self._segment, self._buffers, kernels = segment, buffers, segment.kernels
        templates: dict[_Template, int] = {}
        self._template_numbers = [
            templates.setdefault(_Template.of(kernel, buffers), len(templates))
            for kernel in kernels
        ]
        self._templates = [*templates]
        names = dict.fromkeys(nest.function for kernel in kernels for nest in kernel.nests)
        self._functions = dict(zip(names, itertools.count()))
        in_arena: list[list[int]] = []
        origins: list[int] = []
        first_arguments = []
        for kernel in kernels:
            scratch = set(kernel.scratch)
            in_arena += [[]] if kernel.body_length else []  # A loop's are alive for all its trips.
            in_arena[-1] += (n for n in _buffers_of(kernel) if not (n in outside or n in scratch))
            for nest in kernel.nests:
                first_arguments.append(len(origins))
                origins += (_AT_SCRATCH if n in scratch else n for n, _, _ in nest.pointers)
                origins += [_AT_NOTHING] * len(nest.sizes)
        self._lifetimes, self._origins = Lifetimes(in_arena), _table(origins)
        self._first_arguments = _table(first_arguments)
        self._first_steps = np.cumsum([0, *(len(kernel.nests) for kernel in kernels[:-1])])

    def __call__(self, outside: Mapping[int, Place], size: SizeOf) -> Tables:
        """The arena holds the status, its buffers, each thread's workspace, and then scratch."""
        segment, buffers = self._segment, self._buffers
        offsets, end = self._lifetimes.place(lambda n: bytes_of(buffers[n], size))
        workspace = ALIGNMENT + end
        scratch = workspace + segment.threads * segment.workspace_bytes
        slots, starts = np.full(len(buffers) + 2, ARENA), np.zeros(len(buffers) + 2, np.int64)
        starts[[*offsets]] = ALIGNMENT + _table([*offsets.values()])
        slots[[*outside]], starts[[*outside]] = _table([*outside.values()]).reshape(-1, 2).T
        slots[_AT_NOTHING], starts[_AT_SCRATCH] = NOTHING, scratch

        made = [template.rows(segment, self._functions, size) for template in self._templates]
        *parts, scratch_bytes = zip(*map(made.__getitem__, self._template_numbers), strict=True)
        kernels, steps, arguments = map(np.concatenate, parts)
        kernels[:, _FIRST_STEP], steps[:, _FIRST_ARGUMENT] = (
            self._first_steps,
            self._first_arguments,
        )
        sorting = steps[:, _SORTING_OFFSET]
        steps[:, _SORTING_OFFSET] = np.where(sorting < 0, 0, scratch + sorting)
        arguments[:, 0] = slots[self._origins]
        arguments[:, 1] += starts[self._origins]
        head = segment.threads, workspace, segment.workspace_bytes
        arena_bytes = aligned(scratch + max(scratch_bytes))
        return Tables(head, [*self._functions], kernels, steps, arguments, arena_bytes)


def make_tables(
    segment: Segment, buffers: Sequence[Buffer], outside: Mapping[int, Place], size: SizeOf
) -> Tables:
    """For sizes that will not change."""
    return TableMaker(segment, buffers, outside)(outside, size)
