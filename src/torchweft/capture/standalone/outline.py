"""What saving needs of a trace. The trace itself would keep a batch and gradients alive."""

from __future__ import annotations

import functools

from torch.fx import Graph

from torchweft.capture.step.trace import StepTrace
from torchweft.core import graph as aten_graph
from torchweft.core.options import Options
from torchweft.core.records import GraphRecord
from torchweft.ir.loops import Extern
from torchweft.lowering.sizes import Sizes
from torchweft.pipeline import Handover, compile_graph
from torchweft.runtime.executable import Executable


class Outline:
    def __init__(
        self, trace: StepTrace, graph: Graph, sizes: Sizes, executable: Executable, options: Options
    ) -> None:
        state = trace.state
        self._compiled, self._lowering = executable, (graph, sizes, Handover(), options)
        self.slots, self.in_tuples, self.optimizers = state.slots, state.in_tuples, state.optimizers
        self.modules = state.modules()
        self.paths = [state.tensors[id(tensor)][1] for tensor in trace.state_tensors]
        self.scalars, self.symbols = trace.scalars, trace.stand_ins.symbols
        self.argument_symbols, self.written = trace.argument_symbols, trace.written
        positions = {node: n for n, node in enumerate(aten_graph.placeholders(trace.graph))}
        self.items = [(name, [positions[x] for x in nodes]) for name, nodes in trace.scalars.items]
        self.draws, self.late_items = trace.draws, trace.late_items
        self.parts, self.takes = trace.result_parts, trace.outputs
        self.numbers = trace.handed_numbers
        self.assigned, self.rebound = trace.assigned, trace.rebound
        self.result_structure = trace.result_structure

    @functools.cached_property
    def executable(self) -> Executable:
        """With our kernels in place of library calls."""
        calls = [step for step in self._compiled.program.steps if isinstance(step, Extern)]
        if any(step.call.is_library for step in calls):
            return compile_graph(*self._lowering, GraphRecord(), uses_libraries=False)
        return self._compiled
