"""Proxies for the numbers that vary, which note each operation that Python does on them.

Symbolic algebra would reorder the operations, and so round otherwise than the live step.
"""

from __future__ import annotations

import math
import operator
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple, NoReturn

import torch

from torchweft.core.errors import Unsavable
from torchweft.frontend.origins import remark_here

LOSES_TRACK = (
    "{} becomes a plain number here, which a saved step cannot follow. Use Python's operators, "
    "the usual functions of `math` or PyTorch's functions, or do this outside the step"
)
_BRANCHES = (
    "Python needs the value of a tensor. Choose with torch.where, or return the tensor and use it "
    "outside the step"
)


class Condition(NamedTuple):
    """The step's Python has taken `number` to be what it is now."""

    number: NumberProxy
    line: str
    is_branch: bool
    """Otherwise the value has gone where nothing can follow it."""


class Arithmetic:
    """That of one trace. It also holds the trace's refusal, which the step might catch.

    `on_value(frame, is_branch)` hears of each frame that needs the value of a proxy.
    """

    def __init__(self, on_value: Callable[[FrameType, bool], None], shows_values: bool) -> None:
        self.on_value, self.shows_values = on_value, shows_values
        self.paths: dict[str, str] = {}
        """What the user calls each input, by its name."""
        self.steps: list[NumberProxy | Condition] = []
        self.refusal: Unsavable | None = None

    def input(self, value: Any, path: str, is_late: bool = False) -> NumberProxy:
        number = self._new(value, is_late)
        number.roots, number.count = frozenset([number.name]), number.name
        self.paths[number.name] = path
        return number

    def read(self, formula: Any, value: Any) -> NumberProxy:
        """The value of a tensor, which the host has a formula for."""
        number = self.input(value, "the value of a tensor")
        number.formula = formula
        self.steps.append(number)
        return number

    def apply(self, text: str, function: Callable[..., Any], *operands: Any) -> NumberProxy:
        own, values = (
            [x for x in operands if isinstance(x, NumberProxy)],
            [*map(value_of, operands)],
        )
        value = function(*values)
        if function in (max, min) and float in map(kind_of, values):
            value = float(value)
        if function is operator.pow and isinstance(value, float):
            text = "pow({}, {})"
        names = (x.name if isinstance(x, NumberProxy) else f"({kind_of(x)(x)!r})" for x in operands)
        number = self._new(value, any(x.is_late for x in own))
        number.formula, number.call = text.format(*names), (function, operands)
        number.roots = frozenset().union(*(x.roots for x in own))
        self.steps.append(number)
        return number

    def _new(self, value: Any, is_late: bool) -> NumberProxy:
        kind, name = kind_of(value), f"n{len(self.paths) + len(self.steps)}"
        made = {bool: _Bool, int: _Int, float: _Float}[kind]
        return made(self, name, kind(1 if is_late else value), is_late)

    def subject(self, number: NumberProxy) -> str:
        return " or ".join(path for name, path in self.paths.items() if name in number.roots)

    def refuse(self, cause: str) -> NoReturn:
        remark = remark_here(cause)
        self.refusal = self.refusal or Unsavable(f"{remark.line}: {remark.text}")
        raise self.refusal


def _method(text: str, function: Callable[..., Any], is_reflected: bool = False) -> Any:
    def method(self: NumberProxy, *others: Any) -> Any:
        if not all(isinstance(other, int | float) for other in others):
            return NotImplemented
        operands = (*others, self) if is_reflected else (self, *others)
        result = self.arithmetic.apply(text, function, *operands)
        if others and type(others[0]) in (int, float):
            if function in (operator.add, operator.sub) and not is_reflected:
                result.count = self.count
            elif type(result.value) is bool and self.value > others[0]:
                result.outgrown = self.count
        return result

    return method


def _pair(sign: str, function: Callable[..., Any]) -> tuple[Any, Any]:
    return _method(f"{{}} {sign} {{}}", function), _method(f"{{}} {sign} {{}}", function, True)


