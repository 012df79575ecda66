"""What a trace did to the Python state. Assignments are kept to be made again; all is undone."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from torchweft.capture.step.guards import has_the_same_members, is_same
from torchweft.capture.step.state import ATOMS, MISSING, Members, Slot, State
from torchweft.core.symbolic import SYMBOLIC_TYPES


@dataclass
class Changes:
    assignments: list[tuple[Slot, Any]] = field(default_factory=list)
    others: list[str] = field(default_factory=list)
    """The paths of the changes that cannot be made again."""


def _restore_members(members: Members, slots: list[Slot]) -> None:
    container = members.container
    container.clear()
    if isinstance(container, dict):
        container.update((slot.key, slot.value) for slot in slots if slot.holder is container)
    else:
        (container.update if isinstance(container, set) else container.extend)(members.before)


def undo(state: State, stand_ins: Mapping[Slot, Any]) -> Changes:
    """`stand_ins` are what some slots held during the trace in place of their values."""
    changes, resized = Changes(), set()
    for members in state.containers:
        if not has_the_same_members(members):
            changes.others.append(members.path)
            resized.add(id(members.container))
            _restore_members(members, state.slots)
    for members in state.namespaces:
        for name in members.added():
            if name != "__warningregistry__":
                changes.others.append(members.path + name)
                is_class = isinstance(members.owner, type)
                Slot(
                    members.owner if is_class else members.container, name, is_class, "", None
                ).write(MISSING)
    classes = {id(m.container): m.owner for m in state.namespaces if isinstance(m.owner, type)}
    for slot in state.slots:
        value = slot.read()
        if id(slot.holder) in resized or (value is slot.value and slot not in stand_ins):
            continue
        target = slot
        if id(slot.holder) in classes:
            target = Slot(classes[id(slot.holder)], slot.key, True, slot.path, slot.value)
        target.write(slot.value)
        if is_same(value, stand_ins.get(slot, slot.value)):
            continue
        if isinstance(value, (Tensor, *ATOMS, *SYMBOLIC_TYPES)):
            changes.assignments.append((target, value))
        else:
            changes.others.append(slot.path)
    for array, path, content in state.arrays:
        if array.tobytes() != content:
            changes.others.append(path)
            array[...] = type(array)(array.shape, array.dtype, content)
    return changes
