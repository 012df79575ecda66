"""Cuts the joint graph of one trip into the bodies of a forward scan and of its reverse."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch.fx import Graph, Node

from torchweft.core import graph as aten_graph
from torchweft.core.graph import Body, add_node, placeholders, subgraph
from torchweft.graph.absent import without_absent_tangents
from torchweft.graph.recompute import choose_kept
from torchweft.lowering.sizes import Sizes

_SELECTS = (torch.ops.aten.where.self, torch.ops.aten.masked_fill.Scalar)


class Reverse(NamedTuple):
    """A scan that carries the gradients of some carries, and returns those of some operands.

    Its sequences are some tangents, the saved stacks, and then the forward's own. It has the
    forward's invariants.
    """

    body: Body
    carried: list[int]
    tangents: list[int]
    """The places among the forward's results of the stacks whose tangents it takes."""
    gradients: list[int | None]
    """For each of its results, the place of the forward's operand whose gradient that is."""


@dataclass(frozen=True)
class JointBody:
    """`graph` takes the operands and then tangents. It returns results, then their gradients.

    There is a tangent for each result that is `differentiable`, and a gradient or None for each
    operand.
    """

    graph: Graph
    carries: int
    sequences: int
    stacks: int
    differentiable: Sequence[int]
    is_reversed: bool
    saved: Sequence[Node] = ()
    """What the forward stacks for the reverse, after its own results."""

    @property
    def _operands(self) -> list[Node]:
        return [node for node in placeholders(self.graph) if "backward" not in node.meta]

    def _split(self) -> tuple[list[Node], list[Node | None]]:
        outputs, count = aten_graph.outputs(self.graph), self.carries + self.stacks
        return outputs[:count], outputs[count:]

    def worth_saving(self, sizes: Sizes) -> list[Node]:
        """The reverse computes again what is cheap, and what is the same on every trip."""
        results, gradients = self._split()
        live = aten_graph.needed_for(filter(None, gradients))
        later = [node for node in sorted(live) if "backward" in node.meta]
        read = dict.fromkeys([*(x for node in later for x in node.all_input_nodes), *gradients])
        needed = [node for node in read if node and "backward" not in node.meta]
        at_hand = set(self._operands[self.carries + self.sequences :])
        for node in self.graph.nodes:
            if node.op == "call_function" and at_hand.issuperset(node.all_input_nodes):
                at_hand.add(node)
        kept = choose_kept(self.graph, needed, at_hand.union(results[self.carries :]), sizes, 1)
        return sorted(kept - at_hand.union(self._operands[self.carries :]))

    def forward(self) -> Body:
        results = [*self._split()[0], *self.saved]
        return Body(
            subgraph(self._operands, results), len(results) - self.carries, self.is_reversed
        )

    def is_safe_with_zeros(self, present: Sequence[int]) -> bool:
        """Whether zeros can stand in for the absent tangents of the last carries.

        They cannot if they alone would multiply a forward value, as that may be infinite.
        """
        bits, later = self._bits(present), self._bits(self._closure(present))
        live = aten_graph.needed_for(filter(None, self._split()[1]))
        only_later = (
            x for x in live if (own := x.meta.get("backward", 0)) & later and not own & bits
        )
        operands = (
            x for node in only_later if node.target not in _SELECTS for x in node.all_input_nodes
        )
        return all("backward" in x.meta for x in operands)

    def _bits(self, present: Sequence[int]) -> int:
        return sum(1 << self.differentiable.index(n) for n in present)

    def _closure(self, present: Sequence[int]) -> list[int]:
        """With the carries that get a gradient on some trip."""
        more = [n for n in self._backward(present)[1] if n < self.carries and n not in present]
        return self._closure([*present, *more]) if more else sorted(present)

    def reverse(self, present: Sequence[int], is_one_trip: bool = False) -> Reverse:
        """For when only the results at these places get a gradient."""
        given, present = sorted(present), self._closure(present)
        graph, gradients = self._backward(given if is_one_trip else present)
        inputs, carried = placeholders(graph), [n for n in present if n < self.carries]
        with graph.inserting_before(graph.output_node()):
            for at, n in enumerate(carried if is_one_trip else ()):
                if n not in given:
                    inputs.insert(at, _unread_like(self._operands[n], graph))
            passed = [
                gradients.get(n) or _zeros_like(x) for n, x in zip(carried, inputs, strict=False)
            ]
        others = {n: gradient for n, gradient in gradients.items() if n >= self.carries}
        stacked = sum(n < self.carries + self.sequences for n in others)
        body = Body(subgraph(inputs, [*passed, *others.values()]), stacked, not self.is_reversed)
        owners = [n if n in gradients else None for n in carried] + [*others]
        return Reverse(body, carried, present[len(carried) :], owners)

    def _backward(self, present: Sequence[int]) -> tuple[Graph, Mapping[int, Node]]:
        """It takes the present tangents, what is saved, and the operands but the carries."""
        tangents = [node for node in placeholders(self.graph) if "backward" in node.meta]
        inputs = [*tangents, *self.saved, *self._operands[self.carries :]]
        graph = without_absent_tangents(subgraph(inputs, self._split()[1]), self._bits(present))
        return graph, {n: x for n, x in enumerate(aten_graph.outputs(graph)) if x}


def _unread_like(node: Node, graph: Graph) -> Node:
    unread = graph.placeholder("absent")
    unread.meta = {"type": node.meta["type"]}
    return unread


def _zeros_like(node: Node) -> Node:
    kind = node.meta["type"]
    zeros = add_node(node.graph, torch.ops.aten.full.default, kind.shape, 0, like=node)
    zeros.kwargs = {"dtype": kind.dtype, "device": kind.device}
    return zeros
