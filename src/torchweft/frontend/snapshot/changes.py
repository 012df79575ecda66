"""What a call did to the Python state. All of it is undone."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from torchweft.frontend.snapshot import trees
from torchweft.frontend.snapshot.state import ATOMS, MISSING, Members, Slot, State, is_same


@dataclass
class Changes:
    assignments: list[tuple[Slot, Any]] = field(default_factory=list)
    """What is inside a container comes before the slot that holds the container."""
    others: list[str] = field(default_factory=list)
    """The paths of the changes that cannot be made again."""


def undo(state: State, proxies: Mapping[Slot, Any]) -> Changes:
    changes = Changes()
    for members in state.containers:
        if not _has_the_same_members(members):
            changes.others.append(members.path)
            _restore_members(members)
    for members in state.namespaces:
        for name in members.added():
            if name != "__warningregistry__":
                changes.others.append(members.path + name)
                Slot(members.container, name, False, "", None, members.owner).write(MISSING)
    for slot in state.slots:
        value = slot.read()
        if value is not slot.value:
            slot.write(slot.value)
        if is_same(value, proxies.get(slot, slot.value)):
            continue
        if _can_be_made_again(value, state):
            changes.assignments.insert(0, (slot, value))
        else:
            changes.others.append(slot.path)
    for tensor, path, gradient in state.data:
        if tensor.grad_fn is None and (tensor.requires_grad or tensor.grad is not gradient):
            changes.others.append(f"{path}.requires_grad")
            tensor.requires_grad_(False).grad = gradient
    for array, path, content in state.arrays:
        if array.tobytes() != content:
            changes.others.append(path)
            array[...] = type(array)(array.shape, array.dtype, content)
    for cache, misses in state.caches:
        if cache.cache_info().misses != misses:
            cache.cache_clear()  # It may have kept a tensor or a proxy of the call.
    return changes


def _restore_members(members: Members) -> None:
    container = members.container
    container.clear()
    if isinstance(container, dict):
        for key in members.before:
            container[key] = None  # Its slot puts the value back.
    else:
        (container.update if isinstance(container, set) else container.extend)(members.before)


def _can_be_made_again(value: Any, state: State) -> bool:
    """A copy would not do for a container that existed before: others may hold it too."""
    if (found := trees.children_of(value)) is None:
        return isinstance(value, (Tensor, *ATOMS))
    is_new = isinstance(value, tuple) or not state.has_reached(value)
    is_plain = type(value) in (list, dict) or isinstance(value, tuple)
    return (
        is_new
        and (is_plain or dataclasses.is_dataclass(value))
        and all(isinstance(key, ATOMS) for key in found[0])
        and all(_can_be_made_again(child, state) for child in found[1])
    )


def _has_the_same_members(members: Members) -> bool:
    if len(members.container) != len(members.before):
        return False
    is_keyed = isinstance(members.container, dict | set)
    return not is_keyed or all(map(is_same, members.container, members.before))
