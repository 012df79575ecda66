"""Removes copies of whole buffers by letting both sides be one buffer.

This is how an output is computed straight into its tensor, a scatter works in place, and an input
is updated where it lies.
"""

from __future__ import annotations

from bisect import bisect_right
from dataclasses import replace

from torchweft.ir import expr as ex
from torchweft.ir import index as ix
from torchweft.ir.buffer import Buffer
from torchweft.ir.dependences import Dependences
from torchweft.ir.loops import Extern, Loop, Nest, Program, Step, View


def remove_copies(program: Program) -> Program:
    elider = _Elider(program)
    kept = [step for at, step in enumerate(program.steps) if not elider.removes(at)]
    return replace(
        program,
        steps=tuple(map(elider.renamed, kept)),
        outputs=tuple(map(elider.renamed_view, program.outputs)),
        probes=lambda: {
            node: elider.renamed_view(view)
            for node, view in program.probes().items()
            if not elider.is_overwritten(view.buffer)
        },
    )


def _whole_copy(step: Step) -> tuple[Buffer, Buffer] | None:
    """The source and the destination, if the step only copies every element to the same place."""
    if not isinstance(step, Nest) or not step.is_map or len(step.extents) != 1:
        return None
    target, value = step.stores[0].target, step.stores[0].value
    if not isinstance(value, ex.Load) or value.buffer.host_source is not None:
        return None
    is_same_place = value.indices == target.indices == ix.axes(step.extents)
    is_whole = value.buffer.size == target.buffer.size == step.extents[0]
    return (value.buffer, target.buffer) if is_same_place and is_whole else None


class _Elider:
    def __init__(self, program: Program) -> None:
        self._steps = program.steps
        self._names: dict[Buffer, Buffer] = {}
        dependences = Dependences(program.steps)
        self._reads, self._writes = dependences.readers, dependences.writers
        self._last_risk = max(dependences.faulting, default=-1)
        calls = [step for step in program.steps if isinstance(step, Extern)]
        self._inputs = {view.buffer for view in program.inputs}
        self._foreign = self._inputs.union(*(call.written for call in calls))
        self._handed_out = {view.buffer for view in program.outputs}.union(*(c.read for c in calls))
        self._overwritten: set[Buffer] = set()

    def _name(self, buffer: Buffer) -> Buffer:
        while buffer in self._names:
            buffer = self._names[buffer]
        return buffer

    def is_overwritten(self, buffer: Buffer) -> bool:
        """Whether the buffer that took its place goes on to hold something else."""
        while buffer in self._names and buffer not in self._overwritten:
            buffer = self._names[buffer]
        return buffer in self._overwritten

    def removes(self, at: int) -> bool:
        if (copy := _whole_copy(self._steps[at])) is None:
            return False
        source, target = map(self._name, copy)
        if source in self._foreign or (source in self._handed_out and target in self._handed_out):
            return False
        if target in self._inputs:
            is_safe = source not in self._handed_out and self._may_overwrite(target, source)
        else:
            is_dead = not self._later(self._reads[source], at) and source not in self._handed_out
            is_first_write = self._writes[target][0] == at
            is_safe = is_first_write and (is_dead or not self._later(self._writes[target], at))
        if is_safe:
            self._merge(source, target, at)
        return is_safe

    def _later(self, times: list[int], at: int) -> list[int]:
        return times[bisect_right(times, at) :]

    def _may_overwrite(self, old: Buffer, new: Buffer) -> bool:
        """Whether nothing needs `old`, and nothing can raise, once `new` begins to be stored."""
        first = self._writes[new][0]
        if first <= self._last_risk or self._later(self._reads[old], first):
            return False
        if not isinstance(nest := self._steps[first], Nest):
            return False
        places = {load.indices for load in nest.loads if self._name(load.buffer) is old}
        return not places or (nest.is_map and places == {nest.stores[0].target.indices})

    def _merge(self, source: Buffer, target: Buffer, copied_at: int) -> None:
        self._names[source] = target
        if self._later(self._writes[target], copied_at):
            self._overwritten.add(source)
        for times in (self._reads, self._writes):
            times[target] = sorted({*times[target], *times.pop(source, ())} - {copied_at})
        if source in self._handed_out:
            self._handed_out.add(target)

    def renamed_view(self, view: View) -> View:
        return replace(view, buffer=self._name(view.buffer))

    def renamed(self, step: Nest | Extern | Loop) -> Step:
        if isinstance(step, Extern):
            return replace(step, operands=tuple(map(self.renamed_view, step.operands)))
        if not any(buffer in self._names for buffer in step.buffers):
            return step

        def rule(expr: ex.Expr) -> ex.Expr:
            return (
                replace(expr, buffer=self._name(expr.buffer)) if isinstance(expr, ex.Load) else expr
            )

        return step.rewritten(ex.Rewriter(rule=rule))
