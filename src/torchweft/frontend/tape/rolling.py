"""Traces a Python loop on a tape as one `scan`, so that its body is traced and compiled once.

A scan is one autograd node, and each of its results is a tensor of its own. Where Python could tell
that from eager's many nodes and shared tensors, the loop is left as it is.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import Any

from torch import Tensor

from torchweft.frontend.tape import functions, gradients, sequences
from torchweft.frontend.tape.entries import Entry, Numbers
from torchweft.frontend.tape.folding import Folding
from torchweft.frontend.tape.operands import slots_in
from torchweft.frontend.tape.repetitions import Column, Repetition, repetitions
from torchweft.frontend.tape.sequences import NotALoop
from torchweft.frontend.tracing.loops import as_loop
from torchweft.frontend.tracing.steps import Operands, Recurrence, Tensors
from torchweft.frontend.tracing.tracer import Tracer
from torchweft.frontend.tracing.watches import Watch

FEWEST_TRIPS = 16
"""A shorter loop compiles quickly as it is, and its calls then fuse with their neighbours."""


class Rolling:
    """Called with each entry in turn, it says whether it has seen to that entry's results."""

    def __init__(
        self,
        tracer: Tracer,
        entries: Sequence[Entry],
        numbers: Sequence[Numbers],
        tensors: list[Any],
        kept: Collection[int],
    ) -> None:
        self.tracer, self.tensors, self.kept = tracer, tensors, frozenset(kept)
        self.numbers = dict(zip(entries, numbers, strict=False))
        self.backwards = [*filter(gradients.is_backward, entries)]
        self.users: dict[int, list[Entry]] = defaultdict(list)
        self.unbound: dict[int, Entry] = {}
        """For each result of an `unbind`, that call."""
        for entry in entries:
            for slot in {*entry.operands}:
                self.users[slot].append(entry)
            if entry.func in sequences.UNBINDS:
                self.unbound |= dict.fromkeys(entry.results, entry)
        self.shortcuts: dict[Entry, Callable[[], None]] = {}
        self._loops: dict[Entry, Repetition] = {}
        self._folded: dict[Entry, Any] = {}
        """For the first entry of a loop that must serve any number of trips, that number."""
        self.folding: Folding | None = None
        self.stacks: dict[int, tuple[Column, Tensor, Watch]] = {}
        """For a slot that a folded loop passes on to another: its column, that as a tensor, and
        what a slice of it might share memory with in eager."""

    def fold(self, folding: Folding, trips: Numbers) -> None:
        """Nothing may then be traced for each trip. If something must be, the trace fails."""
        for found, count in zip(folding.loops, trips, strict=True):
            self._loops[found.trips[0][0]], self._folded[found.trips[0][0]] = found, count
        self.folding = folding
        self.shortcuts |= {x: functools.partial(self._pick, x, folding) for x in folding.unbinds}

    def _pick(self, unbind: Entry, folding: Folding) -> None:
        """Unbinding would fix the length. The last piece of a sequence counts from its end."""
        whole, dim = self.unbound_tensor(unbind)
        for place, slot in enumerate(unbind.results):
            if slot in folding.picked and slot not in folding.ends:
                self.tensors[slot] = whole.select(dim, place)

    def unbound_tensor(self, unbind: Entry) -> tuple[Tensor, int]:
        args, kwargs = self.arguments(unbind)
        return args[0] if args else kwargs["input"], args[1] if args[1:] else kwargs.get("dim", 0)

    def find_loops(self, alone: Collection[Entry]) -> None:
        """The entries that are `alone` must be played in their place."""
        taken = {
            *alone,
            *(x for found in self._loops.values() for each in found.trips for x in each),
        }
        self._loops |= {x.trips[0][0]: x for x in repetitions(self.numbers, taken, FEWEST_TRIPS)}

    def is_in_a_loop(self, entry: Entry) -> bool:
        """Whether one has seen to it, or one may begin there."""
        return entry in self.shortcuts or entry in self._loops

    @functools.cached_property
    def needed(self) -> set[int]:
        """The slots that must outlive their last use."""
        return {slot for entry in {*self.unbound.values()} for slot in entry.operands}

    def __call__(self, entry: Entry) -> bool:
        if entry in self._loops:
            try:
                _Loop(self, self._loops[entry], self._folded.get(entry)).record()
            except NotALoop:
                if entry in self._folded:
                    raise
                return False
        if entry in self.shortcuts:
            self.shortcuts[entry]()
        return entry in self.shortcuts

    def arguments(self, entry: Entry, tensors: Any = None) -> tuple[list[Any], dict[str, Any]]:
        return entry.arguments(tensors or self.tensors, self.numbers[entry])


