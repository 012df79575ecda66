"""Drops what nothing needs, and computes once what is written twice."""

from __future__ import annotations

import operator
from collections.abc import Hashable
from typing import Any

from torch.fx import Graph, Node, map_arg

from torchweft.core import graph as aten_graph
from torchweft.lowering.table import LOWERINGS
from torchweft.lowering.values import element_type


def simplify(graph: Graph) -> Graph:
    return without_dead_nodes(_without_repeats(graph))


def must_run(node: Node) -> bool:
    """Whether the node matters even if nothing reads its result."""
    has_effect = node.target in (aten_graph.ordered, aten_graph.write_back)
    return node.op != "call_function" or has_effect or "binds" in node.meta


def without_dead_nodes(graph: Graph) -> Graph:
    live: set[Node] = set()
    for node in reversed(graph.nodes):
        if node in live or must_run(node):
            live.update((node, *node.all_input_nodes))
    pruned = Graph()
    copies: dict[Node, Node] = {}
    for node in graph.nodes:
        if node in live:
            copies[node] = aten_graph.copy_node(pruned, node, copies.__getitem__)
    return pruned


def comparable(value: Any) -> Hashable:
    """Equal only for the same argument: unlike in Python, 1 is not 1.0, nor is 0.0 -0.0."""
    if isinstance(value, tuple | list):
        return tuple(map(comparable, value))
    if isinstance(value, dict):
        return comparable(list(value.items()))
    return repr(value) if isinstance(value, int | float | complex) else value


def _without_repeats(graph: Graph) -> Graph:
    """Only generated code is shared, and no output: two outputs must not become one tensor."""
    merged = Graph()
    copies: dict[Node, Node] = {}
    first: dict[Hashable, Node] = {}
    exposed = {aten_graph.viewed(node) for node in graph.output_node().all_input_nodes}
    for node in graph.nodes:
        key: Hashable = node
        kinds = aten_graph.tensor_types(node)
        is_generated = node.target in LOWERINGS or node.target is operator.getitem
        if is_generated and node not in exposed and all(map(element_type, kinds)):
            arguments = comparable(map_arg((node.args, node.kwargs), copies.__getitem__))
            # What backward recomputes must not turn back into the forward's value.
            phase = node.meta.get("in_autograd"), "backward" in node.meta
            key = node.target, arguments, tuple(kinds), phase
        if key not in first:
            first[key] = aten_graph.copy_node(merged, node, copies.__getitem__)
        copies[node] = first[key]
    return merged
