"""The private parts of `DistributedDataParallel` and of autograd that its stand-in leans on."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

keeping_versions = torch.autograd._unsafe_preserve_version_counter
after_backward = torch.autograd.Variable._execution_engine.queue_callback
PREPARES_REDUCER = DistributedDataParallel._pre_forward.__code__


@contextlib.contextmanager
def without_communication(
    ddp: DistributedDataParallel, before: Callable[..., Any], after: Callable[[Any], Any]
) -> Iterator[None]:
    """DDP's forward, or a subclass's, gives its arguments to `before` and its result to `after`."""
    parts = {"_pre_forward": before, "_run_ddp_forward": ddp.module, "_post_forward": after}
    with contextlib.ExitStack() as stack:
        for name, part in parts.items():
            vars(ddp)[name] = part
            stack.callback(vars(ddp).pop, name)
        yield


def reset_reducer(ddp: DistributedDataParallel) -> None:
    """It stops waiting for a backward, and will agree on new buckets if it is used again."""
    if hasattr(ddp, "reducer"):
        ddp.reducer._reset_state()


def communication_hooks(ddp: DistributedDataParallel) -> list[tuple[Any, Any]]:
    """Each with its state."""
    return ddp._comm_hooks


def special_feature(ddp: DistributedDataParallel) -> str | None:
    """One that is in use, and that only DDP's own reducer offers."""
    features = {
        "delay_all_reduce_named_params": ddp._delay_all_reduce_params,
        "mixed_precision": ddp.mixed_precision,
        "join": ddp._join_config.enable,
        "buffer hook": hasattr(ddp, "buffer_hook"),
        "Python reducer": ddp._use_python_reducer,
        "optimizers in backward": any(
            hasattr(parameter, "_in_backward_optimizers") for parameter in ddp.parameters()
        ),
    }
    return next((name for name, is_used in features.items() if is_used), None)
