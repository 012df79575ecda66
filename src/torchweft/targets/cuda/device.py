"""What all the programs on one GPU share."""

from __future__ import annotations

import atexit
import functools
import threading
import warnings
import weakref
from collections.abc import Callable, Hashable

from torchweft.core.drivers import Driver
from torchweft.targets.cuda.memory import GraphMemory
from torchweft.targets.cuda.status import UnreadStatus


class Device:
    def __init__(self, name: str) -> None:
        self.lock = threading.RLock()
        self.unread: UnreadStatus | None = None
        self._name, self._home = name, list[Hashable]()
        self._memory: Callable[[], GraphMemory | None] = lambda: None

    def is_home(self, stream: Hashable | None) -> bool:
        """Whether it is the first that a program ran on. Only one stream may use shared memory."""
        if stream is not None and not self._home:
            self._home.append(stream)
        return stream in self._home

    def graph_memory(self) -> GraphMemory:
        """It is freed with the last program that holds it."""
        with self.lock:
            memory = self._memory() or GraphMemory(self._name)
            self._memory = weakref.ref(memory)
        return memory

    def raise_unread_fault(self) -> None:
        unread, self.unread = self.unread, None
        if unread and (error := unread.fault()):
            raise error

    def warn_of_unread_fault(self) -> None:
        unread, self.unread = self.unread, None
        if unread and (error := unread.fault()):
            warnings.warn(f"The last training step made no update: {error!r}", stacklevel=1)


@functools.cache
def shared_state(driver: Driver) -> Device:
    device = Device(driver.device)
    atexit.register(device.warn_of_unread_fault)
    return device
