"""Stand-ins for the numbers that vary, which note each operation that Python does on them.

Symbolic algebra would reorder the operations, and so round otherwise than the live step.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch

from torchweft.core.errors import Unsavable
from torchweft.frontend.origins import remark_here

LOSES_TRACK = (
    "`float`, `int` or a function such as `math.cos` takes {}, and a saved step cannot follow it "
    "there. Use Python's operators or PyTorch's functions, or do this outside the step"
)
BRANCHES = (
    "Python needs the value of a tensor. Choose with torch.where, or return the tensor and use it "
    "outside the step"
)


class Condition(NamedTuple):
    """The step's Python has taken `number` to be what it is now."""

    number: StandIn
    line: str
    is_branch: bool
    """Otherwise the value has gone where nothing can follow it."""


class Arithmetic:
    """That of one dry run. It also holds the run's refusal, which the step might catch."""

    def __init__(self) -> None:
        self.paths: dict[str, str] = {}
        """What the user calls each input, by its name."""
        self.steps: list[StandIn | Condition] = []
        self.refusal: Unsavable | None = None

    def input(self, value: Any, path: str, is_late: bool = False) -> StandIn:
        """A late one is known only once the program has run."""
        number = self._new(value, "", is_late)
        number.roots, number.count = frozenset([number.name]), number.name
        self.paths[number.name] = path
        return number

    def apply(self, text: str, function: Callable[..., Any], *operands: Any) -> StandIn:
        value = function(*map(value_of, operands))
        names = (x.name if isinstance(x, StandIn) else f"({kind_of(x)(x)!r})" for x in operands)
        if function is operator.pow and isinstance(value, float):
            text = "pow({}, {})"
        own = [x for x in operands if isinstance(x, StandIn)]
        number = self._new(value, text.format(*names), any(x.is_late for x in own))
        number.roots = frozenset().union(*(x.roots for x in own))
        self.steps.append(number)
        return number

    def _new(self, value: Any, text: str, is_late: bool) -> StandIn:
        kind, name = kind_of(value), f"n{len(self.paths) + len(self.steps)}"
        made = {bool: _Bool, int: _Int, float: _Float}[kind]
        return made(self, name, kind(value), text, is_late)

    def subject(self, number: StandIn) -> str:
        return " or ".join(path for name, path in self.paths.items() if name in number.roots)

    def refuse(self, cause: str) -> NoReturn:
        remark = remark_here(cause)
        self.refusal = self.refusal or Unsavable(f"{remark.line}: {remark.text}")
        raise self.refusal


def _method(text: str, function: Callable[..., Any], is_reflected: bool = False) -> Any:
    def method(self: StandIn, *others: Any) -> Any:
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


class StandIn:
    """To `isinstance` it is a plain number. PyTorch's functions accept it as a symbolic one."""

    def __init__(
        self, arithmetic: Arithmetic, name: str, value: Any, text: str, is_late: bool
    ) -> None:
        self.arithmetic, self.name, self.value = arithmetic, name, value
        self.text, self.is_late = text, is_late
        self.setting = value
        """What a stock optimizer gets. It may be an integer that can be set to any float."""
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
        if self.is_late:
            arithmetic.refuse(BRANCHES if is_branch else LOSES_TRACK.format("a tensor's value"))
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

    def __repr__(self, *_: str) -> str:
        """It may be printed. If the text is used, the dry runs differ, which is refused."""
        return "<a number that varies>"

    def __deepcopy__(self, _: Any = None) -> StandIn:
        return self

    __format__ = __str__ = __repr__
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


class _Bool(StandIn, torch.SymBool):
    pass


class _Int(StandIn, torch.SymInt):
    pass


class _Float(StandIn, torch.SymFloat):
    pass


def kind_of(number: Any) -> type:
    return next(kind for kind in (bool, int, float) if isinstance(number, kind))


def value_of(value: Any) -> Any:
    return value.value if isinstance(value, StandIn) else value
