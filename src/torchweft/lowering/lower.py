"""From an ATen graph to a tensor program. A node with no rule becomes a call to PyTorch.

Lowering changes nothing that it is given: what it assumes about sizes is part of its result.
"""

from __future__ import annotations

import operator
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg

from torchweft.compat.attributes import schema_of
from torchweft.compat.private import OpOverload
from torchweft.compat.pytree import tree_flatten, tree_map_only, tree_unflatten
from torchweft.core import graph as aten_graph
from torchweft.core.devices import HOST, has_target
from torchweft.core.errors import Untraceable
from torchweft.core.graph import Body, TensorType, add_node, tensor_types
from torchweft.core.symbolic import SEED
from torchweft.ir import index as ix
from torchweft.ir import stages
from torchweft.ir.expr import UndefinedOperation
from torchweft.ir.index import Shape
from torchweft.ir.machine import Machines
from torchweft.ir.stages import (
    Call,
    InMemory,
    Loop,
    Materialised,
    Origin,
    Passed,
    Stage,
    TensorProgram,
)
from torchweft.lowering.builder import (
    BetterInPyTorch,
    Builder,
    Declined,
    Expected,
    require,
    schema_arguments,
)
from torchweft.lowering.calls import is_traced_wrongly, operands_of, workspaces_of
from torchweft.lowering.regions import Region, find_regions, outside_of
from torchweft.lowering.sizes import Sizes
from torchweft.lowering.table import LIBRARY_CALLS, LOWERINGS
from torchweft.lowering.transfers import moved
from torchweft.lowering.values import Value, element_type
from torchweft.lowering.views import zeros

aten = torch.ops.aten

# Rules that are right when an operand has no elements. Others leave that case to PyTorch.
_TAKE_EMPTY_OPERANDS = (aten.cat.default, aten.native_batch_norm_backward.default)


def lower(
    graph: Graph, sizes: Sizes, saved: int, input_strides: Mapping[int, Shape], machines: Machines
) -> TensorProgram:
    """`input_strides` overrides eager's for the inputs whose layout a forward chose."""
    outputs = aten_graph.outputs(graph)
    regions = find_regions(graph, outputs[: len(outputs) - saved], sizes)
    return _lower(graph, Builder(sizes, machines), saved, input_strides, regions)


def _lower(
    graph: Graph, b: Builder, saved: int, strides: Mapping[int, Shape], regions: Sequence[Region]
) -> TensorProgram:
    lowering = _Lowering(b)
    inputs = tuple(
        lowering.placeholder(node, strides.get(n))
        for n, node in enumerate(aten_graph.placeholders(graph))
    )
    starting, outside = {region.own[0]: region for region in regions}, outside_of(regions, graph)
    for node in graph.nodes:
        if node in starting:
            lowering.region(starting[node])
        elif node.op == "call_function" and node in outside:
            lowering.node(node)
    results = aten_graph.outputs(graph)
    returned = len(results) - saved
    outputs = tuple(
        lowering.materialised(node, keeps_strides=n < returned) for n, node in enumerate(results)
    )
    return TensorProgram(inputs, (*b.steps,), outputs, saved, lowering.values(), (*b.conditions,))


def _scalars(op: Any, arguments: list[Any]) -> list[float]:
    """The known numbers that the schema calls `Scalar`."""
    declared = schema_of(op).arguments if isinstance(op, OpOverload) else ()
    return [
        given
        for given, argument in zip(arguments, declared, strict=False)
        if isinstance(given, int | float) and "number" in str(argument.type)
    ]


def _reason(node: Node) -> str:
    """Why the node runs in PyTorch."""
    for kind in (k for x in (node, *node.all_input_nodes) for k in tensor_types(x)):
        if not has_target(kind.device):
            return f"no target for {kind.device.type}"
        if element_type(kind) is None:
            return f"no code for {kind.dtype}"
    if node.target is aten_graph.ordered:
        return "an ordered effect"
    if "binds" in node.meta:
        return "its result's size or value depends on data"
    return "no lowering for these arguments" if node.target in LOWERINGS else "no lowering"


def _without_identity(value: Value) -> Value:
    return replace(value, stage=None) if isinstance(value.stage, InMemory) else value


def _with_carries_written_back(body: Body, carries: int) -> Graph:
    """The body of a scan as a function that overwrites its carries, and returns dense slices."""
    graph = aten_graph.copy_graph(body.graph)
    output = graph.output_node()
    with graph.inserting_before(output):
        dense = [
            add_node(graph, aten.clone.default, x, like=x, type=x.meta["type"].contiguous())
            for x in aten_graph.outputs(graph)
        ]
        for carry, value in zip(aten_graph.placeholders(graph), dense[:carries], strict=False):
            add_node(graph, aten_graph.write_back, carry, value, like=value)
    output.args = (dense[carries:],)
    return graph


