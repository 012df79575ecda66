"""What was compiled, and what was left to PyTorch."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from torchweft.core.records import Compilation, Gain, KernelSummary, Remark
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
        cuts: Iterable[Remark] = (),
        gain: Gain | None = None,
    ) -> None:
        self._compiled, self._live = compiled, compilations
        self._overview = overview = Overview(compilations, graph_breaks, cuts, gain)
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
        self.cuts: list[str] = [f"{x.line}: {x.text}" for x in overview.cuts]
        """Each place where a step stopped being one program, why, and how to avoid it."""
        self.skipped_rows: list[str] = [f"{x.line}: {x.text}" for x in overview.skipped_rows]
        """The share of its rows that each large product skipped, or the line that prevents it."""
        self.compile_seconds: float = overview.compile_seconds
        self.arena_bytes: int = overview.arena_bytes
        """The memory that each calling thread needs for intermediates, at the compiled sizes."""

    @property
    def kernel_share(self) -> float | None:
        """The part of a compiled step's time that is spent in Weft's programs."""
        return self._overview.gain.kernel_share

    @property
    def speedup(self) -> float | None:
        """Against eager, roughly: PyTorch runs the same work on made-up data."""
        return self._overview.gain.speedup

    @property
    def repaid_at(self) -> int | None:
        """The number of compiled steps that save as much time as compiling took."""
        return self._overview.gain.repaid_at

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
