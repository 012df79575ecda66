"""The host's arithmetic as C.

It is translated from Python text for what a live step evaluates, so each operation has the
same operands, in the same order, and rounds alike.
"""

from __future__ import annotations

import ast
import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torchweft.core.errors import Unsavable
from torchweft.core.symbolic import python_source

_ARITHMETIC = {
    ast.Add: "add",
    ast.Sub: "subtract",
    ast.Mult: "multiply",
    ast.FloorDiv: "floor_divide",
    ast.Mod: "modulo",
    ast.Pow: "power",
}
_SIGNS = {ast.Eq: "==", ast.NotEq: "!=", ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">="}
_BITWISE = {ast.BitAnd: "&", ast.BitOr: "|", ast.BitXor: "^"}
_MATHS = "sqrt exp log log2 log10 log1p cos sin tan cosh sinh tanh acos asin atan".split()
_TO_INTEGER = {"floor": "floor", "ceil": "ceil", "trunc": "trunc", "int": "trunc", "round": "rint"}
_SYNONYMS = {"sym_float": "float", "_sym_sqrt": "sqrt", "sym_max": "max", "sym_min": "min"}


@dataclass(frozen=True)
class Number:
    """An expression in C, and the type that Python would give it."""

    text: str
    kind: type

    def __str__(self) -> str:
        return self.text


def constant(value: float) -> Number:
    if isinstance(value, int):
        if abs(value) >= 1 << 63:
            raise Unsavable(f"it computes with {value}, an integer of more than 64 bits")
        return Number(f"({int(value)}LL)", bool if isinstance(value, bool) else int)
    names = {"inf": "INFINITY", "-inf": "-INFINITY", "nan": "NAN"}
    return Number(f"({names.get(value.hex(), value.hex())})", float)


def translate(expr: Any, symbols: Mapping[str, Number]) -> Number:
    """`expr` may also be Python text."""
    source = expr if isinstance(expr, str) else python_source(expr)
    return _translate(ast.parse(source, mode="eval").body, symbols)


def _translate(node: ast.expr, symbols: Mapping[str, Number]) -> Number:
    inner = functools.partial(_translate, symbols=symbols)
    match node:
        case ast.Constant(int() | float() as value):
            return constant(value)
        case ast.Name("inf" | "nan" as name) | ast.Attribute(attr="inf" | "nan" as name):
            return constant(getattr(math, name))
        case ast.Name(name) if name in symbols:
            return symbols[name]
        case ast.UnaryOp(ast.Not(), operand):
            return Number(f"(!{inner(operand)})", bool)
        case ast.UnaryOp(ast.USub(), operand):
            return _alike("multiply", constant(-1), inner(operand))
        case ast.BinOp(left, ast.Div(), right):
            return Number(f"divide({inner(left)}, {inner(right)})", float)
        case ast.BinOp(left, op, right) if type(op) in _ARITHMETIC:
            return _alike(_ARITHMETIC[type(op)], inner(left), inner(right))
        case ast.BinOp(left, op, right) if type(op) in _BITWISE:
            a, b = inner(left), inner(right)
            return Number(f"({a} {_BITWISE[type(op)]} {b})", _widest(a, b))
        case ast.BoolOp(op, operands):
            sign = " && " if isinstance(op, ast.And) else " || "
            return Number(f"({sign.join(inner(x).text for x in operands)})", bool)
        case ast.Compare(left, [op], [right]) if type(op) in _SIGNS:
            return Number(f"({inner(left)} {_SIGNS[type(op)]} {inner(right)})", bool)
        case ast.IfExp(test, body, otherwise):
            a, b = inner(body), inner(otherwise)
            return Number(f"({inner(test)} ? {a} : {b})", _widest(a, b))
        case ast.Call(ast.Name(name) | ast.Attribute(attr=name), operands, []):
            return call(_SYNONYMS.get(name, name), [*map(inner, operands)])
    raise Unsavable(f"it computes `{ast.unparse(node)}` in Python, which Weft cannot write in C")


def call(name: str, operands: Sequence[Number]) -> Number:
    """Of a built-in function, one from `math`, or a rounding named after a tensor's type."""
    match name, operands:
        case "float" | "float64", [x]:
            return Number(f"((double){x})", float)
        case "float32", [x]:
            return Number(f"((double)(float)(double){x})", float)
        case "int64", [x]:
            return call("int", [x])
        case "abs", [x]:
            return _alike("absolute", x)
        case "max" | "min", _:
            return functools.reduce(functools.partial(_alike, name), operands)
        case "pow", [x, y]:
            return Number(f"power_float({x}, {y})", float)
        case "log", [x, base]:
            return Number(f"divide({call('log', [x])}, {call('log', [base])})", float)
        case _, [x] if name in _MATHS:
            return Number(f"maths({name}, {x})", float)
        case _, [x] if name in _TO_INTEGER:
            is_float = x.kind is float
            return Number(f"integer({_TO_INTEGER[name]}({x}))" if is_float else x.text, int)
    raise Unsavable(f"it calls `{name}` on numbers in a way that Weft cannot write in C")


def _widest(*operands: Number) -> type:
    return max((x.kind for x in operands), key=(bool, int, float).index)


def _alike(function: str, *operands: Number) -> Number:
    kind = float if _widest(*operands) is float else int
    return Number(f"{function}_{kind.__name__}({', '.join(map(str, operands))})", kind)
