"""Arithmetic that the host does for each call, as text in a small subset of Python's expressions.

A formula is parsed and interpreted, so it can do nothing but compute a number from its symbols.
Each operation is Python's own, in the order written.
"""

from __future__ import annotations

import ast
import functools
import math
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

from torchweft.core.errors import PlanError

Formula: TypeAlias = str
Evaluator: TypeAlias = Callable[[Mapping[str, Any]], Any]
"""Takes the value of each symbol by name, and raises `KeyError` for one that is missing."""

_OPERATORS: Mapping[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.BitXor: operator.xor,
    ast.USub: operator.neg,
    ast.Not: operator.not_,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_FUNCTIONS: Mapping[str, Callable[..., Any]] = {
    **{f"math.{name}": f for name, f in vars(math).items() if callable(f) and name[0] != "_"},
    **{function.__name__: function for function in (abs, float, int, max, min, round)},
    "torch.sym_float": float,
    "torch._sym_sqrt": math.sqrt,
}
_CONSTANTS = {"inf": math.inf, "nan": math.nan}


def evaluator(value: Any) -> Evaluator:
    """For a number, a formula, or nested tuples of them."""
    if isinstance(value, str):
        return _parsed(value)
    if not isinstance(value, tuple) or not symbols_in(value):
        constant = value if not isinstance(value, tuple) else tuple(evaluator(x)({}) for x in value)
        return lambda values: constant
    parts = [*map(evaluator, value)]
    return lambda values: tuple([part(values) for part in parts])


def symbols_in(value: Any) -> frozenset[str]:
    """Of a number, a formula, or nested tuples of them."""
    if isinstance(value, tuple):
        return frozenset().union(*(symbols_in(x) for x in value if not isinstance(x, int)))
    return _symbols(value) if isinstance(value, str) else frozenset()


def total(terms: Iterable[int | Formula]) -> int | Formula:
    return _folded(terms, " + ", sum)


def product(factors: Iterable[int | Formula]) -> int | Formula:
    return _folded(factors, "*", math.prod)


def _folded(parts: Iterable[int | Formula], sign: str, fold: Callable[..., int]) -> int | Formula:
    parts = list(parts)
    constant = fold(part for part in parts if isinstance(part, int))
    if not (texts := [part for part in parts if isinstance(part, str)]):
        return constant
    texts += [str(constant)] * (constant != fold([]))
    return sign.join(map(_as_operand, texts)) if len(texts) > 1 else texts[0]


def _as_operand(text: Formula) -> Formula:
    return text if text.isalnum() else f"({text})"


def _tree(text: Formula) -> ast.expr:
    try:
        return ast.parse(text, mode="eval").body
    except SyntaxError as error:
        raise PlanError(f"{text!r} is not a formula") from error


@functools.lru_cache(4096)
def _symbols(text: Formula) -> frozenset[str]:
    names = {node.id for node in ast.walk(_tree(text)) if isinstance(node, ast.Name)}
    return frozenset(names - {"math", "torch", *_FUNCTIONS, *_CONSTANTS})


@functools.lru_cache(4096)
def _parsed(text: Formula) -> Evaluator:
    return _interpreter(_tree(text))


def _interpreter(node: ast.expr) -> Evaluator:
    match node:
        case ast.Constant(int() | float() as number):
            return lambda values: number
        case ast.Name(name) | ast.Attribute(ast.Name("math"), name) if name in _CONSTANTS:
            return _interpreter(ast.Constant(_CONSTANTS[name]))
        case ast.Name(name):
            return operator.itemgetter(name)
        case ast.UnaryOp(op, operand) if type(op) in _OPERATORS:
            return _applied(_OPERATORS[type(op)], [operand])
        case ast.BinOp(a, op, b) | ast.Compare(a, [op], [b]) if type(op) in _OPERATORS:
            return _applied(_OPERATORS[type(op)], [a, b])
        case ast.Call(function, [_, *_] as operands, []) if ast.unparse(function) in _FUNCTIONS:
            return _applied(_FUNCTIONS[ast.unparse(function)], operands)
        case ast.BoolOp(op, operands):
            parts, joined = [*map(_interpreter, operands)], all if type(op) is ast.And else any
            return lambda values: joined(part(values) for part in parts)
        case ast.IfExp(test, body, otherwise):
            holds, first, second = map(_interpreter, (test, body, otherwise))
            return lambda values: first(values) if holds(values) else second(values)
    raise PlanError(f"`{ast.unparse(node)}` is not arithmetic that a formula may hold")


def _applied(function: Callable[..., Any], operands: list[ast.expr]) -> Evaluator:
    """Every call of a step evaluates these, so the common forms skip a level of calls."""
    parts = [*map(_interpreter, operands)]
    first, last = parts[0], parts[-1]
    match operands:
        case [_]:
            return lambda values: function(first(values))
        case [ast.Constant(number), _]:
            return lambda values: function(number, last(values))
        case [_, ast.Constant(number)]:
            return lambda values: function(first(values), number)
        case [_, _]:
            return lambda values: function(first(values), last(values))
    return lambda values: function(*[part(values) for part in parts])
