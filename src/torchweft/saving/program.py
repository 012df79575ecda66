"""A plan at fixed sizes, as the stages of an assembly."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from torchweft.compat.private import OpOverload
from torchweft.core.errors import Unsavable
from torchweft.ir import formulas, plan
from torchweft.runtime import operators
from torchweft.runtime.executable import Executable
from torchweft.saving import codec
from torchweft.saving.assembly import Assembly
from torchweft.saving.codec import Reference
from torchweft.saving.entries import Entry, Role, Window
from torchweft.targets.cpu.tables import ARENA, Tables, buffers_of, make_tables

_FAILURES = {"IndexError": "INDEX_ERROR", "RuntimeError": "RUNTIME_ERROR"}


@dataclass(frozen=True)
class Segment:
    """The tables of launch.c, and the faults of each of their steps."""

    tables: Tables
    faults: list[list[tuple[str, str]]]


class ProgramWriter:
    """`inputs` has the entry of each input of the program."""

    def __init__(self, assembly: Assembly, executable: Executable, inputs: Sequence[int]) -> None:
        self._assembly, self._plan = assembly, executable.plan
        self._entries = dict(zip(range(self._plan.input_count), inputs, strict=True))
        self._whole = set(self._plan.tensors[: len(inputs)])
        """The views that their entries are, as tensors."""
        self._known: dict[plan.Size, int] = {}
        stage = assembly.stages[-1]
        for step in self._plan.steps:
            match step:
                case plan.Allocate(buffers):
                    self._entries |= {n: self._allocate(self._plan.buffers[n]) for n in buffers}
                case plan.Free(buffers):
                    stage.frees += (self._entries[n] for n in buffers)
                case plan.Segment():
                    stage = assembly.stages[-1]
                    self._segment(step)
                case plan.Call():
                    stage = assembly.stages[-1]
                    self._call(step)
                case _:
                    raise Unsavable(
                        "its kernels are written for a GPU, and only a step on the CPU can be "
                        "saved. Save the `state_dict` of the model and of the optimizer instead"
                    )
        self.outputs = [*map(self._window, self._plan.outputs)]

    def _size(self, size: plan.Size) -> int:
        if size not in self._known:
            if not formulas.symbols_in(size) <= self._assembly.values.keys():
                raise Unsavable(
                    "the shape of a tensor depends on the values of another, as after `nonzero` or "
                    "a boolean index. Multiply by the mask or use `torch.where` instead"
                )
            self._known[size] = formulas.evaluator(size)(self._assembly.values)
        return self._known[size]

    def _allocate(self, buffer: plan.Buffer) -> int:
        flat = Entry.dense(Role.TEMPORARY, getattr(torch, buffer.dtype), [self._size(buffer.size)])
        self._assembly.computed.add(entry := self._assembly.allocate(flat))
        return entry

    def _layout(self, view: plan.View) -> tuple[tuple[int, ...], tuple[int, ...]]:
        return tuple(map(self._size, view.shape)), tuple(map(self._size, view.strides))

    def _window(self, view: plan.View) -> Window:
        return Window(self._entries[view.buffer], *self._layout(view), self._size(view.offset))

    def _segment(self, segment: plan.Segment) -> None:
        assembly, buffers, entries = self._assembly, self._plan.buffers, self._entries.copy()
        for n in buffers_of(segment):
            if formula := buffers[n].value:
                cell = assembly.cell(float if "float" in buffers[n].dtype else int)
                entries[n] = assembly.store(assembly.number(formula), cell)
        places = {n: (ARENA + entry, 0) for n, entry in entries.items()}
        tables = make_tables(segment, buffers, places, self._size)
        nests = (nest for kernel in segment.kernels for nest in kernel.nests)
        faults = [[(_FAILURES[x.exception], x.message) for x in nest.faults] for nest in nests]
        assembly.reserve_arena(tables.arena_bytes)
        assembly.run(f"RUN(segment{len(assembly.segments)})")
        assembly.segments.append(Segment(tables, faults))

    def _call(self, step: plan.Call) -> None:
        try:
            call = _described(step)
            passed = self._argument(step.arguments), self._argument(step.keywords)
            call["arguments"] = codec.encode(passed)
        except Unsavable as cause:
            raise Unsavable(f"{step.line} calls {step.name}, and {cause}") from None
        fates = {x.position: self._result(x, step.line) for x in step.results}
        for binding in (x for x in step.bindings if x.part in ("int", "float")):
            cell = self._assembly.cell(int if binding.part == "int" else float)
            self._assembly.symbols[binding.symbol] = self._assembly.read(cell)
            fates[binding.position] = {"number": cell}
        call["results"] = [*map(fates.get, range(max(fates, default=-1) + 1))]
        self._assembly.call(call)

    def _argument(self, value: Any) -> Any:
        assembly = self._assembly
        match value:
            case plan.Number(formula):
                return Reference("number", assembly.store(assembly.number(formula)))
            case plan.View(buffer):
                assembly.computed.discard(self._entries[buffer])
                if value in self._whole:
                    return Reference("tensor", self._entries[buffer])
                return Reference("window", vars(self._window(value)))
            case plan.Keywords(items):
                return {name: self._argument(item) for name, item in items}
            case plan.Constant():
                return operators.value_of(value)
            case plan.Live(held):
                return held
        return [*map(self._argument, value)] if isinstance(value, tuple) else value

    def _result(self, result: plan.Result, line: str) -> dict[str, int]:
        view = result.view
        if (device := self._plan.buffers[view.buffer].device) != "cpu":
            raise Unsavable(f"{line} makes a tensor on {device}")
        layout = ((), ()) if result.is_opaque else self._layout(view)
        entry = Entry(Role.TEMPORARY, getattr(torch, result.dtype), *layout)
        self._entries[view.buffer] = self._assembly.entries.add(entry)
        self._whole.add(view)
        return {"opaque" if result.is_opaque else "tensor": self._entries[view.buffer]}


def _described(step: plan.Call) -> dict[str, Any]:
    if not isinstance(name := step.operator, str):
        raise Unsavable(
            "that is Python code, not a registered operator. Save a step without it (under "
            "DistributedDataParallel, one compiled from the inner module)"
        )
    may_draw, op = "rng" in name, operators.find(name)
    if isinstance(op, OpOverload):
        may_draw = op.namespace != "aten" or torch.Tag.nondeterministic_seeded in op.tags
    copied = {} if step.copied is None else {"on_copies_of": step.copied}
    return {"operator": name, "may_draw": may_draw, **copied}
