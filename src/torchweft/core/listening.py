"""Borrows Python's profiling hook, which is how Weft hears the calls that a user's code makes."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any


@contextlib.contextmanager
def listening(hear: Callable[..., None] | None) -> Iterator[None]:
    previous: Any = sys.getprofile()
    sys.setprofile(hear)
    try:
        yield
    finally:
        sys.setprofile(previous if callable(previous) else None)
        if previous is not None and not callable(previous):
            previous.enable()  # cProfile's is a native hook, which only it can put back.
