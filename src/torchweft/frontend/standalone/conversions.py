"""Follows a proxy through `float`, `math.cos` and their like, which offer no hook.

A function that gives a proxy to one of those runs as a copy in the next trace, and so do its
callers. A copy has the same code, but finds our own versions under those names. The function
itself, its globals and its class stay as they are.
"""

from __future__ import annotations

import contextlib
import functools
import math
import sys
from collections.abc import Callable, Iterator
from types import CellType, CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor

from torchweft.frontend.origins import Author, author_of_file
from torchweft.frontend.snapshot.state import Slot, State, read_attribute
from torchweft.frontend.standalone.numbers import NumberProxy

_MATHS = "sqrt exp log log2 log10 log1p pow cos sin tan cosh sinh tanh acos asin atan".split()
_FOLLOWED = {id(x) for x in (float, int, max, min, *(getattr(math, name) for name in _MATHS))}


def follow(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls a function of numbers, and gives a proxy if it takes one."""
    if function not in (max, min):
        args = tuple(x.item() if isinstance(x, Tensor) else x for x in args)
    elif len(args) == 1 and isinstance(args[0], tuple | list) and len(args[0]) > 1:
        args = tuple(args[0])
    own = [x for x in args if isinstance(x, NumberProxy)]
    if kwargs or not own or not all(isinstance(x, int | float) for x in args):
        return function(*args, **kwargs)
    text = f"{function.__name__}({', '.join(['{}'] * len(args))})"
    return own[0].arithmetic.apply(text, function, *args)


def _type(*args: Any) -> Any:
    return args[0].__class__ if isinstance(args[0], NumberProxy) else type(*args)


def _decorates(outer: FrameType, inner: FrameType) -> bool:
    held = map(outer.f_locals.get, outer.f_code.co_freevars)
    return any(type(x) is FunctionType and x.__code__ is inner.f_code for x in held)


class Copies:
    def __init__(self) -> None:
        self.codes: set[CodeType] = set()
        """Of the functions that run as copies."""
        self._copies: dict[FunctionType, FunctionType] = {}

    def note(self, outermost: FrameType, frame: Any, is_branch: bool) -> None:
        """The frame has needed the value of a proxy, or may ask for its type."""
        frames: list[FrameType] = []
        while frame and frame is not outermost:
            frames.append(frame)
            frame = frame.f_back
        users = [author_of_file(x.f_code.co_filename) is Author.USER for x in frames]
        first = users.index(True) if True in users else len(users)
        codes = [
            x.f_code
            for n, x in enumerate(frames)
            if n < first or users[n] or _decorates(x, frames[n - 1])
        ]
        if not is_branch or any({"max", "min"} & {*x.co_names} for x in codes[: first + 1]):
            self.codes.update(codes)

    def of(self, value: Any) -> Any:
        """What to call in place of the value."""
        if isinstance(value, MethodType) and (own := self.of(value.__func__)) is not value.__func__:
            return MethodType(own, value.__self__)
        if type(value) is staticmethod and (own := self.of(value.__func__)) is not value.__func__:
            return staticmethod(own)
        if type(value) is functools.partial and (own := self.of(value.func)) is not value.func:
            return functools.partial(own, *value.args, **value.keywords)
        if type(value) is not FunctionType or value.__code__ not in self.codes:
            return value
        if value not in self._copies:
            self._copy(value)
        return self._copies[value]

    def _copy(self, function: FunctionType) -> None:
        """Its closure may hold another function, as a decorator's does, or the function itself."""
        cells = function.__closure__ or ()
        held = [read_attribute(cell, "cell_contents") for cell in cells]
        own = {n: CellType() for n, x in enumerate(held) if getattr(x, "__code__", 0) in self.codes}
        closure = tuple(own.get(n, cell) for n, cell in enumerate(cells))
        namespace = _Globals(self, function.__globals__)
        copy = FunctionType(function.__code__, namespace, None, function.__defaults__, closure)
        copy.__kwdefaults__, copy.__dict__ = function.__kwdefaults__, function.__dict__
        self._copies[function] = copy
        for n, cell in own.items():
            cell.cell_contents = self.of(held[n])

    def callee(self, value: Any) -> Any:
        if value is type:
            return _type
        return functools.partial(follow, value) if id(value) in _FOLLOWED else self.of(value)

    def in_slots(self, state: State) -> dict[Slot, Any]:
        """For the functions that objects and containers hold, such as a scheduler's."""
        self._copies.clear()
        # One that the step also finds by name might be compared with its copy.
        named = {id(slot.value) for slot in state.slots if slot.is_definition}
        slots = (x for x in state.slots if id(x.value) not in named and not x.is_attribute)
        return {x: own for x in slots if (own := self.of(x.value)) is not x.value}

    @contextlib.contextmanager
    def on_instances(self, state: State) -> Iterator[None]:
        """The copy of a method stands in front of its class's, on each instance."""
        with contextlib.ExitStack() as stack:
            for members in state.namespaces if self.codes else ():
                owner, attributes = members.owner, members.container
                is_instance = type(attributes) is dict and owner is not attributes
                kinds = reversed(type(owner).__mro__ if is_instance else ())
                for name, method in {k: x for kind in kinds for k, x in vars(kind).items()}.items():
                    if name not in attributes and (own := self.of(method)) is not method:
                        attributes[name] = own.__get__(owner)
                        stack.callback(attributes.pop, name)
            yield


class _Globals(dict[str, Any]):
    """Those of a copy. What it assigns stays here until `real_globals` passes it on."""

    def __init__(self, copies: Copies, real: dict[str, Any]) -> None:
        super().__init__((name, x) for name, x in real.items() if name.startswith("__"))
        self.real, self._copies = real, copies

    def __missing__(self, name: str) -> Any:
        frame = sys._getframe(1)
        value = (self.real if name in self.real else frame.f_builtins)[name]
        if type(value) is ModuleType:
            file = vars(value).get("__file__")
            is_followed = value is math or any(x.co_filename == file for x in self._copies.codes)
            return _Module(self._copies, value) if is_followed else value
        # The low bit marks a load for a call. `isinstance(x, float)` needs the real one.
        if frame.f_code.co_code[frame.f_lasti + 1] & 1:
            return self._copies.callee(value)
        is_users = author_of_file(frame.f_code.co_filename) is Author.USER
        return value if is_users else self._copies.of(value)  # The user may compare it.


class _Module:
    def __init__(self, copies: Copies, module: ModuleType) -> None:
        vars(self).update(_copies=copies, _module=module)

    def __getattr__(self, name: str) -> Any:
        return self._copies.callee(getattr(self._module, name))

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._module, name, value)


def real_globals(frame: FrameType) -> dict[str, Any]:
    """Call it whenever the frame hands over to another, which must see what it has assigned."""
    namespace = frame.f_globals
    if not isinstance(namespace, _Globals):
        return namespace
    for name in [name for name in namespace if not name.startswith("__")]:
        namespace.real[name] = namespace.pop(name)
    return namespace.real
