"""The hyperparameters of a loaded step, in the form of an optimizer's `param_groups`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from typing import Any

from torch import Tensor

from torchweft.saving.arguments import checked_number, is_same_constant
from torchweft.saving.codec import Reference
from torchweft.saving.entries import Entry


class ParamGroup(MutableMapping[str, Any]):
    """Reads and writes the state itself. What was compiled in as a constant cannot change."""

    def __init__(self, saved: Mapping[str, Any], entries: Sequence[Entry], tensors: Any) -> None:
        self._saved, self._entries, self._tensors = saved, entries, tensors

    def __getitem__(self, key: str) -> Any:
        return self._read(self._saved[key])

    def _read(self, saved: Any) -> Any:
        if isinstance(saved, tuple | list):
            return tuple(map(self._read, saved))
        return self._tensors[saved.content].item() if isinstance(saved, Reference) else saved

    def __setitem__(self, key: str, value: Any) -> None:
        if key not in self._saved:
            raise KeyError(f"The step has no hyperparameter {key!r}; it has {', '.join(self)}")
        for entry, number in list(self._writes(key, self._saved[key], value)):
            self._tensors[entry].fill_(number)

    def _writes(self, key: str, saved: Any, value: Any) -> Iterator[tuple[int, float]]:
        if isinstance(saved, Reference):
            number = value.item() if isinstance(value, Tensor) else value
            yield saved.content, checked_number(self._entries[saved.content], number)
        elif isinstance(saved, tuple | list):
            if not isinstance(value, tuple | list) or len(value) != len(saved):
                raise ValueError(f"{key} must have {len(saved)} items, unlike {value!r}")
            for inner, item in zip(saved, value, strict=True):
                yield from self._writes(key, inner, item)
        elif not is_same_constant(saved, value):
            raise ValueError(
                f"{key} was compiled into the step as {saved!r}. Change it before you save the step"
            )

    def __delitem__(self, key: str) -> None:
        raise TypeError("a hyperparameter of a saved step cannot be removed")

    def __iter__(self) -> Iterator[str]:
        return iter(self._saved)

    def __len__(self) -> int:
        return len(self._saved)

    def __repr__(self) -> str:
        return repr(dict(self))
