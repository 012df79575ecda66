"""The arguments and results of a step, as leaves and a structure that compares by value."""

from __future__ import annotations

import dataclasses
import functools
from collections import UserDict
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

Structure = tuple[type, tuple[Any, ...], tuple[Any, ...]] | None
"""The type, the keys and the structure of each child. A leaf has None."""


def children_of(value: Any) -> tuple[tuple[Any, ...], list[Any]] | None:
    if isinstance(value, tuple | list):
        return (), list(value)
    if isinstance(value, dict | UserDict):
        return tuple(value.keys()), list(value.values())
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = tuple(field.name for field in dataclasses.fields(value))
        return names, [getattr(value, name, None) for name in names]
    return None


def flatten(value: Any, leaves: list[Any]) -> Structure:
    """Appends the leaves of `value`."""
    if (found := children_of(value)) is None:
        leaves.append(value)
        return None
    return type(value), found[0], tuple(flatten(child, leaves) for child in found[1])


def leaves(value: Any) -> list[Any]:
    flatten(value, found := list[Any]())
    return found


@functools.cache
def _positional(count: int) -> Structure:
    return flatten(((None,) * count, {}), [])


def flatten_call(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Structure, Sequence[Any]]:
    """`flatten((args, kwargs))`, at once for the usual call with tensors alone."""
    if not kwargs and set(map(type, args)) == {Tensor}:
        return _positional(len(args)), args
    leaves: list[Any] = []
    return flatten((args, kwargs), leaves), leaves


def unflatten(structure: Structure, leaves: Iterator[Any]) -> Any:
    if structure is None:
        return next(leaves)
    kind, keys, inner = structure
    children = [unflatten(child, leaves) for child in inner]
    if issubclass(kind, tuple | list):
        return kind(*children) if hasattr(kind, "_fields") else kind(children)
    if issubclass(kind, dict | UserDict):
        mapping: Any = kind()
        for key, child in zip(keys, children, strict=True):
            mapping[key] = child
        return mapping
    instance = object.__new__(kind)  # Its `__init__` has run once already, on the original.
    for key, child in zip(keys, children, strict=True):
        object.__setattr__(instance, key, child)
    return instance
