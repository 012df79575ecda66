"""What a graph from Dynamo costs: real calls in Weft, and a call in PyTorch on made-up data."""

from __future__ import annotations

import math
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from torchweft.compat import dynamo, private
from torchweft.core.graph import TensorType
from torchweft.core.records import RECENT_RUNS, Span
from torchweft.frontend.tape import modes
from torchweft.frontend.timing import made_up, seconds_in_eager

_SECONDS_A_CALL, _SECONDS_AN_INPUT = 1e-5, 7e-7
"""About the least that Dynamo spends on a graph's frame and guards. A backend cannot time that."""


class Benchmark:
    """It holds none of the user's tensors. It calls `when_warm` once, when `runs` is full."""

    def __init__(
        self, graph: GraphModule, eager: Callable[..., Any], when_warm: Callable[[], None]
    ) -> None:
        self.runs: deque[Span] = deque(maxlen=RECENT_RUNS)
        self.is_on_host = True
        self._graph, self._eager, self._when_warm = graph, eager, when_warm
        self._arguments: list[Any] | None = None
        """Numbers, and for each tensor its type and whether it needs a gradient."""
        self._modes: modes.Modes | None = None
        self._seconds: dict[bool, tuple[float, float] | None] = {}
        self._count = 0
        inputs = graph.graph.find_nodes(op="placeholder")
        self.dynamo_seconds = _SECONDS_A_CALL + _SECONDS_AN_INPUT * len(inputs)

    def note(self, args: Sequence[Any], started: float) -> None:
        """A call that has just returned."""
        if not self.runs:
            tensors = [x for x in args if isinstance(x, Tensor)]
            self.is_on_host, self._modes = all(x.is_cpu for x in tensors), modes.current_modes()
            if self._modes and all(map(_can_be_made_up, args)):
                self._modes = *self._modes[: modes.HOOKS], None
                with private.disable_functions():
                    self._arguments = [*map(_without_data, args)]
        self.runs.append((started, time.perf_counter()))
        self._count += 1
        if self._count == RECENT_RUNS:
            self._when_warm()

    @property
    def input_bytes(self) -> int:
        kinds = (x[0] for x in self._arguments or () if isinstance(x, tuple))
        return sum(math.prod(kind.shape) * kind.dtype.itemsize for kind in kinds)

    def eager_seconds(self, has_backward: bool) -> tuple[float, float] | None:
        """Of the forward and the backward. None if running the graph could have an effect."""
        if self._arguments is None or not all(map(_is_pure, self._graph.graph.nodes)):
            return None
        if has_backward not in self._seconds:
            self._seconds[has_backward] = seconds_in_eager(
                self._made_up, self._eager, has_backward, self._modes
            )
        return self._seconds[has_backward]

    def _made_up(self) -> list[Any]:
        return [made_up(*x) if isinstance(x, tuple) else x for x in self._arguments or ()]


def _can_be_made_up(value: Any) -> bool:
    if type(value) in (Tensor, torch.nn.Parameter):
        return value.is_cpu and value.layout is torch.strided and not value.is_nested
    return type(value) in (int, float, bool)


def _without_data(value: Any) -> Any:
    return (TensorType.of(value), value.requires_grad) if isinstance(value, Tensor) else value


def _is_pure(node: Node) -> bool:
    """Whether it is PyTorch's own code, and reaches nothing but its operands."""
    if node.op != "call_function":
        return node.op in ("placeholder", "call_method", "output")
    return getattr(node.target, "__module__", None) in dynamo.PURE_MODULES or node.target is getattr
