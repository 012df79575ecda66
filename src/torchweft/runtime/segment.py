"""Kernels that run as one native call, with the GIL released."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Sequence

from torchweft.compat import private
from torchweft.core.symbolic import Values, evaluator
from torchweft.ir.buffer import Buffer
from torchweft.ir.index import hint
from torchweft.ir.loops import Kernel
from torchweft.ir.machine import Machine
from torchweft.runtime.memory import process_memory
from torchweft.runtime.plan import ARENA, SCALARS, Code, Place, Plan, Planner, entry_point
from torchweft.runtime.registers import (
    INPUT_ADDRESSES,
    RegisterFile,
    Registers,
    SizeOf,
    by_sizes,
    slab_offsets,
)


class Segment:
    """The table of bases holds the arena, inputs, slabs, other tensors and host scalars."""

    def __init__(
        self, kernels: Sequence[Kernel], code: Code, file: RegisterFile, machine: Machine
    ) -> None:
        buffers = list(dict.fromkeys(buffer for kernel in kernels for buffer in kernel.buffers))
        scalars = [buffer for buffer in buffers if buffer.host_source is not None]
        inputs = {buffer: (slot, 0) for slot, buffer in enumerate(file.inputs, ARENA + 1)}
        tensors = [buffer for buffer in buffers if buffer in file.numbers and buffer not in inputs]
        slabs = sorted({file.slab_of[buffer] for buffer in buffers if buffer in file.slab_of})
        self._registers = slabs + [file.numbers[buffer] for buffer in tensors]
        self._scalars = evaluator([buffer.host_source for buffer in scalars])
        first_slab = ARENA + 1 + len(inputs)
        first_scalar = first_slab + len(self._registers)
        kinds = "".join("d" if buffer.dtype.is_float else "q" for buffer in scalars)
        self._pack = struct.Struct(f"{ARENA * 8}x{first_scalar - ARENA}q{kinds}").pack
        self._functions = [code.functions[nest] for kernel in kernels for nest in kernel.nests]
        self._names = [code.names[kernel] for kernel in kernels]
        self._arena, self._run = process_memory().arena, entry_point(code.library)

        places: dict[Buffer, Place] = {
            b: (SCALARS, 8 * n) for n, b in enumerate(scalars, first_scalar)
        }
        places |= inputs | {b: (slot, 0) for slot, b in enumerate(tensors, first_slab + len(slabs))}
        packed = [buffer for n in slabs for buffer in file.slabs[n]]
        planner = Planner(kernels, code, {*places, *packed}, machine)

        def plan(size: SizeOf) -> Plan:
            in_slabs = {
                buffer: (slot, offset)
                for slot, n in enumerate(slabs, first_slab)
                for buffer, offset in zip(
                    file.slabs[n], slab_offsets(file.slabs[n], size), strict=False
                )
            }
            return planner(size, places | in_slabs)

        sizes = [buffer.size for buffer in buffers + packed]
        sizes += (
            n
            for kernel in kernels
            for nest in kernel.nests
            for n in (*nest.extents, nest.tiled_extent)
        )
        sizes += (n for f in self._functions for n in (*f.sizes, *(at for _, at in f.pointers)))
        self._plan = by_sizes(sizes, plan)
        self.example_plan = lambda: plan(hint)

    def __call__(self, registers: Registers, values: Values) -> None:
        plan = self._plan(values)
        arena = self._arena(plan.arena_bytes)
        others = [registers[n].data_ptr() for n in self._registers]
        bases = self._pack(arena, *registers[INPUT_ADDRESSES], *others, *self._scalars(values))
        if private.is_profiling():
            has_faulted = any(self._profiled(plan, bases, n) for n in range(len(self._names)))
        else:
            has_faulted = self._run(plan.address, bases, 0, len(self._names)) != 0
        if has_faulted:
            step, number, value, extent = (ctypes.c_int64 * 4).from_address(arena)
            fault = self._functions[step - 1].faults[number]
            raise fault.exception(fault.message.format(value=value, extent=extent))

    def _profiled(self, plan: Plan, bases: bytes, kernel: int) -> bool:
        with private.profiler_range(self._names[kernel]):
            return self._run(plan.address, bases, kernel, kernel + 1) != 0
