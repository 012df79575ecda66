"""A report as text that fits one screen, however large the model."""

from __future__ import annotations

import re
import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import accumulate

from torchweft.core.records import KernelSummary, Remark
from torchweft.report import wording
from torchweft.report.overview import Overview

_ROWS = 24
_COLUMNS = 120
_CUT_ROWS = 2
"""The way out comes last in the text of a cut, which must therefore be shown whole."""
_STAGES = 4
_FULL_PATH = re.compile(r"(?<= at )/.*?:\d+")


def render(overview: Overview) -> str:
    largest = sorted(overview.kernels, key=lambda kernel: -kernel.bytes)
    lists = overview.remarks | {"kernels": Counter(map(_about, largest))}
    lines = list(_totals(overview))
    heights = [_CUT_ROWS if title == "cuts" else 1 for title in lists]
    rooms = _shares([*map(len, lists.values())], heights, _ROWS - len(lines) - len(lists))
    for (title, entries), room, height in zip(lists.items(), rooms, heights, strict=True):
        shown = list(entries.items())
        shown = shown[-room:] if title == "compilations" else shown[:room]
        hidden = entries.total() - sum(count for _, count in shown)
        which = {"compilations": "latest", "kernels": "largest"}.get(title, "first")
        note = f" (the {which} are here; save_html has {hidden} more)" if hidden else ""
        lines += [f"{title}: {entries.total()}{note}", *(_rows(*x, height) for x in shown)]
    return "\n".join(lines)


def _totals(overview: Overview) -> Iterator[str]:
    yield f"graphs: {len(overview.graphs)}" + (
        f" ({overview.backwards} backward)" if overview.backwards else ""
    )
    yield (
        f"memory: {wording.size(overview.peak_bytes)} live at the peak, "
        f"{wording.size(overview.saved_bytes)} saved for backward, "
        f"{wording.size(overview.arena_bytes)} of arena"
    )
    stages = list(overview.seconds.items())
    if rest := stages[_STAGES:]:
        stages[_STAGES:] = [("other stages", sum(seconds for _, seconds in rest))]
    parts = ", ".join(f"{stage} {seconds:.2f}" for stage, seconds in stages)
    yield f"compile time: {sum(overview.seconds.values()):.2f} s" + (f" ({parts})" if parts else "")
    yield from wording.gain(overview.gain)


def _shares(wanted: Sequence[int], heights: Sequence[int], rows: int) -> list[int]:
    """Deals the rows out, one entry at a time, to the lists that want more."""
    turns = [n for turn in range(rows) for n, count in enumerate(wanted) if turn < count]
    used = accumulate(heights[n] for n in turns)
    dealt = [n for n, total in zip(turns, used, strict=True) if total <= rows]
    return [dealt.count(n) for n in range(len(wanted))]


def _about(kernel: KernelSummary) -> Remark:
    return Remark(next(iter(kernel.lines), "?"), f"{wording.size(kernel.bytes)} in {kernel.name}")


def _rows(remark: Remark, count: int, height: int) -> str:
    text = _FULL_PATH.sub(lambda path: wording.place(path[0]), " ".join(remark.text.split()))
    where = f"{wording.place(remark.line)}  " if remark.line not in ("", "?") else ""
    row, times = f"  {where}{text}", f" ({count} times)" if count > 1 else ""
    room = _COLUMNS - len(times)
    rows = textwrap.wrap(row, room, subsequent_indent="    ", max_lines=height, placeholder="...")
    return "\n".join(rows) + times
