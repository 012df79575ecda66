"""The numbers that a program takes as inputs.

An optimizer does arithmetic on them while it is traced. The host repeats that in float64 for each
call, and a comparison becomes a condition on the program.
"""

from __future__ import annotations

import ctypes
import functools
import operator
from collections.abc import Callable
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.fx import Node

from torchweft.compat import private
from torchweft.core.devices import has_target
from torchweft.core.symbolic import frozen

aten = torch.ops.aten
_ARITHMETIC: dict[Any, Any] = {
    aten.add: operator.add,
    aten.sub: operator.sub,
    aten.mul: operator.mul,
    aten.div: operator.truediv,
    aten.remainder: operator.mod,
    aten.neg: operator.neg,
    aten.reciprocal: lambda x: 1.0 / x,
}
_COMPARISONS: dict[Any, Any] = {
    getattr(aten, name): getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")
}
C_TYPES: dict[torch.dtype, Any] = {
    torch.bool: ctypes.c_bool,
    torch.float32: ctypes.c_float,
    torch.float64: ctypes.c_double,
    torch.int64: ctypes.c_int64,
}


Formula = tuple[str, Callable[..., Any], Any]
"""A symbol, the function that gives its value, and the expressions of that function's arguments."""


def rounded(dtype: torch.dtype, number: Any) -> Any:
    return C_TYPES[dtype](number).value


class Scalars:
    def __init__(self) -> None:
        self.shape_env = private.QuietShapeEnv(duck_shape=False, specialize_zero_one=True)
        self.items: list[tuple[str, list[Node]]] = []
        """A symbol, and the one-element inputs that must all have its value."""
        self.derived: list[Formula] = []
        """Symbols that follow from the inputs."""
        self.origins: dict[str, set[str]] = {}
        """What each symbol depends on, in the user's words."""
        self._sizes: list[Any] = []
        self._shared: dict[Any, tuple[Any, list[Node]]] = {}
        self._rounded: dict[Any, Any] = {}
        self._count = 0

    def _source(self) -> Any:
        self._count += 1
        return private.LocalSource(f"value{self._count}")

    def symbol(self, value: float, *origins: str) -> Any:
        """`origins` say, in the user's words, what it depends on."""
        env, source = self.shape_env, self._source()
        value = value if isinstance(value, int) else float(value)
        symbol = env.create_unspecified_symbol(value, source, private.DimDynamic.DYNAMIC)
        self.origins[str(symbol)] = set(origins)
        create = env.create_symintnode if isinstance(value, int) else env.create_symfloatnode
        return create(symbol, hint=value, source=source)

    def size(self, value: int, origin: str) -> Any:
        """A symbol for an integer that is at least 2."""
        env, source = self.shape_env, self._source()
        symbol = env.create_symbol(value, source, private.DimDynamic.DYNAMIC)
        self._sizes.append(symbol >= 2)
        self.origins[str(symbol)] = {origin}
        return env.create_symintnode(symbol, hint=value, source=source)

    def _origins_of(self, expr: Any) -> list[str]:
        symbols = getattr(expr, "free_symbols", ())
        return sorted({origin for s in symbols for origin in self.origins.get(s.name, ())})

    def item(self, node: Any, real: Callable[[Node], tuple[Tensor, Any]]) -> Any:
        """The value of a one-element node, if the host can follow it from an input; else None.

        `real(input)` gives its tensor and a role. Inputs of one role and value share a symbol.
        """
        if not isinstance(node, Node):
            return node
        kind = node.meta["type"]
        if kind.dtype not in C_TYPES or any(n != 1 for n in kind.shape):
            return None
        if node.op == "placeholder":
            return self._input(node, *real(node)) if has_target(kind.device) else None
        if node.target is aten.clone.default:
            return self.item(node.args[0], real)
        packet = getattr(node.target, "overloadpacket", None)
        dtype = _type_compared(node) if packet in _COMPARISONS else kind.dtype
        combine = _ARITHMETIC.get(packet) or _COMPARISONS.get(packet)
        if not combine or node.kwargs or len(node.args) > 2 or dtype in (None, torch.bool):
            return None
        operands = [self.item(arg, real) for arg in node.args]
        if any(x is None or isinstance(x, torch.SymBool) for x in operands):
            return None
        operands = [self._round(x, dtype) for x in operands]
        if packet in (aten.div, aten.reciprocal) and not private.guard_or_false(operands[-1] != 0):
            return None
        if packet is aten.remainder and not (type(operands[1]) is int and operands[1] > 0):
            return None
        result = combine(*operands)
        return result if packet in _COMPARISONS else self._round(result, dtype)

    def _input(self, node: Node, tensor: Tensor, role: Any) -> Any:
        with private.disable_dispatch_modes():
            value = tensor.item()
        if value != value:
            return None
        key = role or node, tensor.dtype, tensor.device, value
        if key not in self._shared:
            number = int(value) if isinstance(value, bool) else value
            origin = f"the optimizer's `{role[1]}`" if role else "the value of a tensor"
            self._shared[key] = self.symbol(number, origin), []
            self.items.append((frozen(self._shared[key][0]).name, self._shared[key][1]))
        symbol, nodes = self._shared[key]
        nodes += [] if node in nodes else [node]
        return symbol != 0 if isinstance(value, bool) else symbol

    def _round(self, number: Any, dtype: torch.dtype) -> Any:
        if not isinstance(frozen(number), sympy.Basic):
            return rounded(dtype, frozen(number))
        if not number.node.has_hint():
            return number
        key = frozen(number), dtype
        if key not in self._rounded:
            symbol = self.symbol(rounded(dtype, number.node.hint), *self._origins_of(key[0]))
            self.derived.append((frozen(symbol).name, functools.partial(rounded, dtype), [key[0]]))
            self._rounded[key] = symbol
        return self._rounded[key]

    def facts(self) -> list[Any]:
        """All that the trace has assumed of the symbols."""
        return self._sizes + [guard.expr for guard in self.shape_env.guards]

    def subject_of(self, fact: Any) -> str:
        return " or ".join(self._origins_of(fact)) or "a number"


def _type_compared(node: Node) -> Any:
    """None unless the host would compare just as PyTorch does."""
    dtypes = {arg.meta["type"].dtype for arg in node.all_input_nodes}
    dtype = dtypes.pop()
    is_promoted = dtype is torch.int64 and isinstance(node.args[1], float | torch.SymFloat)
    return None if dtypes or is_promoted or dtype not in C_TYPES else dtype