class NumberProxy:
    """To `isinstance` it is a plain number. PyTorch's functions accept it as a symbolic one."""

    def __init__(self, arithmetic: Arithmetic, name: str, value: Any, is_late: bool) -> None:
        self.arithmetic, self.name, self.value = arithmetic, name, value
        self.is_late = is_late
        """Whether only the program can compute it. Its `value` then shows no more than its type."""
        self.formula: Any = None
        self.call: tuple[Callable[..., Any], tuple[Any, ...]] | None = None
        self.roots = frozenset[str]()
        """The inputs that it follows from."""
        self.count: str | None = None
        """The input that it is a constant away from."""
        self.outgrown: str | None = None
        """Of a comparison: the input whose rise cannot change it any more."""

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.value)

    @property
    def node(self) -> NoReturn:
        """PyTorch's own arithmetic on symbols begins here."""
        self.arithmetic.refuse(LOSES_TRACK.format(self.arithmetic.subject(self)))

    def assumed(self, is_branch: bool = True) -> Any:
        arithmetic = self.arithmetic
        arithmetic.on_value(sys._getframe(1), is_branch)
        if self.is_late:
            arithmetic.refuse(_BRANCHES if is_branch else LOSES_TRACK.format("a tensor's value"))
        arithmetic.steps.append(Condition(self, remark_here("").line, is_branch))
        return self.value

    def __bool__(self) -> bool:
        return self.assumed() if type(self.value) is bool else bool(self != 0)

    def __index__(self) -> int:
        return operator.index(self.assumed())

    def __hash__(self) -> int:
        return hash(self.assumed())

    def __float__(self) -> float:
        return float(self.assumed(is_branch=False))

    def __int__(self) -> int:
        return int(self.assumed(is_branch=False))

    def __round__(self, digits: int | None = None) -> Any:
        if digits is None:
            return self.arithmetic.apply("round({})", round, self)
        return round(self.assumed(is_branch=False), digits)

    def __pos__(self) -> Any:
        return self * 1

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __format__(self, style: str = "") -> str:
        """It may be printed. If the text is used, two traces differ, which is refused."""
        if not self.arithmetic.shows_values:
            return "<a number that varies>"
        return "?" if self.is_late else format(self.value, style)

    def __deepcopy__(self, _: Any = None) -> NumberProxy:
        return self

    __repr__ = __str__ = __format__
    __copy__ = __deepcopy__
    __add__, __radd__ = _pair("+", operator.add)
    __sub__, __rsub__ = _pair("-", operator.sub)
    __mul__, __rmul__ = _pair("*", operator.mul)
    __truediv__, __rtruediv__ = _pair("/", operator.truediv)
    __floordiv__, __rfloordiv__ = _pair("//", operator.floordiv)
    __mod__, __rmod__ = _pair("%", operator.mod)
    __pow__, __rpow__ = _pair("**", operator.pow)
    __and__, __rand__ = _pair("&", operator.and_)
    __or__, __ror__ = _pair("|", operator.or_)
    __xor__, __rxor__ = _pair("^", operator.xor)
    __eq__, __ne__ = _method("{} == {}", operator.eq), _method("{} != {}", operator.ne)
    __lt__, __le__ = _method("{} < {}", operator.lt), _method("{} <= {}", operator.le)
    __gt__, __ge__ = _method("{} > {}", operator.gt), _method("{} >= {}", operator.ge)
    __neg__, __abs__ = _method("-{}", operator.neg), _method("abs({})", abs)
    __floor__, __ceil__ = _method("floor({})", math.floor), _method("ceil({})", math.ceil)
    __trunc__ = _method("trunc({})", math.trunc)


class _Bool(NumberProxy, torch.SymBool):
    pass


class _Int(NumberProxy, torch.SymInt):
    pass


class _Float(NumberProxy, torch.SymFloat):
    pass


def kind_of(number: Any) -> type:
    return next(kind for kind in (bool, int, float) if isinstance(number, kind))


def value_of(value: Any) -> Any:
    return value.value if isinstance(value, NumberProxy) else value


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)
