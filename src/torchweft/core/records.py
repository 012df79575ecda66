"""What compilation leaves behind for `explain` and `last_traces` to read."""

from __future__ import annotations

import functools
import itertools
import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

log = logging.getLogger("torchweft")


@dataclass(frozen=True)
class Trace:
    """A program as one stage left it. `str()` gives the text."""

    name: str
    _render: Callable[[], str] = field(repr=False)

    def __str__(self) -> str:
        return f"# after {self.name}\n{self._render()}"


@dataclass(frozen=True)
class KernelSummary:
    """A generated kernel: the operators that it fuses, and the user's lines that they are on."""

    name: str
    operators: tuple[str, ...]
    lines: tuple[str, ...]
    flops: int
    """In its matrix products, at the sizes that it was compiled with."""
    bytes: int
    """In the buffers that it reads or writes, its own scratch aside."""


@dataclass
class GraphRecord:
    number: int = field(default_factory=functools.partial(next, itertools.count()))
    """Tells its kernels from those of other graphs."""
    traces: list[Trace] = field(default_factory=list)
    kernels: list[KernelSummary] = field(default_factory=list)
    fallbacks: list[str] = field(default_factory=list)
    library_calls: list[str] = field(default_factory=list)
    arena_bytes: int = 0
    executable: Callable[[], Any] = lambda: None
    """A weak reference: a report keeps no program alive."""

    def trace(self, name: str, render: Callable[[], str]) -> None:
        self.traces.append(Trace(name, render))
        log.debug("%s", self.traces[-1])


@dataclass
class Compilation:
    """A forward, with each backward and higher derivative that was compiled for it."""

    cause: str
    forward: GraphRecord = field(default_factory=GraphRecord)
    backwards: list[GraphRecord] = field(default_factory=list)

    @property
    def graphs(self) -> list[GraphRecord]:
        return [self.forward, *self.backwards]
