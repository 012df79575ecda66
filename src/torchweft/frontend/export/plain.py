"""Rewrites what the recorder made as a graph of PyTorch's own operators, which runs as it is."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node, Proxy, map_arg
from torch.fx.node import map_aggregate
from torch.fx.proxy import GraphAppendingTracer

from torchweft.compat import private
from torchweft.compat.attributes import schema_of
from torchweft.compat.export import PythonReferenceAnalysis, sympy_interp, with_effects
from torchweft.compat.pytree import tree_leaves, tree_map_only
from torchweft.core import graph as aten_graph
from torchweft.core.descriptors import Descriptor, Tangent, Token
from torchweft.core.errors import Untraceable
from torchweft.core.graph import OnCopies, TensorType
from torchweft.core.symbolic import SYMBOLIC_TYPES, first_spelling, frozen
from torchweft.frontend.export.joint import LINE, REACHED_FROM
from torchweft.frontend.export.signature import whole
from torchweft.graph.simplify import must_run

aten = torch.ops.aten
# The recorder gives these the layout that it needs, whichever the operator would give.
_RELAID = (aten.clone.default, aten._to_copy.default)


def _value(operand: Any) -> Any:
    return map_arg(operand, lambda node: node.meta["val"])


def _phase(node: Node) -> Token:
    return Token("backward" if "backward" in node.meta else "forward")


def _needs_token(op: Any) -> bool:
    """Random numbers and custom operators with a result keep their order without one."""
    if not isinstance(op, private.OpOverload):
        return not isinstance(op, OnCopies)
    is_check = op.__name__.startswith("_assert")
    return private.declared_effect(op) is not None or not (schema_of(op).returns or is_check)


class PlainGraph:
    """Used under the fake mode of the trace. `differentiable` are the results, by their bits."""

    def __init__(self, differentiable: Sequence[Descriptor], shape_env: Any) -> None:
        deferred = shape_env.deferred_runtime_asserts.values()
        self._facts = [assertion.expr for assertions in deferred for assertion in assertions]
        self._differentiable = differentiable
        self._graph, self._root = Graph(), torch.nn.Module()
        self._copies: dict[Node, Any] = {}
        self._numbers: dict[Any, Any] = {}
        self._sources: dict[Any, tuple[Node, int | None]] = {}
        self._tokens: dict[Descriptor, Node] = {}
        self._meta: dict[str, Any] = {}

    def rewrite(
        self,
        recorded: Graph,
        inputs: dict[Descriptor, Node],
        constants: dict[Node, Tensor],
        outputs: dict[Descriptor, Any],
    ) -> tuple[GraphModule, list[Descriptor], list[Descriptor]]:
        """The graph, and the descriptors of its inputs and outputs."""
        live = _live_nodes(recorded, outputs)
        effects = [x for x in live if x.target is aten_graph.ordered and _needs_token(x.args[1])]
        for descriptor, node in inputs.items():
            self._copies[node] = self._placeholder(descriptor, node.meta["type"].empty())
        for token in dict.fromkeys(map(_phase, effects)):
            self._tokens[token] = self._placeholder(token, torch.empty(0))
        for node in live:
            self._meta = {LINE: node.meta["line"], REACHED_FROM: self._reached_from(node)}
            if node in constants:
                self._copies[node] = self._constant(node, constants[node])
            elif node.op == "call_function":
                self._copies[node] = self._rewritten(node)
                self._assert_what_can_be()
        returned = outputs | self._tokens
        self._graph.output((*self._operands([*outputs.values()]), *self._tokens.values()))
        return GraphModule(self._root, self._graph), [*inputs, *self._tokens], [*returned]

    def _assert_what_can_be(self) -> None:
        for fact in [x for x in self._facts if x.free_symbols <= self._sources.keys()]:
            self._facts.remove(fact)
            message = f"the module assumed {fact} of a value that depends on data"
            self._add(aten._assert_scalar.default, (self._number(fact), message), value=None)

    def _reached_from(self, node: Node) -> frozenset[Descriptor] | None:
        if (bits := node.meta.get("backward")) is None:
            return None
        return frozenset(x for n, x in enumerate(self._differentiable) if bits >> n & 1)

    def _placeholder(self, descriptor: Descriptor, value: Tensor) -> Node:
        node = self._graph.placeholder(_name_of(descriptor))
        node.target, node.meta = node.name, {"val": value}
        is_tangent = isinstance(whole(descriptor), Tangent)  # The forward cannot read its sizes.
        return node if is_tangent else self._described(node, value)

    def _constant(self, recorded: Node, tensor: Tensor) -> Node:
        self._root.register_buffer(recorded.name, tensor)
        return self._described(self._graph.get_attr(recorded.name), recorded.meta["type"].empty())

    def _described(self, node: Node, value: Any) -> Node:
        node.meta = self._meta | {"val": value}
        if isinstance(value, Tensor):
            for dim, size in enumerate(value.shape):
                self._note_source(size, node, dim)
        elif isinstance(value, SYMBOLIC_TYPES):
            self._note_source(value, node, None)
        return node

    def _note_source(self, number: Any, node: Node, dim: int | None) -> None:
        for spelling in (first_spelling(number), frozen(number)):
            self._sources.setdefault(spelling, (node, dim))

    def _add(self, op: Any, args: Sequence[Any], kwargs: Any = None, value: Any = ...) -> Node:
        """The operands are those of the new graph."""
        if value is ...:
            value = op(*_value(args), **_value(kwargs or {}))
        name = getattr(op, "overloadpacket", op).__name__.strip("_")
        node = self._graph.create_node("call_function", op, tuple(args), kwargs, name)
        return self._described(node, value)

    def _operands(self, recorded: Any) -> Any:
        return map_aggregate(recorded, self._operand)

    def _operand(self, recorded: Any) -> Any:
        if isinstance(recorded, torch.Generator | torch.ScriptObject):
            setattr(self._root, name := f"object{len(self._graph.nodes)}", recorded)
            return self._described(self._graph.get_attr(name), recorded)
        return (
            self._copies[recorded] if isinstance(recorded, Node) else self._number(frozen(recorded))
        )

    def _number(self, expr: Any) -> Any:
        """A symbolic number is computed from the sizes of tensors."""
        if not isinstance(expr, sympy.Basic):
            return expr
        if expr not in self._numbers:
            self._numbers[expr] = self._read(expr) if expr.is_Symbol else self._compute(expr)
        return self._numbers[expr]

    def _read(self, expr: Any) -> Node:
        if expr not in self._sources:
            raise Untraceable("a size depends on data in a way that a graph cannot say")
        source, dim = self._sources[expr]
        return source if dim is None else self._sized(self._add(aten.sym_size.int, (source, dim)))

    def _compute(self, expr: Any) -> Node:
        if self._sources.get(expr, (None, 0))[1] is None:  # As for the `item()` of a boolean.
            return self._sources[expr][0]
        tracer = GraphAppendingTracer(self._graph)
        symbols = {s: Proxy(self._number(s), tracer) for s in expr.free_symbols}
        result = sympy_interp(PythonReferenceAnalysis, symbols, expr).node
        return self._sized(result)

    def _sized(self, node: Node) -> Node:
        """Arithmetic on sizes belongs to whichever phase needs it."""
        if "val" not in node.meta:
            for operand in node.all_input_nodes:
                self._sized(operand)
            node.meta = {"val": node.target(*_value(node.args))}  # type: ignore[operator]
        elif node.target is aten.sym_size.int:
            node.meta.pop(REACHED_FROM, None)
        return node

    def _rewritten(self, node: Node) -> Any:
        """A node, or a tuple of them where a call with several results has become several."""
        op: Any = node.target
        value = tree_map_only(TensorType, TensorType.empty, node.meta["type"])
        if op is aten_graph.new_token:
            return None
        args, kwargs = self._operands((node.args, node.kwargs))
        if op is operator.getitem and isinstance(args[0], tuple | list):
            return args[0][args[1]]
        if op is aten_graph.ordered:
            return None, self._call(args[1], args[2:], kwargs, value[1], _phase(node))
        if op is aten_graph.strided_view:
            return self._add(aten.as_strided.default, args, value=value)
        if op is aten_graph.strided_scatter:
            shape = self._operands(node.all_input_nodes[-1].meta["type"].shape)
            return self._add(
                aten.as_strided_scatter.default, (*args[:2], shape, *args[2:]), value=value
            )
        if op in _RELAID:
            return self._laid_out(self._add(op, args, kwargs), value)
        return self._call(op, args, kwargs, value, None)

    def _call(self, op: Any, args: Any, kwargs: Any, value: Any, phase: Token | None) -> Any:
        if isinstance(op, OnCopies):
            return self._on_copies(op, dict(kwargs), value)
        if phase is None or not _needs_token(op):
            return self._add(op, args, kwargs, value)
        token, results = self._tokens[phase], value if len(_returns(op, value)) > 1 else (value,)
        call = self._add(with_effects, (token, op, *args), kwargs, (_value(token), *results))
        self._tokens[phase] = self._add(operator.getitem, (call, 0))
        items = [
            None if result is None else self._add(operator.getitem, (call, n))
            for n, result in enumerate(results, start=1)
        ]
        return tuple(items) if results is value else items[0]

    def _on_copies(self, call: OnCopies, named: dict[str, Any], value: Any) -> Any:
        def exact_copy(node: Node) -> Node:
            return self._laid_out(self._add(aten.clone.default, (node,)), _value(node))

        for name in call.written:
            named[name] = map_arg(named[name], exact_copy)
        written = [x for name in call.written for x in tree_leaves(named[name]) if x is not None]
        return self._add(call.op, (), named, value[0]), written

    def _laid_out(self, node: Node, like: Tensor) -> Node:
        made = node.meta["val"]
        layouts = zip(like.shape, like.stride(), made.stride(), strict=True)
        if all(frozen(n) == 1 or frozen(a) == frozen(b) for n, a, b in layouts):
            return node
        layout = self._operands(([*like.shape], [*like.stride()]))
        settings = {"dtype": like.dtype, "device": like.device}
        empty = self._add(aten.empty_strided.default, layout, settings, like)
        return self._add(aten.copy.default, (empty, node), value=TensorType.of(like).empty())


def _returns(op: Any, value: Any) -> Sequence[Any]:
    if isinstance(op, private.OpOverload):
        return schema_of(op).returns
    return value if isinstance(value, tuple) else [value]


def _live_nodes(recorded: Graph, outputs: dict[Descriptor, Any]) -> list[Node]:
    live = {value for value in outputs.values() if isinstance(value, Node)}
    for node in reversed(recorded.nodes):
        reveals_size = any(
            isinstance(size, SYMBOLIC_TYPES) and private.free_unbacked_symbols(first_spelling(size))
            for kind in tree_leaves(node.meta["type"])
            for size in (kind.shape if isinstance(kind, TensorType) else [kind])
        )
        if node in live or reveals_size or (node.op != "placeholder" and must_run(node)):
            live.update((node, *node.all_input_nodes))
    return [node for node in recorded.nodes if node in live]


def _name_of(descriptor: Any) -> str:
    """fx makes an identifier of it, and a unique one."""
    inner = [x if isinstance(x, str) else _name_of(x) for x in vars(descriptor).values()]
    kind = [] if type(descriptor).__name__ == "Part" else [type(descriptor).__name__.lower()]
    words = "".join(c if c.isascii() and c.isalnum() else " " for c in " ".join(kind + inner))
    return "_".join(words.split())