class _Lowering:
    def __init__(self, builder: Builder) -> None:
        self.builder = builder
        self._lowered: dict[Node, Any] = {}
        self._moved: dict[tuple[Node, str], Value] = {}
        self._bodies: dict[Hashable, tuple[Region, TensorProgram]] = {}
        self._stored: dict[Node, Stage] = {}

    def placeholder(self, node: Node, strides: Shape | None) -> InMemory:
        self._enter(node)
        stage = self._in_memory(node.meta["type"], node.name, strides)
        self._lowered[node] = self._readable(stage)
        return stage

    def node(self, node: Node) -> None:
        self._enter(node)
        if node.target is operator.getitem:
            self._lowered[node] = self._lowered[node.args[0]][node.args[1]]  # type: ignore[index]
        elif node.target is aten_graph.new_token:
            self._lowered[node] = None
        elif node.target is aten_graph.scan:
            self._lowered[node] = self._loop(node)
        else:
            try:
                self._lowered[node] = self._generated(node)
            except (Declined, UndefinedOperation) as reason:
                self._lowered[node] = self._called(node, reason)

    def region(self, region: Region) -> None:
        """Only the first region of each form is lowered."""
        if region.form not in self._bodies:
            self._bodies[region.form] = region, _Lowering(self.builder.nested())._body(region)
        b, (first, body) = self.builder, self._bodies[region.form]
        operands = tuple(map(self._in_any_layout, region.operands))
        results = tuple(map(self._result, region.results, body.outputs))
        nodes = zip((*first.operands, *first.nodes), (*region.operands, *region.nodes), strict=True)
        streams = zip(first.streams, region.streams, strict=True)
        keys = {SEED + theirs: SEED + ours for theirs, ours in streams}
        self._enter(region.own[0])
        b.steps.append(
            stages.Region(b.name(), b.origin, body, operands, results, dict(nodes), keys)
        )

    def _body(self, region: Region) -> TensorProgram:
        inputs = tuple(map(self._passed, region.operands))
        for node in region.nodes:
            self.node(node)
        outputs = tuple(
            self.materialised(node, keeps_strides, may_alias=True)
            for node, keeps_strides in region.results.items()
        )
        values = {node: x for node, x in self.values().items() if node not in region.operands}
        return TensorProgram(inputs, (*self.builder.steps,), outputs, 0, values)

    def _result(self, node: Node, inside: Stage) -> Stage:
        """A tensor that PyTorch has made stays one, which an output need not copy."""
        return self.placeholder(node, None) if isinstance(inside, InMemory) else self._passed(node)

    def _passed(self, node: Node) -> Passed:
        self._enter(node)
        b, kind = self.builder, self._expected(node.meta["type"])
        stage = self._stored[node] = Passed(
            b.name(), b.origin, kind.shape, kind.dtype, device=b.device
        )
        self._lowered[node] = Value.of(stage)
        return stage

    def _in_any_layout(self, node: Node) -> Stage:
        if node not in self._stored:
            self._stored[node] = self.materialised(node, keeps_strides=False, may_alias=True)
        return self._stored[node]

    def values(self) -> dict[Node, Value]:
        return {
            node: value
            for node, value in self._lowered.items()
            if isinstance(value, Value)
            and node.op == "call_function"
            and not aten_graph.is_view(node)
        }

    def materialised(
        self, node: Node, keeps_strides: bool = True, **fields: Any
    ) -> InMemory | Materialised:
        value, b = self._lowered[node], self.builder
        if isinstance(value, InMemory):
            return value
        strides = b.sizes.shape(node.meta["type"].strides)
        is_in_place = isinstance(value.stage, InMemory) and value.stage.strides == strides
        if is_in_place and "into" not in fields:
            return value.stage
        self._enter(node)
        body = value.at(*ix.axes(value.shape))
        layout = strides if keeps_strides else None
        return b.add(Materialised, value.shape, value.dtype, body, layout, **fields)

    def _enter(self, node: Node) -> None:
        self.builder.device = next((str(kind.device) for kind in tensor_types(node)), HOST)
        self.builder.origin = Origin(
            aten_graph.operator_name(node), node.meta.get("line", "?"), node
        )

    def _in_memory(self, kind: Any, name: str, strides: Shape | None = None) -> InMemory:
        b = self.builder
        if not isinstance(kind, TensorType):
            return InMemory(name, b.origin, (), None, ())
        layout = b.sizes.shape(kind.strides) if strides is None else strides
        shape, device = b.sizes.shape(kind.shape), str(kind.device)
        return InMemory(name, b.origin, shape, element_type(kind), layout, device=device)

    def _readable(self, stage: InMemory) -> InMemory | Value:
        return stage if stage.dtype is None else Value.of(stage)

    def _expected(self, kind: TensorType) -> Expected:
        dtype, sizes = element_type(kind), self.builder.sizes
        if dtype is None:
            raise Declined
        return Expected(sizes.shape(kind.shape), sizes.shape(kind.strides), dtype)

    def _generated(self, node: Node) -> Any:
        b, rule = self.builder, LOWERINGS.get(node.target)
        operands = [self._lowered[operand] for operand in node.all_input_nodes]
        if node.target is aten_graph.list_rows:
            raise BetterInPyTorch
        if "binds" in node.meta or not all(isinstance(x, Value) for x in operands):
            raise Declined
        if node.target is aten_graph.write_back:
            value, target = node.all_input_nodes[-1], operands[0].stage
            return self.materialised(value, may_alias=True, into=target)
        if rule is None or self._is_for_library(node):
            raise Declined
        b.is_repeat = "repeat" in node.meta
        b.results = [self._expected(kind) for kind in tensor_types(node)]
        if all(0 in result.shape for result in b.results):
            return tree_map_only(TensorType, lambda k: zeros(self._expected(k)), node.meta["type"])
        if node.target not in _TAKE_EMPTY_OPERANDS and any(0 in x.shape for x in operands):
            raise Declined
        if operands:
            b.first = self._expected(node.all_input_nodes[0].meta["type"])
        args, kwargs = map_arg((node.args, node.kwargs), self._operand)
        arguments = schema_arguments(node.target, args, kwargs)
        # With a scalar that overflows, some operators raise, some wrap and some saturate.
        require(all(map(b.out.dtype.holds, _scalars(node.target, arguments))))
        result = rule(b, *arguments)
        # A rule may hand back its operand, but the result is never that very tensor.
        return tree_map_only(Value, _without_identity, result)

    def _loop(self, node: Node) -> list[Value]:
        """The trace has made sure that its body has code, and a pass has removed its sums."""
        args: Any = map_arg(node.args, self._operand)
        b, (body, trips, *operands), count = self.builder, args, len(args[2])
        program = _lower(_with_carries_written_back(body, count), b.nested(), 0, {}, ())
        assert not any(isinstance(step, Call) for step in program.steps), "a loop calls PyTorch"
        results = [self._in_memory(kind, b.name()) for kind in node.meta["type"]]
        reads = (tuple(x.at(*ix.axes(x.shape)) for x in group) for group in operands)
        carries, stacks = tuple(results[:count]), tuple(results[count:])
        b.add(Loop, [b.sizes.size(trips)], None, program, body.is_reversed, *reads, carries, stacks)
        return [*map(Value.of, results)]

    def _operand(self, node: Node) -> Any:
        """On the device of the operator at hand."""
        b, kind = self.builder, node.meta["type"]
        if str(kind.device) == b.device:
            return self._lowered[node]
        if (node, b.device) not in self._moved:
            strides = b.sizes.shape(kind.strides)
            self._moved[node, b.device] = moved(b, self._lowered[node], strides, str(kind.device))
        return self._moved[node, b.device]

    def _is_for_library(self, node: Node) -> bool:
        op = aten_graph.operator_of(node)
        return op in LIBRARY_CALLS or self.builder.machine.leaves_to_library(op)

    def _called(self, node: Node, refusal: Exception) -> Any:
        b, op = self.builder, aten_graph.operator_of(node)
        if is_traced_wrongly(node):
            raise Untraceable(f"PyTorch cannot tell the shapes that {op} returns")
        # Only ATen is known neither to keep an operand nor, outside its views, to return one.
        is_aten = isinstance(op, OpOverload) and op.namespace == "aten"
        may_alias = is_aten and not aten_graph.is_view(node)
        operands = tuple(self.materialised(x, may_alias=may_alias) for x in operands_of(node))
        self._enter(node)
        results = tree_map_only(
            TensorType, lambda k: self._in_memory(k, b.name()), node.meta["type"]
        )
        leaves, structure = tree_flatten(results)
        first = int(node.target is aten_graph.ordered)  # Its token comes before its results.
        for n, leaf in enumerate(leaves):
            if n - first in workspaces_of(op) and isinstance(leaf, InMemory):
                leaves[n] = replace(leaf, dtype=None)
        b.steps.append(
            Call(
                b.origin,
                operands,
                results=tuple(leaf for leaf in leaves if isinstance(leaf, InMemory)),
                binds=node.meta.get("binds", frozenset()),
                is_library=isinstance(refusal, BetterInPyTorch) or self._is_for_library(node),
                reason=_reason(node),
            )
        )
        return tree_map_only(InMemory, self._readable, tree_unflatten(leaves, structure))
