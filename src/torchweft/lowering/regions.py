"""Finds the parts of a graph that are alike, such as layers and the updates of their weights.

Periods only suggest where to cut. Two parts have one form only if they match node for node, so
whatever is made of one is right for the other.
"""

from __future__ import annotations

import math
import operator
from collections import Counter
from collections.abc import Container, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Graph, Node

from torchweft.compat.private import OpOverload
from torchweft.core import graph as aten_graph
from torchweft.core.graph import Attending, TensorType, is_view, tensor_types, viewed
from torchweft.core.periods import Stretch, periodic_stretches
from torchweft.lowering import factories
from torchweft.lowering.ranges import has_valid_indices
from torchweft.lowering.sizes import Sizes
from torchweft.lowering.table import LOWERINGS
from torchweft.lowering.values import element_type

FEWEST_ALIKE = 3
_FEWEST_NODES = 6
_FEWEST_IN_A_CHAIN = 32
"""What passes from one region to the next is stored, which a shorter link would not repay."""


@dataclass(frozen=True, eq=False)
class Region:
    own: Sequence[Node]
    """A run of the graph's nodes, less those that cost nothing."""
    nodes: Sequence[Node]
    """Those, in order with the nodes that they need and that cost nothing, wherever these lie."""
    operands: Sequence[Node]
    results: Mapping[Node, bool]
    """For each that is used outside, whether it must have eager's strides."""
    streams: Sequence[int]
    """Of its random numbers."""
    form: Hashable


def find_regions(graph: Graph, returned: Sequence[Node], sizes: Sizes) -> list[Region]:
    """`returned` are the outputs that have eager's strides."""
    nodes = [node for node in graph.nodes if node.op == "call_function" and not _is_free(node)]
    written = graph.find_nodes(op="call_function", target=aten_graph.write_back)
    strided = {*map(viewed, (*returned, *(node.all_input_nodes[-1] for node in written)))}
    is_taken, forms, found = bytearray(len(nodes)), dict[Hashable, int](), []
    for stretch in periodic_stretches(map(_token, nodes), FEWEST_ALIKE):
        if stretch.period >= _FEWEST_NODES and not any(is_taken[stretch.start : stretch.stop]):
            for turn in _turns(nodes, stretch, sizes):
                is_taken[turn.start : turn.stop] = b"\1" * len(turn)
                if region := _region(nodes[turn.start : turn.stop], strided, sizes):
                    found.append(replace(region, form=forms.setdefault(region.form, len(forms))))
    counts = Counter(region.form for region in found)
    return [region for region in found if counts[region.form] >= FEWEST_ALIKE]


def outside_of(regions: Sequence[Region], graph: Graph) -> Container[Node]:
    """The nodes that are in no region, and those that cost nothing and that these need."""
    inside = {node for region in regions for node in region.nodes}
    found = {node for node in graph.nodes if node not in inside and not _is_free(node)}
    pending = [*found]
    while pending:
        new = [x for x in pending.pop().all_input_nodes if x not in found and _is_free(x)]
        found.update(new)
        pending += new
    return found


def _is_free(node: Node) -> bool:
    """A view, a wider copy, or what is made from nothing. Each region that needs it has its own."""
    is_made_up = node.target in factories.RULES and not node.all_input_nodes
    return (is_view(node) or is_made_up or _only_widens(node)) and not _is_unique(node)


def _only_widens(node: Node) -> bool:
    """As autocast does to each gradient, which would otherwise be stored for its update."""
    if node.target is not torch.ops.aten._to_copy.default:
        return False
    old, new = node.all_input_nodes[0].meta["type"], node.meta["type"]
    is_half = old.dtype in (torch.bfloat16, torch.float16)
    return is_half and new == replace(old, dtype=torch.float32)


def _is_unique(node: Node) -> bool:
    """Effects, loops, writes, other people's operators, and whatever reveals a size."""
    op = node.target
    is_aten = isinstance(op, OpOverload) and op.namespace == "aten"
    return not (is_aten or op is operator.getitem or op in LOWERINGS) or "binds" in node.meta


def _token(node: Node) -> Hashable:
    return node if _is_unique(node) else (node.target, node.meta.get("line"))


def _turns(nodes: Sequence[Node], stretch: Stretch, sizes: Sizes) -> list[range]:
    """Cut where the fewest bytes pass from one turn to the next."""
    start, _, period = stretch
    places = {node: at for at, node in enumerate(nodes[start : start + 2 * period])}
    lives = (
        (at, max((places.get(user, at) for user in _users(node)), default=at), _bytes(node, sizes))
        for at, node in enumerate(nodes[start : start + period])
    )
    skipped, passing = stretch.cheapest_cut(lives)
    return stretch.turns(skipped) if period >= _FEWEST_IN_A_CHAIN or not passing else []


def _bytes(node: Node, sizes: Sizes) -> int:
    """No cut can separate a call from the picking of its results."""
    kind = node.meta["type"]
    if not isinstance(kind, TensorType):
        return 1 << 60
    return 1 + kind.dtype.itemsize * math.prod(map(sizes.hint, kind.shape))


def _users(node: Node) -> Iterator[Node]:
    """Through any views."""
    for user in node.users:
        yield from _users(user) if _is_free(user) else [user]


def _region(own: Sequence[Node], strided: Container[Node], sizes: Sizes) -> Region | None:
    """None unless only tensors that kernels can read go in and out, all on one device."""
    inside, places, operands = set(own), dict[Node, int](), dict[Node, int]()
    streams, form = dict[int, int](), list[Hashable]()

    def described(value: Any) -> Hashable:
        kind = type(value)
        if kind is Node:
            if value not in places and _is_free(value):
                add(value)
            return (Node, places[value] if value in places else ~_number(operands, value))
        if kind is Attending and value.drop:
            return replace(value, stream=_number(streams, value.stream))
        if isinstance(value, tuple | list):
            return tuple(map(described, value))
        return repr(value) if isinstance(value, int | float | complex) else value

    def add(node: Node) -> None:
        args = node.args
        if node.target is aten_graph.uniform:
            args = _number(streams, args[0]), *args[1:]
        arguments = described(args), described([*node.kwargs.items()])
        marks = is_view(node), "repeat" in node.meta, has_valid_indices(node, sizes)
        form.append((node.target, arguments, described(node.meta["type"]), marks))
        places[node] = len(places)

    for node in own:
        add(node)
    results = {node: node in strided for node in own if not inside.issuperset(_users(node))}
    crossing = [node.meta["type"] for node in (*operands, *results)]
    if not all(isinstance(kind, TensorType) and element_type(kind) for kind in crossing):
        return None
    if len({kind.device for node in (*operands, *places) for kind in tensor_types(node)}) > 1:
        return None
    form += (*crossing, *((places[node], is_strided) for node, is_strided in results.items()))
    return Region(own, [*places], [*operands], results, [*streams], tuple(form))


def _number(numbers: dict[Any, int], item: Any) -> int:
    return numbers.setdefault(item, len(numbers))
