"""Chooses which forward values a backward keeps, and which it computes again.

It is a minimum cut. Keeping a value costs its bytes, recomputing it costs its arithmetic, and a
value that is recomputed needs its own operands to be kept or recomputed in turn.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Collection, Sequence

import torch
from torch.fx import Graph, Node

from torchweft.core import graph as aten_graph
from torchweft.core.graph import TensorType, is_view, tensor_types
from torchweft.graph.min_cut import Network
from torchweft.graph.simplify import must_run
from torchweft.ir.machine import Machine, Machines
from torchweft.lowering import attention, factories, pointwise, views
from torchweft.lowering.sizes import Sizes
from torchweft.lowering.table import LOWERINGS
from torchweft.lowering.values import element_type

aten = torch.ops.aten

# Costs are per element, in tenths of what it costs to keep one byte.
_BYTE = 10
_CHEAP, _RANDOM, _TRANSCENDENTAL, _STORED_AGAIN = 1, 12, 30, 10
_MULTIPLY_ADD = 3
_PRESSURES = [2 ** (step / 2) for step in range(22)]
# More recomputation must bring the peak below this share of the best so far.
_WORTHWHILE = 0.97
# Inside a checkpoint, memory counts for this much more than time.
_CHECKPOINT_WEIGHT = 10_000

_GATHERS = {
    aten.embedding.default,
    aten.index.Tensor,
    aten.index_select.default,
    aten_graph.take_rows,
}
_CHEAP_NAMES = """
    add sub rsub mul div neg abs where masked_fill relu clamp clamp_min clamp_max maximum minimum eq
    ne lt le gt ge _to_copy native_dropout_backward addcmul bitwise_and bitwise_or bitwise_not
    logical_and logical_or logical_not hardtanh sign reciprocal sqrt rsqrt
"""
_CHEAP_PACKETS = {getattr(aten, name) for name in _CHEAP_NAMES.split()}
_PRODUCTS = {aten.mm, aten.addmm, aten.bmm, aten.baddbmm}


def _is_generated(node: Node) -> bool:
    devices = {kind.device for x in (node, *node.all_input_nodes) for kind in tensor_types(x)}
    has_code = node.target in LOWERINGS and all(map(element_type, tensor_types(node)))
    return has_code and len(devices) < 2  # A transfer is never worth repeating.


def _needs_memory(node: Node) -> bool:
    """Whether the node's operands are stored in any case."""
    return (
        getattr(node.target, "overloadpacket", None) in _PRODUCTS
        or node.target in attention.RULES
        or not _is_generated(node)
    )


def _is_stored(node: Node) -> bool:
    return any(_is_stored(user) if is_view(user) else _needs_memory(user) for user in node.users)


def _goes_to_library(node: Node, machine: Machine) -> bool:
    return any(
        _goes_to_library(user, machine) if is_view(user) else machine.leaves_to_library(user.target)
        for user in node.users
    )


def _arithmetic(node: Node) -> int | None:
    """None where recomputing would not fuse with what needs the value."""
    op = node.target
    if is_view(node) or op is operator.getitem:
        return 0
    if not _is_generated(node):
        return None
    if op is aten_graph.uniform:
        return _RANDOM
    if op in factories.RULES or op in views.RULES or op in _GATHERS:
        return _CHEAP
    if op not in pointwise.RULES:
        return None
    is_small_power = op is aten.pow.Tensor_Scalar and node.args[1] in (2, 3)
    return _CHEAP if is_small_power or op.overloadpacket in _CHEAP_PACKETS else _TRANSCENDENTAL  # type: ignore[union-attr]


def _heavy_arithmetic(node: Node, sizes: Sizes) -> int:
    """For what does not fuse, and is recomputed only to save memory."""
    shapes = [x.meta["type"].shape for x in node.all_input_nodes if tensor_types(x)]
    if getattr(node.target, "overloadpacket", None) in _PRODUCTS:
        return _MULTIPLY_ADD * sizes.hint(shapes[-1][-2]) // 2
    if node.target in attention.RULES:
        return _MULTIPLY_ADD * sizes.hint(shapes[1][-2])
    if node.target is aten.convolution.default:
        return _MULTIPLY_ADD * math.prod(map(sizes.hint, shapes[1][1:])) // 2
    return _TRANSCENDENTAL


