"""Cuts Dynamo's graph round the nodes that must run in PyTorch, so that the rest is compiled."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node, map_arg

from torchweft.compat import dynamo, private
from torchweft.core.symbolic import SYMBOLIC_TYPES, Deferred, frozen
from torchweft.frontend import recurrent
from torchweft.frontend.dynamo import formulas
from torchweft.frontend.tracing import loops

_HOLD_GRAPHS = (
    "cond",
    "while_loop",
    "scan",
    "associative_scan",
    "map_impl",
    "flex_attention",
    "invoke_subgraph",
)
_MOST_UNROLLED_STEPS = 64


def example_of(node: Node) -> Any:
    return node.meta.get("example_value")


def why_in_pytorch(target: Any, args: Sequence[Any], kwargs: Any) -> str | None:
    if isinstance(target, private.HigherOrderOperator) and target.name() in _HOLD_GRAPHS:
        return f"{target.name()} holds a graph of its own"
    if target is torch.nn.functional.embedding and (any(args[6:]) or kwargs.get("sparse")):
        return "the gradient of an embedding is sparse"
    if target in recurrent.CELLS:
        steps = frozen(recurrent.step_count(args))
        is_short = isinstance(steps, int) and steps <= _MOST_UNROLLED_STEPS
        if not (is_short or (steps is not None and loops.can_hold(args[0]))):
            return f"the sequence of {target.__name__} is long or its length varies"
    return None


def reason_for(node: Node) -> str | None:
    examples = map(example_of, (node, *node.all_input_nodes))
    if any(isinstance(x, Tensor) and x.layout is not torch.strided for x in examples):
        return "a tensor is sparse or nested"
    if node.op != "call_function":
        return None
    if node.target is operator.getitem and isinstance(node.args[0], Node):
        source = node.args[0]
        return reason_for(source) if isinstance(example_of(source), tuple | list) else None
    reason = why_in_pytorch(node.target, map_arg(node.args, example_of), node.kwargs)
    return reason or formulas.why_not_traced(node.target, example_of(node))


def can_be_cut(module: GraphModule) -> bool:
    """Each cut must be crossed only by plain tensors and known numbers, in the caller's modes."""
    calls = [node for node in module.graph.nodes if node.op.startswith("call_")]
    if not any(map(reason_for, calls)) or any(
        node.meta.get("unbacked_bindings")
        or (node.target == "item" and isinstance(example_of(node), torch.SymInt))
        or not ("example_value" in node.meta or _name(node) in dynamo.RETURN_NO_VALUE)
        for node in calls
    ):
        return False
    is_grad_enabled: Any = torch.is_grad_enabled()
    for runs_in_pytorch, nodes in _runs(module):
        for node in nodes:
            if node.target is private.set_grad_enabled:
                is_grad_enabled = node.args[0]
        crossing = [] if runs_in_pytorch else _operands(nodes) + _results(nodes)
        if (
            is_grad_enabled != torch.is_grad_enabled()
            or sum(dynamo.VMAP_NESTING.get(_name(node), 0) for node in nodes)
            or not all(map(_can_cross, crossing))
        ):
            return False
    return True


def _name(node: Node) -> str:
    return getattr(node.target, "__name__", "")


def _can_cross(node: Node) -> bool:
    return type(example_of(node)) in (private.FakeTensor, *SYMBOLIC_TYPES)


def _runs(module: GraphModule) -> list[tuple[bool, list[Node]]]:
    calls = (node for node in module.graph.nodes if node.op.startswith("call_"))
    runs = itertools.groupby(calls, lambda node: bool(reason_for(node)))
    return [(runs_in_pytorch, list(nodes)) for runs_in_pytorch, nodes in runs]


def _operands(nodes: Sequence[Node]) -> list[Node]:
    inside = set(nodes)
    read = dict.fromkeys(operand for node in nodes for operand in node.all_input_nodes)
    return [node for node in read if node not in inside and node.op != "get_attr"]


def _results(nodes: Sequence[Node]) -> list[Node]:
    inside = set(nodes)
    return [node for node in nodes if not inside.issuperset(node.users)]


def _copy(nodes: Sequence[Node], graph: Graph, copies: dict[Node, Node]) -> None:
    def operand(node: Node) -> Node:
        return graph.node_copy(node) if node.op == "get_attr" else copies[node]

    for node in nodes:
        copies[node] = graph.node_copy(node, operand)


def _piece(module: GraphModule, nodes: Sequence[Node], inputs: Sequence[Node]) -> GraphModule:
    graph = Graph()
    copies = {node: graph.placeholder(node.name) for node in inputs}
    for node, placeholder in copies.items():
        placeholder.meta["example_value"] = example_of(node)
    _copy(nodes, graph, copies)
    graph.output(tuple(copies[node] for node in _results(nodes)))
    return GraphModule(module, graph)


def cut(
    module: GraphModule, compile: Callable[[GraphModule], Callable[..., Any]]
) -> Callable[..., Any]:
    """A function like `module`, which calls what `compile` makes of each piece between the cuts."""
    graph, runs = Graph(), _runs(module)
    callees = iter(
        [graph.placeholder(f"weft_piece{n}") for n, run in enumerate(runs) if not run[0]]
    )
    copies: dict[Node, Node] = {}
    _copy(module.graph.find_nodes(op="placeholder"), graph, copies)
    symbols = [node for node in copies if isinstance(example_of(node), torch.SymInt)]
    compiled = []
    for runs_in_pytorch, nodes in runs:
        if runs_in_pytorch:
            _copy(nodes, graph, copies)
            continue
        inputs = list(dict.fromkeys(symbols + _operands(nodes)))
        compiled.append(compile(_piece(module, nodes, inputs)))
        call = graph.call_method("__call__", (next(callees), *(copies[node] for node in inputs)))
        for n, node in enumerate(_results(nodes)):
            copies[node] = graph.call_function(operator.getitem, (call, n))
    _copy([module.graph.output_node()], graph, copies)
    return functools.partial(GraphModule(module, graph).forward, *compiled)


def matcher(examples: Sequence[Any]) -> Callable[[Sequence[Any]], bool]:
    """Dynamo guards only its own inputs: what PyTorch makes between the pieces may be otherwise."""
    symbols = {
        frozen(x).name: n for n, x in enumerate(examples) if isinstance(frozen(x), sympy.Symbol)
    }
    tensors = {n: (x.dtype, x.requires_grad) for n, x in enumerate(examples) if torch.is_tensor(x)}
    layouts = Deferred([_layout(examples[n]) for n in tensors])

    def matches(args: Sequence[Any]) -> bool:
        expected = layouts({name: args[n] for name, n in symbols.items()})
        return all(
            (args[n].dtype, args[n].requires_grad) == kind
            and _layout(args[n]) == layout
            and not (args[n].is_conj() or args[n].is_neg())
            for (n, kind), layout in zip(tensors.items(), expected, strict=True)
        )

    return matches


def _layout(tensor: Tensor) -> tuple[Any, Any]:
    return tuple(tensor.shape), tensor.stride()
