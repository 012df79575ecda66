"""Runs a program with everything that its kernels store kept in sight."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.utils._pytree import tree_map, tree_map_only

from torchweft.core import graph as aten_graph
from torchweft.core.graph import TensorType
from torchweft.core.symbolic import Values
from torchweft.ir import index as ix
from torchweft.ir.buffer import Buffer
from torchweft.ir.loops import Extern, Kernel, View
from torchweft.lowering.calls import Invoker
from torchweft.runtime.executable import Executable
from torchweft.runtime.registers import RegisterFile


class Probed:
    """One extra run, which changes none of its inputs."""

    def __init__(
        self,
        executable: Executable,
        graph: Graph,
        inputs: Sequence[Any],
        values: Values,
        slab: Tensor | None,
    ) -> None:
        program, self.values = executable.program, dict(values)
        self._executable, self._graph = executable, graph
        self._last_writers = {
            store.target.buffer: at
            for at, step in enumerate(program.steps)
            if isinstance(step, Kernel)
            for nest in step.nests
            for store in nest.stores
            if store.target.buffer not in step.scratch
        }
        self.given: dict[Node, Any] = self._inputs(inputs, slab)
        """The values of the inputs, and of the calls to PyTorch."""
        views = self._views()
        self.positions = {node: self._last_writers[view.buffer] for node, view in views.items()}
        """Among the program's steps, that of the kernel that stores each node."""

        buffers = dict.fromkeys(view.buffer for view in views.values())
        whole = [View(buffer, (buffer.size,), (1,)) for buffer in buffers]
        steps = [self._heard(x) if isinstance(x, Extern) else x for x in program.steps]
        wider = replace(program, steps=tuple(steps), outputs=(*whole, *views.values()), saved=0)
        run = Executable(wider, executable.code, executable.machine, executable.packed_inputs).run
        copies = [
            aten_graph.exact_copy(x) if buffer in self._last_writers else x
            for buffer, x in zip(self._unpacked(), inputs, strict=True)
        ]
        gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
        with torch.random.fork_rng(gpus):
            outputs = run(copies, self.values, slab)[0]
        self.stored: dict[Node, Tensor] = dict(zip(views, outputs[len(whole) :], strict=True))

    def _unpacked(self) -> list[Buffer]:
        packed = set(self._executable.packed_inputs)
        return [x.buffer for n, x in enumerate(self._executable.program.inputs) if n not in packed]

    def _inputs(self, inputs: Sequence[Any], slab: Tensor | None) -> dict[Node, Any]:
        views = self._executable.program.inputs
        file = RegisterFile([[views[n].buffer for n in self._executable.packed_inputs]], (), ())
        tensors = dict(zip(self._unpacked(), inputs, strict=True))
        return {
            node: tree_map_only(Tensor, Tensor.detach, tensors[view.buffer])
            if view.buffer in tensors
            else file.reader(view)([slab], self.values)
            for node, view in zip(aten_graph.placeholders(self._graph), views, strict=True)
        }

    def _views(self) -> dict[Node, View]:
        """An input's buffer ends up with what is written back, whatever it held on the way."""
        program, graph = self._executable.program, self._graph
        views = {
            node: view
            for node, view in self._executable.probes.items()
            if all(map(ix.is_nonnegative, view.strides))  # No tensor can run backwards.
        }
        for step in program.steps:
            if isinstance(step, Extern) and isinstance(step.call.invoke, Invoker):
                views.update(zip(step.call.invoke.operands, step.operands, strict=True))
        views.update(zip(aten_graph.outputs(graph), program.outputs, strict=True))
        inputs = dict(zip(aten_graph.placeholders(graph), program.inputs, strict=True))
        overwritten = {view.buffer for view in program.inputs}
        views = {node: view for node, view in views.items() if view.buffer not in overwritten}
        for node in graph.find_nodes(op="call_function", target=aten_graph.write_back):
            views[node] = inputs[node.args[0]]
        return {node: view for node, view in views.items() if view.buffer in self._last_writers}

    def _heard(self, step: Extern) -> Extern:
        node = step.call.origin.node

        def invoke(values: Values, *operands: Any) -> list[Any]:
            results = step.call.invoke(values, *operands)
            copies = (result.clone() for result in results)
            self.given[node] = tree_map(
                lambda kind: next(copies) if isinstance(kind, TensorType) else None,
                node.meta["type"],
            )
            return results

        return replace(step, call=replace(step.call, invoke=invoke))
