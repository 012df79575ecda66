"""Runs a step's Python and undoes it, to learn all that a saved step must do in its place.

The first run finds the state that the step reaches. The second makes the tape that the live step
would. The third has stand-ins for the numbers that vary, and must agree with the second.
"""

from __future__ import annotations

import functools
import pickle
import random
import sys
from collections.abc import Callable, Collection, Sequence
from types import FrameType
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_map_only

from torchweft.core.errors import Unsavable, Untraceable
from torchweft.core.listening import listening
from torchweft.core.options import Options
from torchweft.frontend.origins import Author, author_of_file, user_line
from torchweft.frontend.snapshot import trees
from torchweft.frontend.snapshot.changes import Changes
from torchweft.frontend.snapshot.snapshot import Snapshot
from torchweft.frontend.snapshot.state import ATOMS, Slot, is_same
from torchweft.frontend.standalone import forms
from torchweft.frontend.standalone.last_call import is_number
from torchweft.frontend.standalone.numbers import Arithmetic, StandIn, value_of
from torchweft.frontend.standalone.session import ONLY_RETURNED, DrySession
from torchweft.frontend.tape.operands import is_exposed

_AS_ARGUMENT = "Do that outside the step, and pass the value in a tensor"


class Subject:
    """A step, the arguments that it is saved for, and the state that it reaches."""

    def __init__(
        self,
        step: Callable[..., Any],
        owners: Sequence[Any],
        structure: trees.Structure,
        leaves: Sequence[Any],
    ) -> None:
        self.step, self.owners, self.structure, self.leaves = step, owners, structure, leaves
        self.paths = forms.argument_paths(structure)
        roots = [*((owner, type(owner).__name__) for owner in owners), (step, "step")]
        self.snapshot = Snapshot([*roots, *zip(leaves, self.paths, strict=True)])
        _, changes = self.undone(self._watch, {})
        self.assigned = {slot for slot, _ in changes.assignments}

    def call(self, leaves: Sequence[Any]) -> tuple[trees.Structure, list[Any]]:
        """Gives the result, flattened before the state that it may be part of is restored."""
        args, kwargs = passed = trees.unflatten(self.structure, iter(leaves))
        results, after = list[Any](), list[Any]()
        structure = trees.flatten(self.step(*args, **kwargs), results)
        is_alike = trees.flatten(passed, after) == self.structure
        if not is_alike or [*map(id, after)] != [*map(id, leaves)]:
            raise Unsavable("it changes a container that it was given. Change a copy of it")
        return structure, results

    def undone(self, run: Callable[[], Any], stand_ins: dict[Slot, Any]) -> tuple[Any, Changes]:
        try:
            for slot, value in stand_ins.items():
                slot.write(value)
            result = run()
        except (Unsavable, Untraceable):
            raise
        except Exception as error:
            trace = error.__traceback__
            while trace and trace.tb_next:
                trace = trace.tb_next
            raise Unsavable(
                f"{user_line(trace and trace.tb_frame)}: a dry run raised {error!r}. If it needs "
                "real data, pass the arguments to `save`, after the folder"
            ) from error
        finally:
            changes = self.snapshot.undo(stand_ins)
        for path in changes.others:
            raise unsteady(path)
        return result, changes

    def _watch(self) -> None:
        arithmetic, numpy_random = Arithmetic(), sys.modules.get("numpy.random")
        before = numpy_random and pickle.dumps(numpy_random.get_state())

        def hear(frame: FrameType, event: str, function: Any) -> None:
            note(frame, event, function)
            if event == "c_call" and (source := _outside_source(frame, function)):
                arithmetic.refuse(f"the step reads {source}. {_AS_ARGUMENT}")

        try:
            with self.snapshot.watching():
                note: Any = sys.getprofile()
                with listening(hear):
                    self.call(self.leaves)
        finally:
            if arithmetic.refusal:
                raise arithmetic.refusal
        if numpy_random and pickle.dumps(numpy_random.get_state()) != before:
            raise Unsavable(f"it draws from NumPy's generator. {_AS_ARGUMENT}")


def _outside_source(frame: FrameType, function: Any) -> str | None:
    author = author_of_file(frame.f_code.co_filename)
    is_random = isinstance(function.__self__, random.Random) or function.__name__ == "urandom"
    if is_random and author is not Author.FRAMEWORK:
        return "Python's random numbers"
    is_clock = function.__module__ == "time" or function.__qualname__ == "datetime.now"
    return "the clock" if is_clock and author is Author.USER else None