class _Loop:
    def __init__(self, tape: Rolling, found: Repetition, trips: Any) -> None:
        """`trips` is given for a loop that is folded."""
        self._tape, self._found, self._is_folded = tape, found, trips is not None
        self._trips = len(found.trips) if trips is None else trips
        self._own = {entry for trip in found.trips for entry in trip}
        self._reads = [entry for entry in found.moving if entry.results]
        self._writes = [entry for entry in found.moving if not entry.results]
        fixed = (entry for entry in found.body if entry not in found.moving)
        written = {next(x.operands, None) for x in fixed if functions.is_in_place(x.func)}
        self._totals = [slot for slot in found.invariants if slot in written]
        """Tensors that each trip changes in place, as in `loss += ...`. They are carried."""
        self._invariants = [slot for slot in found.invariants if slot not in written]
        self._joins: dict[Entry, tuple[Column, int, bool]] = {}
        """The later calls that stack or concatenate a whole column."""
        self._wanted = {column: self._wanted_singly(column) for column in found.made}
        finals = {*found.carries.values()}
        singly = [
            c
            for c, slots in self._wanted.items()
            if {*slots} - {c[-1]} or (slots and c not in finals)
        ]
        loops = tape.folding.loops if tape.folding and self._is_folded else ()
        passed = {column[0] for loop in loops for column in loop.sequences}
        self._passed = [column for column in found.made if not passed.isdisjoint(column)]
        self._whole = [*self._passed, *(x[0] for x in self._joins.values())]
        self._stacked = [*dict.fromkeys([*singly, *self._whole])]

    def _wanted_singly(self, column: Column) -> list[int]:
        """The slots that are needed after the loop, other than by a call that joins them all."""
        tape = self._tape
        later = {slot: [x for x in tape.users[slot] if x not in self._own] for slot in column}
        joining = set()
        for entry in later[column[0]]:
            is_free = entry not in self._joins and entry not in tape.shortcuts
            if is_free and (place := sequences.place_in(entry, column)):
                self._joins[entry] = column, *place
                joining.add(entry)
        if tape.folding and self._is_folded:
            return [x for x in column if x in tape.kept or x in tape.folding.picked]
        return [x for x in column if x in tape.kept or not joining.issuperset(later[x])]

    def record(self) -> None:
        tape, found = self._tape, self._found
        wanted = (slot for slots in self._wanted.values() for slot in slots)
        if tape.folding and self._is_folded and not {*tape.folding.slots}.issuperset(wanted):
            raise NotALoop
        totals = [tape.tensors[slot] for slot in self._totals]
        operands = Operands(
            [*(tape.tensors[column[0]] for column in found.carries), *totals],
            [*map(self._listed, found.sequences), *map(self._sliced, self._reads)],
            [tape.tensors[slot] for slot in self._invariants],
        )
        touched = self._touched(operands)
        if any(sum(_share_memory(total, x) for x in touched) > 1 for total in totals):
            raise NotALoop
        targets = [self._target(entry, operands) for entry in self._writes]
        self._target_shapes = [view.shape[1:] for view, _ in targets]
        recurrence = Recurrence(self._step, self._trips, operands)
        results = as_loop(tape.tracer, recurrence, self._is_faithful)
        if results is None:
            raise NotALoop
        finals = dict(zip(found.carries.values(), results[0], strict=False))
        for total, final in zip(totals, results[0][len(finals) :], strict=True):
            total.copy_(final)
        stacks = dict(zip(self._stacked, results[1], strict=False))
        for (view, is_reversed), stack in zip(targets, results[1][len(stacks) :], strict=True):
            view.copy_(stack.flip(0) if is_reversed else stack)
        for column, slots in self._wanted.items():
            if slots == [column[-1]]:
                tape.tensors[slots[0]] = (
                    finals[column] if column in finals else stacks[column][-1].clone()
                )
            elif self._is_folded:
                for slot in slots:
                    place = -1 if slot == column[-1] else column.index(slot)
                    tape.tensors[slot] = stacks[column][place].clone()
            elif slots:
                pieces = dict(zip(column, stacks[column].unbind(), strict=True))
                for slot in slots:
                    tape.tensors[slot] = pieces[slot].clone()
        singles = [tape.tensors[slot] for slots in self._wanted.values() for slot in slots]
        tape.shortcuts |= dict.fromkeys(self._own, lambda: None)
        watch = Watch(tape.tracer.recorder, [*touched, *singles])
        watch.until_backward_of([*results[0], *results[1]])
        tape.stacks |= {slot: (x, stacks[x], watch) for x in self._passed for slot in x}
        for entry, (column, *_) in self._joins.items():
            tape.shortcuts[entry] = functools.partial(self._join, entry, stacks[column], watch)

    def _join(self, entry: Entry, stack: Tensor, watch: Watch) -> None:
        watch.require_no_write()
        (args, kwargs), (_, start, is_reversed) = self._tape.arguments(entry), self._joins[entry]
        ordered = stack.flip(0) if is_reversed else stack
        place = slice(start, start + len(self._found.trips))
        entry.store(
            sequences.joined(entry.func, ordered, place, *args, **kwargs), self._tape.tensors
        )

    def _listed(self, column: Column) -> Tensor:
        tape, found = self._tape, None
        if tape.folding and column[0] in tape.folding.stacked:
            return tape.tensors[column[0]]
        maker, modes = tape.unbound.get(column[0]), self._found.body[0].modes
        if self._is_folded and column[0] in tape.stacks:
            made, stack, watch = tape.stacks[column[0]]
            watch.require_no_write()
            places = {slot: n for n, slot in enumerate(made)}
            found = sequences.along(stack, 0, [*map(places.__getitem__, column)], self._trips)
        elif maker and maker.modes == modes and all(slot in maker.results for slot in column):
            places = {slot: n for n, slot in enumerate(maker.results)}
            whole = tape.unbound_tensor(maker)
            found = sequences.along(*whole, [*map(places.__getitem__, column)], self._trips)
            if found and self._is_folded:
                tape.tensors[column[-1]] = found[0][0 if found[1] else -1]
        if found:
            return found[0].flip(0) if found[1] else found[0]
        return self._stack([tape.tensors[slot] for slot in column])

    def _stack(self, pieces: Tensors) -> Tensor:
        if self._is_folded:
            raise NotALoop
        return sequences.stacked(pieces)

    def _view(self, entry: Entry) -> tuple[Tensor, bool] | None:
        """All that a moving call reads or writes, if that is one view."""
        tensors = self._tape.tensors
        if tensors[next(entry.operands)] is None:  # The loop itself makes it.
            raise NotALoop
        calls = [self._tape.arguments(call)[0] for call in self._found.moving[entry]]
        if functions.name_of(entry.func) not in sequences.INDEXERS:
            return None
        return sequences.indexed(calls[0][0], [x[1] for x in calls], self._trips)

    def _sliced(self, entry: Entry) -> Tensor:
        if found := self._view(entry):
            return found[0].flip(0) if found[1] else found[0]
        calls = map(self._tape.arguments, self._found.moving[entry])
        return self._stack([entry.func(*args, **kwargs) for args, kwargs in calls])

    def _touched(self, operands: Operands, but: Entry | None = None) -> list[Tensor]:
        """The operands, and what those that are copies were made from."""
        slots = [next(x.operands) for x in self._found.moving if x is not but]
        for column in self._found.sequences:
            is_view = column[0] in self._tape.unbound
            slots += column[-1:] * is_view if self._is_folded else column
        touched = [*operands.flat, *map(self._tape.tensors.__getitem__, slots)]
        if any(x is None for x in touched):
            raise NotALoop
        return touched

    def _target(self, entry: Entry, operands: Operands) -> tuple[Tensor, bool]:
        """Its writes can wait until the loop ends if the loop touches that memory nowhere else."""
        found = self._view(entry)
        if not found or any(_share_memory(found[0], x) for x in self._touched(operands, entry)):
            raise NotALoop
        return found

    def _step(self, carries: Tensors, slices: Tensors, invariants: Tensors) -> Any:
        tape, found, written = self._tape, self._found, []
        given = [
            *(x[1] for x in found.carries),
            *self._totals,
            *(x[1] for x in found.sequences),
            *(x.results[0] for x in self._reads),
        ]
        tensors: Any = defaultdict(lambda: None, zip(given, [*carries, *slices], strict=True))
        tensors.update(zip(self._invariants, invariants, strict=True))
        tensors.update({slot: tensors[slot].clone() for slot in self._totals})
        for entry in (entry for entry in found.body if entry not in self._reads):
            tape.tracer.move_to(entry.line)
            args, kwargs = tape.arguments(entry, tensors)
            try:
                if entry in self._writes:
                    written.append(args[2].clone())
                else:
                    entry.store(entry.func(*args, **kwargs), tensors)
            except Exception as error:  # The call says so itself when it is traced in its place.
                raise NotALoop from error
        outputs = [tensors[column[1]] for column in self._stacked]
        following = [*(column[1] for column in found.carries.values()), *self._totals]
        return [*map(tensors.__getitem__, following)], outputs + written

    def _is_faithful(self, inputs: Operands, carries: Tensors, outputs: Tensors) -> bool:
        """Whether nothing that follows can tell the scan from the calls, given one traced trip."""
        totals = [(slot,) for slot in self._totals]
        columns = [*self._found.carries.values(), *totals, *self._stacked]
        values = dict(zip(columns, [*carries, *outputs], strict=False))
        if any(sum(_share_memory(values[x], y) for y in (*carries, *outputs)) > 1 for x in totals):
            return False
        wanted = self._wanted | {column: [*column] for column in totals}
        written = outputs[len(self._stacked) :]
        singles = [values[column] for column, slots in wanted.items() if slots]
        leaving = [*singles, *map(values.__getitem__, self._whole), *written]
        if [x.shape for x in written] != self._target_shapes:
            return False
        if not all(x.is_contiguous() or (x.dim() < 3 and x not in {*singles}) for x in leaving):
            return False
        if any(
            _share_memory(x, y) for n, x in enumerate(singles) for y in (*singles[:n], *inputs.flat)
        ):
            return False
        trained = {c: slots for c, slots in wanted.items() if slots and values[c].requires_grad}
        following = dict(zip(inputs.carries, carries, strict=True))
        sources = [_sources(x, following) for x in leaving if x.requires_grad]
        return self._has_same_gradients(sources, {*inputs.carries}, [*trained.values()])

    def _has_same_gradients(
        self, sources: list[set[Tensor]], carries: set[Tensor], singles: list[list[int]]
    ) -> bool:
        """`sources` has, for each differentiable result, the operands that it comes from."""
        tape, slots = self._tape, {slot for each in singles for slot in each}
        later = [x for x in tape.backwards if x.end >= self._found.trips[-1][-1].end]
        # Results whose graphs are apart in eager can each have a backward of their own.
        if len(sources) + len(slots) - len(singles) > 1 and not carries.intersection(*sources):
            return False
        # A gradient with respect to a result would lack the part that passes through the loop.
        if any(not slots.isdisjoint(slots_in(x.key[2][2:3])) for x in later):
            return False
        if any(x.func is gradients.of_leaves and not tape.arguments(x)[0][3] for x in later):
            return True
        # With the backward in another program, a result with no gradient would get zeros.
        return slots.isdisjoint(tape.kept) and all(x == sources[0] for x in sources)


def _share_memory(first: Tensor, second: Tensor) -> bool:
    return first.untyped_storage() is second.untyped_storage()


def _sources(result: Tensor, following: dict[Tensor, Tensor]) -> set[Tensor]:
    """The leaves that it comes from, on this trip or through a carry on an earlier one."""
    found: set[Tensor] = set()
    pending = [result]
    while pending:
        tensor = pending.pop()
        new = {*([tensor] if tensor.is_leaf else gradients.leaves_behind([tensor]))} - found
        found |= new
        pending += (following[leaf] for leaf in new if leaf in following)
    return found
