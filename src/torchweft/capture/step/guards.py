"""Checks, in a few microseconds, that the Python state is still what a trace saw."""

from __future__ import annotations

import operator
from collections.abc import Collection, Sequence
from typing import Any

from torchweft.capture.step.state import Members, Slot, State, is_same
from torchweft.runtime.identity import IdentityChecks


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


class Guards:
    """Holds every slot but the `free` ones to its value, and every container to its members."""

    def __init__(self, state: State, free: Collection[Slot]) -> None:
        self._slots = [slot for slot in state.slots if slot not in free]
        self._members = state.containers + state.namespaces
        self._names, self._arrays = state.names, state.arrays
        self._checks = self._as_things_stand()

    def hold(self) -> bool:
        """A value may give way to an equal one, and a namespace gain a name that no code uses."""
        if not self._checks.hold():
            if self.changes():
                return False
            self._checks = self._as_things_stand()
        return not self._arrays or not self._changed_arrays()

    def _as_things_stand(self) -> IdentityChecks:
        checks = IdentityChecks()
        for members in self._members:
            container = members.container
            if members.owner is None and container and isinstance(container, dict | set):
                checks.members(container, list(container))
            else:
                checks.size(container, len(container))
        for slot in self._slots:
            checks.value(slot.holder, slot.key, slot.is_attribute, slot.read())
        return checks

    def _changed_arrays(self) -> list[str]:
        return [path for array, path, content in self._arrays if array.tobytes() != content]

    def changes(self) -> list[Slot | str]:
        """The slots that changed, and the paths of the containers."""
        found: list[Slot | str] = []
        for members in self._members:
            if members.owner is not None:
                found += (members.path + name for name in members.added() if name in self._names)
            elif not has_the_same_members(members):
                found.append(members.path)
        found += (slot for slot in self._slots if not is_same(slot.value, slot.read()))
        return found + self._changed_arrays()


def has_the_same_members(members: Members) -> bool:
    if len(members.container) != len(members.before):
        return False
    is_keyed = isinstance(members.container, dict | set)
    return not is_keyed or all(map(is_same, members.container, members.before))
