"""Checks, in a few microseconds, that the Python state is still what a trace saw."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Collection, Sequence
from typing import Any

from torchweft.capture.step.state import ATOMS, Members, Slot, State


class SlotReader:
    """Reads many slots at once, with no Python call for any of them. `slots` gives their order."""

    def __init__(self, slots: Sequence[Slot]) -> None:
        by_reader: dict[Any, list[Slot]] = {getattr: [], dict.get: [], operator.getitem: []}
        for slot in slots:
            is_entry = isinstance(slot.holder, dict)
            by_reader[
                getattr if slot.is_attribute else dict.get if is_entry else operator.getitem
            ].append(slot)
        self.slots = [slot for group in by_reader.values() for slot in group]
        self._reads = [
            (read, [slot.holder for slot in group], [slot.key for slot in group])
            for read, group in by_reader.items()
            if group
        ]

    def __call__(self) -> list[Any]:
        values: list[Any] = []
        try:
            for read in self._reads:
                values += map(*read)
        except (AttributeError, LookupError, ValueError):
            return [slot.read() for slot in self.slots]
        return values


def is_same(old: Any, new: Any) -> bool:
    """Whether a trace could not tell the two apart."""
    if old is new or type(old) is not type(new):
        return old is new
    if isinstance(old, tuple):
        return len(old) == len(new) and all(map(is_same, old, new))
    return isinstance(old, ATOMS) and repr(old) == repr(new)


class Guards:
    """Holds every slot but the `free` ones to its value, and every container to its members."""

    def __init__(self, state: State, free: Collection[Slot]) -> None:
        self._read = SlotReader([slot for slot in state.slots if slot not in free])
        self._expected = [slot.value for slot in self._read.slots]
        self._members = state.containers + state.namespaces
        self._sized = [members.container for members in self._members]
        self._lengths = [len(members.before) for members in self._members]
        self._keyed = [
            m for m in state.containers if isinstance(m.container, dict | set) and m.before
        ]
        self._keyed_containers = [members.container for members in self._keyed]
        self._keys = [key for members in self._keyed for key in members.before]
        self._names, self._arrays = state.names, state.arrays

    def hold(self) -> bool:
        is_untouched = (
            list(map(len, self._sized)) == self._lengths
            and all(map(operator.is_, itertools.chain(*self._keyed_containers), self._keys))
            and all(map(operator.is_, self._read(), self._expected))
            and not self._arrays
        )
        return is_untouched or not self.changes()

    def changes(self) -> list[Slot | str]:
        """The slots that changed, and the paths of the containers. What does not matter is adopted."""
        found: list[Slot | str] = []
        for n, members in enumerate(self._members):
            if members.owner is None:
                found += [members.path] if not _has_the_same_members(members) else []
            elif len(members.container) != self._lengths[n]:
                named = [members.path + name for name in members.added() if name in self._names]
                self._lengths[n] = self._lengths[n] if named else len(members.container)
                found += named
        for n, slot in enumerate(self._read.slots):
            value = slot.read()
            if is_same(self._expected[n], value):
                self._expected[n] = value
            else:
                found.append(slot)
        return found + [path for array, path, content in self._arrays if array.tobytes() != content]


def _has_the_same_members(members: Members) -> bool:
    if len(members.container) != len(members.before):
        return False
    is_keyed = isinstance(members.container, dict | set)
    return not is_keyed or all(map(is_same, members.container, members.before))
