"""Recomputation for a graph that holds its own backward, and so is never partitioned."""

from __future__ import annotations

from torch.fx import Graph, Node

from torchweft.core.graph import copy_node
from torchweft.graph.partition import recomputer
from torchweft.graph.recompute import choose_kept
from torchweft.ir.machine import Machines
from torchweft.lowering.sizes import Sizes


def _is_backward(node: Node) -> bool:
    return "in_autograd" in node.meta


def rematerialise(graph: Graph, sizes: Sizes, memory_budget: float, machines: Machines) -> Graph:
    """Backward nodes read copies of the forward values that are not worth keeping."""
    operands = (x for node in graph.nodes if _is_backward(node) for x in node.all_input_nodes)
    needed = [node for node in dict.fromkeys(operands) if not _is_backward(node)]
    free = {
        node
        for node in graph.nodes
        if node.op == "placeholder" or _is_backward(node) or node.meta.get("type") is None
    }
    kept = choose_kept(graph, needed, free, sizes, memory_budget, machines)

    result = Graph()
    copies: dict[Node, Node] = {}
    for_backward: dict[Node, Node] = {}
    copy_for_backward = recomputer(result, for_backward)
    for node in graph.nodes:
        copies[node] = (
            copy_for_backward(node)
            if _is_backward(node)
            else copy_node(result, node, copies.__getitem__)
        )
        if node in kept or node in free:
            for_backward[node] = copies[node]
    return result
