"""Scalar expressions: immutable graphs whose nodes compare by identity.

The operands of `Apply` share one compute type, so every conversion is an explicit `cast`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from torchweft.ir import index as ix
from torchweft.ir.buffer import Buffer
from torchweft.ir.dtypes import DType
from torchweft.ir.index import Atom, Axis, Index, Size

Operand: TypeAlias = "Expr | float"
PREDICATES = frozenset({"eq", "ne", "lt", "le", "signbit"})
_ON_BITS = frozenset({"and", "or", "xor", "not", "shl", "shr", "truncdiv"})
_ON_BOOLEANS = frozenset("select eq ne lt le add mul max min and or xor not".split())
_ON_INTEGERS = _ON_BOOLEANS | _ON_BITS | set("sub neg abs floordiv fmod remainder pow".split())


class UndefinedOperation(TypeError):
    """The operation has no meaning for the type of its operands."""


@dataclass(frozen=True)
class Fault:
    """The exception that eager raises. `message` may name `{value}` and `{extent}`."""

    exception: type[Exception]
    message: str


def _operator(op: str, reflected: bool = False) -> Callable[[Expr, Operand], Expr]:
    return lambda a, b: apply(op, b, a) if reflected else apply(op, a, b)


@dataclass(frozen=True, eq=False)
class Expr:
    dtype: DType
    args: tuple[Expr, ...]
    indices: tuple[Index, ...]

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", True)
    __lt__, __gt__ = _operator("lt"), _operator("lt", True)
    __le__, __ge__ = _operator("le"), _operator("le", True)
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    eq, ne = _operator("eq"), _operator("ne")

    def __neg__(self) -> Expr:
        return apply("neg", self)

    def __invert__(self) -> Expr:
        return apply("not", self)

    def __bool__(self) -> bool:
        raise TypeError("an expression has no truth value until the kernel runs")

    def rebuilt(self, args: tuple[Expr, ...], indices: tuple[Index, ...]) -> Expr:
        """As `dataclasses.replace`, in half the time."""
        names: tuple[str, ...] = self.__match_args__
        own = [getattr(self, name) for name in names[3:]]
        return type(self)(self.dtype, args, indices, *own)

    def to(self, dtype: DType) -> Expr:
        return self if dtype is self.dtype else Apply(dtype, (self,), (), "cast")


@dataclass(frozen=True, eq=False)
class Const(Expr):
    value: float


@dataclass(frozen=True, eq=False)
class Apply(Expr):
    op: str


@dataclass(frozen=True, eq=False)
class Load(Expr):
    """The element of a buffer at the offset `indices[0]`; zero outside its `Masked` atoms."""

    buffer: Buffer


@dataclass(frozen=True, eq=False)
class Within(Expr):
    """Whether `indices[0]` lies in `range(extent)`."""

    extent: Size


@dataclass(frozen=True, eq=False)
class Nonzero(Expr):
    """`args[0]`, which must not be zero."""

    fault: Fault


class Position(Expr):
    """`indices[0]` as a value."""


class Checked(Expr):
    """`args[0]`, once the `Indirect` atoms of `indices` are checked, even if no load needs them."""


class Uniform(Expr):
    """A random number in [0, 1): a pure function of the key `args[0]` and of `indices[0]`."""


class Folded(Expr):
    """The result of the reduction that this expression finishes."""


@dataclass(frozen=True)
class Indirect(Atom):
    """An index that is data. One out of range becomes zero, and reports `fault` if there is one."""

    value: Expr
    extent: Size
    wraps: bool
    fault: Fault | None

    def __str__(self) -> str:
        return f"indirect({self.extent})"


def const(value: float, dtype: DType) -> Expr:
    return Const(dtype, (), (), value)


def apply(op: str, *operands: Operand) -> Expr:
    """Plain numbers take the type of the expressions beside them."""
    dtype = next(x.dtype for x in reversed(operands) if isinstance(x, Expr))
    on_integers = _ON_BOOLEANS if dtype is DType.BOOL else _ON_INTEGERS
    if (op in _ON_BITS) if dtype.is_float else (op not in on_integers):
        raise UndefinedOperation(f"{op} of {dtype}")
    args = tuple(x if isinstance(x, Expr) else const(x, dtype) for x in operands)
    return Apply(DType.BOOL if op in PREDICATES else dtype, args, (), op)


def select(condition: Expr, chosen: Operand, otherwise: Operand) -> Expr:
    return apply("select", condition, chosen, otherwise)


def position(index: Index) -> Expr:
    return const(index, DType.I64) if isinstance(index, int) else Position(DType.I64, (), (index,))


def within(index: Index, extent: Size) -> Expr:
    return Within(DType.BOOL, (), (index,), extent)


def load(buffer: Buffer, offset: Index) -> Load:
    return Load(buffer.dtype, (), (offset,), buffer)


def indirects(indices: Iterable[Index]) -> list[Indirect]:
    return [a for index in indices for a in ix.atoms(index) if isinstance(a, Indirect)]


def children(expr: Expr) -> tuple[Expr, ...]:
    if not expr.indices:
        return expr.args
    return (*expr.args, *[atom.value for atom in indirects(expr.indices)])


def walk(*roots: Expr) -> Iterator[Expr]:
    """Each expression once, after all that it needs."""
    seen: set[Expr] = set()
    pending = [(root, False) for root in reversed(roots)]
    while pending:
        expr, ready = pending.pop()
        if ready:
            yield expr
        elif expr not in seen:
            seen.add(expr)
            pending.append((expr, True))
            pending += [(child, False) for child in reversed(children(expr))]


def can_fault(expr: Expr) -> bool:
    """Whether this node itself, apart from its children, may report a fault."""
    return isinstance(expr, Nonzero) or any(atom.fault for atom in indirects(expr.indices))


class Rewriter:
    """Puts indices in the place of axes, and passes each rebuilt node through `rule`."""

    def __init__(
        self, axes: Mapping[int, Index] | None = None, rule: Callable[[Any], Expr] | None = None
    ) -> None:
        self._axes, self._rule = axes, rule
        self._done: dict[Expr, Expr] = {}
        self._indices: dict[Index, Index] = {}

    def __call__(self, expr: Expr) -> Expr:
        if expr not in self._done:
            args, indices = tuple(map(self, expr.args)), tuple(map(self.index, expr.indices))
            same = args == expr.args and indices == expr.indices
            rebuilt = expr if same else expr.rebuilt(args, indices)
            self._done[expr] = self._rule(rebuilt) if self._rule else rebuilt
        return self._done[expr]

    def index(self, index: Index) -> Index:
        if self._axes is None and not indirects([index]):
            return index
        if index not in self._indices:
            self._indices[index] = ix.replace(index, self._atom)
        return self._indices[index]

    def _atom(self, atom: Atom) -> Index:
        if isinstance(atom, Axis) and self._axes is not None:
            return self._axes[atom.position]
        if isinstance(atom, Indirect):
            return replace(atom, value=self(atom.value)).index
        return atom.rebuilt(*map(self.index, atom.operands))


def loops_of(expr: Expr) -> set[int]:
    """The positions of the loops that the value depends on."""
    found = (atom for node in walk(expr) for index in node.indices for atom in ix.atoms(index))
    return {atom.position for atom in found if isinstance(atom, Axis)}
