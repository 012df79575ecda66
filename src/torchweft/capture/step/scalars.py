"""The numbers that a step takes as inputs. Python does arithmetic on them symbolically, the host
repeats it in float64 for each call, and a comparison becomes a guard."""

from __future__ import annotations

import ctypes
import operator
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import DimDynamic, StatelessSymbolicContext

from torchweft.core import private
from torchweft.core.symbolic import Values, all_of, frozen

aten = torch.ops.aten
_ARITHMETIC: dict[Any, Any] = {
    aten.add: operator.add,
    aten.sub: operator.sub,
    aten.mul: operator.mul,
}
C_TYPES: dict[torch.dtype, Any] = {
    torch.bool: ctypes.c_bool,
    torch.float32: ctypes.c_float,
    torch.float64: ctypes.c_double,
    torch.int64: ctypes.c_int64,
}


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and value == value


class Scalars:
    def __init__(self) -> None:
        self.shape_env = private.ShapeEnv(duck_shape=True, specialize_zero_one=True)
        self.items: list[tuple[str, list[Node]]] = []
        """A symbol, and the one-element inputs that must all have its value."""
        self.derived: list[tuple[str, Any, Callable[[Any], Any]]] = []
        """A symbol, the expression that it is the value of, and how that is rounded."""
        self._shared: dict[Any, tuple[Any, list[Node]]] = {}
        self._rounded: dict[Any, Any] = {}
        self._count = 0

    def _source(self) -> Any:
        self._count += 1
        return private.LocalSource(f"value{self._count}")

    def symbol(self, value: float) -> Any:
        env, source = self.shape_env, self._source()
        value = value if isinstance(value, int) else float(value)
        symbol = env.create_unspecified_symbol(value, source, DimDynamic.DYNAMIC)
        create = env.create_symintnode if isinstance(value, int) else env.create_symfloatnode
        return create(symbol, hint=value, source=source)

    def layout(self, tensor: Tensor, dims: Sequence[int]) -> tuple[Any, Any]:
        """The shape and the strides, with symbols for `dims`. Equal sizes share a symbol."""
        kinds = [DimDynamic.DUCK if d in dims else DimDynamic.STATIC for d in range(tensor.dim())]
        context = StatelessSymbolicContext(dynamic_sizes=kinds)  # type: ignore[var-annotated]
        create = self.shape_env.create_symbolic_sizes_strides_storage_offset
        return create(tensor, self._source(), symbolic_context=context)[:2]

    def item(self, node: Any, real: Callable[[Node], tuple[Tensor, Any]]) -> Any:
        """The value of a one-element node, if the host can follow it from an input; else None.

        `real(input)` gives its tensor and a role. Inputs of one role and value share a symbol.
        """
        if not isinstance(node, Node):
            return node
        kind = node.meta["type"]
        if (
            kind.dtype not in C_TYPES
            or kind.device.type != "cpu"
            or any(n != 1 for n in kind.shape)
        ):
            return None
        if node.op == "placeholder":
            return self._input(node, *real(node))
        if node.target is aten.clone.default:
            return self.item(node.args[0], real)
        combine = _ARITHMETIC.get(getattr(node.target, "overloadpacket", None))
        if not combine or node.kwargs or len(node.args) != 2 or kind.dtype is torch.bool:
            return None
        operands = [self.item(arg, real) for arg in node.args]
        if any(operand is None for operand in operands):
            return None
        return self._round(combine(*(self._round(x, kind.dtype) for x in operands)), kind.dtype)

    def _input(self, node: Node, tensor: Tensor, role: Any) -> Any:
        with private.disable_dispatch_modes():
            value = tensor.item()
        if value != value:
            return None
        key = role or node, tensor.dtype, value
        if key not in self._shared:
            self._shared[key] = self.symbol(int(value) if isinstance(value, bool) else value), []
            self.items.append((frozen(self._shared[key][0]).name, self._shared[key][1]))
        symbol, nodes = self._shared[key]
        nodes += [] if node in nodes else [node]
        return symbol != 0 if isinstance(value, bool) else symbol

    def _round(self, number: Any, dtype: torch.dtype) -> Any:
        convert = C_TYPES[dtype]
        if not isinstance(frozen(number), sympy.Basic):
            return convert(frozen(number)).value
        if not number.node.has_hint():
            return number
        key = frozen(number), dtype
        if key not in self._rounded:
            self._rounded[key] = self.symbol(convert(number.node.hint).value)
            self.derived.append((frozen(self._rounded[key]).name, frozen(number), convert))
        return self._rounded[key]

    def conditions(self) -> Callable[[Values], bool]:
        """Whether all that the trace assumed of the symbols holds."""
        env = self.shape_env
        facts = [guard.expr for guard in env.guards]
        facts += [
            symbol >= 2
            for symbol in env.val_to_var.values()
            if isinstance(symbol, sympy.Symbol) and symbol.is_positive
        ]
        return all_of(facts)
