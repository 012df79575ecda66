"""Checks that each symbol of a traced graph has a value by the time a call needs it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import sympy
from torch.fx import Graph
from torch.fx.node import map_aggregate

from torchweft.core.errors import Untraceable
from torchweft.core.graph import TensorType
from torchweft.core.symbolic import frozen, names_in


def require_bound(graph: Graph, outputs: Sequence[Any], from_inputs: set[str]) -> None:
    """`outputs` are those of the function, which may be numbers."""
    bound, checked = set(from_inputs), set()

    def require(expressions: list[sympy.Basic], line: str) -> None:
        for expr in expressions:
            if expr not in checked and not _can_evaluate(expr, bound):
                raise Untraceable(f"the number {expr} at {line} cannot be computed from the inputs")
            checked.add(expr)

    for node in graph.nodes:
        line, in_type = node.meta.get("line", "?"), _expressions(node.meta.get("type"))
        require(_expressions((node.args, node.kwargs)), line)
        if node.op != "placeholder" and "binds" in node.meta:
            shown = (x.lhs if isinstance(x, sympy.Eq) else x for x in in_type)
            bound.update(x.name for x in shown if isinstance(x, sympy.Symbol))
        require(in_type, line)
    require(_expressions(map_aggregate(list(outputs), frozen)), "the end of the graph")


def _can_evaluate(expr: sympy.Basic, bound: set[str]) -> bool:
    try:
        return names_in(expr) <= bound
    except NotImplementedError:  # PyTorch has no Python for some of its functions.
        return False


def _expressions(value: Any) -> list[sympy.Basic]:
    if isinstance(value, TensorType):
        value = value.shape + value.strides
    elif isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, tuple | list):
        return [expr for item in value for expr in _expressions(item)]
    return [value] if isinstance(value, sympy.Basic) else []
