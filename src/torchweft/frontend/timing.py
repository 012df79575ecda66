"""Times work in PyTorch on made-up data, to say what compiling it has gained."""

from __future__ import annotations

import contextlib
import time
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchweft.compat.pytree import tree_leaves
from torchweft.core.graph import TensorType
from torchweft.frontend.tape import modes

NOTICEABLY_SLOWER = 1.1
_RUNS = 3


def made_up(kind: TensorType, requires_grad: bool) -> Tensor:
    """Zero is an index into anything."""
    tensor = kind.empty()
    memory = tensor.new_empty(0).set_(tensor.untyped_storage())  # The elements may overlap.
    memory.uniform_(0.01, 0.1) if memory.is_floating_point() else memory.zero_()
    return tensor.requires_grad_(requires_grad)


def seconds_in_eager(
    make_inputs: Callable[[], Any],
    forward: Callable[..., Any],
    has_backward: bool,
    settings: modes.Modes | None = None,
) -> tuple[float, float] | None:
    """Of the forward and the backward, in the fastest of a few runs. None if the data fails."""

    def run() -> tuple[float, float]:
        inputs = make_inputs()
        with modes.applied(settings) if settings else contextlib.nullcontext():
            started = time.perf_counter()
            outputs = forward(*inputs)
            seconds = time.perf_counter() - started
        ends = [x for x in tree_leaves(outputs) if isinstance(x, Tensor) and x.requires_grad]
        tangents, started = [*map(torch.ones_like, ends)], time.perf_counter()
        if has_backward:
            torch.autograd.backward(ends, tangents)
        return seconds, time.perf_counter() - started

    with (
        contextlib.suppress(RuntimeError, IndexError, ValueError, AssertionError),
        warnings.catch_warnings(action="ignore"),
        modes.clean_slate(),
        torch.random.fork_rng([]),
    ):
        return min((run() for _ in range(_RUNS)), key=sum)
    return None
