"""The settings of a thread that change what a call computes. Each entry of a tape has its own."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from torchweft.compat import private
from torchweft.compat.attributes import forward_mode_level
from torchweft.core.devices import autocast_devices

Modes = tuple[Any, ...]
"""Gradients, inference, autocast, the default type, fused attention, and saved-tensor hooks.

It is a plain tuple because one is made for every call.
"""
GRAD, INFERENCE, AUTOCAST, DEFAULT_TYPE, FUSED_ATTENTION, HOOKS = range(6)


def current_modes() -> Modes | None:
    """None where something else must see each operator as it is called."""
    is_inference = not private.is_forward_grad_enabled()
    if (
        (is_inference and not torch.is_inference_mode_enabled())
        or private.dispatch_mode_count()
        or private.are_transforms_active()
        or forward_mode_level() >= 0
        or torch.is_anomaly_enabled()
        or private.is_jit_tracing()
    ):
        return None
    return (
        torch.is_grad_enabled(),
        is_inference,
        private.is_any_autocast_enabled() and _autocasts(),
        torch.get_default_dtype(),
        private.is_flash_attention_enabled(),
        private.saved_tensor_hooks(False),
    )


def why_not_deferred() -> str:
    """For a call that `current_modes` has nothing for."""
    if private.are_transforms_active() or forward_mode_level() >= 0:
        return "a `torch.func` transform or forward-mode differentiation runs in PyTorch"
    if private.dispatch_mode_count() or torch.is_anomaly_enabled():
        return "a dispatch mode or anomaly detection must see each operator"
    return OUTSIDE_THE_MODE


OUTSIDE_THE_MODE = (
    "an `autograd.Function`, TorchScript or an extension runs in PyTorch. "
    "Write it with PyTorch's operators"
)


def _autocasts() -> tuple[tuple[str, torch.dtype], ...]:
    devices = filter(torch.is_autocast_enabled, autocast_devices())
    return tuple((device, torch.get_autocast_dtype(device)) for device in devices)


@contextlib.contextmanager
def applied(modes: Modes) -> Iterator[None]:
    """From a `clean_slate`. Inference mode is left out: it holds for a whole tape or none of it."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.set_grad_enabled(modes[GRAD]))
        for device, dtype in modes[AUTOCAST] or ():
            stack.enter_context(torch.autocast(device, dtype, cache_enabled=False))
        if modes[DEFAULT_TYPE] != torch.get_default_dtype():
            stack.callback(torch.set_default_dtype, torch.get_default_dtype())
            torch.set_default_dtype(modes[DEFAULT_TYPE])
        if modes[FUSED_ATTENTION] != private.is_flash_attention_enabled():
            fused = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION] * modes[
                FUSED_ATTENTION
            ]
            stack.enter_context(sdpa_kernel([*fused, SDPBackend.MATH]))
        yield


@contextlib.contextmanager
def clean_slate(is_inference: bool = False) -> Iterator[None]:
    """A tape may have to run at any line, under modes that none of its calls was made in."""
    with contextlib.ExitStack() as stack:
        for context in (
            private.outside_transforms,
            private.without_jit_tracer,
            private.disable_dispatch_modes,
            private.without_function_modes,
            private.without_saved_tensor_hooks,
        ):
            stack.enter_context(context())
        stack.enter_context(
            torch.inference_mode(is_inference)
        )  # It also turns gradients on or off.
        for device in filter(torch.is_autocast_enabled, autocast_devices()):
            stack.enter_context(torch.autocast(device, enabled=False))
        yield
