"""Runs a step's Python on fake tensors and undoes it, to learn what a saved step must do.

A trace may find more numbers that vary, or more functions to run as copies. The step is traced
until none does, and then once more, which must give the same.
"""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch.fx import Graph, Node

from torchweft.compat import private
from torchweft.core import graph as aten_graph
from torchweft.core import randomness
from torchweft.core.errors import Unsavable, Untraceable
from torchweft.core.interrupts import PostponedInterrupts
from torchweft.core.options import Options
from torchweft.frontend.origins import line_of_error
from torchweft.frontend.snapshot import trees
from torchweft.frontend.snapshot.snapshot import Snapshot
from torchweft.frontend.snapshot.state import ATOMS, Slot
from torchweft.frontend.standalone import forms, scaling
from torchweft.frontend.standalone.calls import StepCalls
from torchweft.frontend.standalone.conversions import Copies, real_globals
from torchweft.frontend.standalone.last_call import LastCall
from torchweft.frontend.standalone.listener import AS_ARGUMENT, SEEDED, Listener
from torchweft.frontend.standalone.numbers import Arithmetic, NumberProxy, is_number
from torchweft.frontend.standalone.recorder import StepRecorder
from torchweft.frontend.tape.scalars import Scalars
from torchweft.frontend.tracing.aliasing import geometry
from torchweft.frontend.tracing.fake_mode import new_fake_mode
from torchweft.frontend.tracing.tracer import Tracer


class Subject:
    """A step, the arguments that it is saved for, and what its traces have found so far."""

    def __init__(
        self,
        step: Callable[..., Any],
        owners: Sequence[Any],
        structure: trees.TreeDef,
        leaves: Sequence[Any],
        last_call: LastCall,
    ) -> None:
        self.step, self.owners, self.structure, self.leaves = step, owners, structure, leaves
        self.paths = forms.argument_paths(structure)
        self.varying = last_call.varying_with(structure, leaves)
        roots = [*((owner, type(owner).__name__) for owner in owners), (step, "step")]
        self.snapshot = Snapshot([*roots, *zip(leaves, self.paths, strict=True)])
        self.assigned: set[Slot] = set()
        self.copies, self._first_numbers = Copies(), last_call.first_numbers

    @property
    def groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self.snapshot.optimizers for group in optimizer.param_groups]

    @property
    def scalers(self) -> list[torch.amp.GradScaler]:
        owners = (members.owner for members in self.snapshot.namespaces)
        return [x for x in owners if isinstance(x, torch.amp.GradScaler) and x.is_enabled()]

    def varying_slots(self) -> list[Slot]:
        """An optimizer's settings, and the numbers that the step or other code has changed."""
        groups = {*map(id, self.groups)}
        return [
            slot
            for slot in self.snapshot.slots
            if id(slot.holder) in groups
            or slot in self.assigned
            or self._first_numbers.differ(slot)
            if any(map(is_number, trees.leaves(slot.value)))
        ]

    def knowledge(self) -> tuple[int, ...]:
        return len(self.varying_slots()), len(self.copies.codes), len(self.scalers)


def trace_step(subject: Subject, options: Options) -> StepTrace:
    earlier = None
    while True:
        known = subject.knowledge()
        try:
            trace = StepTrace(subject, options, shows_values=earlier is None)
        except Unsavable:
            if subject.knowledge() == known:
                raise
        if subject.knowledge() != known:
            earlier = None
        elif earlier:
            earlier.require_alike(trace)
            return earlier
        else:
            earlier = trace


