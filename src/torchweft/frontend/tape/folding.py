"""A tape with only one trip of each Python loop. Tapes that differ just in length fold alike.

A loop folds if it reads each sequence in order: the slices of a tensor, inputs of the tape, or what
an earlier loop has made. The program of such a tape takes the number of trips as an input.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

from torchweft.frontend.tape import functions, sequences
from torchweft.frontend.tape.entries import Entry, Numbers
from torchweft.frontend.tape.operands import Layout, with_slots
from torchweft.frontend.tape.repetitions import Column, Repetition


class DoesNotFold(Exception):
    """Something on the tape is particular to its length."""


class Folding:
    """Of two with one `form`, the `entries` correspond in order, and so do the `slots`."""

    def __init__(self, numbers: dict[Entry, Numbers], loops: Sequence[Repetition]) -> None:
        """`numbers` has every entry of the tape in order."""
        self.loops, self._numbers = sorted(loops, key=lambda loop: loop.body[0].end), numbers
        self._models = {
            entry: model
            for loop in loops
            for trip in loop.trips[1:]
            for entry, model in zip(trip, loop.trips[0], strict=True)
        }
        self.entries = [entry for entry in numbers if entry not in self._models]
        inside = {entry for loop in loops for entry in loop.trips[0]}
        self.trips = [len(loop.trips) for loop in self.loops]
        self._makers = {slot: x for x in numbers for slot in (*x.inputs, *x.results)}
        self._moving = {
            x: self._place_that_moves(x) for loop in loops for x in loop.moving.values()
        }
        columns = [column for loop in self.loops for column in loop.sequences]
        self.stacked = {column[0]: column for column in columns if self._is_given(column[0])}
        """The sequences of inputs, by the slot in which the program takes them as one tensor."""
        self.unbinds = [x for x in self.entries if x.func in sequences.UNBINDS and x not in inside]
        """Of their pieces, only those that are `picked` are made."""
        series = [*(x.results for x in self.unbinds), *(x for y in self.loops for x in y.made)]
        self._places = {slot: (n, at) for n, x in enumerate(series) for at, slot in enumerate(x)}
        self.ends = [x[-1] for x in columns if self._makers[x[0]] in self.unbinds]
        """The last piece of each that a loop reads, which its variable may still hold."""
        self.slots = [*self._lasting_slots(), *self.ends]
        self._names: dict[int, Hashable] = {
            x: n for n, x in enumerate(self.slots) if x not in self.stacked
        }
        self.picked = set[int]()
        """The slots that some call uses by themselves."""
        starts = {loop.trips[0][0]: loop for loop in loops}
        self.form = tuple(
            self._loop(starts[entry]) if entry in starts else self._call(entry)
            for entry in self.entries
            if entry in starts or entry not in inside
        )

    @property
    def numbers(self) -> list[Numbers]:
        """Of each of `entries`, with a zero for an index that moves."""
        moving = {calls[0]: place for calls, place in self._moving.items()}
        return [
            [0 if n == moving.get(entry) else x for n, x in enumerate(self._numbers[entry])]
            for entry in self.entries
        ]

    def unfolded(self, numbers: Iterable[Numbers]) -> list[Numbers]:
        """The reverse: those of every entry."""
        found = {entry: [*own] for entry, own in zip(self.entries, numbers, strict=True)}
        layouts = {
            x: self._layout_of(column[0], found) for column in self.stacked.values() for x in column
        }
        for entry, model in self._models.items():
            sizes = (n for slot in entry.inputs for part in layouts[slot] for n in part)
            found[entry] = [*found[model][: entry.argument_count], *sizes]
        for calls, place in self._moving.items():
            for entry in calls:
                found[entry][place] = self._numbers[entry][place]
        return [*map(found.__getitem__, self._numbers)]

    def _layout_of(self, slot: int, numbers: dict[Entry, Numbers]) -> Layout:
        """Of an input."""
        taker = self._makers[slot]
        return [*taker.layouts(numbers[taker])][slot - taker.inputs.start]

    def _lasting_slots(self) -> Iterable[int]:
        last = {x: y for loop in self.loops for x, y in zip(*loop.ends, strict=True)}
        for entry in self.entries:
            yield from entry.inputs
            yield from () if entry in self.unbinds else last.get(entry, entry).results

    def _name(self, slot: int) -> Hashable:
        if slot not in self._names and slot in self._places:
            self._names[slot] = "piece", self._places[slot]
            self.slots.append(slot)
        if slot not in self._names:
            raise DoesNotFold
        self.picked.add(slot)
        return self._names[slot]

    def _described(self, entry: Entry, template: Any, name: Any) -> Hashable:
        returns = () if entry in self.unbinds else (entry.outcome.returns, entry.outcome.results)
        slots = with_slots((template, returns[:1]), name)
        return entry.func, entry.modes, slots, entry.key[3], returns[1:], entry.line

    def _call(self, entry: Entry) -> Hashable:
        template = entry.key[2]
        for n, loop in enumerate(self.loops if entry.func in sequences.JOINERS else ()):
            for k, column in enumerate(loop.made):
                if template is entry.key[2] and (place := sequences.place_in(entry, column)):
                    listed, start = template[0], place[0] + 1
                    whole = f"column {k} of loop {n}, reversed: {place[1]}"
                    template = (
                        (*listed[:start], whole, *listed[start + len(column) :]),
                        template[1:],
                    )
        return self._described(entry, template, self._name), entry.key[4]

    def _loop(self, loop: Repetition) -> Hashable:
        groups = {"carry": loop.carries, "sequence": loop.sequences, "result": loop.made}
        own = {x[1]: (role, n) for role, group in groups.items() for n, x in enumerate(group)}
        given = {slot for column in loop.sequences for slot in column}
        if not all(given.issuperset(entry.inputs) for trip in loop.trips[1:] for entry in trip):
            raise DoesNotFold
        return (
            *(
                self._described(x, x.key[2], lambda n: own.get(n) or self._name(n))
                for x in loop.body
            ),
            *(entry.key[4] for entry in loop.trips[0]),
            *((self._name(column[0]), own[made[1]]) for column, made in loop.carries.items()),
            *map(self._sequence, loop.sequences),
            *((loop.body.index(x), self._indices(calls)) for x, calls in loop.moving.items()),
        )

    def _is_given(self, slot: int) -> bool:
        return slot in self._makers[slot].inputs

    def _sequence(self, column: Column) -> Hashable:
        if column[0] in self.stacked:
            self._require_stackable(column)
            return self.slots.index(column[0])
        series, places = zip(*(self._places.get(slot, (None, 0)) for slot in column), strict=True)
        if None in series or len({*series}) > 1:
            raise DoesNotFold
        return series[0], _run(places)

    def _require_stackable(self, column: Column) -> None:
        """The host copies them into one tensor, so only this loop may use them, and only read."""
        if len({*column}) < len(column) or not all(map(self._is_given, column)):
            raise DoesNotFold
        kinds = {(x := self._makers[slot]).kinds[slot - x.inputs.start] for slot in column}
        uses = Counter(x for loop in self.loops for each in loop.sequences for x in each)
        is_shared = max(map(uses.__getitem__, column)) > 1
        is_written = not next(reversed(self._numbers)).written.isdisjoint(column)
        is_trained = any(x.requires_grad or not isinstance(x.layout, int) for x in kinds)
        if len(kinds) > 1 or is_trained or is_shared or is_written:
            raise DoesNotFold
        first, *others = (self._layout_of(slot, self._numbers) for slot in column)
        if others.count(first) < len(others) or not sequences.is_row_major(*first):
            raise DoesNotFold

    def _place_that_moves(self, calls: Sequence[Entry]) -> int:
        rows = (self._numbers[entry][: entry.argument_count] for entry in calls)
        places = [n for n, each in enumerate(zip(*rows, strict=True)) if len({*each}) > 1]
        if len(places) != 1 or functions.name_of(calls[0].func) not in sequences.INDEXERS:
            raise DoesNotFold
        return places[0]

    def _indices(self, calls: tuple[Entry, ...]) -> Hashable:
        place = self._moving[calls]
        return place, _run([self._numbers[entry][place] for entry in calls])


def _run(places: Sequence[int]) -> tuple[int, bool]:
    if (run := sequences.run_of(places)) is None:
        raise DoesNotFold
    return run
