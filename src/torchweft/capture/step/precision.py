"""`precision=` for a step: autocast round the calls of its modules, and not round the rest."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from torchweft.core.devices import autocast


@contextlib.contextmanager
def autocasting(owners: Sequence[Any], dtype: torch.dtype | None) -> Iterator[None]:
    """Only the outermost call turns it on, so that a module may turn it off for its children."""
    roots = [owner for owner in owners if dtype and isinstance(owner, torch.nn.Module)]
    modules = {id(module): module for root in roots for module in root.modules()}.values()
    is_inside = False

    def cast(forward: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(forward)
        def call(*args: Any, **kwargs: Any) -> Any:
            nonlocal is_inside
            if is_inside:
                return forward(*args, **kwargs)
            is_inside = True
            try:
                with autocast(dtype):
                    return forward(*args, **kwargs)
            finally:
                is_inside = False

        return call

    # Hooks would not do: under a compiler, none runs after a forward that raised.
    own_forwards = [vars(module).get("forward") for module in modules]
    for module in modules:
        vars(module)["forward"] = cast(module.forward)
    try:
        yield
    finally:
        for module, own in zip(modules, own_forwards, strict=True):
            if own is None:
                del vars(module)["forward"]
            else:
                vars(module)["forward"] = own
