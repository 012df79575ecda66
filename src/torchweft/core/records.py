"""What compilation leaves behind for `explain` and `last_traces` to read."""

from __future__ import annotations

import contextlib
import functools
import itertools
import logging
import math
import time
import weakref
from collections.abc import Callable, Iterator, MutableMapping
from dataclasses import dataclass, field, replace
from typing import Any

from torchweft.core.collector import collecting_nothing
from torchweft.core.jobs import Jobs
from torchweft.core.progress import progress

log = logging.getLogger("torchweft")
Span = tuple[float, float]
"""When a run began and ended, by `time.perf_counter`."""
RECENT_RUNS = 256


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
    source: str = field(default="", repr=False)


@dataclass(frozen=True)
class CallSummary:
    """An operator that runs in PyTorch. A fallback has a `reason`, and a library call has none."""

    operator: str
    line: str
    reason: str | None


@dataclass(frozen=True)
class Summary:
    """What `explain` shows of one plan. `GraphRecord` explains the fields."""

    kernels: tuple[KernelSummary, ...] = ()
    calls: tuple[CallSummary, ...] = ()
    memory: tuple[tuple[str, int], ...] = ()
    saved_bytes: int = 0
    arena_bytes: int = 0
    obstacles: tuple[Remark, ...] = ()


@dataclass(frozen=True)
class Remark:
    """Something that happened at a line of the user's, written `path:number`."""

    line: str
    text: str


@dataclass(frozen=True)
class Gain:
    """What compiling has cost and saved. A time is None until a step of that kind has run."""

    steps: int
    compile_seconds: float
    eager_step_seconds: float | None = None
    step_seconds: float | None = None
    kernel_share: float | None = None
    """Of a compiled step's time, the part in Weft's programs."""
    basis: str = ""
    """Where the time in eager comes from, and so how far to trust it."""
    time_warm_eager: Callable[[], float | None] | None = None
    """Set while the time in eager is that of cold steps. It is costly, and may fail."""

    def warmed(self) -> Gain:
        seconds = self.time_warm_eager and self.time_warm_eager()
        if not seconds or seconds > (self.eager_step_seconds or math.inf):
            return self
        basis = "eager ran the step's calls on made-up data"
        return replace(self, eager_step_seconds=seconds, basis=basis, time_warm_eager=None)

    @property
    def speedup(self) -> float | None:
        eager, compiled = self.eager_step_seconds, self.step_seconds
        return eager / compiled if eager and compiled else None

    @property
    def repaid_at(self) -> int | None:
        """The number of compiled steps that save as much time as compiling took."""
        eager, compiled = self.eager_step_seconds, self.step_seconds
        is_faster = eager and compiled and eager > compiled
        return math.ceil(self.compile_seconds / (eager - compiled)) if is_faster else None  # type: ignore[operator]


@dataclass
class GraphRecord:
    number: int = field(default_factory=functools.partial(next, itertools.count()))
    """Tells its kernels from those of other graphs."""
    kernels: list[KernelSummary] = field(default_factory=list)
    fallbacks: list[str] = field(default_factory=list)
    library_calls: list[str] = field(default_factory=list)
    arena_bytes: int = 0
    calls: list[tuple[str, Remark]] = field(default_factory=list)
    """Each operator among `fallbacks` and `library_calls`, with where and why."""
    obstacles: list[Remark] = field(default_factory=list)
    """Each line that keeps large products from skipping rows."""
    memory: list[tuple[str, int]] = field(default_factory=list)
    """Each kernel or call in order, with the bytes that are live during it, inputs aside."""
    saved_bytes: int = 0
    """What it keeps for its backward."""
    seconds: dict[str, float] = field(default_factory=dict)
    """How long each stage of compiling it took."""
    executables: list[Callable[[], Any]] = field(default_factory=list)
    """Weak references, so a report keeps no program alive. A graph that was cut has several."""
    traces: list[Trace] = field(default_factory=list)
    scheduled: MutableMapping[Any, Any] = field(default_factory=weakref.WeakKeyDictionary)
    """What each plan was made from."""
    postponed: list[Callable[[GraphRecord], None]] = field(default_factory=list)
    """For each plan that came from the cache, a function that adds to the two fields above."""
    jobs: Jobs | None = None
    """While it is `compiling`: the C compilers that are at work for it."""
    _stage_began: float = field(default_factory=time.perf_counter)

    @contextlib.contextmanager
    def compiling(self, subject: str) -> Iterator[None]:
        def describe() -> str:
            stage = f"past {self.traces[-1].name}" if self.traces else "tracing"
            return f"Weft is compiling ({stage}) {subject}"

        self._stage_began = time.perf_counter()
        # Its objects live until it ends, so looking for dead cycles would only waste time.
        try:
            with progress(describe), collecting_nothing(), Jobs() as self.jobs:
                yield
        finally:
            self.jobs = None

    def in_full(self) -> GraphRecord:
        """With the `traces` and `scheduled` of every plan."""
        while self.postponed:
            self.postponed[0](self)
            del self.postponed[0]
        return self

    def kernel_prefix(self, position: int) -> str:
        """How the name begins of the kernel at this position in the next plan."""
        return f"weft_{self.number}_{len(self.kernels) + position}"

    def add(self, summary: Summary) -> None:
        self.kernels += summary.kernels
        for call in summary.calls:
            (self.library_calls if call.reason is None else self.fallbacks).append(call.operator)
            self.calls.append((call.operator, Remark(call.line, call.reason or "")))
        self.obstacles += summary.obstacles
        self.memory += summary.memory
        self.saved_bytes += summary.saved_bytes
        self.arena_bytes = summary.arena_bytes

    def finish(self, stage: str) -> None:
        began, self._stage_began = self._stage_began, time.perf_counter()
        self.seconds[stage] = self.seconds.get(stage, 0) + self._stage_began - began

    def trace(self, name: str, render: Callable[[], str]) -> None:
        self.finish(name)
        self.traces.append(Trace(name, render))
        log.debug("%s", self.traces[-1])


@dataclass
class Compilation:
    """A forward, with each backward and higher derivative that was compiled for it."""

    cause: str
    forward: GraphRecord = field(default_factory=GraphRecord)
    backwards: list[GraphRecord] = field(default_factory=list)
    seconds_in_backward: float = 0.0
    """Of all its calls so far, compiling the backwards included."""
    line: str = "?"
    """Where its graph starts, or where a step was called."""
    graph_break: Remark | None = None
    """What made Dynamo end the graph early."""
    benchmarks: list[Callable[[], Any]] = field(default_factory=list)
    """Weak references to the `Benchmark` of each part of a graph from Dynamo."""
    is_slower: bool | None = None
    """Whether the loop round that graph was found slower than eager. None until it is timed."""

    @property
    def graphs(self) -> list[GraphRecord]:
        return [self.forward, *self.backwards]
