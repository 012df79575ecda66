"""Tensor subclasses, taken apart into plain tensors and put together again."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from torchweft.compat.private import is_traceable_wrapper_subclass
from torchweft.core.errors import Untraceable
from torchweft.core.symbolic import Deferred, Values


def parts(value: Any) -> list[Any]:
    """The plain tensors inside a subclass; anything else alone."""
    if not is_traceable_wrapper_subclass(value):
        return [value]
    inner = [getattr(value, name) for name in value.__tensor_flatten__()[0]]
    if not all(isinstance(item, Tensor) for item in inner):
        raise Untraceable(f"{type(value).__name__} holds something that is not a tensor")
    return [part for item in inner for part in parts(item)]


@dataclass(frozen=True)
class Structure:
    """How to build a tensor from its `parts`. A plain tensor has no `kind`."""

    kind: Any = None
    context: Any = None
    inner: tuple[tuple[str, Structure], ...] = ()

    @classmethod
    def of(cls, value: Any) -> Structure:
        if not is_traceable_wrapper_subclass(value):
            return cls()
        names, context = value.__tensor_flatten__()
        return cls(
            type(value), context, tuple((name, cls.of(getattr(value, name))) for name in names)
        )

    def build(self, plain: Iterator[Any], layouts: Iterator[tuple[Any, Any]]) -> Any:
        """`layouts` are those of `outer_layouts`."""
        if self.kind is None:
            return next(plain)
        inner = {name: structure.build(plain, layouts) for name, structure in self.inner}
        return self.kind.__tensor_unflatten__(inner, self.context, *next(layouts))


def outer_layouts(value: Any) -> list[tuple[Any, Any]]:
    """The shape and the strides of each subclass in a tensor, from the inside out."""
    if not is_traceable_wrapper_subclass(value):
        return []
    inner = [getattr(value, name) for name in value.__tensor_flatten__()[0]]
    return [
        *(layout for item in inner for layout in outer_layouts(item)),
        (tuple(value.shape), value.stride()),
    ]


@dataclass(frozen=True)
class Assembler:
    """Builds tensors like a traced one."""

    structure: Structure
    count: int
    layouts: Deferred

    @classmethod
    def of(cls, traced: Tensor) -> Assembler:
        return cls(Structure.of(traced), len(parts(traced)), Deferred(outer_layouts(traced)))

    def __call__(self, plain: Iterator[Any], values: Values) -> Any:
        return self.structure.build(plain, iter(self.layouts(values)))
