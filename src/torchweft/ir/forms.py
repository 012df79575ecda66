"""Two nests have one form if they differ only in their buffers, as those of two layers do."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import fields
from typing import Any

from torchweft.ir.buffer import Buffer
from torchweft.ir.expr import Expr
from torchweft.ir.loops import Nest, Store


def form_of(nest: Nest) -> tuple[Any, ...]:
    """The buffers of such nests correspond in the order of `Nest.buffers`."""
    known: dict[Any, Hashable] = {buffer: n for n, buffer in enumerate(nest.buffers)}
    parts: list[Any] = [*map(_kind_of, nest.buffers)]

    def add(item: Any) -> None:
        parts.append((type(item), *[described(getattr(item, x)) for x in item.__match_args__]))
        known[item] = len(parts)

    def described(value: Any) -> Hashable:
        if isinstance(value, Expr | Store | Buffer):
            return known[value]
        if type(value) is tuple:
            return tuple(map(described, value))
        return repr(value) if type(value) is float else value  # Python takes -0.0 for 0.0.

    for item in (*nest.nodes, *(store.target for store in nest.stores), *nest.stores):
        add(item)
    own = (getattr(nest, field.name) for field in fields(nest) if field.name != "origins")
    return type(nest), *parts, *map(described, own)


def _kind_of(buffer: Buffer) -> Hashable:
    flags = buffer.is_partial, buffer.has_overlapping_layout, buffer.host_source is None
    return buffer.dtype, buffer.size, buffer.device, flags
