"""The arguments and results of a step, as leaves and a structure that compares by value."""

from __future__ import annotations

import dataclasses
from collections import UserDict
from collections.abc import Iterator
from typing import Any

TreeDef = tuple[type, tuple[Any, ...], tuple[Any, ...]] | None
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


def flatten(value: Any) -> tuple[TreeDef, list[Any]]:
    found: list[Any] = []
    return _flatten(value, found), found


def _flatten(value: Any, leaves: list[Any]) -> TreeDef:
    if (found := children_of(value)) is None:
        leaves.append(value)
        return None
    return type(value), found[0], tuple(_flatten(child, leaves) for child in found[1])


def leaves(value: Any) -> list[Any]:
    return flatten(value)[1]


def unflatten(structure: TreeDef, leaves: Iterator[Any]) -> Any:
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
