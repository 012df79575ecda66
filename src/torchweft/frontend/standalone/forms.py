"""The structure of arguments, results and state, in the terms of a saved step."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from torchweft.frontend.snapshot import trees
from torchweft.saving.codec import Record


def _children(structure: trees.TreeDef) -> list[tuple[Any, trees.TreeDef]]:
    assert structure is not None
    _, keys, inner = structure
    return list(zip(keys or range(len(inner)), inner, strict=True))


def paths(structure: trees.TreeDef, path: str) -> Iterator[str]:
    if structure is None:
        yield path
        return
    for key, child in _children(structure):
        is_field = dataclasses.is_dataclass(structure[0]) and not issubclass(structure[0], Mapping)
        yield from paths(child, f"{path}.{key}" if is_field else f"{path}[{key!r}]")


def plain_tree(structure: trees.TreeDef, leaves: Iterator[Any]) -> Any:
    """In containers that need none of the user's classes."""
    if structure is None:
        return next(leaves)
    kind, items = structure[0], {key: plain_tree(x, leaves) for key, x in _children(structure)}
    if issubclass(kind, tuple):
        return kind(*items.values()) if hasattr(kind, "_fields") else tuple(items.values())
    if issubclass(kind, list):
        return list(items.values())
    return Record(items) if dataclasses.is_dataclass(kind) else items


def argument_paths(structure: trees.TreeDef) -> list[str]:
    assert structure is not None
    return [*paths(structure[2][0], "args"), *paths(structure[2][1], "kwargs")]
