"""A compiled program that can be called: native segments, with calls to PyTorch between them.

A tensor is allocated just before the first step that needs it, and dropped after the last. On a GPU
every buffer is such a tensor, from PyTorch's allocator or from the memory of a CUDA graph.
"""

from __future__ import annotations

import itertools
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph

from torchweft.compat.private import below_autograd, disable_autocast
from torchweft.core.devices import uses_triton
from torchweft.core.records import RECENT_RUNS, Span
from torchweft.core.symbolic import Values
from torchweft.ir import index as ix
from torchweft.ir.buffer import Buffer
from torchweft.ir.index import Size
from torchweft.ir.loops import Extern, Kernel, Program, View
from torchweft.ir.machine import Machine
from torchweft.runtime.device import DeviceRun, gpu_of, launches
from torchweft.runtime.memory import process_memory
from torchweft.runtime.plan import Code
from torchweft.runtime.registers import (
    SLAB_OUT,
    Action,
    RegisterFile,
    Registers,
    addresses_of,
    by_sizes,
    slab_offsets,
)
from torchweft.runtime.segment import Segment

Run = Sequence[Any]
"""One call, or kernels that start together."""


class Executable:
    """`packed_inputs` are the positions of the inputs that arrive in a slab, in its order."""

    inspector: Callable[..., tuple[list[Tensor], Tensor | None]] | None = None
    """While one is set, it gets each call: `inspector(executable, inputs, values, slab)`."""

    def __init__(
        self,
        program: Program,
        code: Code,
        machine: Machine,
        packed_inputs: Sequence[int],
        graph: Graph | None = None,
        replays: bool = False,
    ) -> None:
        self.program, self.code, self.machine, self.graph = program, code, machine, graph
        self.packed_inputs = packed_inputs
        self.runs: deque[Span] = deque(maxlen=RECENT_RUNS)
        self.packed_outputs = _packable_outputs(program)
        slabs = (
            [program.inputs[n].buffer for n in packed_inputs],
            [program.outputs[n].buffer for n in self.packed_outputs],
        )
        runs = _runs(program.steps, code)
        users = Counter(buffer for run in runs for buffer in _buffers(run, code))
        calls = [step for step in program.steps if isinstance(step, Extern)]
        given = [*program.inputs, *(view for call in calls for view in call.results)]
        crossing = [b for b in users if users[b] > 1 or uses_triton(b.device)]
        crossing += (buffer for call in calls for buffer in call.buffers)
        file = RegisterFile(
            slabs,
            program.inputs,
            [*given, *program.outputs, *(View(b, (b.size,), (1,)) for b in crossing)],
        )
        outputs = [view for view in program.outputs if view.buffer not in file.slab_of]
        self._spare = [None] * (len(file.views) - len(file.inputs) + 1)  # The last is TABLE.
        self._outputs = [file.reader(view) for view in outputs]
        saved = slabs[SLAB_OUT]
        self._slab_bytes = by_sizes(
            [b.size for b in saved], lambda size: slab_offsets(saved, size)[-1]
        )

        kept = {view.buffer for view in (*program.inputs, *outputs)}
        arranger = _Arranger(program, code, machine, file, kept, replays)
        self._actions = arranger.arrange(runs)

    def __call__(
        self,
        inputs: Sequence[Any],
        values: Values,
        slab: Tensor | None = None,
        addresses: list[int] | None = None,
    ) -> tuple[list[Tensor], Tensor | None]:
        if self.inspector:
            return self.inspector(self, inputs, values, slab)
        started = time.perf_counter()
        results = self.run(inputs, values, slab, addresses)
        self.runs.append((started, time.perf_counter()))
        return results

    @property
    def probes(self) -> Mapping[Any, View]:
        return self.program.probes()

    def run(
        self,
        inputs: Sequence[Any],
        values: Values,
        slab: Tensor | None = None,
        addresses: list[int] | None = None,
    ) -> tuple[list[Tensor], Tensor | None]:
        """The outputs that are tensors of their own, and the slab that holds the others."""
        registers: Registers = [
            slab,
            None,
            addresses or addresses_of(inputs),
            *inputs,
            *self._spare,
        ]
        if self.packed_outputs:
            size = self._slab_bytes(values)
            registers[SLAB_OUT] = process_memory().tensor((size,), (1,), torch.uint8, size)
        for action in self._actions:
            action(registers, values)
        return [read(registers, values) for read in self._outputs], registers[SLAB_OUT]

    def arena_bytes(self) -> int:
        """At the sizes of the example call."""
        segments = (action for action in self._actions if isinstance(action, Segment))
        return max((segment.example_plan().arena_bytes for segment in segments), default=0)


