"""What Dynamo's graphs gain in the loop that calls them, from the times of their latest runs."""

from __future__ import annotations

import statistics
from collections import deque
from collections.abc import Sequence
from typing import Any

from torchweft.compat import private
from torchweft.core.records import Compilation, Gain, Span
from torchweft.frontend.origins import warn_user
from torchweft.frontend.timing import NOTICEABLY_SLOWER

_FEWEST_CALLS = 2
_MOST_BYTES_UNASKED = 128 << 20
"""A larger graph is run in PyTorch only for `explain`, as the loop may have no memory to spare."""
_BASIS = "eager ran the graphs on made-up data"


def backend_gain(compilations: Sequence[Compilation]) -> Gain:
    """A step lasts from one call of a graph to its next, so it includes the rest of the loop."""
    seconds = sum(sum(graph.seconds.values()) for x in compilations for graph in x.graphs)
    parts = [part for part in map(_runs_of, compilations) if part[0]]
    benchmarks = [x for forwards, _ in parts for x in forwards]
    logs = [x.runs for forwards, backwards in parts for x in (*forwards, *backwards)]
    if not logs or not all(x.is_on_host for x in benchmarks):
        return Gain(0, seconds)  # The host's clock does not show a GPU's work.
    # From when nothing more was compiled, and no run has been forgotten.
    warm = max(log[0][1] for log in logs)
    starts = max(([start for start, _ in [*x.runs] if start > warm] for x in benchmarks), key=len)
    if (steps := len(starts) - 1) < _FEWEST_CALLS:
        return Gain(0, seconds)

    def within(log: deque[Span]) -> list[float]:
        return [end - start for start, end in [*log] if starts[0] <= start < starts[-1]]

    times = [own for own in map(within, logs) if own]
    outside = max(0, starts[-1] - starts[0] - sum(map(sum, times)))  # Threads may overlap.
    # Medians, since eager's fastest run has none of the machine's hiccups either.
    in_weft = sum(len(own) * statistics.median(own) for own in times)
    in_dynamo = sum(len(within(x.runs)) * x.dynamo_seconds for x in benchmarks)
    in_eager: float | None = max(0, outside - in_dynamo)
    for forwards, backwards in parts:
        calls = sum(len(within(x.runs)) for x in forwards)
        backwards_each = min(1, sum(len(within(x.runs)) for x in backwards) / max(calls, 1))
        for forward in forwards:
            if (count := len(within(forward.runs))) and in_eager is not None:
                pair = forward.eager_seconds(backwards_each > 0)
                in_eager = pair and in_eager + count * (pair[0] + backwards_each * pair[1])
    whole = in_weft + outside
    eager = in_eager and in_eager / steps
    return Gain(steps, seconds, eager, whole / steps, in_weft / whole, _BASIS)


def _runs_of(compilation: Compilation) -> tuple[list[Any], list[Any]]:
    """Its forwards and its backwards that are alive and have run."""
    backwards = (alive for graph in compilation.backwards for alive in graph.executables)
    first, second = (
        [x for alive in references if (x := alive()) and x.runs]
        for references in (compilation.benchmarks, backwards)
    )
    return first, second


def warn_if_slower(compilations: Sequence[Compilation]) -> None:
    """It looks again only after a new compilation, and not at all once it has warned."""
    if private.current_autograd_node() or any(x.is_slower for x in compilations):
        return
    if all(x.is_slower is False for x in compilations):
        return
    running = [x for x in compilations if _runs_of(x)[0]]
    is_small = all(_bytes_needed(x) <= _MOST_BYTES_UNASKED for x in running)
    speedup = is_small and backend_gain(running).speedup
    for compilation in compilations:
        compilation.is_slower = bool(speedup and speedup * NOTICEABLY_SLOWER < 1)
    if speedup and compilations[0].is_slower:
        warn_user(
            f"Weft does not pay here: a step takes about {1 / speedup:.1f} times as long as it "
            f"would in PyTorch. {_cause(running)}. For more, print torchweft.explain()."
        )


def _bytes_needed(compilation: Compilation) -> int:
    peak = max((live for graph in compilation.graphs for _, live in graph.memory), default=0)
    return peak + sum(x.input_bytes for x in _runs_of(compilation)[0])


def _cause(compilations: Sequence[Compilation]) -> str:
    if ending := next((x.graph_break for x in compilations if x.graph_break), None):
        return f"Dynamo breaks the graph at {ending.line}: {ending.text}"
    if name := next((name for x in compilations for g in x.graphs for name in g.fallbacks), None):
        return f"It falls back to PyTorch for {name}"
    return "Compile a larger part of the step, or use torchweft.training()"
