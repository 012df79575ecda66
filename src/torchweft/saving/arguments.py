"""Holds the arguments of a call to those that the step was saved with."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Iterator, Mapping
from numbers import Integral, Real
from typing import Any, cast

from torch import Tensor

from torchweft.core.errors import Unsavable
from torchweft.core.graph import is_plain
from torchweft.saving import codec
from torchweft.saving.codec import Reference
from torchweft.saving.entries import Entry

_RESAVE = "To save the step for other arguments, pass them to `save` after the folder."


def match_call(saved: Any, args: Any, kwargs: Any) -> Iterator[tuple[Reference, Any]]:
    yield from _match(saved[0], args, "args")
    yield from _match(saved[1], kwargs, "kwargs")


def _match(saved: Any, given: Any, path: str) -> Iterator[tuple[Reference, Any]]:
    if isinstance(saved, Reference):
        if saved.tag != "object":
            yield saved, given
        elif given is not None:
            raise TypeError(
                f"{path} was a {saved.content}, which is now part of the step. Pass None"
            )
    elif isinstance(saved, tuple | list):
        if not isinstance(given, tuple | list) or len(given) != len(saved):
            found = len(given) if isinstance(given, tuple | list) else f"a {type(given).__name__}"
            raise TypeError(f"The saved step expects {len(saved)} items in {path}, not {found}")
        for n, (inner, item) in enumerate(zip(saved, given, strict=True)):
            yield from _match(inner, item, f"{path}[{n}]")
    elif isinstance(saved, dict):
        if dataclasses.is_dataclass(given):
            given = {field.name: getattr(given, field.name) for field in dataclasses.fields(given)}
        if not isinstance(given, Mapping) or set(given) != set(saved):
            found = str(list(given)) if isinstance(given, Mapping) else f"a {type(given).__name__}"
            raise TypeError(f"The saved step expects the keys {list(saved)} in {path}, not {found}")
        for key, inner in saved.items():
            yield from _match(inner, given[key], f"{path}[{key!r}]")
    elif not is_same_constant(saved, given):
        raise ValueError(
            f"{path} was compiled into the step as {saved!r}, not {given!r}. {_RESAVE}"
        )


def is_same_constant(saved: Any, given: Any) -> bool:
    try:
        return json.dumps(codec.encode(saved)) == json.dumps(codec.encode(given))
    except Unsavable:
        return False


def checked_number(entry: Entry, given: Any) -> float:
    is_float = entry.dtype.is_floating_point
    if isinstance(given, bool) or not isinstance(given, Real if is_float else Integral):
        kind = "a float" if is_float else "an integer"
        raise TypeError(f"{entry.name} must be {kind}, not a {type(given).__name__}")
    number = (float if is_float else int)(cast(Any, given))
    if number != number or (not is_float and abs(number) >= 1 << 63):
        raise ValueError(f"{entry.name} cannot be {given}")
    return number


def checked_tensor(entry: Entry, given: Any) -> Tensor:
    if not isinstance(given, Tensor):
        raise TypeError(f"{entry.name} must be a tensor, not a {type(given).__name__}")
    if not (is_plain(given) and given.is_cpu):
        raise TypeError(f"{entry.name} must be a plain, dense tensor on the CPU")
    if given.dtype != entry.dtype:
        raise TypeError(f"{entry.name} must have the type {entry.dtype}, not {given.dtype}")
    if given.shape != entry.shape:
        raise ValueError(
            f"{entry.name} must have the shape {list(entry.shape)}, not {list(given.shape)}. "
            + _RESAVE
        )
    if given.requires_grad:
        raise ValueError(f"{entry.name} requires a gradient, which a saved step does not give")
    return given
