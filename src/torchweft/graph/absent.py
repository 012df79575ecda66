"""A backward for when some outputs get no gradient.

Like autograd's engine, it skips what only those outputs reach: a gradient behind them stays None
and an effect behind them does not run.
"""

from __future__ import annotations

import operator

import torch
from torch.fx import Graph, Node

from torchweft.core import graph as aten_graph
from torchweft.core.graph import add_node, is_view

aten = torch.ops.aten


def without_absent_tangents(backward: Graph, present: int) -> Graph:
    """`present` has a bit for each output that has a gradient. The others' tangents are dropped."""
    graph = Graph()
    copies: dict[Node, Node] = {}
    running: set[Node] = set()

    def operand(node: Node) -> Node:
        if node in copies:
            return copies[node]
        kind = node.meta["type"]
        zeros = add_node(graph, aten.full.default, kind.shape, 0, like=node)
        zeros.kwargs = {"dtype": kind.dtype, "device": kind.device}
        return zeros

    for node in backward.nodes:
        values = [x for x in node.all_input_nodes if x.meta["type"] is not None]
        if node.op == "output":
            graph.output([copies.get(gradient) for gradient in node.args[0]])
        elif "backward" not in node.meta or node.target is aten_graph.new_token:
            copies[node] = aten_graph.copy_node(graph, node, operand)
        elif node.meta["type"] is None and node.args[0] not in copies:
            copies[node] = copies[node.args[0].args[0]]  # A skipped effect passes its token on.
        elif is_view(node) or node.target is operator.getitem:
            if values[0] in copies:
                copies[node] = aten_graph.copy_node(graph, node, operand)
                running.update([node] if values[0] in running else [])
        elif node.meta["backward"] & present or running.intersection(values):
            running.add(node)
            left = [x for x in values if x in copies]
            is_sum = node.target is aten.add.Tensor and not node.kwargs and len(values) == 2
            if is_sum and len(left) == 1 and left[0].meta["type"] == node.meta["type"]:
                copies[node] = add_node(graph, aten.clone.default, copies[left[0]], like=node)
            else:
                copies[node] = aten_graph.copy_node(graph, node, operand)
    return graph