class DryRun:
    """With `varying`, which has places among the leaves of the arguments, it follows numbers."""

    def __init__(
        self, subject: Subject, options: Options, varying: Collection[int] | None = None
    ) -> None:
        self.subject, self.session = subject, DrySession(options, varying is not None)
        self.arithmetic = self.session.arithmetic
        self.leaves = [
            self.arithmetic.input(leaf, path) if n in (varying or ()) else leaf
            for n, (leaf, path) in enumerate(zip(subject.leaves, subject.paths, strict=True))
        ]
        self.groups = [g for x in subject.snapshot.optimizers for g in x.param_groups]
        self.stand_ins = {} if varying is None else self._stand_ins()
        """What some slots hold during the run."""
        owners = [*subject.owners, *subject.snapshot.optimizers]
        run = functools.partial(self.session.run, lambda: subject.call(self.leaves), owners)
        (self.structure, results), changes = subject.undone(run, self.stand_ins)
        self.assignments = dict(changes.assignments)
        converted = self.session.converted
        for key, (_, line) in converted.items():
            if key not in map(id, results):
                raise Unsavable(f"{line}: {ONLY_RETURNED}")
        self.results = [converted.get(id(x), [x])[0] for x in results]
        if unknown := [x for x in results if not isinstance(x, (Tensor, *ATOMS))]:
            raise Unsavable(
                f"it returns a {type(unknown[0]).__name__}. Return tensors and numbers, "
                "nested in tuples, lists, dicts or dataclasses"
            )
        tape = self.session.tape
        self.entries = [entry for entry in tape.entries if entry not in self.session.added]
        self.inputs = [tape.slots.at(slot) for entry in tape.entries for slot in entry.inputs]

    def _stand_ins(self) -> dict[Slot, Any]:
        found, groups = {}, set(map(id, self.groups))
        for slot in self.subject.snapshot.slots:
            is_setting = id(slot.holder) in groups
            if is_setting or slot in self.subject.assigned:
                structure = trees.flatten(slot.value, leaves := list[Any]())
                paths = forms.paths(structure, slot.path)
                own = [self._number(*x, is_setting) for x in zip(leaves, paths, strict=True)]
                if any(isinstance(x, StandIn) for x in own):
                    found[slot] = trees.unflatten(structure, iter(own))
        return found

    def _number(self, value: Any, path: str, is_setting: bool) -> Any:
        if not is_number(value):
            return value
        is_rate = is_setting and value in (0, 1)  # Not a count, such as Muon's `ns_steps`.
        number = self.arithmetic.input(float(value) if is_rate else value, f"`{path}`")
        number.setting = value
        return number

    def overlooked(self) -> set[Slot]:
        """Those that the step assigns to, though the first run left them as they were."""
        return self.assignments.keys() - self.subject.assigned

    def require_alike(self, other: DryRun) -> None:
        """Whatever differs has come from a place that no stand-in was put in."""
        for ours, theirs in zip(self._record(), other._record(), strict=False):
            if not is_same(ours[1:], theirs[1:]):
                raise Unsavable(
                    f"{ours[0]} differs between two dry runs from the same state. It follows "
                    f"something that a saved step cannot, such as the text of a number. "
                    + _AS_ARGUMENT
                )
        known = {*map(id, other.inputs), *self.session.literals}
        slots = self.session.tape.slots
        for entry in self.entries:
            new = (x for x in map(slots.at, entry.inputs) if id(x) not in known)
            for tensor in new:
                twin = other.inputs[[*map(id, self.inputs)].index(id(tensor))]
                if not (is_exposed(tensor) and tensor.equal(twin)):
                    raise Unsavable(
                        f"{entry.line} takes a tensor that is made anew where Weft cannot see it, "
                        "as by `torch.Tensor(...)`, another thread or an extension. Use "
                        "`torch.tensor` or PyTorch's operators"
                    )

    def _record(self) -> list[tuple[Any, ...]]:
        """All that must not depend on stand-ins, each with its name."""

        def plain(values: Sequence[Any]) -> tuple[Any, ...]:
            markers = {id(number): "converted" for number, _ in self.session.converted.values()}
            return tuple(
                markers.get(id(x)) or (None if isinstance(x, Tensor) else _comparable(value_of(x)))
                for x in values
            )

        found: list[tuple[Any, ...]] = [
            (
                f"the call at {x.line}",
                repr(x.func),
                repr(tree_map_only(int, lambda _: 0, x.key[2])).replace("float", "int"),
                plain(x.first_numbers),
            )
            for x in self.entries
        ]
        found.append(("the number of its calls", len(found)))
        literals = self.session.literals.values()
        found.append(("a constant tensor", repr([x.tolist() for _, x, _ in literals])))
        found.append(("its result", repr(self.structure), plain(self.results)))
        for slot in self.subject.snapshot.slots:
            if slot in self.subject.assigned:
                trees.flatten(self.assignments.get(slot, slot.value), leaves := list[Any]())
                found.append((f"`{slot.path}`", plain(leaves)))
        return found


def _comparable(value: Any) -> Any:
    """A setting of 0 has a stand-in of 0.0."""
    return float(value) if is_number(value) and abs(value) < 1 << 53 else value


def unsteady(path: str) -> Unsavable:
    return Unsavable(
        f"the next call would leave `{path}` unlike it is now, and only the live step can follow "
        "that. If it settles after a call, call the step again and save straight away"
    )
