"""Finds the line that makes a costly operator compute rows which a later mask throws away."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from torch.fx import Graph, Node

from torchweft.core.graph import operator_name
from torchweft.core.records import Remark
from torchweft.graph.rows.analysis import Analysis, is_backward, is_view, maker
from torchweft.graph.rows.masks import ALL


def obstacles(graph: Graph, analysis: Analysis, costly: Sequence[Node]) -> dict[Remark, list[Node]]:
    """With the costly nodes that each one holds up."""
    whole_reader: dict[Node, Node] = {}
    masked: set[Node] = set()  # What a mask would have narrowed, if nothing else needed it.
    causes: dict[Node, Remark] = {}
    for node in reversed(graph.nodes):
        if node in masked and node in whole_reader and node not in causes:
            causes[node] = _remark(node, whole_reader)
        if maker(node) is not node:
            if analysis.need[node].depends_on_data:
                masked.add(maker(node))
            if node in causes:
                causes[maker(node)] = causes[node]
            continue
        is_narrowed = node in masked and node not in whole_reader
        for operand, mask in analysis.reads(node):
            if mask == ALL:
                whole_reader[operand] = node
            if mask.depends_on_data or (mask == ALL and is_narrowed):
                masked.add(operand)
            if mask == ALL and node in causes:
                causes[operand] = causes[node]
    bits = {bit for mask in set(analysis.need.values()) for term in mask.terms for bit in term}
    found = defaultdict(list)
    for node in costly:
        rows = analysis.signatures[node].extents[0]
        if node in causes and not is_backward(node) and any(x.tells_apart(rows) for x in bits):
            found[causes[node]].append(node)
    return found


def _remark(node: Node, whole_reader: dict[Node, Node]) -> Remark:
    reader = whole_reader[node]
    while is_view(reader) and reader in whole_reader:
        reader = whole_reader[reader]
    if reader.op == "output":
        return Remark(node.meta.get("line", "?"), "none before this, as Python keeps its result")
    name = operator_name(reader).removeprefix("aten.").partition(".")[0]
    return Remark(reader.meta.get("line", "?"), f"none before this, as {name} needs every row")
