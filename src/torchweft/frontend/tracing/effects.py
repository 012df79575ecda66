"""The chain of effects in a trace, whose results a second trace of the function reuses."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor
from torch.fx import Node

from torchweft.compat.pytree import tree_leaves
from torchweft.core import graph
from torchweft.core.graph import TensorType


def tensor_nodes(emit: Callable[..., Node], node: Node) -> list[Node]:
    """A node for each tensor in the result of `node`."""
    kind = node.meta["type"]
    if not isinstance(kind, tuple):
        return [node] if isinstance(kind, TensorType) else []
    items = [n for n, item in enumerate(kind) if _tensor_count(item)]
    return [
        x for n in items for x in tensor_nodes(emit, emit(operator.getitem, (node, n), kind[n]))
    ]


def _tensor_count(kind: Any) -> int:
    return sum(isinstance(leaf, TensorType) for leaf in tree_leaves(kind))


class Effects:
    """`emit` adds a node to the graph, and `copy_of(tensor)` one for a copy of the tensor."""

    def __init__(self, emit: Callable[..., Node], copy_of: Callable[[Tensor], Node]) -> None:
        self.results: list[Node] = []
        """Each tensor that an effect has returned."""
        self._emit, self._copy_of = emit, copy_of
        self._token: Node | None = None
        self._reused: list[Iterator[Tensor]] = []

    def start_new_chain(self) -> None:
        self._token = None

    @contextlib.contextmanager
    def reusing(self, results: Sequence[Tensor]) -> Iterator[None]:
        """Inside, effects do not run again: they give the `results` that they gave before."""
        self._reused.append(iter(results))
        yield
        self._reused.pop()

    def call(self, op: Any, args: Any, kwargs: Any, kind: Any) -> list[Node]:
        """A node for each tensor in the result."""
        if self._reused:
            return [self._copy_of(next(self._reused[-1])) for _ in range(_tensor_count(kind))]
        token = self._token or self._emit(graph.new_token, (), None)
        call = self._emit(graph.ordered, (token, op, *args), (None, kind), kwargs)
        self._token = self._emit(operator.getitem, (call, 0), None)
        nodes = tensor_nodes(self._emit, call)
        self.results += nodes
        return nodes
