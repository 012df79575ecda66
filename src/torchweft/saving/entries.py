"""The table of all the memory that a saved step touches. Its library takes their addresses."""

from __future__ import annotations

import math
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

import torch

from torchweft.saving import codec


class Role(StrEnum):
    STATE = "state"
    """In the state file, under its name."""
    ARGUMENT = "argument"
    RESULT = "result"
    SCRATCH = "scratch"
    """The loader's to keep from call to call, though nothing in it matters by then."""
    TEMPORARY = "temporary"
    """Alive from one stage to a later one."""


# The entries that every table starts with.
ARENA, SEED, GENERATOR = range(3)


@dataclass(frozen=True)
class Entry:
    """Arguments and results are dense and row-major. Numbers have no dimension."""

    role: Role
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    name: str = ""

    @classmethod
    def dense(cls, role: Role, dtype: torch.dtype, shape: Any = (), name: str = "") -> Entry:
        strides = tuple(math.prod(shape[n + 1 :]) for n in range(len(shape)))
        return cls(role, dtype, tuple(shape), strides, name)

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Entry:
        dtype, shape, strides = codec.decode(data["dtype"]), data["shape"], data["strides"]
        return cls(Role(data["role"]), dtype, tuple(shape), tuple(strides), data["name"])

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {"dtype": codec.encode(self.dtype)}

    @property
    def bytes(self) -> int:
        """From its first element to its last."""
        last = sum((n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True))
        return 0 if 0 in self.shape else (last + 1) * self.dtype.itemsize

    def empty(self) -> torch.Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device="cpu")


@dataclass(frozen=True)
class Window:
    """Elements of an entry, as a tensor would see them."""

    entry: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    @property
    def _steps(self) -> list[tuple[int, int]]:
        pairs = zip(self.strides, self.shape, strict=True)
        return [] if 0 in self.shape else [(stride, n) for stride, n in pairs if n > 1]

    @property
    def is_dense(self) -> bool:
        steps = self._steps
        return not self.offset and all(
            stride == math.prod(n for _, n in steps[at + 1 :])
            for at, (stride, _) in enumerate(steps)
        )

    @property
    def may_overlap(self) -> bool:
        """Whether two elements may be one in memory."""
        last = 0
        for stride, n in sorted(self._steps):
            if stride <= last:
                return True
            last += stride * (n - 1)
        return False


class Table(list[Entry]):
    def add(self, entry: Entry) -> int:
        self.append(entry)
        return len(self) - 1

    def whole(self, entry: int) -> Window:
        return Window(entry, self[entry].shape, self[entry].strides)
