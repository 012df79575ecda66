"""Notices what a forward does to the Python state of its modules, and undoes it."""

from __future__ import annotations

import copy
from typing import Any

import torch

from torchweft.compat.attributes import is_derived

_CONTAINERS = (list, dict, set)


def _is_same(old: Any, new: Any) -> bool:
    return old is new or (type(old) is type(new) in (int, float, str) and old == new)


def _contents(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else [*container]


class Attributes:
    """A copy of each submodule's attributes, and of the containers among them."""

    def __init__(self, root: torch.nn.Module) -> None:
        self._modules = [
            (path, module, dict(vars(module))) for path, module in root.named_modules()
        ]
        self._contents = {
            id(value): copy.copy(value)
            for _, _, attributes in self._modules
            for value in attributes.values()
            if isinstance(value, _CONTAINERS)
        }

    def restore(self) -> list[str]:
        """The paths of the attributes that had changed."""
        changed = []
        for path, module, old in self._modules:
            new, absent = dict(vars(module)), object()
            for name in old | new:
                was_refilled = self._refill(old.get(name))
                if was_refilled or not _is_same(old.get(name, absent), new.get(name, absent)):
                    changed += [] if is_derived(module, name) else [f"{path}.{name}".lstrip(".")]
            vars(module).clear()
            vars(module).update(old)
        return changed

    def _refill(self, container: Any) -> bool:
        if (before := self._contents.get(id(container))) is None:
            return False
        old, new = _contents(before), _contents(container)
        if len(old) == len(new) and all(map(_is_same, old, new)):
            return False
        container.clear()
        (container.extend if isinstance(container, list) else container.update)(before)
        return True
