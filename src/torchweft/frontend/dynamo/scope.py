"""What holds during a whole call of `torchweft.compile`'s result, between its graphs too."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch

from torchweft.compat import dynamo
from torchweft.core.devices import autocast
from torchweft.core.options import Options
from torchweft.core.records import Remark
from torchweft.frontend.backend import Backend
from torchweft.frontend.dynamo.gain import warn_if_slower
from torchweft.frontend.origins import warn_user


class ScopedBackend(Backend):
    """The backend of one `torchweft.compile`, which also hears of what never became a graph.

    Dynamo enters `backend_ctx_ctor()` round each call, if it is in the backend's own dict.
    """

    def __init__(self, options: Options, name: str) -> None:
        super().__init__(options)
        self.graph_breaks: dict[Remark, None] = {}
        self.backend_ctx_ctor = functools.partial(_Call, self)
        self.has_been_called = False
        self._name = name
        self._frames: set[Any] = set()

    def _cause(self) -> str:
        """The guards that fail for a frame new to it are those of another compiled function."""
        is_new = dynamo.frame() not in self._frames
        self._frames.add(dynamo.frame())
        return dynamo.first_call() if is_new else super()._cause()

    def _judge(self) -> None:
        warn_if_slower(self.compilations)

    def warn_if_nothing_was_compiled(self) -> None:
        graphs = [compilation.forward for compilation in self.compilations]
        if any(graph.kernels or graph.library_calls or not graph.fallbacks for graph in graphs):
            return
        reasons = [
            *(f"{remark.line}: {remark.text}" for remark in self.graph_breaks),
            *(f"it falls back for {entry}" for graph in graphs for entry in graph.fallbacks),
            "Dynamo is disabled, skipped it, or found no tensor operation in it",
        ]
        warn_user(
            f"Weft compiled nothing of {self._name}, so it runs in PyTorch: {reasons[0]}. "
            "For more, print torchweft.explain(compiled)."
        )


class _Call:
    """Dynamo is not watching while these methods run."""

    def __init__(self, backend: ScopedBackend) -> None:
        self._backend = backend

    def __enter__(self) -> None:
        self._journal = dynamo.Journal()

    def __exit__(self, *error: Any) -> None:
        backend = self._backend
        backend.graph_breaks.update((Remark(*x), None) for x in self._journal.graph_breaks())
        if not backend.has_been_called and dynamo.is_wanted() and not _is_raising():
            backend.has_been_called = True
            backend.warn_if_nothing_was_compiled()


def _is_raising() -> bool:
    """Dynamo tells `__exit__` of no error, but it calls it from a `finally`."""
    return sys.exception() is not None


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
