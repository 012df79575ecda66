"""A compiled program that can be called: native segments, with calls to PyTorch between them.

A buffer that one segment keeps to itself lives in the arena. What a forward saves for its backward
lives in one slab. Everything else is a tensor, held in a register from its first use to its last.
"""

from __future__ import annotations

import ctypes
import functools
import itertools
import struct
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from torchweft.core.private import below_autograd, disable_autocast
from torchweft.core.symbolic import Values, evaluator
from torchweft.ir import index as ix
from torchweft.ir.index import Size
from torchweft.ir.loops import Buffer, Extern, Kernel, Nest, Program, View
from torchweft.lowering.values import TORCH_TYPES
from torchweft.runtime.memory import process_memory
from torchweft.runtime.plan import ARENA, SCALARS, NestFunction, Place, Plan, Planner
from torchweft.schedule.costs import Machine
from torchweft.schedule.memory import aligned

_REMEMBERED_SIZES = 256
_SLAB_IN, _SLAB_OUT = 0, 1
Registers = list[Any]


class _Sized:
    """`work(size)`, remembered for each value of the symbols in `sizes`."""

    def __init__(self, sizes: Iterable[Size], work: Callable[[Callable[[Size], int]], Any]) -> None:
        symbols = list({a: 0 for size in sizes for a in ix.atoms(size) if isinstance(a, ix.Symbol)})
        self._key = evaluator([symbol.source for symbol in symbols])

        @functools.lru_cache(_REMEMBERED_SIZES)
        def at(key: tuple[int, ...]) -> Any:
            known = dict(zip(symbols, key, strict=True))
            return work(lambda size: ix.value_at(size, known))

        self._at = at

    def __call__(self, values: Values) -> Any:
        return self._at(self._key(values))


def _slab_offsets(buffers: Sequence[Buffer], size: Callable[[Size], int]) -> list[int]:
    """Where each buffer starts, and at the end, how large the slab is."""
    return list(itertools.accumulate((aligned(size(b.bytes)) for b in buffers), initial=0))


