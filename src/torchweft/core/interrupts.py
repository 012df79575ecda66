"""Makes Ctrl-C wait for a safe moment.

Raised at just any line, it could abort the process from one of PyTorch's destructors, leave fake
tensors in the user's model, or lose track of a compiler that has just started.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` wraps it in slow enums.
import contextlib
import threading
from types import FrameType
from typing import Any


def _handler() -> Any:
    """Only the main thread is ever interrupted."""
    is_main = threading.get_ident() == threading.main_thread().ident
    return is_main and _signal.getsignal(_signal.SIGINT)


class PostponedInterrupts(contextlib.ContextDecorator):
    """Until the block ends, or calls `allow_interrupt`."""

    def _recreate_cm(self) -> PostponedInterrupts:
        return PostponedInterrupts()

    def __enter__(self) -> None:
        handler, self._is_pending = _handler(), False
        is_postponed = isinstance(getattr(handler, "__self__", None), PostponedInterrupts)
        self._handler = handler if callable(handler) and not is_postponed else None
        if self._handler:
            _signal.signal(_signal.SIGINT, self._postpone)

    def __exit__(self, *error: Any) -> None:
        if self._handler:
            _signal.signal(_signal.SIGINT, self._handler)
            self.deliver()

    def _postpone(self, number: int, frame: FrameType | None) -> None:
        self.deliver()  # A second Ctrl-C does not wait: the user's code may be stuck.
        self._is_pending = True

    def deliver(self) -> None:
        if self._is_pending and self._handler:
            self._is_pending = False
            self._handler(_signal.SIGINT, None)


def allow_interrupt() -> None:
    if isinstance(postponed := getattr(_handler(), "__self__", None), PostponedInterrupts):
        postponed.deliver()
