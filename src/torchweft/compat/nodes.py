"""A quick way to add a node to a graph, which every pass does for every node."""

from __future__ import annotations

from typing import Any

from torch.fx import Graph, Node


def new_node(
    graph: Graph, op: str, target: Any, name: str, args: Any, kwargs: Any, meta: dict[str, Any]
) -> Node:
    """As `graph.create_node`, less its checks. The name may get a suffix."""
    names = graph._graph_namespace
    if name in names._used_names or not (name.isidentifier() and name[-1].isdigit()):
        name = names.create_name(name, None)
    names._used_names.add(name)
    node = Node(graph, name, op, target, args, kwargs)
    object.__setattr__(node, "meta", meta)
    graph._insert(node)
    graph._find_nodes_lookup_table.insert(node)
    graph._len += 1
    return node
