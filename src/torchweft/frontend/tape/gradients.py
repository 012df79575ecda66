"""A backward as one entry. That takes a graph that lies on the tape whole, and holds no Python."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from torchweft.compat import private
from torchweft.compat.attributes import TENSOR_HOOKS
from torchweft.core.graph import is_plain
from torchweft.frontend.tape.operands import Obstacle, Slots

HISTORY = "the backward goes on into a graph that was made before the last cut"
HOOKED = "a hook runs Python inside the backward"
_tensor_hooks, _accumulation_hooks = map(attrgetter, TENSOR_HOOKS)


def of_leaves(
    roots: Sequence[Tensor], tangents: Any, leaves: Sequence[Tensor], retain_graph: bool
) -> list[Tensor | None]:
    """What `backward` would add to each `grad`, laid out as it would be. It changes none."""
    alive = [leaf for leaf in leaves if leaf.requires_grad]
    before = [leaf.grad for leaf in alive]
    try:
        for leaf in alive:
            leaf.grad = None
        torch.autograd.backward(roots, tangents, retain_graph, inputs=alive or None)
        return [leaf.grad for leaf in leaves]
    finally:
        for leaf, gradient in zip(alive, before, strict=True):
            leaf.grad = gradient


def of_inputs(roots: Sequence[Tensor], tangents: Any, inputs: Any, **settings: Any) -> Any:
    return torch.autograd.grad(roots, inputs, tangents, **settings)


def is_backward(entry: Any) -> bool:
    return entry.func is of_leaves or entry.func is of_inputs


def has_hooks(leaves: Sequence[Tensor], on_nodes: bool) -> bool:
    if any(map(_tensor_hooks, leaves)) or any(map(_accumulation_hooks, leaves)):
        return True
    return on_nodes and any(
        private.node_has_hooks(get_gradient_edge(leaf).node)
        for leaf in leaves
        if is_plain(leaf) and leaf.requires_grad
    )


def nodes_behind(tensors: Sequence[Tensor]) -> Iterator[Any]:
    waiting, seen = [tensor.grad_fn for tensor in tensors], set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            yield node
            waiting += (following for following, _ in node.next_functions)


def leaves_behind(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [node.variable for node in nodes_behind(tensors) if hasattr(node, "variable")]


def require_own_graph(roots: Sequence[Tensor], slots: Slots) -> None:
    """At the first sight, when the graph is real."""
    older = set(slots.histories)
    for node in nodes_behind(roots):
        if node in older:
            raise Obstacle(HISTORY)
        if not node.next_functions and (
            id(getattr(node, "variable", None)) not in slots.by_id or private.node_has_hooks(node)
        ):
            raise Obstacle(HOOKED)


def is_freed(tensor: Tensor, freed: set[Any]) -> bool:
    """Whether a backward from it would raise. `freed` has the nodes that are known to."""
    for node in nodes_behind([tensor]):
        if node in freed or private.has_lost_saved_tensors(node):
            freed.update((node, tensor.grad_fn))
            return True
    return False
