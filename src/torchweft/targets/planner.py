"""From a scheduled program and its code to a plan.

A buffer is a tensor if it crosses from one launch or call to another, or lies on an accelerator. A
tensor is allocated just before the first step that needs it, and freed after the last.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch.fx import Graph

from torchweft.core.records import Summary
from torchweft.ir import index as ix
from torchweft.ir import plan
from torchweft.ir.buffer import Buffer
from torchweft.ir.loops import Extern, Kernel, Program, View
from torchweft.targets.buffers import BufferTable
from torchweft.targets.calls import planned_call
from torchweft.targets.registry import Targets
from torchweft.targets.target import Code

Run = Sequence[Any]
"""One call, or kernels that start together."""


@dataclass(frozen=True)
class Scheduled:
    """What a plan is made from. It stays beside the plan, for `check` and for profiles."""

    graph: Graph
    program: Program
    targets: Targets
    code: Mapping[Kernel, Code]
    labels: Mapping[Kernel, str]
    packed_inputs: Sequence[int] = ()
    """The positions of the inputs that arrive in a saved-activation buffer, in its order."""
    conditions: Sequence[Any] = ()
    """It serves only sizes for which each of these comes out as in the example call."""


def make_plan(scheduled: Scheduled, summary: Summary | None = None) -> plan.Plan:
    return _Planner(scheduled).make(summary or Summary())


class _Planner:
    def __init__(self, scheduled: Scheduled) -> None:
        self._scheduled, self._program = scheduled, scheduled.program
        self._calls = [step for step in self._program.steps if isinstance(step, Extern)]
        self._runs = [(run, self._buffers(run)) for run in self._cut_into_runs()]
        self._users = Counter(buffer for _, buffers in self._runs for buffer in buffers)
        self._packed_outputs = self._packable_outputs()
        self._packed_in = [self._program.inputs[n].buffer for n in scheduled.packed_inputs]
        self._packed_out = [self._program.outputs[n].buffer for n in self._packed_outputs]
        self._tensors = self._tensor_views()
        self._table = BufferTable(self._tensors.values(), self._packed_in + self._packed_out)
        self._inputs = {view.buffer for view in self._program.inputs} & self._tensors.keys()
        self._kept = self._inputs | {view.buffer for view in self._program.outputs}
        self._made = self._inputs.copy()
        self._arena_bytes = 0

    def make(self, summary: Summary) -> plan.Plan:
        table, steps = self._table, list[plan.Step]()
        for device, runs in itertools.groupby(self._runs, lambda run: self._device_of(run[0][0])):
            together = [step for run, buffers in runs for step in self._steps(run, buffers)]
            target = device and self._scheduled.targets.on(device)
            steps += target.enclose(device, together, table) if target else together
        if empty := [b for b in self._tensors if b in self._kept and b not in self._made]:
            steps.append(plan.Allocate(table.numbers(empty)))  # Outputs with no elements.
        packed = set(self._packed_outputs)
        outputs = [table.view(x) for n, x in enumerate(self._program.outputs) if n not in packed]
        activations = table.numbers(self._packed_in), table.numbers(self._packed_out)
        codes = dict.fromkeys(self._scheduled.code.values())
        return plan.Plan(
            buffers=tuple(table.buffers),
            tensors=table.tensors,
            input_count=len(self._inputs),
            steps=tuple(steps),
            outputs=tuple(outputs),
            activations_in=activations[0],
            activations_out=activations[1],
            packed_outputs=tuple(self._packed_outputs),
            libraries=tuple(library for code in codes for library in code.build()),
            summary=replace(summary, arena_bytes=self._arena_bytes),
        )

    def _steps(self, run: Run, buffers: Sequence[Buffer]) -> Iterator[plan.Step]:
        table, tensors = self._table, [buffer for buffer in buffers if buffer in self._tensors]
        if isinstance(run[0], Extern):
            self._made.update(view.buffer for view in run[0].results)
        if new := [buffer for buffer in tensors if buffer not in self._made]:
            self._made.update(new)
            yield plan.Allocate(table.numbers(new))
        if isinstance(run[0], Extern):
            yield planned_call(run[0], table)
        else:
            code, labels = self._scheduled.code[run[0]], self._scheduled.labels
            yield (step := code.step(run, [labels[kernel] for kernel in run], table))
            self._arena_bytes = max(self._arena_bytes, code.arena_bytes(step, table))
        self._users.subtract(buffers)
        if finished := [b for b in tensors if b not in self._kept and not self._users[b]]:
            yield plan.Free(table.numbers(finished))

    def _cut_into_runs(self) -> Iterator[Run]:
        steps = self._program.steps
        for device, group in itertools.groupby(steps, lambda s: isinstance(s, Kernel) and s.device):
            together = list(group)
            if device:
                yield from self._scheduled.code[together[0]].launches(together)
            else:
                yield from ([call] for call in together)

    def _buffers(self, run: Run) -> list[Buffer]:
        code = self._scheduled.code
        each = (code[step].buffers(step) if step in code else step.buffers for step in run)
        return list(dict.fromkeys(itertools.chain.from_iterable(each)))

    def _device_of(self, step: Kernel | Extern) -> str:
        """The one whose run the step belongs to. Some calls, such as transfers, belong to none."""
        if isinstance(step, Kernel):
            return step.device
        device = step.call.results[0].device if step.results and not step.call.transfer else ""
        return device if device and self._scheduled.targets.on(device).encloses(step) else ""

    def _is_on_accelerator(self, buffer: Buffer) -> bool:
        return self._scheduled.targets.machine(buffer.device).is_accelerator

    def _tensor_views(self) -> dict[Buffer, View]:
        """Inputs come first. Of several views of one buffer, the first is the tensor."""
        crossing = [
            b for b, users in self._users.items() if users > 1 or self._is_on_accelerator(b)
        ]
        crossing += (buffer for call in self._calls for buffer in call.buffers)
        views = [
            *self._program.inputs,
            *(view for call in self._calls for view in call.results),
            *self._program.outputs,
            *(View(buffer, (buffer.size,), (1,)) for buffer in crossing),
        ]
        packed, tensors = {*self._packed_in, *self._packed_out}, dict[Buffer, View]()
        for view in views:
            if view.buffer not in packed and view.buffer.host_source is None:
                tensors.setdefault(view.buffer, view)
        return tensors

    def _packable_outputs(self) -> list[int]:
        """The saved outputs that nothing else holds as a tensor, and whose size is known early."""
        program = self._program
        returned = len(program.outputs) - program.saved
        tensors = {view.buffer for view in program.inputs + program.outputs[:returned]}
        tensors.update(buffer for call in self._calls for buffer in call.buffers)
        late = {name for call in self._calls for name in call.call.binds}

        def is_packable(buffer: Buffer) -> bool:
            symbols = (atom for atom in ix.atoms(buffer.size) if isinstance(atom, ix.Symbol))
            is_late = any(free.name in late for s in symbols for free in s.source.free_symbols)
            return not (buffer in tensors or is_late or self._is_on_accelerator(buffer))

        saved = range(returned, len(program.outputs))
        return [n for n in saved if is_packable(program.outputs[n].buffer)]
