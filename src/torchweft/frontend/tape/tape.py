"""The calls that have been made since the last cut.

A tape is *following* while a guide knows each call: the calls are then put off, and their results
are pending. At the first call that no guide knows, PyTorch runs those before it, and the tape is
*recording* from there to its end.
"""

from __future__ import annotations

import functools
import itertools
import sys
import time
import weakref
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchweft.compat import private
from torchweft.compat.attributes import version_of
from torchweft.core.errors import WeftError
from torchweft.core.interrupts import PostponedInterrupts
from torchweft.core.randomness import draw_seed
from torchweft.core.symbolic import MAY_LAG, Values
from torchweft.frontend.compiled import InputsOverlap
from torchweft.frontend.origins import user_line
from torchweft.frontend.tape import pending
from torchweft.frontend.tape.checkpoints import Checkpoints
from torchweft.frontend.tape.entries import Entry, Guide, Key, Numbers, Outcome, Sight
from torchweft.frontend.tape.gradients import is_backward
from torchweft.frontend.tape.modes import GRAD, HOOKS, INFERENCE, Modes, clean_slate, current_modes
from torchweft.frontend.tape.observation import address_of
from torchweft.frontend.tape.operands import History, Layout, Slots
from torchweft.frontend.tape.paths import Paths
from torchweft.frontend.tape.pending import Pending
from torchweft.frontend.tape.playing import play
from torchweft.frontend.tape.program import Program
from torchweft.frontend.tape.trace import Call

UNKNOWN = object()
_UNHELD = 2
"""The references to a pending tensor that only the tape holds: its own, and that of the count."""


class Precedent(NamedTuple):
    """What an earlier tape leaves to the one that is likely to repeat it."""

    guide: Guide | None = None
    entries: Sequence[Entry] = ()
    layouts: Sequence[Sequence[Layout]] = ()
    shells: Sequence[Any] = ()
    """Its pending tensors in order. Nobody else holds them, and making one takes microseconds."""


