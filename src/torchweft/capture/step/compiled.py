"""A compiled step: the programs made for it so far, and the choice between them on each call."""

from __future__ import annotations

import functools
import os
import sys
import threading
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from torchweft.capture.compiled import draw_seed
from torchweft.capture.overlap import OverlapCheck
from torchweft.capture.step import trees
from torchweft.capture.step.adapted import adapted
from torchweft.capture.step.examples import Example
from torchweft.capture.step.inputs import Inputs
from torchweft.capture.step.origins import user_line
from torchweft.capture.step.outline import Outline
from torchweft.capture.step.saving import contents_of
from torchweft.capture.step.stand_ins import Varying
from torchweft.capture.step.trace import ChangesState, StartsOptimizer, StepTrace
from torchweft.core import graph as aten_graph
from torchweft.core import private
from torchweft.core.errors import CaptureError, SavedStepError, Unsavable
from torchweft.core.listening import listening
from torchweft.core.options import Options
from torchweft.core.records import Compilation
from torchweft.core.registry import registry
from torchweft.core.symbolic import SEED, Values, evaluator
from torchweft.lowering.sizes import Sizes
from torchweft.passes.rematerialise import rematerialise
from torchweft.pipeline import Handover, compile_graph
from torchweft.saving import folder as folders

MOST_COMPILATIONS = 16
_OVERLAP = "the whole step, because a tensor that it writes shares memory with another"


class _Program:
    def __init__(
        self,
        trace: StepTrace,
        structure: trees.Structure,
        leaves: Sequence[Any],
        options: Options,
        compilation: Compilation,
    ) -> None:
        self.compilation = compilation
        sizes = Sizes(trace.scalars.shape_env)
        graph = rematerialise(trace.graph, sizes, options.memory_budget)
        self._run = compile_graph(
            graph, sizes, Handover(), options, compilation.forward, replays=options.cuda_graphs
        )
        self.inputs = Inputs(trace, leaves)  # Only now: lowering may add guards.
        self.example = Example(structure, leaves, trace.state.modules(), trace.argument_symbols)
        self.outline = Outline(trace, graph, sizes, self._run, options)
        changed = {*trace.written, *trace.differentiated}
        self.overlaps = OverlapCheck(aten_graph.placeholders(graph), changed)
        self._written, self._draws, self._late_items = trace.written, trace.draws, trace.late_items
        self._parts, self._outputs = trace.result_parts, trace.outputs
        self._structure = trace.result_structure
        self._assigned, self._differentiated = trace.assigned, trace.differentiated
        self._rebound = trace.rebound
        self._late = [(name, f, evaluator(exprs)) for name, f, exprs in trace.scalars.late]

    def __call__(self, inputs: list[torch.Tensor], addresses: list[int], values: Values) -> Any:
        if self._draws:
            values[SEED.name] = draw_seed()
        outputs = self._run(inputs, values, addresses=addresses)[0]
        private.increment_versions(map(inputs.__getitem__, self._written))
        for name, position in self._late_items.items():
            values[name] = outputs[position].item()
        for name, function, arguments in self._late:
            values[name] = function(*arguments(values))
        results = [take(inputs, outputs, values) for take in self._parts]
        handed = iter([take(inputs, results, values) for take in self._outputs])
        for slot, structure in self._assigned:
            slot.write(next(handed) if structure is None else trees.unflatten(structure, handed))
        if self._rebound:  # Two tensors may swap, so each value is pinned before any is assigned.
            for n, value in [(n, next(handed).detach()) for n in self._rebound]:
                inputs[n].data = value
        for n in self._differentiated:
            old, new = inputs[n].grad, next(handed)
            inputs[n].grad = new if old is None else old.add_(new)
        return trees.unflatten(self._structure, handed)


