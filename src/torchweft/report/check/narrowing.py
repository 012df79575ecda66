"""Compiles the operators behind a wrong value again, unfused, to tell which of them is wrong."""

from __future__ import annotations

import operator
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import sympy
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate

from torchweft import pipeline
from torchweft.compat import private
from torchweft.compat.pytree import tree_map
from torchweft.core import graph as aten_graph
from torchweft.core.graph import Attending, Body, TensorType
from torchweft.core.options import Options
from torchweft.core.records import GraphRecord
from torchweft.core.symbolic import Values, evaluator
from torchweft.lowering.sizes import Sizes
from torchweft.targets.registry import Targets, load


class Excerpt:
    """The nodes that were fused into `last`, as a program of their own at the call's sizes."""

    def __init__(self, last: Node, in_memory: Collection[Node], values: Values) -> None:
        self._values = values
        fused, self.operands = _fused_into(last, in_memory)
        graph = Graph()
        copies = {node: graph.placeholder(node.name) for node in self.operands}
        for node in fused:
            copies[node] = copy = graph.node_copy(node, copies.__getitem__)
            copy.args, copy.kwargs = map_aggregate((copy.args, copy.kwargs), self._concrete)
        for node, copy in copies.items():
            copy.meta = node.meta | {"type": tree_map(self._concrete, node.meta["type"])}
            if copy.op == "placeholder":
                copy.meta.pop("view", None)
        tensors = (node for node in fused if isinstance(node.meta["type"], TensorType))
        self.originals = [node for node in tensors if not aten_graph.is_view(node)]
        """The node that each output stands for."""
        graph.output([copies[node] for node in self.originals])
        sizes = Sizes(private.ShapeEnv())
        plan = pipeline.compile(graph, Targets.local(), Options(), sizes, GraphRecord())
        self.executable = load(plan)

    def _concrete(self, value: Any) -> Any:
        if isinstance(value, TensorType):
            return value.at(self._values)
        if isinstance(value, Attending):
            return replace(value, heads=evaluator(value.heads)(self._values))
        if isinstance(value, Body):
            aten_graph.map_numbers(graph := aten_graph.copy_graph(value.graph), self._concrete)
            return Body(graph, value.stacked, value.is_reversed)
        return evaluator(value)(self._values) if isinstance(value, sympy.Basic) else value


def _fused_into(last: Node, in_memory: Collection[Node]) -> tuple[list[Node], list[Node]]:
    """Those nodes in order, and the ones that they read from memory."""

    def is_read(node: Node) -> bool:
        is_part = node.target is operator.getitem and is_read(node.all_input_nodes[0])
        return is_part or node in in_memory

    fused, read, pending = {last}, set(), [last]
    while pending:
        for operand in set(pending.pop().all_input_nodes) - fused:
            if is_read(operand):
                read.add(operand)
            else:
                fused.add(operand)
                pending.append(operand)
    return sorted(node for node in fused if node.target is not aten_graph.write_back), sorted(read)
