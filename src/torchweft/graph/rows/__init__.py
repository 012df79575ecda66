"""Skips the rows that have no effect on a graph's outputs, such as padding and ignored labels.

`analysis.py` finds masks of what each operator must compute, from the signatures in `rules.py`.
Each mask that spares enough arithmetic becomes a list of rows, whose length is a new symbol, and
`compaction.py` moves the operators onto those lists.
"""

from __future__ import annotations

import math
from collections import defaultdict

import torch
from torch.fx import Graph, Node

from torchweft.core.devices import HOST
from torchweft.core.graph import placeholders, tensor_types
from torchweft.core.options import Options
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
# The multiply-adds that take as long as one logit of a loss, forward and backward.
_PER_LOGIT = 64


def skip_rows(graph: Graph, options: Options, sizes: Sizes, machines: Machines) -> Graph:
    least = LEAST_MULTIPLY_ADDS * machines(HOST).threads
    is_large = options.skip_rows and sum(_work(node, sizes) for node in graph.nodes) >= least
    if not (is_large and _is_supported(graph)):
        return graph
    graph = simplify(graph)
    analysis = Analysis(graph, sizes)
    costly: dict[Rows | None, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        if node in analysis.signatures and _work(node, sizes):
            costly[analysis.signatures[node].rows(analysis.active(node))].append(node)
    for remark, nodes in obstacles(graph, analysis, costly.pop(None, [])).items():
        if sum(_work(node, sizes) for node in nodes) >= least:
            nodes[0].meta["obstacle"] = remark
    chosen = {
        rows: max(nodes, key=lambda node: _work(node, sizes))
        for rows, nodes in costly.items()
        if rows and sum(_work(node, sizes) for node in nodes) >= least
    }
    return simplify(Compaction(analysis, sizes).run(graph, chosen)) if chosen else graph


def _is_supported(graph: Graph) -> bool:
    """A list's length is read on the host, and its mask needs sizes that are known on entry.

    Of several tangents any may be absent, and the nodes of this pass do not record whose they are.
    """
    devices = {kind.device.type for node in graph.nodes for kind in tensor_types(node)}
    tangents = sum("backward" in node.meta for node in placeholders(graph))
    return devices == {HOST} and tangents < 2 and not any("binds" in x.meta for x in graph.nodes)


def _work(node: Node, sizes: Sizes) -> int:
    """In multiply-adds, for the operators that are worth a list of their own."""
    if node.target is torch.ops.aten._log_softmax.default:
        shape = [1, *map(sizes.hint, node.meta["type"].shape)]
        return math.prod(shape) * _PER_LOGIT if shape[-1] >= LEAST_WIDTH else 0
    if node.target not in PRODUCTS:
        return 0
    left, right = (x.meta["type"].shape for x in operands_of(node)[-2:])
    rows, terms, columns = map(sizes.hint, (*left, right[1]))
    return rows * terms * columns if min(rows, terms, columns) >= LEAST_WIDTH else 0