class CompiledStep:
    """Called like the step. Its first call runs in PyTorch, so that lazily made state exists."""

    def __init__(self, step: Callable[..., Any], owners: Sequence[Any], options: Options) -> None:
        functools.update_wrapper(self, step, updated=())
        self._compilations: list[Compilation] = []
        self._step, self._owners, self._options = step, owners, options
        self._programs: dict[trees.Structure, list[_Program]] = {}
        self._varying: dict[trees.Structure, Varying] = {}
        self._varying_slots: dict[Any, Any] = {}
        self._is_warm = self._has_just_run_eagerly = False
        self._last_call: tuple[Example, Values] | None = None
        self._lock = threading.RLock()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        structure, leaves = trees.flatten_call(args, kwargs)
        with self._lock:
            found = self._find(structure, leaves) or self._compile(structure, leaves)
            if found:
                program, inputs, addresses, values = found
                if not program.overlaps(addresses, values):
                    self._last_call = program.example, values
                    return program(inputs, addresses, values)
                self._list(program.compilation, _OVERLAP)
            example = Example(structure, leaves, self._owners)
            with adapted(self._owners, self._options):
                result = self._step(*args, **kwargs)
            self._is_warm, self._last_call = True, (example, {})
            return result

    def save(self, folder: str | os.PathLike[str], /, *args: Any, **kwargs: Any) -> None:
        """Writes the step and its state for `load_step`, and trains nothing.

        It is saved for arguments like those of its last call, or like those that are given.
        """
        path = Path(folder).expanduser()
        with self._lock:
            try:
                folders.write(self._contents(args, kwargs), path)
            except Unsavable as cause:
                raise SavedStepError(f"Cannot save the step: {cause}.") from None

    def _contents(self, args: Any, kwargs: Any) -> folders.Contents:
        if not self._last_call:
            raise Unsavable("it has not run yet. Call it once, so that its optimizer has its state")
        example, values = self._last_call
        with example.modes():
            structure, leaves = trees.flatten_call(args, kwargs)
            if not leaves:
                structure, leaves = example.structure, example.leaves(values)
            had_run_eagerly, self._has_just_run_eagerly = self._has_just_run_eagerly, True
            try:
                found = self._find(structure, leaves) or self._compile(structure, leaves)
            finally:
                self._has_just_run_eagerly = had_run_eagerly
            if not found:
                raise Unsavable(
                    "its next call would run in PyTorch, because an optimizer has state to make "
                    f"or the step has been compiled {MOST_COMPILATIONS} times"
                )
            program, inputs, addresses, values = found
            if program.overlaps(addresses, values):
                raise Unsavable("a tensor that it writes shares memory with another")
            return contents_of(program.outline, self._owners, structure, leaves, inputs, values)

    def _find(self, structure: trees.Structure, leaves: Sequence[Any]) -> Any:
        programs = self._programs.get(structure, [])
        for place, program in enumerate(programs):
            if bound := program.inputs(leaves):
                if place:
                    programs.insert(0, programs.pop(place))
                return program, *bound
        return None

    def _list(self, compilation: Compilation, fallback: str) -> bool:
        """Whether it is news."""
        is_new = fallback not in compilation.forward.fallbacks
        compilation.forward.fallbacks += [fallback] if is_new else []
        return is_new

    def _most_general_trace(
        self, structure: trees.Structure, leaves: Sequence[Any], varying: Varying
    ) -> StepTrace:
        """Some code cannot work with a symbol: it is no key of a dictionary, for one."""
        had_symbols = bool(varying)
        try:
            return self._trace(structure, leaves, varying)
        except CaptureError as error:
            if isinstance(error, ChangesState) or not had_symbols:
                raise
        return self._trace(structure, leaves, Varying())

    def _trace(
        self, structure: trees.Structure, leaves: Sequence[Any], varying: Varying
    ) -> StepTrace:
        """A trace that holds as a constant what it changes itself could serve only one call."""
        arguments = self._step, self._owners, structure, leaves, varying, self._options
        trace = StepTrace(*arguments)
        overlooked = trace.stand_ins.overlooked(slot for slot, _ in trace.assigned)
        varying.add(overlooked)
        return StepTrace(*arguments) if overlooked else trace

    def _compile(self, structure: trees.Structure, leaves: Sequence[Any]) -> Any:
        """As `_find` does, or None for a call that is to run in PyTorch."""
        if not self._is_warm:
            return None
        programs = self._programs.setdefault(structure, [])
        if len(self._compilations) >= MOST_COMPILATIONS:
            last = self._compilations[-1]
            notice = f"the whole step, after {MOST_COMPILATIONS} compilations ({last.cause})"
            if self._list(last, notice):
                warnings.warn(f"Weft now leaves to PyTorch {notice}", stacklevel=3)
            return None
        varying = self._varying.setdefault(structure, Varying(self._varying_slots))
        causes = min(
            (p.inputs.explain_miss(leaves, varying) for p in programs), key=len, default=None
        )
        first = "the arguments are nested in a new way" if self._compilations else "the first trace"
        cause = "; ".join(causes[:3]) if causes else first
        compilation = Compilation(cause, line=user_line(sys._getframe()))
        try:
            with listening(None), compilation.forward.compiling(f"the step at {compilation.line}"):
                trace = self._most_general_trace(structure, leaves, varying)
                programs.insert(0, _Program(trace, structure, leaves, self._options, compilation))
        except StartsOptimizer:
            return None
        except ChangesState:
            if self._has_just_run_eagerly:
                raise
            self._has_just_run_eagerly = True
            return None
        self._has_just_run_eagerly = False
        self._compilations.append(compilation)
        registry().compilations.append(compilation)
        found = self._find(structure, leaves)
        assert found, "the guards of a step reject the state that it was traced with"
        return found