class Executable:
    """`packed_inputs` are the positions of the inputs that arrive in a slab, in its order."""

    def __init__(
        self,
        program: Program,
        functions: Mapping[Nest, NestFunction],
        library: ctypes.CDLL | None,
        machine: Machine,
        packed_inputs: Sequence[int],
    ) -> None:
        self.program, self.functions, self.library, self.machine = (
            program,
            functions,
            library,
            machine,
        )
        self.packed_outputs = _packable_outputs(program)
        self.slabs = (
            [program.inputs[n].buffer for n in packed_inputs],
            [program.outputs[n].buffer for n in self.packed_outputs],
        )
        inputs = [view for n, view in enumerate(program.inputs) if n not in packed_inputs]
        outputs = [view for n, view in enumerate(program.outputs) if n not in self.packed_outputs]
        runs = _runs(program.steps)
        users = Counter(b for run in runs for b in {b for step in run for b in step.buffers})
        shared = [
            b
            for run in runs
            for s in run
            for b in s.buffers
            if users[b] > 1 or isinstance(s, Extern)
        ]
        self.views: dict[Buffer, View] = {}
        for view in [
            *inputs,
            *(v for s in program.steps if isinstance(s, Extern) for v in s.results),
            *outputs,
        ]:
            self.views.setdefault(view.buffer, view)
        for buffer in shared:
            if buffer.host_source is None and not any(buffer in slab for slab in self.slabs):
                self.views.setdefault(buffer, View(buffer, (buffer.size,), (1,)))
        self.registers = {buffer: n for n, buffer in enumerate(self.views, start=2)}
        self._spare = [None] * (len(self.views) - len(inputs))

        alive = {view.buffer for view in inputs}
        last_use = {b: n for n, run in enumerate(runs) for step in run for b in step.buffers}
        kept = {view.buffer for view in outputs}
        self._steps: list[tuple[Callable[[Registers, Values], None], list[int]]] = []
        for n, run in enumerate(runs):
            used = [
                b for b in dict.fromkeys(b for step in run for b in step.buffers) if b in self.views
            ]
            results = {v.buffer for s in run if isinstance(s, Extern) for v in s.results}
            new = [b for b in used if b not in alive and b not in results]
            alive.update(used)
            step = (
                _Call(self, run[0], new) if isinstance(run[0], Extern) else _Segment(self, run, new)
            )
            self._steps.append(
                (step, [self.registers[b] for b in used if last_use[b] == n and b not in kept])
            )
        self._allocate_untouched = _Allocator(self, [b for b in kept if b not in alive])
        self._outputs = [self.reader(view) for view in outputs]
        sizes = [buffer.size for buffer in self.slabs[_SLAB_OUT]]
        self._slab_bytes = _Sized(
            sizes, lambda size: _slab_offsets(self.slabs[_SLAB_OUT], size)[-1]
        )

    def __call__(
        self, inputs: Sequence[Any], values: Values, slab: Tensor | None = None
    ) -> tuple[list[Tensor], Tensor | None]:
        """The outputs that are tensors of their own, and the slab that holds the others."""
        registers = [slab, None, *inputs, *self._spare]
        if self.packed_outputs:
            size = self._slab_bytes(values)
            registers[_SLAB_OUT] = process_memory().tensor((size,), (1,), torch.uint8, size)
        for step, finished in self._steps:
            step(registers, values)
            for register in finished:
                registers[register] = None
        self._allocate_untouched(registers, values)
        return [read(registers, values) for read in self._outputs], registers[_SLAB_OUT]

    def reader(self, view: View) -> Callable[[Registers, Values], Any]:
        """Gives the view as a tensor."""
        buffer = view.buffer
        if self.views.get(buffer) == view:
            register = self.registers[buffer]
            return lambda registers, values: registers[register]
        slab = next((n for n, slab in enumerate(self.slabs) if buffer in slab), None)
        before = [] if slab is None else self.slabs[slab][: self.slabs[slab].index(buffer)]
        register, dtype = self.registers.get(buffer, slab), TORCH_TYPES[buffer.dtype]

        def geometry(size: Callable[[Size], int]) -> tuple[Any, ...]:
            start = _slab_offsets(before, size)[-1] // buffer.dtype.bytes + size(view.offset)
            return [*map(size, view.shape)], [*map(size, view.strides)], start

        sized = _Sized(
            [*view.shape, *view.strides, view.offset, *(b.size for b in before)], geometry
        )

        def read(registers: Registers, values: Values) -> Tensor:
            base = registers[register] if slab is None else registers[slab].view(dtype)  # type: ignore[index]
            shape, strides, start = sized(values)
            return base.as_strided(shape, strides, base.storage_offset() + start)

        return read


def _runs(steps: Sequence[Kernel | Extern]) -> list[list[Any]]:
    """Each call alone, and the kernels between calls together."""
    runs: list[list[Any]] = []
    for is_call, run in itertools.groupby(steps, lambda step: isinstance(step, Extern)):
        runs += [[call] for call in run] if is_call else [list(run)]
    return runs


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
    return [n for n, view in saved if view.buffer not in tensors and is_known(view.buffer.size)]


class _Allocator:
    def __init__(self, executable: Executable, buffers: Sequence[Buffer]) -> None:
        views = [executable.views[buffer] for buffer in buffers]
        self._registers = [executable.registers[buffer] for buffer in buffers]

        def requests(size: Callable[[Size], int]) -> list[tuple[Any, ...]]:
            return [
                (
                    tuple(map(size, view.shape)),
                    tuple(map(size, view.strides)),
                    TORCH_TYPES[view.buffer.dtype],
                    size(view.buffer.bytes),
                )
                for view in views
            ]

        self._requests = _Sized([n for view in views for n in view.shape + view.strides], requests)
        self._tensor = process_memory().tensor

    def __call__(self, registers: Registers, values: Values) -> None:
        if self._registers:
            for register, request in zip(self._registers, self._requests(values), strict=True):
                registers[register] = self._tensor(*request)


