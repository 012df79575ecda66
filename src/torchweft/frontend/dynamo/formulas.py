"""Whether the Python backward of a custom operator can be traced once and for all.

Dynamo never looks inside it, so no guard would notice a change in anything that it reads. Only one
that reaches nothing but its arguments and library code is traced; any other runs in PyTorch.
"""

from __future__ import annotations

import builtins
import dis
import functools
import inspect
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction

from torchweft.compat.attributes import derivative_formula
from torchweft.compat.private import OpOverload, OpOverloadPacket
from torchweft.frontend.tracing.recorder import tensors_in

_OPERATORS = (OpOverload, OpOverloadPacket, torch.library.CustomOpDef)
_LIBRARIES = ("torch", "math", "operator", "_operator", "functools", "itertools", "builtins")
_REACH_OUTSIDE = ("print", "open", "input", "globals", "eval", "exec")


def why_not_traced(target: Any, result: Any) -> str | None:
    """`result` is what a call of `target` gave, on fake tensors."""
    if not isinstance(target, _OPERATORS):
        return None
    for node in (tensor.grad_fn for tensor in tensors_in(result)):
        if isinstance(node, BackwardCFunction):
            seen: set[Any] = set()
            parts = derivative_formula(node)
            names = (name for part in parts for name in _state_of(part, "itself", seen))
            if name := next(names, None):
                return f"the backward of {target} uses `{name}`, which may change"
    return None


def _state_of(value: Any, name: str, seen: set[Any]) -> Iterator[str]:
    """The names, from `name` on, of what may be different at a later call."""
    if isinstance(value, functools.partial):
        yield from _state_of(value.func, name, seen)
        yield from (name for x in (*value.args, *value.keywords.values()) if not _is_literal(x))
    elif _is_library(value):
        return
    elif not isinstance(value, FunctionType):
        yield name
    elif value not in seen:
        seen.add(value)
        defaults = [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
        yield from (name for x in defaults if not _is_literal(x))
        yield from (f"{name}.{attribute}" for attribute in vars(value) if attribute[:2] != "__")
        for inner, reached in _reached(value):
            yield from [inner] if inner in _REACH_OUTSIDE else _state_of(reached, inner, seen)


def _is_literal(value: Any) -> bool:
    return isinstance(value, int | float | str | torch.dtype | None)


def _is_library(value: Any) -> bool:
    if isinstance(value, ModuleType):
        home = value.__name__
    elif inspect.isbuiltin(value) or inspect.isclass(value) or inspect.isfunction(value):
        home = value.__module__ or ""  # A bound method, such as a dict's `get`, has none.
    else:
        return isinstance(value, _OPERATORS)
    return home.partition(".")[0] in _LIBRARIES


def _reached(function: FunctionType) -> Iterator[tuple[str, Any]]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            yield name, cell.cell_contents
        except ValueError:  # It is not assigned yet.
            yield name, None
    for step in _instructions(function.__code__):
        name = step.argval
        if step.opname == "LOAD_GLOBAL":
            yield name, function.__globals__.get(name, getattr(builtins, name, None))
        elif step.opname == "STORE_GLOBAL" or (
            step.opname == "IMPORT_NAME" and name.partition(".")[0] not in _LIBRARIES
        ):
            yield name, None


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)
