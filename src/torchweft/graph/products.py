"""Turns a sum of many shallow products into one deep product.

That is the gradient of a weight that every step of a recurrence uses; its bias's is a sum of
column sums. Operands are stacked behind their rows, so that they fuse with what makes those rows.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Graph, Node

from torchweft.core.graph import add_node, copy_graph
from torchweft.graph.simplify import simplify
from torchweft.ir.index import dense_strides
from torchweft.lowering.values import element_type

aten = torch.ops.aten

# Deeper products run well enough alone, and stacking their operands would only cost memory.
_DEEPEST = 256
_FEWEST_TERMS = 4


def merge_products(graph: Graph) -> Graph:
    if not any(map(_groups, _totals(graph))):
        return graph
    for total in _totals(graph := copy_graph(graph)):
        _merge(graph, total)
    return simplify(graph)


def _totals(graph: Graph) -> list[Node]:
    """The sums that are not just a part of a longer one."""
    sums = filter(_is_sum, graph.find_nodes(op="call_function", target=aten.add.Tensor))
    return [x for x in sums if not (len(x.users) == 1 and _is_sum(next(iter(x.users))))]


def _is_sum(node: Node) -> bool:
    if node.target is not aten.add.Tensor or node.kwargs or len(node.all_input_nodes) != 2:
        return False
    kind = node.meta["type"]
    is_wide = kind.dtype in (torch.float32, torch.float64) and element_type(kind) is not None
    return is_wide and all(
        (x.meta["type"].shape, x.meta["type"].dtype) == (kind.shape, kind.dtype)
        for x in node.all_input_nodes
    )


def _terms(total: Node) -> list[Node]:
    terms, pending = [], list(total.all_input_nodes)
    while pending:
        node = pending.pop()
        if _is_sum(node) and len(node.users) == 1:
            pending += node.all_input_nodes
        else:
            terms.append(node)
    return terms


def _source(term: Node) -> tuple[Any, Node] | None:
    """The product or column sum that only this term uses, and a key for those that it can join."""
    is_transposed = term.target is aten.t.default
    is_wrapped = is_transposed or term.target is aten.view.default
    node = term.all_input_nodes[0] if is_wrapped else term
    is_column_sum = (
        node.target is aten.sum.dim_IntList and node.args[1] in ([0], (0,)) and not node.kwargs
    )
    if (
        len(term.users) > 1
        or len(node.users) > 1
        or not (node.target is aten.mm.default or is_column_sum)
    ):
        return None
    shapes = tuple(operand.meta["type"].shape for operand in node.args if isinstance(operand, Node))
    depth = shapes[-1][0] if len(shapes[-1]) == 2 else None
    is_shallow = depth is not None and (not isinstance(depth, int) or 0 < depth <= _DEEPEST)
    return ((is_transposed, shapes, node.meta["type"].shape), node) if is_shallow else None


def _groups(total: Node) -> list[list[tuple[Node, Node]]]:
    """Of the terms that are worth merging, each with its source."""
    groups: dict[Any, list[tuple[Node, Node]]] = defaultdict(list)
    for term in _terms(total):
        if found := _source(term):
            groups[found[0]].append((term, found[1]))
    return [group for group in groups.values() if len(group) >= _FEWEST_TERMS]


def _merge(graph: Graph, total: Node) -> None:
    if not (large := _groups(total)):
        return
    merged = {term for group in large for term, _ in group}
    terms = [term for term in _terms(total) if term not in merged]
    with graph.inserting_before(total):
        terms += (_one_for_all(graph, group[0][0], [node for _, node in group]) for group in large)
        result = add_node(graph, aten.clone.default, terms.pop(), like=total)
        for term in terms:
            result = add_node(graph, aten.add.Tensor, result, term, like=total)
    total.replace_all_uses_with(result)


def _one_for_all(graph: Graph, term: Node, nodes: Sequence[Node]) -> Node:
    def add(target: Any, *args: Any, shape: tuple[Any, ...]) -> Node:
        kind = replace(term.meta["type"], shape=shape, strides=dense_strides(shape))
        return add_node(graph, target, *args, like=nodes[0], type=kind)

    def transposed(x: Node) -> Node:
        if x.target is aten.t.default:
            return x.all_input_nodes[0]
        return add(aten.t.default, x, shape=x.meta["type"].shape[::-1])

    def stacked(operands: list[Any]) -> Node:
        rows, columns = operands[0].meta["type"].shape
        whole = add(aten.stack.default, operands, 1, shape=(rows, len(operands), columns))
        shape = rows * len(operands), columns
        return add(aten.view.default, whole, shape, shape=shape)

    first = nodes[0]
    if first.target is aten.mm.default:
        left = transposed(stacked([transposed(node.args[0]) for node in nodes]))  # type: ignore[arg-type]
        result = add_node(
            graph, first.target, left, stacked([node.args[1] for node in nodes]), like=first
        )
    else:
        result = add_node(
            graph,
            first.target,
            stacked([node.args[0] for node in nodes]),
            *first.args[1:],
            like=first,
        )
    return (
        result if term is first else add_node(graph, term.target, result, *term.args[1:], like=term)
    )
