"""Operators with an ordered effect: they write to the log of the enclosing `logged` block."""

import contextlib
import contextvars

import torch
from torch import Tensor

_LOG = contextvars.ContextVar("log")


@contextlib.contextmanager
def logged():
    log = []
    token = _LOG.set(log)
    try:
        yield log
    finally:
        _LOG.reset(token)


@torch.library.custom_op("programs::record", mutates_args=())
def record(x: Tensor, label: str) -> None:
    _LOG.get().append((label, x.detach().clone()))


@torch.library.custom_op("programs::watch", mutates_args=())
def watch(x: Tensor, label: str) -> Tensor:
    """A copy of `x`. It is logged, and so is its gradient."""
    _LOG.get().append((label, x.detach().clone()))
    return x.clone(memory_format=torch.contiguous_format)


def _remember_label(ctx, inputs, output):
    ctx.label = inputs[1]


def _record_gradient(ctx, gradient):
    record(gradient, f"gradient of {ctx.label}")
    return gradient, None


record.register_fake(lambda x, label: None)
watch.register_fake(lambda x, label: x.new_empty(x.shape))
watch.register_autograd(_record_gradient, setup_context=_remember_label)
record.register_effect(torch.library.EffectType.ORDERED)
watch.register_effect(torch.library.EffectType.ORDERED)
