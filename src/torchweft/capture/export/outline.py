"""Tells whether a graph is right for sizes that its trace took to be impossible, such as 1.

It is if the module, traced for those very sizes, has the same forward.
"""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node, map_arg
from torch.utils._pytree import tree_leaves, tree_map_only

from torchweft.capture.export.interface import whole
from torchweft.capture.export.joint import REACHED_FROM, Joint
from torchweft.core.descriptors import Gradient, Token
from torchweft.core.graph import placeholders
from torchweft.core.symbolic import SYMBOLIC_TYPES, Values, evaluator, frozen

aten = torch.ops.aten
# Which of these a reshape or a broadcast leaves in a graph depends on the sizes.
_KEEP_ORDER = (aten.view, aten._unsafe_view, aten.clone, aten.alias, aten.detach)
_FEW = 1024


class Outline:
    """The forward of an unedited graph, apart from the graph."""

    def __init__(self, joint: Joint) -> None:
        graph = joint.graph.graph
        self._inputs = dict(zip(placeholders(graph), joint.inputs, strict=True))
        self._values = {node: node.meta.get("val") for node in graph.nodes}
        self._calls: list[tuple[Node, Any, Any]] = []
        for node in graph.nodes:
            if node.op == "get_attr":
                tensor = operator.attrgetter(node.target)(joint.graph)
                self._inputs[node] = (
                    tensor.tolist() if tensor.numel() <= _FEW else tensor.data_ptr()
                )
            elif node.op == "call_function" and node.meta.get(REACHED_FROM, ()) is None:
                self._calls.append((node, node.target, (node.args, node.kwargs)))
        self._results = [
            (descriptor, joint.node(descriptor))
            for descriptor in joint.outputs
            if not isinstance(whole(descriptor), Gradient | Token)
        ]

    def at(self, sizes: Values) -> list[Any]:
        """Equal for two graphs that compute the same at these sizes."""
        origins: dict[Node, Any] = dict(self._inputs)
        steps: list[Any] = []

        def shape(node: Node) -> Any:
            value = tree_map_only(Tensor, lambda x: [*x.shape], self._values[node])
            return evaluator([*map(frozen, tree_leaves(value))])(sizes)

        def operand(node: Node) -> Any:
            is_number = isinstance(self._values[node], (int, float, *SYMBOLIC_TYPES))
            return shape(node)[0] if is_number else (origins[node], shape(node))

        for node, op, (args, kwargs) in self._calls:
            if getattr(op, "overloadpacket", None) in _KEEP_ORDER or (
                op in (aten.expand.default, aten.slice.Tensor) and shape(node) == shape(args[0])
            ):
                origins[node] = origins[args[0]]
            else:
                origins[node] = len(steps)
                steps.append((op, map_arg((args, kwargs), operand)))
        return [*steps, *((x, map_arg(value, operand)) for x, value in self._results)]
