"""Runs a segment as one native call, with the GIL released."""

from __future__ import annotations

import ctypes
import struct
from array import array
from collections.abc import Callable
from typing import Any

import numpy as np

from torchweft.compat import private
from torchweft.core.symbolic import Values
from torchweft.ir import formulas
from torchweft.ir.plan import Segment
from torchweft.runtime import openmp
from torchweft.runtime.frame import INPUT_ADDRESSES, Frame, Loader, SizeOf, per_sizes, scalar_format
from torchweft.runtime.memory import process_memory
from torchweft.targets.cpu import library as libraries
from torchweft.targets.cpu.tables import ARENA, SCALARS, Place, TableMaker, Tables, buffers_of


class NativeTables:
    """Tables in memory, as `weft_run` takes them."""

    def __init__(self, tables: Tables, library: ctypes.CDLL) -> None:
        addresses = np.array([openmp.address_of(getattr(library, x)) for x in tables.functions])
        steps = np.column_stack((addresses[tables.steps[:, 0]], tables.steps[:, 1:]))
        self._arrays = [*map(np.ascontiguousarray, (tables.kernels, steps, tables.arguments))]
        starts = (table.ctypes.data for table in self._arrays)
        self._head = array("q", (*openmp.entry_points(), *tables.head, *starts))
        self.address, self.arena_bytes = self._head.buffer_info()[0], tables.arena_bytes


def entry_point(library: ctypes.CDLL) -> Callable[[int, Any, int, int], int]:
    """`weft_run(tables, bases, first kernel, last kernel)`."""
    run = library["weft_run"]
    run.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int, ctypes.c_int]
    return run


class SegmentAction:
    """The table of bases holds the arena, inputs, activations, other tensors and host scalars."""

    def __init__(self, segment: Segment, loader: Loader) -> None:
        plan, used = loader.plan, buffers_of(segment)
        if segment.library not in loader.libraries:
            (built,) = (x for x in plan.libraries if x.key == segment.library)
            loader.libraries[segment.library] = libraries.load(built)
        library = loader.libraries[segment.library]
        self._labels = [kernel.label for kernel in segment.kernels]
        self._nests = [nest for kernel in segment.kernels for nest in kernel.nests]
        self._arena, self._run = process_memory().arena, entry_point(library)

        scalars = [n for n in used if plan.buffers[n].value]
        tensors = [n for n in used if plan.input_count <= n < len(plan.tensors)]
        packs = sorted({loader.packed_in[n] for n in used if n in loader.packed_in})
        self._slots = packs + tensors
        self._scalars = formulas.evaluator(tuple(plan.buffers[n].value for n in scalars))
        bases = {n: at for at, n in enumerate([*range(plan.input_count), *self._slots], ARENA + 1)}
        first_scalar, kinds = ARENA + 1 + len(bases), scalar_format(plan, scalars)
        self._pack = struct.Struct(f"{ARENA * 8}x{first_scalar - ARENA}q{kinds}").pack

        fixed: dict[int, Place] = {n: (bases[n], 0) for n in used if n in bases}
        fixed |= {n: (SCALARS, 8 * at) for at, n in enumerate(scalars, first_scalar)}
        make_tables = TableMaker(segment, plan.buffers, {*fixed, *loader.packed_in})

        def tables(size: SizeOf) -> NativeTables:
            places = fixed.copy()
            for slot in packs:
                packed = loader.activations[slot]
                offsets = zip(packed, loader.offsets(packed, size), strict=False)
                places |= {n: (bases[slot], offset) for n, offset in offsets}
            return NativeTables(make_tables(places, size), library)

        self._tables = per_sizes(tables)

    def __call__(self, frame: Frame, values: Values) -> None:
        tables = self._tables(values)
        arena = self._arena(tables.arena_bytes)
        others = [frame[n].data_ptr() for n in self._slots]
        bases = self._pack(arena, *frame[INPUT_ADDRESSES], *others, *self._scalars(values))
        if private.is_profiling():
            has_faulted = any(self._profiled(tables, bases, n) for n in range(len(self._labels)))
        else:
            has_faulted = self._run(tables.address, bases, 0, len(self._labels)) != 0
        if has_faulted:
            step, number, value, extent = (ctypes.c_int64 * 4).from_address(arena)
            raise self._nests[step - 1].faults[number].error(value, extent)

    def _profiled(self, tables: NativeTables, bases: bytes, kernel: int) -> bool:
        with private.profiler_range(self._labels[kernel]):
            return self._run(tables.address, bases, kernel, kernel + 1) != 0
