"""Python values as strict JSON. What JSON has no word for is an object with one key, its tag."""

from __future__ import annotations

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch

from torchweft.core.errors import Unsavable

_TORCH_CONSTANTS = (torch.dtype, torch.layout, torch.memory_format)


@dataclasses.dataclass(frozen=True)
class Reference:
    """Stands for what exists only during a call, such as a tensor."""

    tag: str
    content: Any


class Record(dict[str, Any]):
    """Takes the place of a dataclass, whose code a loaded step does not have."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]


def encode(value: Any) -> Any:
    if isinstance(value, Reference):
        return {value.tag: value.content}
    if value is None or isinstance(value, int | str):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else {"float": str(float(value))}
    if isinstance(value, complex):
        return {"complex": encode([value.real, value.imag])}
    if isinstance(value, bytes):
        return {"bytes": value.hex()}
    if isinstance(value, _TORCH_CONSTANTS):
        return {"torch": str(value).removeprefix("torch.")}
    if isinstance(value, torch.device):
        return {"device": str(value)}
    if isinstance(value, list):
        return [*map(encode, value)]
    if isinstance(value, tuple):
        if fields := getattr(value, "_fields", None):
            return {"namedtuple": encode([*map(list, zip(fields, value, strict=True))])}
        return {"tuple": encode(list(value))}
    if isinstance(value, Mapping):
        tag = "record" if isinstance(value, Record) else "dict"
        return {tag: encode([*map(list, value.items())])}
    raise Unsavable(f"it holds a {type(value).__name__}, which has no form in a file")


def decode(data: Any, resolve: Mapping[str, Callable[[Any], Any]] | None = None) -> Any:
    """`resolve` has a function for the tag of each reference."""
    if isinstance(data, list):
        return [decode(item, resolve) for item in data]
    if not isinstance(data, dict):
        return data
    ((tag, content),) = data.items()
    if resolve and tag in resolve:
        return resolve[tag](content)
    return _READERS[tag](decode(content, resolve)) if tag in _READERS else Reference(tag, content)


@functools.cache
def _named_tuple(fields: tuple[str, ...]) -> Any:
    return collections.namedtuple("Result", fields)


_READERS: Mapping[str, Callable[[Any], Any]] = {
    "float": float,
    "complex": lambda parts: complex(*parts),
    "bytes": bytes.fromhex,
    "torch": functools.partial(getattr, torch),
    "device": torch.device,
    "tuple": tuple,
    "namedtuple": lambda pairs: _named_tuple(tuple(dict(pairs)))(**dict(pairs)),
    "dict": dict,
    "record": Record,
}
