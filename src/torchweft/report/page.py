"""A report as one HTML page. Code and stages travel as data, and are drawn only when chosen."""

from __future__ import annotations

import linecache
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torchweft.core.records import GraphRecord, KernelSummary, Trace
from torchweft.report import wording
from torchweft.report.overview import Overview
from torchweft.report.profile import Profile

_CONTEXT = 2
_LONGEST_STAGE = 200_000


@dataclass(frozen=True)
class _Line:
    number: int
    text: str
    follows_gap: bool
    kernels: Sequence[int]
    key: int | None
    """Set where it became a kernel."""


def render(overview: Overview, profile: Profile, is_made_up: bool) -> str:
    kernels = overview.kernels
    numbers = {kernel.name: n for n, kernel in enumerate(kernels)}
    lines = _kernels_by_line(kernels)
    keys = {line: key for key, line in enumerate(lines)}
    sources = {text: n for n, text in enumerate(dict.fromkeys(k.source for k in kernels))}
    data = {
        "sources": list(sources),
        "kernels": [
            {
                "source": sources[kernel.source],
                "operators": kernel.operators,
                "lines": [keys[line] for line in kernel.lines],
            }
            for kernel in kernels
        ],
        "lines": [{"place": wording.place(line), "kernels": made} for line, made in lines.items()],
        "stages": [[*map(_stage, graph.in_full().traces)] for graph in overview.graphs.values()],
        "memory": [
            [[name, wording.size(live), numbers.get(name)] for name, live in graph.memory]
            for graph in overview.graphs.values()
        ],
    }
    import jinja2  # Only here, so that no training run waits for it.

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("torchweft.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        size=wording.size, duration=wording.duration, place=wording.place, outline=_outline
    )
    return environment.get_template("page.html").render(
        overview=overview,
        gain=[*wording.gain(overview.gain)],
        files=_excerpts(lines),
        times={timed.kernel.name: timed for timed in profile.kernels},
        is_made_up=is_made_up,
        data=data,
    )


def _kernels_by_line(kernels: Sequence[KernelSummary]) -> dict[str, list[int]]:
    lines = defaultdict(list)
    for n, kernel in enumerate(kernels):
        for line in kernel.lines:
            lines[line].append(n)
    return lines


def _excerpts(lines: Mapping[str, list[int]]) -> dict[str, list[_Line]]:
    files: dict[str, dict[int, Any]] = defaultdict(dict)
    for key, (line, kernels) in enumerate(lines.items()):
        path, number = wording.split(line)
        files[path][number] = kernels, key
    return {path: list(_excerpt(path, compiled)) for path, compiled in files.items()}


def _excerpt(path: str, compiled: Mapping[int, Any]) -> Iterator[_Line]:
    text = dict(enumerate(linecache.getlines(path), 1))
    near = {n + step for n in compiled for step in range(-_CONTEXT, _CONTEXT + 1)}
    shown = near & text.keys() | compiled.keys()
    for place, n in enumerate(sorted(shown)):
        follows_gap = place > 0 and n - 1 not in shown
        kernels, key = compiled.get(n, ((), None))
        yield _Line(n, text.get(n, "(no source)").rstrip(), follows_gap, kernels, key)


def _stage(trace: Trace) -> str:
    text = str(trace)
    if len(text) <= _LONGEST_STAGE:
        return text
    return f"{text[:_LONGEST_STAGE]}\n\n... torchweft.last_traces has the rest."


def _outline(graph: GraphRecord) -> str:
    """The memory timeline as an SVG path, one unit wide for each step and 100 high."""
    peak = max(1, *(live for _, live in graph.memory))
    steps = "".join(f"V{100 - 100 * live / peak:.1f}h1" for _, live in graph.memory)
    return f"M0 100{steps}V100z"
