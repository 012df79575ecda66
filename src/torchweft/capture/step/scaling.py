"""`GradScaler` in a trace. It skips an update by branching on a tensor; a graph undoes it."""

from __future__ import annotations

import contextlib
import threading
from collections import defaultdict
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.amp.grad_scaler import OptState
from torch.utils._pytree import tree_leaves

from torchweft.core.errors import Untraceable

_STATES = "_per_optimizer_states"
_UPDATE_INSIDE = "a GradScaler's `step` and `update` must both be inside the step, or both outside"


@contextlib.contextmanager
def tracing_scalers() -> Iterator[None]:
    """What a scaler notes between `unscale_` and `update` is kept apart from the real one's."""
    thread, plain_step = threading.get_ident(), GradScaler.step
    noted: dict[int, Any] = {}

    def states(scaler: GradScaler) -> Any:
        real = vars(scaler)[_STATES]
        if threading.get_ident() != thread:
            return real
        if real:
            raise Untraceable(_UPDATE_INSIDE)
        return noted.setdefault(id(scaler), defaultdict(real.default_factory))

    def set_states(scaler: GradScaler, value: Any) -> None:
        if threading.get_ident() == thread and _STATES in vars(scaler):
            noted[id(scaler)] = value
        else:
            vars(scaler)[_STATES] = value

    def step(scaler: GradScaler, *args: Any, **kwargs: Any) -> Any:
        is_traced = threading.get_ident() == thread and scaler.is_enabled()
        return (_step if is_traced else plain_step)(scaler, *args, **kwargs)

    replacements: Any = {"step": step, _STATES: property(states, set_states)}
    with mock.patch.multiple(GradScaler, create=True, **replacements):
        yield
    if any(noted.values()):
        raise Untraceable(_UPDATE_INSIDE)


def _step(scaler: GradScaler, optimizer: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> None:
    noted = getattr(scaler, _STATES)[id(optimizer)]
    if args or kwargs or noted["stage"] is OptState.STEPPED:
        raise Untraceable("call GradScaler.step once for each optimizer, with no more arguments")
    if noted["stage"] is OptState.READY:
        scaler.unscale_(optimizer)
    first, *others = noted["found_inf_per_device"].values()
    has_overflowed = sum((other.to(first.device) for other in others), first) != 0
    weights = [p for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
    state = tree_leaves([optimizer.state.get(weight) for weight in weights])
    tensors = weights + [x for x in state if isinstance(x, Tensor)]
    with torch.no_grad():
        before = [tensor.clone() for tensor in tensors]
    optimizer.step()
    with torch.no_grad():
        skips = {device: has_overflowed.to(device) for device in {x.device for x in tensors}}
        for tensor, old in zip(tensors, before, strict=True):
            tensor.copy_(torch.where(skips[tensor.device], old, tensor))
    noted["stage"] = OptState.STEPPED