class Tape:
    guide: Guide | None = None
    precedent = Precedent()
    is_recording = has_bridges = _has_begun = False
    interior: Sequence[tuple[Tensor, Entry]] = ()
    """After the run: the held results from which others may be computed, and their entries."""
    program: Program | None = None
    seconds = 0.0
    """In that program."""
    seed: int | None = None
    postponed: tuple[Tensor, Entry, Sequence[Tensor]] | None = None
    """After the run: a result that is still pending, its entry, and copies of its operands."""

    def __init__(self, paths: Paths, pending_type: type[Pending]) -> None:
        self.slots, self.checkpoints = Slots(), Checkpoints()
        self.entries: list[Entry] = []
        self.last = paths.root
        self.holders: list[Tensor] = []
        """Other tensors than the leaves, whose `grad` has been set to a pending one."""
        self._paths, self._pending_type = paths, pending_type
        self.numbers: list[Numbers] = []
        self._layouts: list[Sequence[Layout]] = []
        self._values: Values = {}
        self._addresses: dict[int, list[int]] = {}
        self._addressed = 0

    @property
    def leaves(self) -> tuple[int, ...]:
        return self.last.leaves

    @property
    def written(self) -> frozenset[int]:
        return self.last.written

    def key(self, func: Any, modes: Modes, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Key:
        slots = self.slots
        slots.begin_call(self.last.end)
        template = slots.template((*args, *kwargs.values()) if kwargs else args)
        return func, modes, template, tuple(kwargs), tuple(slots.kinds)

    def follow(self, key: Key) -> Any:
        """What the call returns, with its tensors pending. `UNKNOWN` if no guide knows it."""
        position, guide, slots = len(self.entries), self.guide, self.slots
        numbers, layouts = slots.numbers + slots.sizes, None
        if guide and position < len(guide.entries) and guide.entries[position].key == key:
            layouts = guide.predict(position, numbers, self._values)
        if layouts is None and (self.is_recording or (layouts := self._seek(key, numbers)) is None):
            return UNKNOWN
        entry, tensors = self.guide.entries[position], slots.tensors  # type: ignore[union-attr]
        _, earlier, their_layouts, spare = self.precedent
        if (
            position < len(earlier)
            and earlier[position] is entry
            and their_layouts[position] == layouts
        ):
            made = spare[entry.in_all_results]
        else:
            made = pending.shells(self._pending_type, entry.outcome.results, layouts)
        tensors += made
        slots.by_id.update(zip(map(id, made), entry.results, strict=False))
        if entry.outcome.draws and self.seed is None and not self._paths.options.eager_random:
            # Now, as Python may seed the generator before the tape runs.
            self.seed = draw_seed(entry.outcome.generator)
        if entry.outcome.differentiates:
            self._mark(entry.outcome.differentiates, requires_grad=True)
        self._append(entry, numbers, layouts)
        return entry.returned(tensors)

    def _mark(self, slots: Iterable[int], requires_grad: bool) -> None:
        with private.disable_functions():
            for tensor in map(self.slots.tensors.__getitem__, slots):
                if type(tensor) is self._pending_type:
                    tensor.requires_grad = requires_grad

    def _seek(self, key: Key, numbers: Numbers) -> Sequence[Layout] | None:
        """Changes to a guide that knows this call and all before it."""
        if key in self.last.obstacles:
            return None
        for guide in (guide for entry in self.last.children.get(key, ()) for guide in entry.guides):
            values: Values = {}
            for position, own in enumerate((*self.numbers, numbers)):
                if (layouts := guide.predict(position, own, values)) is None:
                    break
            else:
                self.guide, self._values = guide, values
                return layouts
        return None

    def _append(self, entry: Entry, numbers: Numbers, layouts: Sequence[Layout]) -> None:
        """No call is made before the last line, so Ctrl-C cannot leave half of an entry."""
        self.numbers += (numbers,)
        self._layouts += (layouts,)
        self.entries += (entry,)
        self.last = entry

    def start_recording(self) -> None:
        """PyTorch runs what is pending. What the current call has added to the slots stays."""
        if self.is_recording:
            return
        self.guide = None
        if self.entries:
            live = self._live()
            try:
                values = self._run_in_pytorch(live, {*live, *self.leaves})
            finally:
                self.is_recording = True
            for slot in self.last.all_results:
                shell, self.slots.tensors[slot] = self.slots.tensors[slot], None
                del self.slots.by_id[id(shell)]
                if values[slot] is not None:
                    self.slots.hold_weakly(slot, shell if slot in live else values[slot])
        self.is_recording = True

    def record(self, key: Key, outcome: Outcome) -> Entry:
        """Adds a call that PyTorch has just run."""
        slots, start = self.slots, self.last.end
        trained = [
            start + n
            for n, (_, _, _, _, requires_grad, history, _) in enumerate(key[4])
            if requires_grad and history is History.NONE
        ]
        outcome = outcome._replace(leaves=(*trained, *outcome.leaves))
        numbers = slots.numbers + slots.sizes
        entry = self._paths.extend(self.last, key, outcome, numbers, user_line(sys._getframe()))
        made = map(slots.at, entry.results)
        self._append(entry, numbers, [(tuple(x.shape), x.stride()) for x in made])
        return entry

    def inputs_by_address(self) -> dict[int, list[int]]:
        tensors = self.slots.tensors
        for slot in range(self._addressed, self.last.end):
            if isinstance(tensors[slot], Tensor) and type(tensors[slot]) is not self._pending_type:
                self._addresses.setdefault(address_of(tensors[slot]), []).append(slot)
        self._addressed = self.last.end
        return self._addresses

    def inputs_under(self, tensor: Tensor) -> Sequence[int]:
        """The slots of those that share its memory."""
        if tensor.layout is not torch.strided or not private.has_storage(tensor):
            return ()
        return self.inputs_by_address().get(address_of(tensor), ())

    def will_write(self, tensor: Tensor) -> bool:
        return bool(self.written) and not self.written.isdisjoint(self.inputs_under(tensor))

    def is_rewired(self, tensor: Tensor) -> bool:
        """Whether it is an input whose history the tape may change."""
        slot = self.slots.by_id.get(id(tensor))
        is_input = slot is not None and not self.slots.is_result(tensor)
        return is_input and (
            slot in self.last.rewired or (slot in self.written and not tensor.is_leaf)
        )

    def entry_that_made(self, slot: int) -> Entry:
        return next(entry for entry in reversed(self.entries) if slot in entry.results)

    def run(self, may_compile: bool, is_whole: bool, is_last: bool, ends: bool) -> None:
        """Once. `is_whole` if the tape is all of a step, and `ends` if it is the end of one."""
        self.slots.begin_call(self.last.end)
        if self.is_recording:
            made = (
                (self.slots.at(slot), entry) for entry in self.entries for slot in entry.results
            )
            self.interior = [(x, entry) for x, entry in made if x is not None and x.grad_fn]
            self.precedent = Precedent()
            return self._paths.note(Sight(self.entries, self.numbers, self._layouts), is_whole)
        is_in_checkpoint = self.checkpoints.regions and self.checkpoints.release_ended()
        call = Call(self.entries, self.numbers, self.slots.tensors, self._live(), is_last)
        self._require_unchanged_inputs()
        compilations = len(self._paths.compilations)
        found = may_compile and not is_in_checkpoint and self._paths.program(call, is_whole)
        if found:
            found[1][MAY_LAG] = ends and found[0].updates
        if not (found and self._run_program(call, *found)):
            self._run_in_pytorch(call.live, call.live)
        if len(self._paths.compilations) > compilations:
            # It may have left these frames to the collector, so that the shells would look held.
            self.precedent = Precedent(self.guide)

    def wind_up(self) -> None:
        """After `run` has raised. Python has gone on, so the tensors must too if they can."""
        if self.is_recording or not self.slots.tensors:
            return
        if self._has_begun:
            self._settle({}, self._take_gradients())
        else:
            self.slots.begin_call(self.last.end)
            self._run_in_pytorch(live := self._live(), live)

    def _live(self) -> list[int]:
        tensors, self.precedent = self.slots.tensors, Precedent(self.guide)
        for slot in self.last.made_leaves:
            if sys.getrefcount(tensors[slot]) == _UNHELD:
                tensors[slot].grad = None
        slots = self.last.all_results
        counts = map(sys.getrefcount, map(tensors.__getitem__, slots))
        return [*itertools.compress(slots, map(_UNHELD.__lt__, counts))]

    def _require_unchanged_inputs(self) -> None:
        for tensor, version in self.slots.versions:
            if version_of(tensor) != version:
                slot = self.slots.by_id[id(tensor)]
                line = next(entry.line for entry in self.entries if slot in entry.inputs)
                self._has_begun = True
                raise WeftError(
                    f"{line}: another thread or an extension changed a tensor that this call reads "
                    "before Weft had run the call. Give the call a clone of the tensor."
                )

    def _run_program(self, call: Call, program: Program, values: Values) -> bool:
        modes, is_inference = current_modes(), self.last.modes[INFERENCE]
        with PostponedInterrupts():
            gradients, self._has_begun = self._take_gradients(), True
            started = time.perf_counter()
            try:
                if modes and modes[GRAD] and not is_inference and modes[HOOKS] is None:
                    results, copies = program(call, values, self.seed)
                else:
                    with clean_slate(is_inference):
                        results, copies = program(call, values, self.seed)
            except (InputsOverlap, IndexError, RuntimeError) as error:
                # It has changed nothing, so PyTorch can go as far as eager would, and raise there.
                if isinstance(error, InputsOverlap):
                    program.list_overlap()
                elif not program.can_be_repeated:
                    self._settle({}, gradients)
                    raise
                _give_back(gradients)
                return False
            self.program, self.seconds = program, time.perf_counter() - started
            held = {slot: results[slot] for slot in call.live if slot in results}
            if program.head and len(held) < len(call.live):
                self.postponed = call.tensors[program.head.results[0]], program.head, copies
            self._settle(held, gradients)
            if program.interior:
                interior = program.interior.items()
                self.interior = [(call.tensors[n], x) for n, x in interior if n in held]
            for slot in program.freed_inputs:
                private.swap_contents(call.tensors[slot], results[slot])
        self._leave_shells(held)
        return True

    def _leave_shells(self, swapped_out: dict[int, Tensor]) -> None:
        tensors, slots = self.slots.tensors, self.last.all_results
        for slot, shell in swapped_out.items():
            tensors[slot] = shell
        shells = [*map(tensors.__getitem__, slots)]
        is_in_use = self.postponed or any(map(weakref.getweakrefcount, shells))
        if not (is_in_use or any(map(vars, shells))):
            if self.last.rewired:
                self._mark(self.last.rewired, requires_grad=False)
            self.precedent = Precedent(self.guide, self.entries, self._layouts, shells)
        tensors.clear()

    def _run_in_pytorch(self, live: Collection[int], kept: Iterable[int]) -> list[Any]:
        values: list[Any] = [
            None if type(x) is self._pending_type else x for x in self.slots.tensors
        ]
        if any(entry.outcome.draws or is_backward(entry) for entry in self.entries):
            self.checkpoints.release_ended()  # PyTorch could not recompute them as they ran.
        reopened = functools.partial(self.checkpoints.reopened, self.entries)
        with PostponedInterrupts():
            gradients, self._has_begun = self._take_gradients(), True
            try:
                with clean_slate(self.last.modes[INFERENCE]):
                    play(self.entries, self.numbers, values, {*kept}, reopened)
            except BaseException as error:
                for slot in (slot for slot in live if values[slot] is None):
                    self.slots.tensors[slot]._weft_error = repr(error)
                raise
            finally:
                self._settle({n: values[n] for n in live if values[n] is not None}, gradients)
        return values

    def _take_gradients(self) -> list[tuple[Tensor, Tensor]]:
        """C++ holds a `grad` and its owner by their shells, which are about to be swapped out."""
        kind, owners = self._pending_type, map(self.slots.tensors.__getitem__, self.last.leaves)
        held = [
            (owner, gradient)
            for owner in (*owners, *self.holders)
            if (gradient := getattr(owner, "grad", None)) is not None
            and (type(owner) is kind or type(gradient) is kind)
        ]
        for owner, _ in held:
            owner.grad = None
        return held

    def _settle(self, values: dict[int, Tensor], gradients: list[tuple[Tensor, Tensor]]) -> None:
        tensors, taken = self.slots.tensors, set[int]()
        for slot, value in values.items():
            if id(value) in self.slots.by_id or id(value) in taken:
                values[slot] = value.view_as(value)
            taken.add(id(value))
        for slot, value in values.items():
            tensor = tensors[slot]
            if pending.settle(tensor, value) and tensor.requires_grad:
                pending.pass_gradients_on(value, tensor)
                self.has_bridges = True
        kind = self._pending_type
        _give_back((x, y) for x, y in gradients if type(x) is not kind and type(y) is not kind)


def _give_back(gradients: Iterable[tuple[Tensor, Tensor]]) -> None:
    for owner, gradient in gradients:
        owner.grad = gradient
