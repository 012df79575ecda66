"""Holds each kernel to the ATen graph that it was made from, on the inputs that it really got."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from torchweft.compat import private
from torchweft.core import graph as aten_graph
from torchweft.core.randomness import random_state
from torchweft.core.records import GraphRecord, KernelSummary
from torchweft.core.registry import registry
from torchweft.core.symbolic import Values
from torchweft.frontend.tracing.recorder import tensors_in
from torchweft.ir.loops import Kernel
from torchweft.report.check.draws import Draws
from torchweft.report.check.interpreter import interpret, laid_out
from torchweft.report.check.modes import Float64
from torchweft.report.check.narrowing import Excerpt
from torchweft.report.check.probes import Probed
from torchweft.report.check.tolerance import Comparison, beyond_rounding
from torchweft.report.check.verdict import Finding, Phase
from torchweft.runtime.executable import Executable
from torchweft.schedule.summary import fused_nodes
from torchweft.targets.planner import Scheduled


def has_nan(value: Any) -> bool:
    floats = (x for x in tensors_in(value) if x.is_floating_point() or x.is_complex())
    return any(bool(x.to_dense().isnan().any()) for x in floats)


class Inspection:
    """What the programs that ran during one call showed."""

    def __init__(
        self, drawing_lines: Collection[str] | None = None, updating_lines: Collection[str] = ()
    ) -> None:
        """A step knows the lines where its programs draw, and those where it updates."""
        self.draws, self._updating_lines = Draws(drawing_lines), updating_lines
        self.divergence: Finding | None = None
        self.nan: Finding | None = None
        """The first that left a program, whether or not it reached the call's results."""
        self.kernels: dict[KernelSummary, None] = {}
        self.first_kernels: dict[tuple[str, Phase], KernelSummary] = {}
        """By the user's line and the phase."""
        self.programs = self.values = 0

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Every program in the process, since the call may reach other compiled functions."""
        watched = []
        try:
            for compilation in registry().compilations:
                for record in compilation.graphs:
                    is_backward = record is not compilation.forward
                    for executable in filter(None, (alive() for alive in record.executables)):
                        watched.append(executable)
                        executable.inspector = functools.partial(self._run, record, is_backward)
            yield
            self.draws.end = random_state()
        finally:
            for executable in watched:
                executable.inspector = None

    def _run(
        self,
        record: GraphRecord,
        is_backward: bool,
        executable: Executable,
        inputs: Sequence[Any],
        values: Values,
        activations: Tensor | None,
    ) -> Any:
        scheduled = record.in_full().scheduled[executable.plan]
        graph = scheduled.graph
        with torch.no_grad(), private.disable_autocast():
            probed = Probed(scheduled, inputs, values, activations)
            phases = _phases(graph, self._updating_lines)
            phase_of = (lambda node: "backward") if is_backward else phases
            audit = _Audit(graph, probed, self._list(scheduled, record, phase_of), phase_of)
            self.divergence = self.divergence or audit.divergence()
            self.nan = self.nan or audit.nan()
        self.draws.note(graph, probed.values)
        self.programs += 1
        self.values += len(probed.stored)
        return executable.run(inputs, values, activations)

    def _list(
        self, scheduled: Scheduled, record: GraphRecord, phase_of: Callable[[Node], Any]
    ) -> dict[int, KernelSummary]:
        """Notes the program's kernels, and gives them by their positions among its steps."""
        by_name, kernels = {kernel.name: kernel for kernel in record.kernels}, {}
        nodes = fused_nodes(scheduled.program)
        for at, step in enumerate(scheduled.program.steps):
            if isinstance(step, Kernel):
                kernels[at] = kernel = by_name[scheduled.labels[step]]
                self.kernels[kernel] = None
                for node in nodes[step]:
                    self.first_kernels.setdefault((node.meta["line"], phase_of(node)), kernel)
        return kernels


def _phases(graph: Graph, updating_lines: Collection[str]) -> Callable[[Node], Phase]:
    """An update follows a backward, on a line that has no derivative of its own."""
    derivatives = [node for node in graph.nodes if "in_autograd" in node.meta]
    lines = {node.meta.get("line") for node in derivatives}

    def phase_of(node: Node) -> Phase:
        if node.target is aten_graph.write_back:
            node = node.all_input_nodes[-1]
        if "in_autograd" in node.meta:
            return "backward"
        if not derivatives:  # The step is cut, and another program has the backward.
            return "update" if node.meta.get("line") in updating_lines else "forward"
        is_update = node > derivatives[0] and node.meta.get("line") not in lines
        return "update" if is_update else "forward"

    return phase_of


