"""The CPU as a target: each nest is a C function, and a run of kernels is one native call."""

from __future__ import annotations

import itertools
import struct
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Self

from torchweft.core.jobs import Jobs, usable_cores
from torchweft.core.options import Options
from torchweft.ir import index as ix
from torchweft.ir import plan
from torchweft.ir.buffer import Buffer
from torchweft.ir.loops import Kernel, Nest, Program, View
from torchweft.ir.microkernels import GroupedMatmul, Matmul
from torchweft.runtime.memory import process_memory
from torchweft.runtime.processor import VECTOR_WIDTHS, Processor, host_processor
from torchweft.schedule.tiles import block_limits, streamed_bytes
from torchweft.targets.bench import Bench
from torchweft.targets.buffers import BufferTable, planned_faults
from torchweft.targets.cpu import generate, library
from torchweft.targets.cpu.launch import NativeTables, SegmentAction, entry_point
from torchweft.targets.cpu.machine import Cpu
from torchweft.targets.cpu.microkernels import TACTIC_CHOICES, TACTICS, USUAL_ROUTINES
from torchweft.targets.cpu.nests import is_sortable
from torchweft.targets.cpu.tables import ARENA, NOTHING, buffers_of, make_tables
from torchweft.targets.cpu.tiling import choose_tiling
from torchweft.targets.target import Code, Target, Use


