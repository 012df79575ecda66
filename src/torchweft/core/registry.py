"""The little that belongs to the whole process, because the public API says so."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

from torchweft.core.records import Compilation


@dataclass(frozen=True)
class Registry:
    compilations: list[Compilation] = field(default_factory=list)
    """For `explain()`."""
    lowerings: dict[Any, Callable[..., Any]] = field(default_factory=dict)
    """From `register_lowering`."""
    by_module: WeakKeyDictionary[Any, list[Compilation]] = field(default_factory=WeakKeyDictionary)
    """For `explain(module)`, after `module.compile(backend="weft")`."""


@functools.cache
def registry() -> Registry:
    return Registry()
