"""What holds during a whole call of `torchweft.compile`'s result, between its graphs too."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from torchweft.capture.backend import Backend
from torchweft.core import private
from torchweft.core.devices import autocast


class _AllowingRecurrentLayers:
    def __enter__(self) -> None:
        self._restore = private.allow_rnn()

    def __exit__(self, *error: Any) -> None:
        self._restore()


class RecurrentBackend(Backend):
    """Dynamo enters `backend_ctx_ctor()` round each call, if it is in the backend's own dict."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.backend_ctx_ctor = _AllowingRecurrentLayers


def under_autocast(compiled: Any, dtype: torch.dtype) -> Any:
    """It must be outside Dynamo's wrapper, which leaves the autocast mode as it first saw it."""
    if isinstance(compiled, torch.nn.Module):
        vars(compiled)["forward"] = _autocasting(compiled.forward, dtype)
        return compiled
    return _autocasting(compiled, dtype)


def _autocasting(function: Callable[..., Any], dtype: torch.dtype) -> Callable[..., Any]:
    @functools.wraps(function, updated=())  # Dynamo would unwrap a function with its attributes.
    def call(*args: Any, **kwargs: Any) -> Any:
        with autocast(dtype):
            return function(*args, **kwargs)

    return call
