"""What was compiled, and what was left to PyTorch."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from torchweft.core.records import Compilation, KernelSummary


class Report:
    """A snapshot. A backward is compiled, and so listed, when it first runs."""

    def __init__(self, compilations: Sequence[Compilation]) -> None:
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

    def __str__(self) -> str:
        return "\n".join(
            [
                f"kernels: {len(self.kernels)}",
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