class StepTrace:
    """Its graph takes `recorder.inputs`, and returns the memory behind what Python is handed."""

    @PostponedInterrupts()
    def __init__(self, subject: Subject, options: Options, shows_values: bool) -> None:
        self.subject, self.scalars = subject, Scalars()
        on_value = functools.partial(subject.copies.note, sys._getframe())
        self.arithmetic = Arithmetic(on_value, shows_values)
        recorder = functools.partial(StepRecorder, scalars=self.scalars, state=subject.snapshot)
        fake_mode = new_fake_mode(self.scalars.shape_env)
        self._tracer = Tracer(fake_mode, options, recorder)
        self.recorder = cast(StepRecorder, self._tracer.recorder)
        self.calls = StepCalls(self.recorder, self._tracer.scan, self.scalars, self.arithmetic)
        self.leaves = [*map(self._argument, range(len(subject.leaves)))]
        self.proxies = {slot: self._with_proxies(slot) for slot in subject.varying_slots()}
        """What some slots hold during the trace."""
        with self._undone(self.proxies | subject.copies.in_slots(subject.snapshot)):
            self._run()
        if unknown := [x for x in self.results if not isinstance(x, (Tensor, *ATOMS))]:
            raise Unsavable(
                f"it returns a {type(unknown[0]).__name__}. Return tensors and numbers, "
                "nested in tuples, lists, dicts or dataclasses"
            )
        self._finish()

    def _argument(self, position: int) -> Any:
        leaf = self.subject.leaves[position]
        if position in self.subject.varying:
            return self.arithmetic.input(leaf, self.subject.paths[position])
        if not isinstance(leaf, Tensor):
            return leaf
        fake = self._tracer.stand_in(leaf, "argument")
        self.recorder.inputs[self.recorder.storages.of(fake).root] = leaf, fake
        return fake

    def _with_proxies(self, slot: Slot) -> Any:
        is_setting = any(slot.holder is group for group in self.subject.groups)

        def number(value: Any, path: str) -> Any:
            if not is_number(value):
                return value
            # Not a count, such as Muon's `ns_steps`.
            is_rate = is_setting and (value in (0, 1) or slot.key.endswith("lr"))
            return self.arithmetic.input(float(value) if is_rate else value, f"`{path}`")

        structure, leaves = trees.flatten(slot.value)
        return trees.unflatten(structure, map(number, leaves, forms.paths(structure, slot.path)))

    @contextlib.contextmanager
    def _undone(self, proxies: dict[Slot, Any]) -> Iterator[None]:
        snapshot, before = self.subject.snapshot, randomness.random_state()
        try:
            with contextlib.ExitStack() as stack:
                for slot, value in proxies.items():
                    slot.write(value)
                for scaler in self.subject.scalers:
                    stack.enter_context(scaling.without_branches(scaler))
                stack.enter_context(self.subject.copies.on_instances(snapshot))
                yield
            self._require_untouched(before)
        except Exception as error:
            raise self.arithmetic.refusal or _refusal(error) from error
        finally:
            changes = snapshot.undo(proxies)
        self.assignments = dict(changes.assignments)
        self.subject.assigned.update(self.assignments)
        for path in changes.others:
            raise unsteady(path)

    def _run(self) -> None:
        subject, listener = self.subject, Listener(self.calls, self.recorder, self.arithmetic)
        args, kwargs = passed = trees.unflatten(subject.structure, iter(self.leaves))
        with (
            private.without_function_modes(),
            torch.set_grad_enabled(torch.is_grad_enabled()),
            self._tracer.recording(),
            self.calls,
            contextlib.closing(listener),
            subject.snapshot.following_code(listener, real_globals),
        ):
            result = subject.copies.of(subject.step)(*args, **kwargs)
        # Now, before the state that the result may be part of is restored.
        self.structure, self.results = trees.flatten(result)
        structure, after = trees.flatten(passed)
        if structure != subject.structure or [*map(id, after)] != [*map(id, self.leaves)]:
            raise Unsavable("it changes a container that it was given. Change a copy of it")

    def _require_untouched(self, random_state: randomness.RandomState) -> None:
        """By what the recorder cannot see."""
        if self.arithmetic.refusal:  # The step has caught it.
            raise self.arithmetic.refusal
        if randomness.moved_since(random_state):
            raise Unsavable(SEEDED)
        if "numpy.random" in self.subject.snapshot.foreign_generators.moved():
            raise Unsavable(f"it draws from NumPy's generator. {AS_ARGUMENT}")
        if any(real.grad_fn for real, _ in self.recorder.inputs.values()):
            raise Unsavable("it writes a value that needs a gradient into its state. Detach it")
        for name in self.subject.snapshot.changed():
            raise Unsavable(f"another thread or an extension writes to `{name}`")

    def _finish(self) -> None:
        recorder, storages = self.recorder, self.recorder.storages
        assigned = trees.leaves([*self.assignments.values()])
        stale = self._never_read()
        handed = [*self.results, *recorder.rebound.values(), *self.calls.reads.values()]
        handed = trees.leaves([*handed, *(x for x in assigned if id(x) not in stale)])
        fakes = [recorder.fake_of(x) for x in handed if isinstance(x, Tensor)]
        self.written: list[Node] = []
        """The inputs that it writes to."""
        for node, (_, fake) in recorder.inputs.items():
            storage = storages.find(fake)
            if not storage or storage.source is not node or geometry(fake) != storage.geometry:
                raise Unsavable("it changes the shape or the storage of a tensor that it was given")
            if storage.is_written:
                self.written.append(node)
                recorder.emit(aten_graph.write_back, (node, storage.root), None)
        self.outputs = [*dict.fromkeys(x.root for x in map(storages.of, fakes) if not x.source)]
        self.draws = recorder.finish_random_numbers()
        known = {symbol.name for symbol in self.scalars.shape_env.backed_var_to_val}
        self.graph = self._tracer.finish(self.outputs, known)

    def _never_read(self) -> set[int]:
        """The `id` of each new value that replaces only tensors the step never reads: gradients."""
        replaces: dict[int, bool] = {}
        kept = {*self.recorder.lifted, *map(id, self.results), *map(id, self.subject.owners)}
        for slot, value in self.assignments.items():
            is_stale = slot.is_attribute and slot.key == "grad" and id(slot.value) not in kept
            for new in trees.leaves(value):
                replaces[id(new)] = is_stale and replaces.get(id(new), True)
        return {key for key, is_stale in replaces.items() if is_stale}

    def require_alike(self, other: StepTrace) -> None:
        """Whatever differs has come from a place that no proxy was put in."""
        for ours, theirs in zip(self._record(), other._record(), strict=False):
            if ours != theirs:
                raise Unsavable(
                    f"{ours[0]} differs between two runs from the same state. It follows something "
                    f"that a saved step cannot, such as the text of a number. {AS_ARGUMENT}"
                )

    def _record(self) -> Iterator[tuple[Any, ...]]:
        """All that it has found, each part with its name."""
        recorder = self.recorder
        for node in self.graph.nodes:
            real = recorder.inputs[node][0] if node in recorder.inputs else None
            is_literal = real is not None and id(real) in recorder.literals
            source = real.tolist() if real is not None and is_literal else id(real)
            operands = [x for x in trees.leaves((node.args, node.kwargs)) if not callable(x)]
            operands = [aten_graph.show_graph(x) if isinstance(x, Graph) else x for x in operands]
            yield f"the call at {node.meta.get('line')}", node.name, repr((operands, source))
        steps = self.arithmetic.steps
        yield "its arithmetic", [str(x.formula) for x in steps if isinstance(x, NumberProxy)]
        yield "its result", repr(self.structure), _spelled(self.results)
        for slot, value in self.assignments.items():
            yield f"`{slot.path}`", _spelled(trees.leaves(value))
        yield ("what it assigns",)


def _spelled(leaves: Collection[Any]) -> list[str]:
    return [
        x.name if isinstance(x, NumberProxy) else repr(x) for x in leaves if isinstance(x, ATOMS)
    ]


def _refusal(error: Exception) -> Unsavable:
    line = f"{own}: " if (own := line_of_error(error)) else ""
    is_ours = isinstance(error, Unsavable | Untraceable)
    return Unsavable(f"{line}{error if is_ours else f'tracing it raised {error!r}'}")


def unsteady(path: str) -> Unsavable:
    return Unsavable(
        f"the next call would leave `{path}` unlike it is now, and only the live step can follow "
        "that. If it settles after a call, call the step again and save straight away"
    )
