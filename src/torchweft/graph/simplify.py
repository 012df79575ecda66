"""Drops what nothing needs, and computes once what is written twice."""

from __future__ import annotations

import operator
from collections.abc import Hashable, Mapping
from typing import Any

from torch.fx import Graph, Node, map_arg

from torchweft.core import graph as aten_graph
from torchweft.lowering.table import LOWERINGS
from torchweft.lowering.values import element_type


def simplify(graph: Graph) -> Graph:
    """The graph itself, if there is nothing to do."""
    return _pruned(graph, _repeats(graph))


def without_dead_nodes(graph: Graph) -> Graph:
    return _pruned(graph, {})


def must_run(node: Node) -> bool:
    """Whether the node matters even if nothing reads its result."""
    has_effect = node.target in (aten_graph.ordered, aten_graph.write_back)
    return node.op != "call_function" or has_effect or "binds" in node.meta


def _pruned(graph: Graph, repeats: Mapping[Node, Node]) -> Graph:
    """`repeats` has an earlier node to take the place of each."""
    live: set[Node] = set()
    for node in reversed(graph.nodes):
        if node not in repeats and (node in live or must_run(node)):
            live.update((node, *(repeats.get(x, x) for x in node.all_input_nodes)))
    if len(live) == len(graph.nodes):
        return graph
    pruned = Graph()
    copies: dict[Node, Node] = {}
    for node in filter(live.__contains__, graph.nodes):
        copies[node] = aten_graph.copy_node(pruned, node, lambda x: copies[repeats.get(x, x)])
    return pruned


def comparable(value: Any) -> Hashable:
    """Equal only for the same argument: unlike in Python, 1 is not 1.0, nor is 0.0 -0.0."""
    if isinstance(value, tuple | list):
        return tuple(map(comparable, value))
    if isinstance(value, dict):
        return comparable(list(value.items()))
    return repr(value) if isinstance(value, int | float | complex) else value


def _repeats(graph: Graph) -> dict[Node, Node]:
    """Only generated code is shared, and no output: two outputs must not become one tensor."""
    repeats: dict[Node, Node] = {}
    exposed = {aten_graph.viewed(node) for node in graph.output_node().all_input_nodes}
    alone: dict[Hashable, Node | None] = {}
    first: dict[Hashable, Node] = {}

    def note(node: Node) -> None:
        kinds = aten_graph.tensor_types(node)
        arguments = comparable(map_arg((node.args, node.kwargs), lambda x: repeats.get(x, x)))
        # What backward recomputes must not turn back into the forward's value.
        phase = node.meta.get("in_autograd"), "backward" in node.meta
        earlier = first.setdefault((node.target, arguments, *kinds, phase), node)
        if earlier is not node and all(map(element_type, kinds)):
            repeats[node] = earlier

    for node in graph.nodes:
        if (node.target in LOWERINGS or node.target is operator.getitem) and node not in exposed:
            # Most nodes are the only one with their operator and operands, which is quick to see.
            outline = node.target, frozenset([repeats.get(x, x) for x in node.all_input_nodes])
            if (other := alone.setdefault(outline, node)) is not node:
                for each in filter(None, (other, node)):
                    note(each)
                alone[outline] = None
    return repeats