@dataclass(frozen=True)
class CpuTarget(Target):
    machine: Cpu
    processor: Processor
    widths: tuple[int, ...]
    """The numbers of lanes that its source is right for. A saved step may meet narrower vectors."""

    loaders = MappingProxyType({plan.Segment: SegmentAction})

    @classmethod
    def local(cls, options: Options, use: Use) -> Self:
        processor = host_processor()
        machine = Cpu.of(processor, options, not use.is_standalone)
        narrower = (int(bits) // 32 for bits in VECTOR_WIDTHS if int(bits) < processor.vector_bits)
        return cls(machine, processor, (*(narrower if use.is_standalone else ()), machine.lanes))

    def generate(self, kernels: Sequence[Kernel], program: Program) -> CpuCode:
        return CpuCode(kernels, self)

    def prepare(self, jobs: Jobs, nests: Iterable[Nest] = ()) -> None:
        if usable_cores() > 1:
            library.prepare(generate.routines_of(nests) or USUAL_ROUTINES, self.processor, jobs)


class CpuCode(Code):
    def __init__(self, kernels: Sequence[Kernel], target: CpuTarget) -> None:
        self._machine, self._processor = target.machine, target.processor
        self._functions = generate.write_functions(kernels, target.widths, target.machine.threads)
        self._library: plan.Library | None = None

    def source(self, kernels: Sequence[Kernel]) -> str:
        return generate.source_of(self._functions[n] for kernel in kernels for n in kernel.nests)

    @property
    def library(self) -> plan.Library:
        return self.build()[0]

    def build(self, jobs: Jobs | None = None) -> tuple[plan.Library, ...]:
        if self._library is None:
            units = generate.translation_units(self._functions.values(), usable_cores())
            routines = generate.routines_of(self._functions)
            self._library = library.build(units, routines, self._processor, jobs)
        return (self._library,)

    def step(
        self, kernels: Sequence[Kernel], labels: list[str], table: BufferTable
    ) -> plan.Segment:
        machine, lengths = self._machine, list[int]()
        for _, body in itertools.groupby(kernels, lambda kernel: kernel.trip or kernel):
            length = len(list(body))
            lengths += [length] + [0] * (length - 1)
        return plan.Segment(
            self.library.key,
            machine.threads,
            machine.serial_cycles,
            max(machine.workspace_bytes(nest) for kernel in kernels for nest in kernel.nests),
            tuple(
                self._kernel(*each, table) for each in zip(kernels, labels, lengths, strict=True)
            ),
        )

    def _kernel(self, kernel: Kernel, label: str, length: int, table: BufferTable) -> plan.Kernel:
        machine, (taller, wider), blocks = self._machine, kernel.stretch, None
        if kernel.columns is not None:
            limits = block_limits(kernel, machine)
            blocks = plan.Blocks(
                table.size(kernel.columns),
                round(limits.most_rows * taller),
                limits.row_multiple,
                round(limits.most_columns * min(wider, 1)),
                limits.column_multiple,
            )
        asked = filter(None, (machine.tile_limits(nest).cache_bytes for nest in kernel.nests))
        is_scatter = all(nest.owner for nest in kernel.nests)
        is_split = any(nest.is_split for nest in kernel.nests)
        return plan.Kernel(
            label,
            nests=tuple(self._nest(nest, kernel, table) for nest in kernel.nests),
            scratch=table.numbers(kernel.scratch),
            rows=table.size(kernel.rows),
            cut="destinations" if is_scatter else "terms" if is_split else "rows",
            streamed_bytes=table.size(streamed_bytes(kernel)),
            cache_bytes=min(asked, default=2 * machine.l1_bytes),
            stretch=taller,
            blocks=blocks,
            trips=table.size(kernel.trips),
            body_length=length,
        )

    def _nest(self, nest: Nest, kernel: Kernel, table: BufferTable) -> plan.Nest:
        trip, tactics = kernel.trip, TACTICS.index

        def pointer(buffer: Buffer, offset: ix.Index) -> tuple[int, plan.Size, plan.Size]:
            step = ix.coefficient(offset, trip) if trip else 0
            start = offset - step * trip.index if trip else offset
            return table.number(buffer), table.size(start), table.size(step)

        function, limits = self._functions[nest], self._machine.tile_limits(nest)
        written = (store.target.buffer for store in nest.stores)
        return plan.Nest(
            function.name,
            pointers=tuple(itertools.starmap(pointer, function.pointers)),
            sizes=table.sizes(kernel.tactics if x == tactics else x for x in function.sizes),
            buffers=table.numbers(nest.buffers),
            partial=table.numbers(buffer for buffer in written if buffer.is_partial),
            faults=planned_faults(function.faults),
            tiled_extent=table.size(nest.tiled_extent),
            steps=table.size(ix.product(nest.extents)),
            cycles_per_step=self._machine.cycles_per_step(nest),
            least_rows=limits.least_rows,
            row_multiple=limits.row_multiple,
            sortable_steps=table.size(
                nest.extents[0] if is_sortable(nest, self._machine.threads) else 0
            ),
        )

    def arena_bytes(self, step: plan.Step, table: BufferTable) -> int:
        assert isinstance(step, plan.Segment)
        outside = {
            n: (NOTHING, 0)
            for n in buffers_of(step)
            if n < len(table.tensors) or n in table.packed or table.buffers[n].value
        }
        return make_tables(step, table.buffers, outside, table.example).arena_bytes

    def identity(self, kernel: Kernel) -> object:
        return self._processor, [self._functions[nest].name for nest in kernel.nests]

    def bench(self, kernel: Kernel) -> Bench:
        return CpuBench(kernel, self)


class CpuBench(Bench):
    """Tries tiles of other sizes, and other tactics for products. Both are only arguments."""

    _STRETCHES = MappingProxyType(
        {1: ((0.5, 2), (0.5,)), 2: ((0.25, 0.5, 0.75, 1.5, 2, 4), (0.25, 0.5, 0.75))}
    )

    def __init__(self, kernel: Kernel, code: CpuCode) -> None:
        super().__init__(kernel)
        self._code, self._library = code, library.load(code.library)
        self._table = BufferTable(View(buffer, (buffer.size,), (1,)) for buffer in self._memory)

    def _schedule(self, kernel: Kernel) -> Hashable:
        segment = self._code.step([kernel], [""], self._table)
        return choose_tiling(segment.kernels[0], segment, self._table.example), kernel.tactics

    def _tactic_choices(self) -> Sequence[Sequence[int]]:
        has_products = any(isinstance(n, Matmul | GroupedMatmul) for n in self._kernel.nests)
        return TACTIC_CHOICES if has_products else ()

    def _launcher(self, kernel: Kernel) -> Callable[[], object]:
        table, run = self._table, entry_point(self._library)
        segment = self._code.step([kernel], [""], table)
        places = {n: (ARENA + 1 + n, 0) for n in range(len(self._memory))}
        tables = make_tables(segment, table.buffers, places, table.example)
        native = NativeTables(tables, self._library)

        def launch() -> int:
            arena = process_memory().arena(tables.arena_bytes)
            bases = [0] * ARENA + [arena, *(x.data_ptr() for x in self._memory.values())]
            return run(native.address, struct.pack(f"{len(bases)}q", *bases), 0, 1)

        return launch
