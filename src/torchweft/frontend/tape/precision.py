"""`precision=` for a step: autocast round the calls of its modules, and not round the rest."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from torchweft.core.devices import HOST, autocast


def _is_on(dtype: torch.dtype) -> bool:
    return torch.is_autocast_enabled(HOST) and torch.get_autocast_dtype(HOST) is dtype


@contextlib.contextmanager
def autocasting(dtype: torch.dtype, is_cast: Callable[[nn.Module], bool]) -> Iterator[None]:
    """Only the outermost call turns it on, so that a module may turn it off for its children."""
    thread, calls = threading.get_ident(), list[nn.Module]()

    def before(module: nn.Module, _: Any) -> None:
        if threading.get_ident() == thread and (calls or is_cast(module)):
            if not (calls or _is_on(dtype)):
                cast.enter_context(autocast(dtype))
            calls.append(module)

    def after(module: nn.Module, *_: Any) -> None:
        if threading.get_ident() == thread and calls and calls[-1] is module:
            calls.pop()
            if not calls:
                cast.close()

    with (
        contextlib.ExitStack() as cast,
        register_module_forward_pre_hook(before),
        register_module_forward_hook(after, always_call=True),
    ):
        yield
