"""The operators that run in PyTorch, and their constant arguments, by name.

A name finds no other Python code.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch

from torchweft.compat.private import OpOverload
from torchweft.core import graph as aten_graph
from torchweft.ir.plan import Constant

# These names, and what they do with their arguments, are part of the format of a saved step.
_FUNCTIONS: Mapping[str, Callable[..., Any]] = {
    "strided_view": aten_graph.strided_view,
    "strided_scatter": aten_graph.strided_scatter,
    "write_back": aten_graph.write_back,
    "list_rows": aten_graph.list_rows,
    "get_rng_state": torch.get_rng_state,
    "set_rng_state": torch.set_rng_state,
}
_CONSTANTS: Mapping[str, Callable[[str], Any]] = {
    **dict.fromkeys(("dtype", "layout", "memory_format"), functools.partial(getattr, torch)),
    "device": torch.device,
    "complex": complex,
}


def name_of(op: Any) -> str | None:
    """None for Python code that is no registered operator."""
    names = [str(op)] if isinstance(op, OpOverload) else _FUNCTIONS
    return next((name for name in names if find(name) is op), None)


def find(name: str) -> Callable[..., Any] | None:
    if name in _FUNCTIONS:
        return _FUNCTIONS[name]
    op: Any = torch.ops
    for part in name.split("."):
        op = getattr(op, part, None)
    return op if isinstance(op, OpOverload) else None


def as_constant(value: Any) -> Constant | None:
    if type(value) in (torch.dtype, torch.layout, torch.memory_format, torch.device, complex):
        return Constant(type(value).__name__, str(value).removeprefix("torch."))
    return None


def value_of(constant: Constant) -> Any:
    return _CONSTANTS[constant.kind](constant.text)
