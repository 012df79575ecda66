"""The settings of Dynamo that `torchweft.compile` changes, only while Dynamo traces a frame."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any

import torch

from torchweft.compat import private

_SETTINGS = MappingProxyType({"allow_rnn": True, "skip_nnmodule_hook_guards": False})


def optimize(backend: Any, **arguments: Any) -> Callable[[Any], Any]:
    """Dynamo's decorator."""
    decorator: Any = private.optimize(backend, **arguments)
    if hasattr(decorator, "callback"):  # It has none if Dynamo is disabled.
        decorator.callback = _configured(decorator.callback)
    return decorator


def _configured(callback: Callable[..., Any]) -> Callable[..., Any]:
    """`callback` is what Dynamo calls with each frame that is new to it."""

    @functools.wraps(callback)  # Dynamo finds the backend through its attributes.
    def trace(*args: Any, **kwargs: Any) -> Any:
        before = {name: getattr(torch._dynamo.config, name) for name in _SETTINGS}
        try:
            try:
                _apply(_SETTINGS)
                return callback(*args, **kwargs)
            finally:
                _apply(before)
        except KeyboardInterrupt:  # It may have cut the `finally` short.
            _apply(before)
            raise

    return trace


def _apply(settings: Mapping[str, Any]) -> None:
    for name, value in settings.items():
        setattr(torch._dynamo.config, name, value)
