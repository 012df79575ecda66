"""Notices the Python loops whose number of trips varies, and the tapes that differ in only that."""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from torchweft.frontend.tape.entries import Entry, Numbers
from torchweft.frontend.tape.folding import DoesNotFold, Folding
from torchweft.frontend.tape.repetitions import Repetition, repetitions, signature
from torchweft.frontend.tape.symbols import Symbols

_FEWEST_TRIPS = 3
"""With fewer, the first trip cannot be told from the others."""
_MOST_REMEMBERED = 64


class Family:
    """The tapes of one form. Its own entries know which of their numbers have varied."""

    def __init__(self, folding: Folding) -> None:
        pairs = zip(folding.entries, folding.numbers, strict=True)
        self._entries = [
            replace(x, parent=None, first_numbers=own, varying=set()) for x, own in pairs
        ]
        line = folding.loops[0].body[0].line
        self._entries.append(replace(Entry.root(), line=line, first_numbers=folding.trips))
        self.programs: list[Any] = []
        self.has_failed = False

    @property
    def varies(self) -> bool:
        return bool(self._entries[-1].varying)

    def note(self, folding: Folding) -> None:
        for entry, numbers in zip(self._entries, [*folding.numbers, folding.trips], strict=True):
            entry.note(numbers, sizes_vary=True)

    def symbolic(self, folding: Folding, symbols: Symbols) -> list[Numbers]:
        """The numbers of the folding's entries, and then its trips."""
        pairs = zip(self._entries, [*folding.numbers, folding.trips], strict=True)
        return [symbols.of(entry, numbers) for entry, numbers in pairs]


class Member(NamedTuple):
    family: Family
    folding: Folding


class Lengths:
    def __init__(self) -> None:
        self._first: dict[Hashable, tuple[int, dict[Entry, Numbers]]] = {}
        """For the calls of a trip: their first number of trips, and the tape that had it."""
        self._varying: set[Hashable] = set()
        self._families: dict[Hashable, Family] = {}

    def note(self, entries: Sequence[Entry], numbers: Sequence[Numbers]) -> Member | None:
        """The tape's family, if that has had several lengths and may have a program."""
        tape = dict(zip(entries, numbers, strict=False))
        loops, earlier = [*repetitions(tape, (), _FEWEST_TRIPS)], []
        for loop in loops if len(self._first) < _MOST_REMEMBERED else ():
            self._first.setdefault(_calls_of(loop), (len(loop.trips), tape))
        for loop in loops:
            trips, first = self._first.get(calls := _calls_of(loop), (len(loop.trips), tape))
            if trips != len(loop.trips) and calls not in self._varying:
                self._varying.add(calls)
                earlier.append(first)
        for first in earlier:
            self._member(first, [*repetitions(first, (), _FEWEST_TRIPS)])
        member = self._member(tape, loops)
        return member if member and member.family.varies and not member.family.has_failed else None

    def _member(self, tape: dict[Entry, Numbers], loops: list[Repetition]) -> Member | None:
        if loops := [loop for loop in loops if _calls_of(loop) in self._varying]:
            with contextlib.suppress(DoesNotFold):
                folding = Folding(tape, loops)
                if len(self._families) < _MOST_REMEMBERED and folding.form not in self._families:
                    self._families[folding.form] = Family(folding)
                if family := self._families.get(folding.form):
                    family.note(folding)
                    return Member(family, folding)
        return None


def _calls_of(loop: Repetition) -> Hashable:
    return tuple(map(signature, loop.body))
