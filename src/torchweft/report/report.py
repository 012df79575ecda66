"""What was compiled, and what was left to PyTorch."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from torchweft.core.records import Compilation, KernelSummary, Remark
from torchweft.report import page, screen
from torchweft.report.overview import Overview
from torchweft.report.profile import Profile, measure, measure_on_made_up_data


class Report:
    """A snapshot. A backward is compiled, and so listed, when it first runs."""

    def __init__(
        self,
        compilations: Sequence[Compilation],
        compiled: Any = None,
        graph_breaks: Iterable[Remark] = (),
    ) -> None:
        self._compiled, self._live = compiled, compilations
        self._overview = overview = Overview(compilations, graph_breaks)
        graphs = list(overview.graphs.values())
        self.compilations: int = len(compilations)
        """A forward with its backward is one."""
        self.causes: list[str] = [compilation.cause for compilation in compilations]
        """What brought about each compilation."""
        self.kernels: list[KernelSummary] = overview.kernels
        self.fallbacks: list[str] = [name for graph in graphs for name in graph.fallbacks]
        """Each call that runs in PyTorch because Weft has no code for it."""
        self.library_calls: list[str] = [name for graph in graphs for name in graph.library_calls]
        """Each call that runs in PyTorch because that is faster."""
        self.graph_breaks: list[str] = [f"{x.line}: {x.text}" for x in overview.graph_breaks]
        """Each place where Dynamo ended a graph or gave up a function, and why."""
        self.arena_bytes: int = overview.arena_bytes
        """The memory that each calling thread needs for intermediates, at the compiled sizes."""

    def profile(self, *args: Any, **kwargs: Any) -> Profile:
        """Times each kernel over seven real calls, with a backward if the outputs allow one."""
        if self._compiled is None:
            raise TypeError("only the report on one function can profile it: explain(compiled)")
        return measure(lambda: self._compiled(*args, **kwargs), lambda: Report(self._live).kernels)

    def save_html(self, path: str | os.PathLike[str], profile: Profile | None = None) -> None:
        """Writes one self-contained page. Without a profile, kernels are timed on made-up data."""
        times = profile or measure_on_made_up_data(self._overview.graphs.values())
        text = page.render(self._overview, times, is_made_up=profile is None)
        Path(path).expanduser().write_text(text, encoding="utf-8", errors="backslashreplace")

    def __str__(self) -> str:
        return screen.render(self._overview)

    __repr__ = __str__
