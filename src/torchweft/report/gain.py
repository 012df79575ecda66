"""What Dynamo's graphs gain in the loop that calls them, from the times of their latest runs."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from typing import Any

from torchweft.core.records import Compilation, Gain, Span

_FEWEST_CALLS = 2

_BASIS = "eager ran the graphs on made-up data, and Dynamo's own cost is left out"


def backend_gain(compilations: Sequence[Compilation]) -> Gain:
    """A step lasts from one call of a graph to its next, so it includes the rest of the loop."""
    seconds = sum(sum(graph.seconds.values()) for x in compilations for graph in x.graphs)
    parts = [part for part in map(_runs_of, compilations) if part[0]]
    logs = [x.runs for forwards, backwards in parts for x in (*forwards, *backwards)]
    if not logs or not all(x.is_on_host for forwards, _ in parts for x in forwards):
        return Gain(0, seconds)  # The host's clock does not show a GPU's work.
    # From when nothing more was compiled, and no run has been forgotten.
    warm = max(log[0][1] for log in logs)
    calls = (
        [start for start, _ in x.runs if start > warm] for forwards, _ in parts for x in forwards
    )
    if (steps := len(starts := max(calls, key=len)) - 1) < _FEWEST_CALLS:
        return Gain(0, seconds)

    def within(log: deque[Span]) -> list[float]:
        return [end - start for start, end in [*log] if starts[0] <= start < starts[-1]]

    in_weft, whole = sum(sum(within(log)) for log in logs), starts[-1] - starts[0]
    in_eager: float | None = whole - in_weft
    for forwards, backwards in parts:
        calls_of_all = sum(len(within(x.runs)) for x in forwards)
        backwards_each = min(1, sum(len(within(x.runs)) for x in backwards) / max(calls_of_all, 1))
        for x in forwards:
            if (count := len(within(x.runs))) and in_eager is not None:
                times = x.eager_seconds(backwards_each > 0)
                in_eager = times and in_eager + count * (times[0] + backwards_each * times[1])
    share = min(1, in_weft / whole)  # Threads may overlap.
    return Gain(steps, seconds, in_eager and in_eager / steps, whole / steps, share, _BASIS)


def _runs_of(compilation: Compilation) -> tuple[list[Any], list[Any]]:
    """Its forwards and its backwards that are alive and have run."""
    backwards = (alive for graph in compilation.backwards for alive in graph.executables)
    first, second = (
        [x for alive in references if (x := alive()) and x.runs]
        for references in (compilation.benchmarks, backwards)
    )
    return first, second
