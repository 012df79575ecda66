"""Finds the runs of a tape's entries that a Python loop has made, and what passes between trips."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from torchweft.core.periods import periodic_stretches
from torchweft.core.symbolic import first_spelling
from torchweft.frontend.tape import functions, gradients
from torchweft.frontend.tape.entries import Entry, Numbers
from torchweft.frontend.tape.operands import with_slots

_MOST_PERIODS = 8
"""One trip may repeat the same calls this often, as for several cells."""
_SLICERS = ("__getitem__", "select", "narrow")

Column = tuple[int, ...]
"""The slot that one operand, or one result, has on each trip."""


@dataclass
class Repetition:
    """The second trip stands for all, since the first takes its carries from outside."""

    trips: Sequence[Sequence[Entry]]
    moving: dict[Entry, tuple[Entry, ...]] = field(default_factory=dict)
    """The calls that read or write another part of an invariant each time, with all their trips."""
    made: list[Column] = field(default_factory=list)
    carries: dict[Column, Column] = field(default_factory=dict)
    """For each operand that the trip before has made, that result."""
    sequences: list[Column] = field(default_factory=list)
    """Operands that differ from trip to trip, but that were all there before the loop."""
    invariants: list[int] = field(default_factory=list)

    @property
    def body(self) -> Sequence[Entry]:
        return self.trips[1]

    @property
    def ends(self) -> tuple[Sequence[Entry], Sequence[Entry]]:
        return self.trips[0], self.trips[-1]


def repetitions(
    numbers: dict[Entry, Numbers], alone: Collection[Entry], fewest: int
) -> Iterator[Repetition]:
    """`numbers` has every entry in order. No repetition overlaps another, or what is `alone`."""
    entries, taken = [*numbers], set[Entry]()
    tokens = (entry if entry in alone else signature(entry) for entry in entries)
    # Of nested loops only one is kept, and that with more turns leaves less to unroll.
    for stretch in sorted(periodic_stretches(tokens, fewest), key=lambda x: -len(x.turns())):
        for count in range(1, _MOST_PERIODS + 1):
            # The first trip often lacks some calls, since its carries have met no weight yet.
            period = count * stretch.period
            turns = stretch._replace(period=period).turns((stretch.stop - stretch.start) % period)
            trips = [x for turn in turns if taken.isdisjoint(x := entries[turn.start : turn.stop])]
            runs = (x for x in (trips, trips[1:]) if len(trips) == len(turns) and len(x) >= fewest)
            if found := next(filter(None, (_analysed(run, numbers) for run in runs)), None):
                taken.update(*trips)
                yield found


def signature(entry: Entry, modes: Any = None) -> Any:
    """All of a call but its tensors and its numbers. `modes` takes the place of its own."""
    if entry.is_update or gradients.is_backward(entry):
        return entry
    template = with_slots(entry.key[2], lambda slot: "slot")
    return entry.func, modes or entry.modes, template, entry.key[3], entry.line, len(entry.results)


def _analysed(trips: Sequence[Sequence[Entry]], numbers: dict[Entry, Numbers]) -> Repetition | None:
    if len({entry.modes for entry in trips[0]}) > 1:
        return None
    if any(not isinstance(kind.layout, int) for entry in trips[-1] for kind in entry.kinds):
        return None  # Each trip has weights of its own, so they are layers.
    found, operands = Repetition(trips), dict[int, Column]()
    for calls in zip(*trips, strict=True):
        columns = [*zip(*(call.operands for call in calls), strict=True)]
        found.made += zip(*(call.results for call in calls), strict=True)
        spelt = {(*map(first_spelling, numbers[x][: x.argument_count]),) for x in calls}
        if len(spelt) > 1:
            name = functions.name_of(calls[0].func)
            if name not in (*_SLICERS, "__setitem__") or len(columns) != 1 + (name not in _SLICERS):
                return None
            if len(set(columns.pop(0))) > 1:
                return None
            found.moving[calls[1]] = calls
        if any(operands.setdefault(column[1], column) != column for column in columns):
            return None
    inside, made = {slot for column in found.made for slot in column}, set(found.made)
    by_first = {column[0]: column for column in found.made}
    for column in (column for column in operands.values() if column not in made):
        if inside.isdisjoint(column) and len(set(column)) == 1:
            found.invariants.append(column[0])
        elif inside.isdisjoint(column):
            found.sequences.append(column)
        elif column[0] not in inside and column[1:] == by_first.get(column[1], ())[:-1]:
            found.carries[column] = by_first[column[1]]
        else:
            return None
    return found if found.carries else None
