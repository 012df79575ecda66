"""Makes Ctrl-C wait for a safe moment.

Raised at just any line, it could abort the process from one of PyTorch's destructors, leave fake
tensors in the user's model, or lose track of a compiler that has just started.
"""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any


class _Postponing:
    def __init__(self, handler: Callable[[int, FrameType | None], Any]) -> None:
        self._handler, self._is_pending = handler, False

    def __call__(self, number: int, frame: FrameType | None) -> None:
        self.deliver()  # A second Ctrl-C does not wait: the user's code may be stuck.
        self._is_pending = True

    def deliver(self) -> None:
        if self._is_pending:
            self._is_pending = False
            self._handler(signal.SIGINT, None)


def _handler() -> Any:
    """Only the main thread is ever interrupted."""
    return threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGINT)


@contextlib.contextmanager
def postponing_interrupts() -> Iterator[None]:
    """Until the block ends, or calls `allow_interrupt`."""
    handler = _handler()
    if not callable(handler) or isinstance(handler, _Postponing):
        yield
        return
    signal.signal(signal.SIGINT, postponing := _Postponing(handler))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        postponing.deliver()


def allow_interrupt() -> None:
    if isinstance(handler := _handler(), _Postponing):
        handler.deliver()
