"""What was compiled, and what was left to PyTorch."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from torchweft.core.records import Compilation, KernelSummary
from torchweft.report.profile import Profile, measure


class Report:
    """A snapshot. A backward is compiled, and so listed, when it first runs."""

    def __init__(self, compilations: Sequence[Compilation], compiled: Any = None) -> None:
        self._compiled, self._live = compiled, compilations
        graphs = [graph for compilation in compilations for graph in compilation.graphs]
        self.compilations: int = len(compilations)
        """A forward with its backward is one."""
        self.causes: list[str] = [compilation.cause for compilation in compilations]
        """What brought about each compilation."""
        self.kernels: list[KernelSummary] = [kernel for graph in graphs for kernel in graph.kernels]
        self.fallbacks: list[str] = [name for graph in graphs for name in graph.fallbacks]
        """Each call that runs in PyTorch because Weft has no code for it."""
        self.library_calls: list[str] = [name for graph in graphs for name in graph.library_calls]
        """Each call that runs in PyTorch because that is faster."""
        self.arena_bytes: int = max((graph.arena_bytes for graph in graphs), default=0)
        """The memory that each calling thread needs for intermediates, at the compiled sizes."""

    def profile(self, *args: Any, **kwargs: Any) -> Profile:
        """Times each kernel over seven real calls, with a backward if the outputs allow one."""
        if self._compiled is None:
            raise TypeError("only the report on one function can profile it: explain(compiled)")
        return measure(lambda: self._compiled(*args, **kwargs), lambda: Report(self._live).kernels)

    def __str__(self) -> str:
        return "\n".join(
            [
                f"kernels: {len(self.kernels)}",
                f"arena: {self.arena_bytes / 2**20:.1f} MiB",
                *_section("compilations", self.causes),
                *_section("fallbacks", self.fallbacks),
                *_section("library calls", self.library_calls),
            ]
        )

    __repr__ = __str__


def _section(title: str, entries: Iterable[str]) -> Iterator[str]:
    counts = Counter(entries)
    yield f"{title}: {counts.total()}"
    for entry, count in counts.items():
        yield f"  {entry}" + (f" ({count} times)" if count > 1 else "")
