"""Two dataflow analyses: forward, where each value may be nonzero; backward, where it is needed.

Both take zero times anything to be zero. That is the one way in which skipping differs from eager.
"""

from __future__ import annotations

import functools
import operator
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg

from torchweft.core import graph as aten_graph
from torchweft.core.graph import tensor_types
from torchweft.graph.rows import attention, rules
from torchweft.graph.rows.keys import KeyMasks
from torchweft.graph.rows.masks import ALL, NONE, Mask
from torchweft.graph.rows.signatures import Access, Signature, Site
from torchweft.graph.simplify import comparable
from torchweft.lowering import factories, indexing, pointwise, reductions, views
from torchweft.lowering.builder import Declined
from torchweft.lowering.calls import operands_of
from torchweft.lowering.lower import schema_arguments
from torchweft.lowering.sizes import Sizes
from torchweft.lowering.values import element_type

aten = torch.ops.aten
_RULES = rules.RULES | attention.RULES
_CHEAP = {*factories.RULES, *pointwise.RULES, *views.RULES, operator.getitem} - {aten_graph.uniform}
_COUNTING = {*reductions.RULES, *indexing.RULES}
"""These are cheap enough on integers."""
_FILLS = (aten.full.default, aten.scalar_tensor.default)


class Analysis:
    """Masks of a value are over its elements. Masks of an operator are over its loops' steps."""

    def __init__(self, graph: Graph, sizes: Sizes) -> None:
        self.known = _known_from_inputs(graph)
        self._sizes, self._keys = sizes, KeyMasks(self.known, sizes)
        self._shared: dict[Any, Signature | None] = {}
        self.signatures: dict[Node, Signature] = {}
        self.support: dict[Node, Mask] = defaultdict(lambda: ALL)
        """Outside of this, a value is zero."""
        self.nonzero: dict[Node, Mask] = {}
        """Outside of this, an operator's steps add nothing."""
        self.need: dict[Node, Mask] = defaultdict(lambda: NONE)
        """Outside of this, a value has no effect on the outputs."""
        self.wanted: dict[Node, Mask] = defaultdict(lambda: NONE)
        """The steps that touch what is needed of an operator's results."""
        for node in graph.nodes:
            self._forward(node)
        for node in reversed(graph.nodes):
            if access := self.result_access(node):
                self.wanted[maker(node)] |= access.steps(self.need[node])
            for operand, mask in self.reads(node):
                self.need[operand] |= mask

    def active(self, node: Node) -> Mask:
        """The steps that must run. A view runs none, and only passes on what is wanted."""
        return self.wanted[node] if is_view(node) else self.wanted[node] & self.nonzero[node]

    def accesses(self, node: Node) -> Iterator[tuple[Node, Access | None]]:
        known = iter(self.signatures[node].operands if node in self.signatures else ())
        return ((operand, next(known, None)) for operand in operands_of(node))

    def result_access(self, node: Node) -> Access | None:
        """For a node that is one tensor."""
        signature, is_one = self.signatures.get(maker(node)), node.target is operator.getitem
        if signature is None or has_many_results(node):
            return None
        return signature.results[node.args[1] if is_one else 0]  # type: ignore[index]

    def reads(self, node: Node) -> Iterator[tuple[Node, Mask]]:
        if node not in self.signatures:
            yield from ((operand, ALL) for operand in node.all_input_nodes)
            return
        active = self.active(node)
        for operand, access in self.accesses(node):
            yield operand, ALL if access is None or access.limit else access.elements(active)

    def _forward(self, node: Node) -> None:
        if node.target is aten.zeros.default or (node.target in _FILLS and node.args[-1] == 0):
            self.support[node] = NONE
        if node not in self.known and (signature := self._signature(node)):
            self.signatures[node] = signature
            masks = [access.steps(self.support[x]) for x, access in self.accesses(node) if access]
            terms = (
                functools.reduce(operator.and_, (masks[n] for n in term.factors), term.mask)
                for term in signature.terms
            )
            nonzero = functools.reduce(operator.or_, terms)
            is_product = node.target in rules.PRODUCTS
            self.nonzero[node] = signature.in_whole_rows(nonzero) if is_product else nonzero
        if access := self.result_access(node):
            self.support[node] = access.elements(self.nonzero[maker(node)])

    def _signature(self, node: Node) -> Signature | None:
        def kind(x: Node) -> Any:
            return x if x in self.known and node.target not in rules.PRODUCTS else x.meta["type"]

        if node.target not in _RULES:
            return None
        arguments = comparable(map_arg((node.args, node.kwargs), kind))
        is_local = node.target not in attention.RULES  # Those look further up the graph.
        key = (node.target, arguments, *tensor_types(node)) if is_local else node
        if key not in self._shared:
            self._shared[key] = self._by_rule(node)
        return self._shared[key]

    def _by_rule(self, node: Node) -> Signature | None:
        kinds = [kind for x in (node, *node.all_input_nodes) for kind in tensor_types(x)]
        if any(0 in kind.shape or not element_type(kind) for kind in kinds):
            return None
        site = Site(node, self._sizes, self.known, self._keys)
        try:
            return _RULES[node.target](site, *schema_arguments(node.target, node.args, node.kwargs))
        except Declined:
            return None


def maker(node: Node) -> Node:
    return node.all_input_nodes[0] if node.target is operator.getitem else node


def has_many_results(node: Node) -> bool:
    return isinstance(node.meta.get("type"), tuple | list)


def is_backward(node: Node) -> bool:
    return "backward" in node.meta or "in_autograd" in node.meta


def is_view(node: Node) -> bool:
    return aten_graph.is_view(node) or node.target in rules.RESHAPES


def _known_from_inputs(graph: Graph) -> set[Node]:
    """What cheap operators make of the inputs that the step does not update, such as masks."""
    updated = {node.args[0] for node in graph.nodes if node.target is aten_graph.write_back}
    known = {x for x in aten_graph.placeholders(graph) if "backward" not in x.meta} - updated
    for node in graph.nodes:
        counts = node.target in _COUNTING and not any(
            kind.dtype.is_floating_point for x in node.all_input_nodes for kind in tensor_types(x)
        )
        is_cheap = node.target in _CHEAP or counts
        if is_cheap and not is_backward(node) and known.issuperset(node.all_input_nodes):
            known.add(node)
    return known