class _Arranger:
    """Puts allocations before each run and drops after it, and gathers a GPU's runs into one."""

    def __init__(
        self,
        program: Program,
        code: Code,
        machine: Machine,
        file: RegisterFile,
        kept: set[Buffer],
        replays: bool,
    ) -> None:
        self._code, self._machine, self._file, self._replays = code, machine, file, replays
        self._droppable = file.views.keys() - kept
        self._live = set(file.inputs)
        self._users: Counter[Buffer] = Counter()
        self._opaque = {
            view.buffer
            for step in program.steps
            if isinstance(step, Extern)
            for view, stage in zip(step.results, step.call.results, strict=True)
            if stage.dtype is None
        }

    def arrange(self, runs: Sequence[Run]) -> list[Action]:
        self._users.update(buffer for run in runs for buffer in _buffers(run, self._code))
        actions: list[Action] = []
        for gpu, grouped in itertools.groupby(runs, lambda run: gpu_of(run[0])):
            together = list(grouped)
            if gpu:
                actions.append(self._on_gpu(gpu, together))
            else:
                actions += (action for run in together for action in self._actions(run, None))
        if empty := [*self._file.views.keys() - self._live - self._droppable]:
            actions.append(self._file.allocator(empty))  # Outputs with no elements.
        return actions

    def _on_gpu(self, gpu: str, runs: Sequence[Run]) -> DeviceRun:
        whole = DeviceRun(gpu, [step for run in runs for step in run], self._code)
        before = self._live.copy()
        whole.actions += (action for run in runs for action in self._actions(run, whole))
        if self._replays:
            whole.replay_as_graph(self._file, before, self._live, self._opaque)
        return whole

    def _actions(self, run: Run, gpu: DeviceRun | None) -> Iterator[Action]:
        file, buffers = self._file, _buffers(run, self._code)
        if isinstance(run[0], Extern):
            self._live.update(view.buffer for view in run[0].results)
        if new := [b for b in buffers if b in file.views and b not in self._live]:
            yield file.allocator(new)
        if isinstance(run[0], Extern):
            yield _caller(run[0], file)
        else:
            yield gpu.launch(run, file) if gpu else Segment(run, self._code, file, self._machine)
        self._users.subtract(buffers)
        if finished := [b for b in buffers if b in self._droppable and not self._users[b]]:
            yield _dropper([file.numbers[buffer] for buffer in finished])
        self._live.update(new)
        self._live.difference_update(finished)


def _runs(steps: Sequence[Kernel | Extern], code: Code) -> list[list[Any]]:
    """Each call alone, the host's kernels between calls together, and a GPU's by launch."""
    runs: list[list[Any]] = []
    for device, run in itertools.groupby(steps, lambda s: isinstance(s, Kernel) and s.device):
        together: list[Any] = list(run)
        if not device:
            runs += ([call] for call in together)
        else:
            runs += launches(together, code) if uses_triton(device) else [together]
    return runs


def _buffers(run: Run, code: Code) -> list[Buffer]:
    """Those that need memory: a GPU keeps some scratch in registers."""
    holders = (code.tile_functions.get(step, step) for step in run)
    return list(dict.fromkeys(buffer for holder in holders for buffer in holder.buffers))


def _packable_outputs(program: Program) -> list[int]:
    """The saved outputs that nothing else holds as a tensor, and whose size is known on entry."""
    calls = [step for step in program.steps if isinstance(step, Extern)]
    returned = len(program.outputs) - program.saved
    tensors = {view.buffer for view in program.inputs + program.outputs[:returned]}
    tensors.update(buffer for call in calls for buffer in call.buffers)
    late = {name for call in calls for name in call.call.binds}

    def is_known(size: Size) -> bool:
        symbols = (atom for atom in ix.atoms(size) if isinstance(atom, ix.Symbol))
        return not any(free.name in late for s in symbols for free in s.source.free_symbols)

    saved = list(enumerate(program.outputs))[returned:]
    tensors.update(view.buffer for _, view in saved if uses_triton(view.buffer.device))
    return [n for n, view in saved if view.buffer not in tensors and is_known(view.buffer.size)]


def _caller(step: Extern, file: RegisterFile) -> Action:
    invoke, operands = step.call.invoke, [file.reader(view) for view in step.operands]
    numbers = [file.numbers[view.buffer] for view in step.results]

    def call(registers: Registers, values: Values) -> None:
        with below_autograd(), disable_autocast():  # The graph already holds what these would add.
            results = invoke(values, *[read(registers, values) for read in operands])
        for number, result in zip(numbers, results, strict=True):
            registers[number] = result

    return call


def _dropper(numbers: Sequence[int]) -> Action:
    def drop(registers: Registers, values: Values) -> None:
        for number in numbers:
            registers[number] = None

    return drop