class _Costs:
    """`pressure` makes memory dearer, the more so the longer before backward a value is made."""

    def __init__(
        self,
        graph: Graph,
        sizes: Sizes,
        free: Collection[Node],
        machines: Machines | None,
        pressure: float,
    ) -> None:
        self._sizes, self._free, self._machines, self._pressure = sizes, free, machines, pressure
        forward = [node for node in graph.nodes if node.op == "call_function"]
        forward = list(
            itertools.takewhile(lambda n: not {"backward", "in_autograd"} & n.meta.keys(), forward)
        )
        self._earliness = {node: 1 - n / len(forward) for n, node in enumerate(forward, start=1)}

    def bytes_of(self, node: Node) -> int:
        kind = node.meta["type"]
        is_own_tensor = (
            isinstance(kind, TensorType) and node not in self._free and not is_view(node)
        )
        return kind.dtype.itemsize * self._elements(kind) if is_own_tensor else 0

    def _elements(self, kind: TensorType) -> int:
        return math.prod(map(self._sizes.hint, kind.shape))

    def of_keeping(self, node: Node) -> int | None:
        kind = node.meta["type"]
        if node in self._free:
            return 0
        if not isinstance(kind, TensorType) or (is_view(node) and not element_type(kind)):
            return None
        is_copy = node.op == "placeholder" or is_view(node)
        size = _BYTE * kind.dtype.itemsize * self._elements(kind) + 1 + is_copy
        size = round(size * (1 + self._pressure * self._earliness.get(node, 0)))
        if _is_inside_checkpoint(node):
            return size * _CHECKPOINT_WEIGHT
        return size if not is_copy and (_arithmetic(node) is None or _is_stored(node)) else 2 * size

    def of_recomputing(self, node: Node) -> int | None:
        # What leaves a checkpoint is kept, or each would start by recomputing all before it.
        if must_run(node) or _leaves_checkpoint(node):
            return None
        each = _arithmetic(node)
        if each is None and "checkpoint" in node.meta:
            each = _CHEAP
        elif each is None and self._pressure and _is_generated(node):
            each = _heavy_arithmetic(node, self._sizes)
        if not each:
            return each
        elements = sum(map(self._elements, tensor_types(node)))
        return elements * (self._of_casting_again(node) or each + _STORED_AGAIN * _is_stored(node))

    def _of_casting_again(self, node: Node) -> int:
        """A weight that autocast narrows for a library fuses with nothing: it is a whole pass."""
        if not self._machines or node.target is not aten._to_copy.default:
            return 0
        source, kind = node.all_input_nodes[0], node.meta["type"]
        wide, narrow = source.meta["type"].dtype.itemsize, kind.dtype.itemsize
        is_weight = source.op == "placeholder" and narrow < wide
        is_alone = is_weight and _goes_to_library(node, self._machines(str(kind.device)))
        return _BYTE * (wide + narrow) * is_alone


def _leaves_checkpoint(node: Node) -> bool:
    if "checkpoint" not in node.meta or not isinstance(node.meta["type"], TensorType):
        return False
    return bool(node.all_input_nodes) and not (is_view(node) or _is_inside_checkpoint(node))


def _is_inside_checkpoint(node: Node) -> bool:
    region = node.meta.get("checkpoint")
    users = [user for user in node.users if not {"backward", "in_autograd"} & user.meta.keys()]
    return region is not None and all(
        _is_inside_checkpoint(user) if is_view(user) else user.meta.get("checkpoint") == region
        for user in users
    )


def choose_kept(
    graph: Graph,
    needed: Sequence[Node],
    free: Collection[Node],
    sizes: Sizes,
    memory_budget: float,
    machines: Machines | None = None,
) -> set[Node]:
    """The values to keep so that `needed` can be had. Those in `free` cost nothing to keep."""
    default = _Costs(graph, sizes, free, machines, 0)
    best = _cheapest_cut(needed, default)
    if memory_budget == 1:
        return best
    least = _peak(needed, best, default)
    allowed = memory_budget * least
    for pressure in _PRESSURES:
        kept = _cheapest_cut(needed, _Costs(graph, sizes, free, machines, pressure))
        if (peak := _peak(needed, kept, default)) < _WORTHWHILE * least:
            best, least = kept, peak
        if least <= allowed:
            break
    return best


def _peak(needed: Sequence[Node], kept: Collection[Node], costs: _Costs) -> int:
    """The most bytes of forward values that are alive at once. `needed` is in order of first use.

    Keeping less does not always lower it: a long chain that is recomputed is alive all together.
    """
    lives: dict[Node, tuple[int, int]] = {}
    for time, wanted in enumerate(needed):
        pending = [wanted]
        while pending:
            node = pending.pop()
            if node not in kept and (node not in lives or is_view(node)):
                pending += node.all_input_nodes
            lives[node] = 0 if node in kept else lives.get(node, (time,))[0], time
    changes = [0] * (len(needed) + 1)
    for node, (first, last) in lives.items():
        changes[first] += costs.bytes_of(node)
        changes[last + 1] -= costs.bytes_of(node)
    return max(itertools.accumulate(changes))


def _cheapest_cut(needed: Sequence[Node], costs: _Costs) -> set[Node]:
    """Each node is two vertices, and the edge between them is cut if the node is kept."""
    network, pending, seen = Network(), list(needed), set[Node]()
    for node in needed:
        network.connect((node, "had"), "backward")
    while pending:
        if (node := pending.pop()) in seen:
            continue
        seen.add(node)
        keeping = costs.of_keeping(node)
        recomputing = None if keeping == 0 else costs.of_recomputing(node)
        network.connect(node, (node, "had"), keeping)
        network.connect("forward", node, recomputing)
        for operand in node.all_input_nodes if recomputing is not None else ():
            network.connect((operand, "had"), node)
            pending.append(operand)
    behind = network.sink_side("forward", "backward")
    return {node for node in seen if node not in behind and (node, "had") in behind}