class _Call:
    def __init__(self, executable: Executable, step: Extern, empty: Sequence[Buffer]) -> None:
        self._invoke, self._allocate = step.call.invoke, _Allocator(executable, empty)
        self._operands = [executable.reader(view) for view in step.operands]
        self._results = [executable.registers[view.buffer] for view in step.results]

    def __call__(self, registers: Registers, values: Values) -> None:
        self._allocate(registers, values)
        with below_autograd(), disable_autocast():  # The graph already holds what these would add.
            results = self._invoke(values, *[read(registers, values) for read in self._operands])
        for register, result in zip(self._results, results, strict=True):
            registers[register] = result


class _Segment:
    """Kernels that run as one native call, with the GIL released."""

    def __init__(
        self, executable: Executable, kernels: Sequence[Kernel], new: Sequence[Buffer]
    ) -> None:
        assert executable.library is not None
        buffers = list(dict.fromkeys(buffer for kernel in kernels for buffer in kernel.buffers))
        scalars = [buffer for buffer in buffers if buffer.host_source is not None]
        tensors = [buffer for buffer in buffers if buffer in executable.registers]
        slabs = [n for n, slab in enumerate(executable.slabs) if not set(slab).isdisjoint(buffers)]
        self._registers = slabs + [executable.registers[buffer] for buffer in tensors]
        self._allocate, self._arena = _Allocator(executable, new), process_memory().arena
        self._scalars = evaluator([buffer.host_source for buffer in scalars])
        first_scalar = ARENA + 1 + len(self._registers)
        kinds = "".join("d" if buffer.dtype.is_float else "q" for buffer in scalars)
        self._pack = struct.Struct(f"{ARENA * 8}x{first_scalar - ARENA}q{kinds}").pack
        self._functions = [
            executable.functions[nest] for kernel in kernels for nest in kernel.nests
        ]
        self._kernel_count = len(kernels)
        self._run = executable.library["weft_run"]
        self._run.argtypes = [ctypes.c_void_p, ctypes.c_char_p, ctypes.c_int, ctypes.c_int]

        places: dict[Buffer, Place] = {
            b: (SCALARS, 8 * n) for n, b in enumerate(scalars, first_scalar)
        }
        places |= {b: (slot, 0) for slot, b in enumerate(tensors, ARENA + 1 + len(slabs))}
        packed = [buffer for n in slabs for buffer in executable.slabs[n]]
        planner = Planner(
            kernels,
            executable.functions,
            executable.library,
            {*places, *packed},
            executable.machine,
        )

        def plan(size: Callable[[Size], int]) -> Plan:
            in_slabs = {
                buffer: (slot, offset)
                for slot, n in enumerate(slabs, ARENA + 1)
                for buffer, offset in zip(
                    executable.slabs[n], _slab_offsets(executable.slabs[n], size), strict=False
                )
            }
            return planner(size, places | in_slabs)

        sizes = [buffer.size for buffer in buffers + packed]
        sizes += (
            n for kernel in kernels for nest in kernel.nests for n in (*nest.extents, nest.span)
        )
        sizes += (n for f in self._functions for n in (*f.sizes, *(at for _, at in f.pointers)))
        self._plan = _Sized(sizes, plan)

    def __call__(self, registers: Registers, values: Values) -> None:
        self._allocate(registers, values)
        plan = self._plan(values)
        arena = self._arena(plan.arena_bytes)
        # An empty tensor has no address, but a kernel may read one element before it reports a fault.
        addresses = [registers[n].data_ptr() or arena for n in self._registers]
        bases = self._pack(arena, *addresses, *self._scalars(values))
        if self._run(plan.address, bases, 0, self._kernel_count):
            step, number, value, extent = (ctypes.c_int64 * 4).from_address(arena)
            fault = self._functions[step - 1].faults[number]
            raise fault.exception(fault.message.format(value=value, extent=extent))
