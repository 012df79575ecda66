"""Skips the rows that have no effect on a step's outputs, such as padding and ignored labels.

`analysis.py` finds masks of what each operator must compute, from the signatures in `rules.py`.
Each mask that spares enough arithmetic becomes a list of rows, whose length is a new symbol, and
`compaction.py` moves the operators onto those lists.
"""

from __future__ import annotations

from collections import defaultdict

from torch.fx import Graph, Node

from torchweft.core.devices import HOST
from torchweft.core.graph import tensor_types
from torchweft.graph.rows.analysis import Analysis
from torchweft.graph.rows.compaction import Compaction
from torchweft.graph.rows.masks import Rows
from torchweft.graph.rows.obstacles import obstacles
from torchweft.graph.rows.rules import PRODUCTS
from torchweft.graph.simplify import simplify
from torchweft.ir.machine import Machines
from torchweft.lowering.calls import operands_of
from torchweft.lowering.sizes import Sizes

# For each thread. With less, making a list would cost over a hundredth of the time.
LEAST_MULTIPLY_ADDS = 1 << 27
# A narrower product is bound by memory, and gathering its rows would cost as much as it does.
LEAST_WIDTH = 64


def skip_rows(graph: Graph, sizes: Sizes, machines: Machines) -> Graph:
    least = LEAST_MULTIPLY_ADDS * machines(HOST).threads
    if sum(_work(node, sizes) for node in graph.nodes) < least or not all(map(_fits, graph.nodes)):
        return graph
    graph = simplify(graph)
    analysis = Analysis(graph, sizes)
    products: dict[Rows | None, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        if node in analysis.signatures and _work(node, sizes):
            products[analysis.signatures[node].rows(analysis.active(node))].append(node)
    for remark, nodes in obstacles(graph, analysis, products.pop(None, [])).items():
        if sum(_work(node, sizes) for node in nodes) >= least:
            nodes[0].meta["obstacle"] = remark
    chosen = {
        rows: max(nodes, key=lambda node: _work(node, sizes))
        for rows, nodes in products.items()
        if rows and sum(_work(node, sizes) for node in nodes) >= least
    }
    return simplify(Compaction(analysis, sizes).run(graph, chosen)) if chosen else graph


def _fits(node: Node) -> bool:
    """A list's length is read on the host, and its masks need sizes that are known on entry."""
    return "binds" not in node.meta and all(x.device.type == HOST for x in tensor_types(node))


def _work(node: Node, sizes: Sizes) -> int:
    if node.target not in PRODUCTS:
        return 0
    left, right = (x.meta["type"].shape for x in operands_of(node)[-2:])
    rows, terms, columns = map(sizes.hint, (*left, right[1]))
    return rows * terms * columns if min(rows, terms, columns) >= LEAST_WIDTH else 0
