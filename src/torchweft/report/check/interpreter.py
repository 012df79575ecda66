"""Runs an ATen graph in PyTorch, one node at a time."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate

from torchweft.compat.pytree import tree_map_only
from torchweft.core import graph as aten_graph
from torchweft.core.graph import Body, TensorType, with_strides
from torchweft.core.symbolic import SEED, Values, evaluator
from torchweft.report.check import references


def interpret(
    graph: Graph,
    values: Values,
    given: Mapping[Node, Any],
    stored: Mapping[Node, Tensor],
    mode: contextlib.AbstractContextManager[Any],
) -> Iterator[tuple[Node, Any]]:
    """Each node and its result. Inputs and calls to PyTorch are `given`, and do not run.

    Later nodes read what kernels `stored` in place of the result, so an error shows where it is
    made and nowhere after.
    """
    results: dict[Node, Any] = {}
    readers = Counter(operand for node in graph.nodes for operand in node.all_input_nodes)

    def argument(value: Any) -> Any:
        if isinstance(value, Node):
            return results[value]
        return evaluator(value)(values) if isinstance(value, sympy.Basic) else value

    for node in graph.nodes:
        if node.op == "output":
            break
        kind = node.meta["type"]
        if node in given:
            result = laid_out(given[node], kind, values)
        else:
            args, kwargs = map_aggregate((node.args, node.kwargs), argument)
            with mode:
                result = laid_out(_call(node, values, args, kwargs), kind, values)
        yield node, result
        results[node] = laid_out(stored[node].clone(), kind, values) if node in stored else result
        readers.subtract(node.all_input_nodes)
        for finished in (x for x in (node, *node.all_input_nodes) if not readers[x]):
            del results[finished]


def _call(node: Node, values: Values, args: Any, kwargs: Any) -> Any:
    target: Any = node.target
    if target is aten_graph.write_back:
        return args[1]
    if target is aten_graph.uniform:
        stream = args[0] + (int(args[2]) * args[3] if args[2:] else 0)
        return references.uniform(values[SEED.name], stream, args[1], node.meta["type"].device)
    if target is aten_graph.scan:
        return _scan(values, *args)
    if target in (aten_graph.attention, aten_graph.attention_backward):
        return getattr(references, target.__name__)(values, *args)
    try:
        result = target(*args, **kwargs)
    except RuntimeError:  # Tracing mixes half and single precision in ways that eager does not.
        result = target(*tree_map_only(Tensor, _widened, args), **kwargs)
    return result.zero_() if "empty" in aten_graph.operator_name(node) else result


def _scan(values: Values, body: Body, trips: int, carries: Any, sequences: Any, fixed: Any) -> Any:
    """By now its body has no sums."""
    inputs, outputs = aten_graph.placeholders(body.graph), aten_graph.outputs(body.graph)
    stacks: list[list[Any]] = [[None] * trips for _ in range(body.stacked)]
    for trip in range(trips)[:: -1 if body.is_reversed else 1]:
        given = dict(zip(inputs, [*carries, *(x[trip] for x in sequences), *fixed], strict=True))
        found = dict(interpret(body.graph, values, given, {}, contextlib.nullcontext()))
        carries = [found[node] for node in outputs[: len(carries)]]
        for stack, node in zip(stacks, outputs[len(carries) :], strict=True):
            stack[trip] = found[node]
    return [*carries, *map(torch.stack, stacks)]


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.is_floating_point() and tensor.itemsize < 4 else tensor


def laid_out(result: Any, kind: Any, values: Values) -> Any:
    """Nodes further on count on the type and the strides that were traced."""
    if isinstance(kind, tuple | list) and isinstance(result, tuple | list):
        return [laid_out(x, k, values) for x, k in zip(result, kind, strict=False)]
    if not (isinstance(kind, TensorType) and isinstance(result, Tensor)):
        return result
    shape, strides = evaluator((kind.shape, kind.strides))(values)
    return with_strides(result.to(kind.dtype), strides) if result.shape == shape else result
