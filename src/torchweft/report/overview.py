"""The records of some compilations, gathered as both the screen and the page show them."""

from __future__ import annotations

import functools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

from torchweft.core.records import Compilation, Gain, GraphRecord, Remark
from torchweft.frontend.dynamo.gain import backend_gain
from torchweft.ir.plan import Call
from torchweft.report import wording
from torchweft.runtime.frame import SizesInCall


class Overview:
    def __init__(
        self,
        compilations: Sequence[Compilation],
        graph_breaks: Iterable[Remark],
        cuts: Iterable[Remark] = (),
        gain: Gain | None = None,
    ) -> None:
        self.cuts = Counter(dict.fromkeys(cuts, 1))
        self.graphs = {
            name: graph
            for number, compilation in enumerate(compilations, 1)
            for name, graph in _named_graphs(compilation, number)
        }
        graphs = self.graphs.values()
        self.backwards = len(graphs) - len(compilations)
        self.kernels = [kernel for graph in graphs for kernel in graph.kernels]
        self.causes = Counter(Remark(x.line, x.cause) for x in compilations)
        ends = (x.graph_break for x in compilations if x.graph_break)
        self.graph_breaks = Counter(dict.fromkeys([*graph_breaks, *ends], 1))
        self.fallbacks = Counter(remark for graph in graphs for remark in _fallbacks(graph))
        self.library_calls = Counter(
            Remark(remark.line, name)
            for graph in graphs
            for name, remark in graph.calls
            if not remark.text
        )
        self.skipped_rows = Counter(remark for graph in graphs for remark in _skipped_rows(graph))
        self.arena_bytes = max((graph.arena_bytes for graph in graphs), default=0)
        self.saved_bytes = max((graph.saved_bytes for graph in graphs), default=0)
        self.peak_bytes = max((live for graph in graphs for _, live in graph.memory), default=0)
        seconds: dict[str, float] = defaultdict(float)
        for graph in graphs:
            for stage, taken in graph.seconds.items():
                seconds[stage] += taken
        self.seconds = dict(sorted(seconds.items(), key=lambda entry: -entry[1]))
        """By stage, the slowest first."""
        self._compilations, self._gain = [*compilations], gain
        self.compile_seconds = gain.compile_seconds if gain else sum(seconds.values())
        self._is_taped = gain is not None

    @functools.cached_property
    def gain(self) -> Gain:
        """This takes a few runs in PyTorch, so it waits until it is wanted."""
        return self._gain.warmed() if self._gain else backend_gain(self._compilations)

    @property
    def remarks(self) -> dict[str, Counter[Remark]]:
        return {
            "compilations": self.causes,
            **({"cuts": self.cuts} if self._is_taped else {"graph breaks": self.graph_breaks}),
            "fallbacks": self.fallbacks,
            "library calls": self.library_calls,
            **({"skipped rows": self.skipped_rows} if self.skipped_rows else {}),
        }


def _named_graphs(compilation: Compilation, number: int) -> Iterator[tuple[str, GraphRecord]]:
    yield f"Graph {number}, {wording.place(compilation.line)}", compilation.forward
    for n, backward in enumerate(compilation.backwards, 1):
        yield f"Graph {number}, backward" + (f" {n}" if n > 1 else ""), backward


def _skipped_rows(graph: GraphRecord) -> Iterator[Remark]:
    for executable in filter(None, (find() for find in graph.executables)):
        for step in executable.plan.steps if executable.last_values else ():
            if isinstance(step, Call) and step.operator == "list_rows":
                size = SizesInCall(executable.last_values)
                listed, total = (size[result.view.shape[0]] for result in step.results)
                yield Remark(step.line, f"{1 - listed / total:.0%} of {total} in the last step")
    yield from graph.obstacles


def _fallbacks(graph: GraphRecord) -> Iterator[Remark]:
    """An entry that is more than an operator's name already says where and why."""
    operators = {name for name, _ in graph.calls}
    yield from (Remark("", entry) for entry in graph.fallbacks if entry not in operators)
    yield from (Remark(x.line, f"{name}: {x.text}") for name, x in graph.calls if x.text)
