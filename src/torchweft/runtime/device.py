"""A run of kernels and library calls on one GPU, which needs nothing of the host once it starts."""

from __future__ import annotations

from collections.abc import Sequence

from torchweft.core import drivers
from torchweft.core.devices import uses_triton
from torchweft.core.symbolic import Values, evaluator
from torchweft.ir import index as ix
from torchweft.ir.buffer import Buffer
from torchweft.ir.loops import Extern, Kernel
from torchweft.runtime.launch import Launch
from torchweft.runtime.plan import Code
from torchweft.runtime.registers import TABLE, Action, RegisterFile, Registers
from torchweft.runtime.replay import Edge, Replay
from torchweft.runtime.table import Table


def gpu_of(step: Kernel | Extern) -> str | None:
    """The GPU whose run the step belongs to. A transfer or a fallback belongs to none."""
    if isinstance(step, Kernel):
        return step.device if uses_triton(step.device) else None
    call = step.call
    device = call.results[0].device if call.is_library and not call.transfer else ""
    return device if uses_triton(device) else None


def launches(kernels: Sequence[Kernel], code: Code) -> list[list[Kernel]]:
    """Neighbours with one text share a launch, unless one needs another."""
    groups: list[list[Kernel]] = []
    touched: set[Buffer] = set()
    written: set[Buffer] = set()
    for kernel in kernels:
        function = code.tile_functions[kernel]
        if not (
            groups
            and function.name == code.tile_functions[groups[-1][0]].name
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


class DeviceRun:
    """Whoever makes it fills `actions`, with the help of `launch`."""

    def __init__(self, device: str, steps: Sequence[Kernel | Extern], code: Code) -> None:
        self.actions: list[Action] = []
        self._steps, self._code, self._driver = steps, code, drivers.for_device(device)
        self._functions = [code.tile_functions[s] for s in steps if isinstance(s, Kernel)]
        scalars = dict.fromkeys(scalar for f in self._functions for scalar in f.scalars)
        self._table = Table([*scalars], self._driver)
        self._uses_table = any(function.uses_table for function in self._functions)
        self._run: Action = self._run_actions

    def launch(self, kernels: Sequence[Kernel], file: RegisterFile) -> Launch:
        members = [self._code.tile_functions[kernel] for kernel in kernels]
        return Launch(members, self._code.names[kernels[0]], file, self._table, self._driver)

    def replay_as_graph(
        self, file: RegisterFile, taken: set[Buffer], live: set[Buffer], opaque: set[Buffer]
    ) -> None:
        """`taken` exist before the run, and `live` after it. `opaque` ones cannot be copied."""
        used = {b for step in self._steps for b in step.buffers if b in file.numbers}
        taken, made = taken & used, (live & used) - taken
        if any(b in opaque or b.device != self._driver.device for b in taken | made):
            return
        written = {b for step in self._steps if isinstance(step, Kernel) for b in step.written}
        table, inputs = [TABLE] * self._uses_table, set(file.inputs)

        def numbers(buffers: set[Buffer]) -> list[int]:
            return sorted(file.numbers[buffer] for buffer in buffers)

        edge = Edge(
            numbers(taken) + table,
            numbers(taken & written) + table,
            numbers(made),
            numbers(taken - live),
        )
        views = [v for s in self._steps if isinstance(s, Extern) for v in s.operands + s.results]
        views += (file.views[buffer] for buffer in used)
        sizes = [n for view in views for n in (*view.shape, *view.strides, view.offset)]
        sizes += (n for function in self._functions for n in function.sizes)
        fixed = [a.source for size in sizes for a in ix.atoms(size) if isinstance(a, ix.Symbol)]
        fixed += (n for step in self._steps if isinstance(step, Extern) for n in step.call.numbers)
        moving, key = {*numbers(taken - inputs), *table}, evaluator([*dict.fromkeys(fixed)])
        self._run = Replay(self._run_actions, edge, moving, key, self._driver)

    def _run_actions(self, registers: Registers, values: Values) -> None:
        for action in self.actions:
            action(registers, values)

    def __call__(self, registers: Registers, values: Values) -> None:
        with self._driver.current():
            if self._uses_table:
                registers[TABLE] = self._table.upload(values)
            self._run(registers, values)
            self._table.raise_any_fault(registers[TABLE])
