"""`GradScaler` in a trace. It skips an update by branching on a tensor; a program undoes it."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

from torchweft.compat.attributes import SCALER_STATES
from torchweft.compat.pytree import tree_leaves
from torchweft.core.errors import Unsavable

_UPDATE_INSIDE = "a GradScaler's `step` and `update` must both be inside the step"


@contextlib.contextmanager
def without_branches(scaler: GradScaler) -> Iterator[None]:
    """What the scaler notes between `unscale_` and `update` is dropped afterwards."""
    attributes = vars(scaler)
    if (states := attributes[SCALER_STATES]) or "step" in attributes:
        raise Unsavable(_UPDATE_INSIDE)
    attributes.update({SCALER_STATES: copy.copy(states), "step": functools.partial(_step, scaler)})
    try:
        yield
        if attributes[SCALER_STATES]:
            raise Unsavable(_UPDATE_INSIDE)
    finally:
        attributes[SCALER_STATES] = states
        del attributes["step"]


def _step(scaler: GradScaler, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
    noted = vars(scaler)[SCALER_STATES][id(optimizer)]
    stages = type(noted["stage"])
    if noted["stage"] is stages.READY:
        scaler.unscale_(optimizer)
    (has_overflowed,) = (found != 0 for found in noted["found_inf_per_device"].values())
    weights = [p for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
    state = tree_leaves([optimizer.state.get(weight) for weight in weights])
    tensors = weights + [x for x in state if isinstance(x, Tensor)]
    with torch.no_grad():
        before = [tensor.clone() for tensor in tensors]
    result = optimizer.step(*args, **kwargs)
    with torch.no_grad():
        for tensor, old in zip(tensors, before, strict=True):
            tensor.copy_(torch.where(has_overflowed, old, tensor))
    noted["stage"] = stages.STEPPED
    return result
