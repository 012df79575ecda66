"""Notices what a forward does to the Python state of its modules, and undoes it."""

from __future__ import annotations

import torch

from torchweft.compat.attributes import is_derived
from torchweft.frontend.snapshot.changes import undo
from torchweft.frontend.snapshot.state import State


class Attributes(State):
    """Those of each submodule and the items of the containers among them, but nothing deeper."""

    def __init__(self, root: torch.nn.Module) -> None:
        super().__init__()
        self._by_path = dict(root.named_modules())
        for path, module in self._by_path.items():
            self._open_namespace(module, vars(module), path)
            for name, value in vars(module).items():
                if isinstance(value, list | dict | set):
                    self._open_container(value, f"{path}.{name}")

    def restore(self) -> list[str]:
        """The paths of the attributes that had changed."""
        changes = undo(self, {})
        paths = (*changes.others, *(slot.path for slot, _ in changes.assignments))
        attributes = (path.lstrip(".").partition("[")[0] for path in paths)
        return [path for path in attributes if not self._is_derived(path)]

    def _is_derived(self, path: str) -> bool:
        owner, _, name = path.rpartition(".")
        return owner in self._by_path and is_derived(self._by_path[owner], name)
