"""What a graph from Dynamo costs: real calls in Weft, and a call in PyTorch on made-up data."""

from __future__ import annotations

import contextlib
import time
import warnings
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from torchweft.compat import dynamo, private
from torchweft.compat.pytree import tree_leaves
from torchweft.core.records import RECENT_RUNS, Span
from torchweft.frontend.tape import modes

_RUNS = 3


class _Like(NamedTuple):
    tensor: Tensor
    """On the `meta` device."""
    requires_grad: bool

    def made_up(self) -> Tensor:
        """Zero is an index into anything."""
        like = self.tensor
        memory = torch.zeros(like.untyped_storage().nbytes() // like.itemsize, dtype=like.dtype)
        if like.is_floating_point():
            memory.uniform_(0.01, 0.1)
        return memory.as_strided(like.shape, like.stride()).requires_grad_(self.requires_grad)


class Benchmark:
    """It holds none of the user's tensors."""

    def __init__(self, graph: GraphModule, eager: Callable[..., Any]) -> None:
        self.runs: deque[Span] = deque(maxlen=RECENT_RUNS)
        self.is_on_host = True
        self._graph, self._eager = graph, eager
        self._arguments: list[Any] | None = None
        self._modes: modes.Modes | None = None
        self._seconds: dict[bool, tuple[float, float] | None] = {}

    def note(self, args: Sequence[Any], started: float) -> None:
        """A call that has just returned."""
        if not self.runs:
            tensors = [x for x in args if isinstance(x, Tensor)]
            self.is_on_host, self._modes = all(x.is_cpu for x in tensors), modes.current_modes()
            if self._modes and all(map(_can_be_made_up, args)):
                self._modes = *self._modes[: modes.HOOKS], None
                with private.disable_functions():
                    self._arguments = [_like(x) if isinstance(x, Tensor) else x for x in args]
        self.runs.append((started, time.perf_counter()))

    def eager_seconds(self, has_backward: bool) -> tuple[float, float] | None:
        """Of the forward and the backward. None if running the graph could have an effect."""
        if has_backward not in self._seconds:
            self._seconds[has_backward] = None
            if self._arguments is not None and all(map(_is_pure, self._graph.graph.nodes)):
                with (
                    contextlib.suppress(RuntimeError, IndexError, ValueError, AssertionError),
                    warnings.catch_warnings(action="ignore"),
                    torch.random.fork_rng([]),
                    modes.clean_slate(),
                ):
                    runs = [self._run(has_backward) for _ in range(_RUNS)]
                    self._seconds[has_backward] = min(runs, key=sum)
        return self._seconds[has_backward]

    def _run(self, has_backward: bool) -> tuple[float, float]:
        assert self._arguments is not None and self._modes
        args = [x.made_up() if isinstance(x, _Like) else x for x in self._arguments]
        with modes.applied(self._modes):
            started = time.perf_counter()
            outputs = self._eager(*args)
            forward = time.perf_counter() - started
        ends = [x for x in tree_leaves(outputs) if isinstance(x, Tensor) and x.requires_grad]
        tangents, started = [*map(torch.ones_like, ends)], time.perf_counter()
        if has_backward:
            torch.autograd.backward(ends, tangents)
        return forward, time.perf_counter() - started


def _can_be_made_up(value: Any) -> bool:
    if type(value) in (Tensor, torch.nn.Parameter):
        return value.is_cpu and value.layout is torch.strided and not value.is_nested
    return type(value) in (int, float, bool)


def _like(tensor: Tensor) -> _Like:
    layout = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
    return _Like(layout, tensor.requires_grad)


def _is_pure(node: Node) -> bool:
    """Whether it is PyTorch's own code, and reaches nothing but its operands."""
    if node.op != "call_function":
        return node.op in ("placeholder", "call_method", "output")
    module = getattr(node.target, "__module__", None) or ""
    return module in dynamo.PURE_MODULES or node.target is getattr
