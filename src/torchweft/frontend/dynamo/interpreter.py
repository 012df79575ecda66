"""Runs Dynamo's graph under the recorder, and keeps the tracer at the user's line."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Interpreter, Node
from torch.utils.checkpoint import checkpoint

from torchweft.compat import dynamo, private
from torchweft.compat.pytree import tree_flatten, tree_unflatten
from torchweft.core.devices import autocast
from torchweft.core.errors import Untraceable
from torchweft.core.options import Options
from torchweft.frontend.dynamo import formulas, pieces
from torchweft.frontend.tracing.tracer import Tracer

_FRAME = re.compile(r'File "(.*)", line (\d+)')


def user_line(node: Node) -> str | None:
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    return dynamo.user_line(frames)


def has_hint(value: Any) -> bool:
    return isinstance(value, torch.SymFloat | torch.SymInt) and value.node.has_hint()


def number_of(node: Node) -> Any:
    """The number that this node reads from an input, if Dynamo's guards know it by a symbol.

    That is how Dynamo passes a Python float.
    """
    value = node.meta.get("example_value")
    reads_input = node.target == "item" and [x.op for x in node.all_input_nodes] == ["placeholder"]
    return value if reads_input and has_hint(value) else None


class GraphFunction:
    """Dynamo's graph as a function of flat inputs and outputs."""

    def __init__(self, graph: GraphModule, options: Options) -> None:
        self._graph, self._autocast_type = graph, options.autocast_type
        self.structure: Any = None
        """Of the outputs, once a trace has shown that they are nested."""

    def __call__(self, tracer: Tracer, inputs: Sequence[Any]) -> Sequence[Any]:
        with autocast(self._autocast_type):
            outputs = _Interpreter(self._graph, tracer).run(*inputs, enable_io_processing=False)
        flat, structure = tree_flatten(outputs)
        is_flat = (
            isinstance(outputs, tuple | list)
            and structure.num_children == len(flat)
            and all(a is b for a, b in zip(outputs, flat, strict=True))
        )
        self.structure = None if is_flat else structure
        return flat

    def nested(self, outputs: list[Any]) -> Any:
        return tuple(outputs) if self.structure is None else tree_unflatten(outputs, self.structure)

    def eager(self, *args: Any) -> Any:
        with autocast(self._autocast_type):
            return self._graph(*args)


class _Interpreter(Interpreter):
    def __init__(self, graph: GraphModule, tracer: Tracer) -> None:
        super().__init__(graph)
        self.extra_traceback, self._tracer = False, tracer

    def run_node(self, node: Node) -> Any:
        if line := user_line(node):
            self._tracer.move_to(line)
        shape_env = self._tracer.recorder.fake_mode.shape_env
        number = number_of(node)
        if number is not None and number.node.shape_env is shape_env:
            return number
        result = super().run_node(node)
        if (
            any(
                symbol in shape_env.var_to_range
                for symbol in node.meta.get("unbacked_bindings") or ()
            )
            and private.TracingContext.try_get()
        ):
            private.rebind_unbacked(shape_env, node, result)
        return result

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target is not checkpoint:
            if reason := pieces.why_in_pytorch(target, args, kwargs):
                raise Untraceable(reason)
            result = super().call_function(target, args, kwargs)
            if reason := formulas.why_not_traced(target, result):
                raise Untraceable(reason)
            return result
        with self._tracer.checkpoint():
            return _Interpreter(args[0], self._tracer).run(*args[1:])
