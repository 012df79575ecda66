"""What each input and output of a graph stands for, as values that compare and hash."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Descriptor:
    """The base of every descriptor."""


@dataclass(frozen=True)
class Parameter(Descriptor):
    """A parameter, by its name in `named_parameters()`. A tied weight has its first name."""

    name: str


@dataclass(frozen=True)
class Buffer(Descriptor):
    """A buffer, by its name in `named_buffers()`."""

    name: str


@dataclass(frozen=True)
class Input(Descriptor):
    """An argument, by its pytree path, such as `args[0]['x']` or `kwargs['scale']`."""

    path: str


@dataclass(frozen=True)
class Output(Descriptor):
    """A result, by its pytree path, such as `['loss']`. A bare result has the empty path."""

    path: str


@dataclass(frozen=True)
class Tangent(Descriptor):
    """The gradient that flows in for an output or a mutation."""

    of: Descriptor


@dataclass(frozen=True)
class Gradient(Descriptor):
    """The gradient that flows out for a parameter, a buffer or an input."""

    of: Descriptor


@dataclass(frozen=True)
class Mutation(Descriptor):
    """The new value of a parameter, a buffer or an input that is updated in place."""

    of: Descriptor


@dataclass(frozen=True)
class Part(Descriptor):
    """A tensor inside a tensor subclass, by the name of its attribute."""

    of: Descriptor
    name: str


@dataclass(frozen=True)
class Token(Descriptor):
    """The value that is threaded through the effects of one phase, to keep them in order."""

    phase: Literal["forward", "backward"]
