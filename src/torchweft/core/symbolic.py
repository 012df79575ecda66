"""Symbolic numbers after tracing: sympy expressions that the host evaluates for each call."""

from __future__ import annotations

import ast
import builtins
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

import sympy
import torch
from torch.fx.node import map_aggregate

from torchweft.compat.attributes import original_expr_of
from torchweft.compat.private import PythonPrinter

Values = dict[str, Any]
"""The value of each symbol in one call, by name."""

SYMBOLIC_TYPES = (torch.SymInt, torch.SymFloat, torch.SymBool)
SEED = sympy.Symbol("seed", integer=True)
MAY_LAG = "may_lag"
"""Among the values, true if the call ends a training step. A GPU may then report a fault late."""
_GLOBALS = MappingProxyType({"math": math, "torch": torch, "inf": math.inf, "nan": math.nan})


def frozen(number: Any) -> Any:
    """A PyTorch symbolic number as a constant or an expression, which adds no guards."""
    if not isinstance(number, SYMBOLIC_TYPES):
        return number
    expr = number.node.expr
    return expr if expr.free_symbols else number.node.pytype(expr)


def hint_of(size: Any) -> Any:
    """Its value in the example that is being traced, or None if that depends on data."""
    return size.node.hint if isinstance(size, SYMBOLIC_TYPES) else size


def first_spelling(number: Any) -> Any:
    """Like `frozen`, but it stays the same when a trace learns more about the symbols."""
    return original_expr_of(number) if isinstance(number, SYMBOLIC_TYPES) else number


class _Printer(PythonPrinter):
    def _print_Float(self, expr: sympy.Expr) -> str:
        return repr(float(expr))  # sympy's own text stops at 15 digits.

    def _print_Function(self, expr: sympy.Expr) -> str:
        """PyTorch's printer leaves some of its own functions, such as `exp`, as unknown names."""
        return super()._print_Function(expr).replace("OpaqueUnaryFn_", "math.")


def python_source(value: Any) -> str:
    if isinstance(value, tuple | list):
        return f"({''.join(f'{python_source(item)}, ' for item in value)})"
    return _printed(value) if isinstance(value, sympy.Basic) else repr(value)


@functools.lru_cache(4096, typed=True)
def _printed(expr: sympy.Basic) -> str:
    return _Printer().doprint(expr)


def names_in(expr: sympy.Basic) -> set[str]:
    """The names that must have a value for `expr` to be evaluated."""
    nodes = ast.walk(ast.parse(python_source(expr), mode="eval"))
    names = {node.id for node in nodes if isinstance(node, ast.Name)}
    return names - _GLOBALS.keys() - vars(builtins).keys()


@dataclass(frozen=True, eq=False)
class Deferred:
    """Evaluates PyTorch's numbers from a trace, which may yet learn that two are equal."""

    value: Any

    @functools.cached_property
    def _evaluate(self) -> Callable[[Mapping[str, Any]], Any]:
        return evaluator(map_aggregate(self.value, frozen))

    def __call__(self, values: Mapping[str, Any]) -> Any:
        return self._evaluate(values)


def evaluator(value: Any) -> Callable[[Mapping[str, Any]], Any]:
    """Evaluates a number, an expression, or nested tuples of them."""
    return _compiled(python_source(value))


def all_of(conditions: Sequence[Any]) -> Callable[[Mapping[str, Any]], bool]:
    """A condition is evaluated only once those before it hold."""
    return _compiled(
        " and ".join(f"({python_source(condition)})" for condition in conditions) or "True"
    )


def _compiled(source: str) -> Callable[[Mapping[str, Any]], Any]:
    code = compile(source, "<sizes>", "eval")
    if not code.co_names:
        constant = eval(code)
        return lambda values: constant
    return functools.partial(eval, code, dict(_GLOBALS))
