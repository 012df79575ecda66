"""Lets one rank repeat a step under DistributedDataParallel while the others do something else."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from torchweft.compat import private
from torchweft.compat.attributes import TENSOR_HOOKS


@contextlib.contextmanager
def without_communication() -> Iterator[None]:
    """Every DDP in the process, since a step may call one that it was not given."""
    objects = gc.get_objects() if dist.is_available() and dist.is_initialized() else []
    wrappers = [x for x in objects if issubclass(type(x), DistributedDataParallel)]
    del objects
    with contextlib.ExitStack() as stack:
        for ddp in (ddp for ddp in wrappers if "reducer" in vars(ddp)):
            stack.enter_context(_silent(ddp))
            for parameter in ddp.parameters():
                if parameter.requires_grad and type(parameter) is nn.Parameter:
                    stack.enter_context(_hidden_from_the_reducer(parameter))
        yield


class _IdleReducer:
    """Even under `no_sync` the real one broadcasts, when it puts its buckets in order."""

    def __getattr__(self, name: str) -> Callable[..., None]:
        return lambda *args: None


def _silent(ddp: Any) -> contextlib.AbstractContextManager[Any]:
    attributes = {
        "reducer": _IdleReducer(),
        "require_backward_grad_sync": False,
        "_sync_buffers": lambda: None,
        "_join_config": ddp._join_config._replace(enable=False),
        "_static_graph_delay_allreduce_enqueued": True,
    }
    return mock.patch.dict(vars(ddp), attributes)


@contextlib.contextmanager
def _hidden_from_the_reducer(parameter: Tensor) -> Iterator[None]:
    """Its hook counts every backward, so the parameter gets another accumulator for a while."""
    other = parameter.detach().requires_grad_()
    other.grad = parameter.grad
    private.swap_contents(parameter, other)
    try:
        for name in TENSOR_HOOKS:
            if hooks := getattr(parameter, name):
                setattr(parameter, name, hooks)  # This tells C++ of them.
        yield
    finally:
        private.swap_contents(parameter, other)
