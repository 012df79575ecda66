"""Runs a program with everything that its kernels store kept in sight."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from torchweft.compat.pytree import tree_map, tree_map_only
from torchweft.core import graph as aten_graph
from torchweft.core.graph import TensorType
from torchweft.core.symbolic import Values
from torchweft.ir import index as ix
from torchweft.ir import plan
from torchweft.ir.loops import Extern, Kernel, View
from torchweft.lowering.calls import operands_of
from torchweft.runtime.calls import load_call
from torchweft.runtime.frame import Action, Frame, Loader, StepLoaders
from torchweft.targets.planner import Scheduled, make_plan
from torchweft.targets.registry import load


class Probed:
    """One extra run, which changes none of its inputs."""

    def __init__(
        self,
        scheduled: Scheduled,
        inputs: Sequence[Any],
        values: Values,
        activations: Tensor | None,
    ) -> None:
        program, self.values = scheduled.program, dict(values)
        self._program, self._graph = program, scheduled.graph
        self._last_writers = {
            store.target.buffer: at
            for at, step in enumerate(program.steps)
            if isinstance(step, Kernel)
            for nest in step.nests
            for store in nest.stores
            if store.target.buffer not in step.scratch
        }
        self.given: dict[Node, Any] = {}
        """The values of the inputs, and of the calls to PyTorch."""
        views = self._views()
        self.positions = {node: self._last_writers[view.buffer] for node, view in views.items()}
        """Among the program's steps, that of the kernel that stores each node."""

        buffers = dict.fromkeys(view.buffer for view in views.values())
        whole = [View(buffer, (buffer.size,), (1,)) for buffer in buffers]
        arriving = [*zip(aten_graph.placeholders(self._graph), program.inputs, strict=True)]
        packed = dict(arriving[n] for n in scheduled.packed_inputs)
        copies = []
        for (node, view), x in zip(
            (x for x in arriving if x[0] not in packed), inputs, strict=True
        ):
            self.given[node] = tree_map_only(Tensor, Tensor.detach, x)
            copies.append(aten_graph.exact_copy(x) if view.buffer in self._last_writers else x)
        wider = replace(program, outputs=(*whole, *views.values(), *packed.values()), saved=0)
        called = (step.call.origin.node for step in self._calls())
        listening: StepLoaders = {
            plan.Call: lambda call, loader: self._heard(call, loader, next(called))
        }
        run = load(make_plan(replace(scheduled, program=wider)), listening).run
        gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
        with torch.random.fork_rng(gpus):
            outputs = iter(run(copies, self.values, activations)[0][len(whole) :])
        self.stored: dict[Node, Tensor] = {node: next(outputs) for node in views}
        self.given.update(zip(packed, outputs, strict=True))

    def _calls(self) -> list[Extern]:
        return [x for x in self._program.steps if isinstance(x, Extern) and not x.call.transfer]

    def _views(self) -> dict[Node, View]:
        """An input's buffer ends up with what is written back, whatever it held on the way."""
        program, graph = self._program, self._graph
        views = {
            node: view
            for node, view in program.probes().items()
            if all(map(ix.is_nonnegative, view.strides))  # No tensor can run backwards.
        }
        for step in self._calls():
            views.update(zip(operands_of(step.call.origin.node), step.operands, strict=True))
        views.update(zip(aten_graph.outputs(graph), program.outputs, strict=True))
        inputs = dict(zip(aten_graph.placeholders(graph), program.inputs, strict=True))
        overwritten = {view.buffer for view in program.inputs}
        views = {node: view for node, view in views.items() if view.buffer not in overwritten}
        for node in graph.find_nodes(op="call_function", target=aten_graph.write_back):
            views[node] = inputs[node.args[0]]
        return {node: view for node, view in views.items() if view.buffer in self._last_writers}

    def _heard(self, call: plan.Call, loader: Loader, node: Node) -> Action:
        plain = load_call(call, loader)

        def run(frame: Frame, values: Values) -> None:
            plain(frame, values)
            copies = (frame[result.view.buffer].clone() for result in call.results)
            self.given[node] = tree_map(
                lambda kind: next(copies) if isinstance(kind, TensorType) else None,
                node.meta["type"],
            )

        return run
