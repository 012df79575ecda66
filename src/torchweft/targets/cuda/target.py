"""A GPU as a target: each kernel is a Triton function, and a warm step is one CUDA graph."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Self

import torch

from torchweft.core import drivers
from torchweft.core.options import Options
from torchweft.ir import formulas, plan
from torchweft.ir import index as ix
from torchweft.ir.buffer import Buffer
from torchweft.ir.loops import Extern, Kernel, Program
from torchweft.targets.bench import Bench, made_up
from torchweft.targets.buffers import BufferTable, planned_faults
from torchweft.targets.cuda import generate
from torchweft.targets.cuda.generate import TileFunction
from torchweft.targets.cuda.launch import DeviceAction, launch_numbers, load_function
from torchweft.targets.cuda.machine import GPU
from torchweft.targets.cuda.runs import can_be_captured, plan_run
from torchweft.targets.target import Code, Target, Use


@dataclass(frozen=True)
class CudaTarget(Target):
    records_graphs: bool

    loaders = MappingProxyType({plan.DeviceRun: DeviceAction})

    @classmethod
    def local(cls, options: Options, use: Use) -> Self:
        return cls(GPU, options.cuda_graphs)

    def generate(self, kernels: Sequence[Kernel], program: Program) -> CudaCode:
        return CudaCode(generate.write_functions(kernels, program))

    def encloses(self, call: Extern) -> bool:
        return can_be_captured(call)

    def enclose(
        self, device: str, steps: Sequence[plan.Step], table: BufferTable
    ) -> Sequence[plan.Step]:
        return [plan_run(device, steps, table, self.records_graphs)]


class CudaCode(Code):
    def __init__(self, functions: dict[Kernel, TileFunction]) -> None:
        self._functions = functions

    def source(self, kernels: Sequence[Kernel]) -> str:
        return generate.source_of(map(self._functions.__getitem__, kernels))

    def reordered(self, program: Program) -> Program:
        return generate.gather_alike(program, self._functions)

    def launches(self, kernels: Sequence[Kernel]) -> Sequence[Sequence[Kernel]]:
        """Neighbours with one text share a launch, unless one needs another."""
        groups: list[list[Kernel]] = []
        touched: set[Buffer] = set()
        written: set[Buffer] = set()
        for kernel in kernels:
            function = self._functions[kernel]
            if not (
                groups
                and function.name == self._functions[groups[-1][0]].name
                and len(groups[-1]) < function.most_members
                and written.isdisjoint(kernel.buffers)
                and touched.isdisjoint(kernel.written)
            ):
                groups.append([])
                touched, written = set(), set()
            groups[-1].append(kernel)
            touched.update(kernel.buffers)
            written.update(kernel.written)
        return groups

    def buffers(self, kernel: Kernel) -> Sequence[Buffer]:
        """Some scratch stays in registers."""
        return self._functions[kernel].buffers

    def step(self, kernels: Sequence[Kernel], labels: list[str], table: BufferTable) -> plan.Launch:
        first = self._functions[kernels[0]]
        written = (b for kernel in kernels for b in self.buffers(kernel) if b in kernel.written)
        return plan.Launch(
            labels[0],
            first.name,
            first.source(len(kernels)),
            first.warps,
            first.uses_table,
            tuple(_member(self._functions[kernel], table) for kernel in kernels),
            table.numbers(dict.fromkeys(written)),
        )

    def identity(self, kernel: Kernel) -> object:
        return drivers.for_device(kernel.device).name(), self._functions[kernel].name

    def bench(self, kernel: Kernel) -> Bench:
        return GpuBench(kernel)


def _member(function: TileFunction, table: BufferTable) -> plan.Member:
    bounds = dict.fromkeys(_magnitude(index, table.size) for index in function.indices)
    largest = max((bound for bound in bounds if isinstance(bound, int)), default=0)
    return plan.Member(
        table.numbers(function.buffers),
        table.sizes(function.sizes),
        table.numbers(function.scalars),
        planned_faults(function.faults),
        table.size(function.programs),
        (largest, *(bound for bound in bounds if not isinstance(bound, int))),
    )


def _magnitude(index: ix.Index, size: Callable[[ix.Size], plan.Size]) -> plan.Size:
    """No less than that of any value that computing the index goes through."""

    def of_atom(atom: ix.Atom) -> plan.Size:
        if isinstance(atom, ix.Symbol):
            value = size(atom.index)
            return abs(value) if isinstance(value, int) else f"abs({value})"
        if not isinstance(atom, ix.Quotient):
            return size(atom.extent)
        inner, extent = _magnitude(atom.inner, size), size(atom.extent)
        if isinstance(inner, int) and isinstance(extent, int):
            return inner // max(extent, 1)
        return f"({inner}) // max({extent}, 1)"

    terms = (formulas.product([abs(n), *map(of_atom, atoms)]) for atoms, n in ix.terms(index))
    return formulas.total(terms)


class _ExampleTable(BufferTable):
    def size(self, size: ix.Size) -> plan.Size:
        return ix.hint(size)


class GpuBench(Bench):
    """Stretches the elements of a block and its warps."""

    _STRETCHES = MappingProxyType({1: ((0.5, 2), (0.5,)), 2: ((0.25, 0.5, 2, 4), (0.25, 0.5, 2))})

    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        self._driver = drivers.for_device(kernel.device)
        for buffer in kernel.scratch:
            self._memory[buffer] = made_up(buffer, torch.Generator()).to(kernel.device)

    def _schedule(self, kernel: Kernel) -> Hashable:
        return generate.write_function(kernel).name

    def _launcher(self, kernel: Kernel) -> Callable[[], object]:
        function, table = generate.write_function(kernel), _ExampleTable(())
        scalars = [self._memory[buffer].view(torch.int64) for buffer in function.scalars]
        faults = torch.zeros(1 + 2 * len(function.faults), dtype=torch.int64, device=kernel.device)
        status = torch.cat([faults, *scalars])
        slots = [*range(len(faults), len(status)), *[1] * bool(function.faults)]
        programs, numbers = launch_numbers([_member(function, table)], [slots], table.example)
        tensors = [status] * function.uses_table + [self._memory[b] for b in function.buffers]
        loaded = load_function(function.name, function.source(1))

        def launch() -> None:
            with self._driver.current():
                self._driver.launch(loaded, programs, function.warps, [*tensors, *numbers])

        return launch

    def _seconds(self, launch: Callable[[], object]) -> float:
        with self._driver.current():
            return self._driver.seconds(launch)