class _Audit:
    """Of one run of one program."""

    def __init__(
        self,
        graph: Graph,
        probed: Probed,
        kernels: dict[int, KernelSummary],
        phase_of: Callable[[Node], Any],
    ) -> None:
        self._graph, self._probed, self._kernels, self._phase_of = graph, probed, kernels, phase_of
        self._interpret = functools.partial(
            interpret, graph, probed.values, probed.given, probed.stored
        )
        self._suspects: dict[Node, Comparison] = {}
        self._nan_makers: dict[Node, Node] = {}
        """For each node that holds a NaN, the one that it came from."""
        for node, result in self._interpret(float64 := Float64()):
            if (found := probed.stored.get(node)) is not None:
                before = probed.given[node.args[0]] if _is_write(node) else None  # type: ignore[index]
                comparison = Comparison(found, result, float64.twin(result), before)
                if comparison.differs:
                    self._suspects[node] = comparison
            if has_nan(result if found is None else found):
                makers = filter(None, map(self._nan_makers.get, node.all_input_nodes))
                self._nan_makers[node] = min(makers, default=node)

    def divergence(self) -> Finding | None:
        wrong = beyond_rounding(self._suspects, self._interpret)
        if not wrong:
            return None
        first = min(wrong, key=self._probed.positions.__getitem__)
        node, comparison = self._first_fused_into(first) or (first, wrong[first])
        maker = _maker(node)
        detail = f"the result of {aten_graph.operator_name(maker)} {comparison}"
        return self._finding("diverges", maker, first, detail)

    def _first_fused_into(self, last: Node) -> tuple[Node, Comparison] | None:
        """The first operator that is wrong by itself, unless only their fusion is."""
        probed = self._probed
        excerpt = Excerpt(last, {*probed.given, *probed.stored}, probed.values)
        operands = dict.fromkeys(excerpt.operands)
        for node, result in self._interpret(contextlib.nullcontext()):
            if node in operands:
                found = probed.stored.get(node, result)
                operands[node] = laid_out(found, node.meta["type"], probed.values)
        outputs = excerpt.executable.run([*operands.values()], dict(probed.values))[0]
        stored = probed.stored | dict(zip(excerpt.originals, outputs, strict=True))
        again = functools.partial(interpret, self._graph, probed.values, probed.given, stored)
        float64 = Float64()
        suspects = {
            node: Comparison(stored[node], result, float64.twin(result))
            for node, result in again(float64)
            if node in excerpt.originals
        }
        return next(iter(beyond_rounding(suspects, again).items()), None)

    def nan(self) -> Finding | None:
        leaving = [*aten_graph.outputs(self._graph), *filter(_is_write, self._graph.nodes)]
        makers = filter(None, map(self._nan_makers.get, leaving))
        if not (maker := min((x for x in makers if x.op != "placeholder"), default=None)):
            return None
        positions, is_call = self._probed.positions, maker in self._probed.given
        holders = (x for x in positions if self._nan_makers.get(x) is maker and not is_call)
        where = ", which runs in PyTorch," if is_call else ""
        detail = f"{aten_graph.operator_name(maker)}{where} makes it from operands that hold none"
        return self._finding(
            "nan", maker, min(holders, key=positions.__getitem__, default=None), detail
        )

    def _finding(self, problem: Any, maker: Node, holder: Node | None, detail: str) -> Finding:
        kernel = self._kernels[self._probed.positions[holder]] if holder else None
        return Finding((detail,), problem, self._phase_of(maker), maker.meta.get("line"), kernel)


def _is_write(node: Node) -> bool:
    return node.target is aten_graph.write_back


def _maker(node: Node) -> Node:
    """The operator whose numbers the node holds, behind any that only hand them on."""
    handing_on = (aten_graph.write_back, torch.ops.aten.clone.default, operator.getitem)
    while node.target in handing_on or aten_graph.is_view(node):
        source = node.all_input_nodes[-1 if _is_write(node) else 0]
        if source.op == "placeholder":
            break
        node = source
    return node
