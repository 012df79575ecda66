"""What a lowering rule works with, and the tables that rules are kept in."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import sympy
import torch

from torchweft.compat.attributes import schema_of
from torchweft.compat.private import OpOverload, OpOverloadPacket
from torchweft.ir import expr as ex
from torchweft.ir import index as ix
from torchweft.ir import stages
from torchweft.ir.dtypes import DType
from torchweft.ir.expr import Expr
from torchweft.ir.index import Index, Shape, Size
from torchweft.ir.machine import Machine, Machines
from torchweft.lowering.sizes import Sizes, source
from torchweft.lowering.values import Value, lazy

Rule = Callable[..., Any]
S = TypeVar("S", bound=stages.Stage)


class Declined(Exception):
    """Raised by a rule for a case that it leaves to PyTorch."""


class BetterInPyTorch(Declined):
    """Raised by a rule for a case that it could lower, but that PyTorch's library runs faster."""


def require(holds: object) -> None:
    """Tracing lets through some arguments that eager refuses. PyTorch raises for those."""
    if not holds:
        raise Declined


def checked(x: torch.Tensor, holds: torch.Tensor, message: str) -> torch.Tensor:
    """For a decomposition: `x`, but the program raises a `RuntimeError` unless all of `holds`."""
    return torch.ops.aten._functional_assert_async.msg(holds.all(), message, x)


def overloads(ops: Iterable[Any]) -> list[Any]:
    """A packet stands for those of its overloads that write to nothing and return tensors."""
    found = []
    for op in ops:
        if not isinstance(op, OpOverloadPacket):
            found.append(op)
            continue
        for overload in (getattr(op, name) for name in op.overloads()):
            schema = schema_of(overload)
            named = any(
                "Dimname" in str(a.real_type) or a.name == "names" for a in schema.arguments
            )
            returns_tensors = all("Tensor" in str(result.type) for result in schema.returns)
            if returns_tensors and not schema.is_mutable and not named:
                found.append(overload)
    return found


def schema_arguments(op: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> list[Any]:
    """Every argument by position, with defaults filled in."""
    if not isinstance(op, OpOverload):
        return list(args)
    omitted = schema_of(op).arguments[len(args) :]
    return [*args, *(kwargs.get(argument.name, argument.default_value) for argument in omitted)]


class Rules(dict[Any, Rule]):
    """A rule takes the builder, then each argument of the operator's schema, by position."""

    def __call__(self, *ops: Any) -> Callable[[Rule], Rule]:
        def register(rule: Rule) -> Rule:
            self.update(dict.fromkeys(overloads(ops), rule))
            return rule

        return register


@dataclass(frozen=True)
class Expected:
    """A tensor as eager would lay it out."""

    shape: Shape
    strides: Shape
    dtype: DType


class Builder:
    """Collects stages in program order. The five attributes describe the operator at hand.

    A rule that asks anything more of the graph must add that to a region's form, in `regions.py`.
    """

    origin: stages.Origin
    device: str
    results: list[Expected]
    first: Expected
    """Its first tensor operand."""
    is_repeat: bool
    """Whether it computes again what a forward has computed."""

    def __init__(self, sizes: Sizes, machines: Machines) -> None:
        self.sizes, self.machines = sizes, machines
        self.steps: list[stages.Stage | stages.Call | stages.Region] = []
        self.conditions: list[sympy.Basic] = []
        self._numbers = itertools.count()
        self._host_scalars: dict[Any, stages.Stage] = {}

    def nested(self) -> Builder:
        """For the body of a loop or a region, whose stages are its own."""
        inner = Builder(self.sizes, self.machines)
        inner.conditions, inner._numbers = self.conditions, self._numbers
        return inner

    @property
    def machine(self) -> Machine:
        return self.machines(self.device)

    @property
    def out(self) -> Expected:
        return self.results[0]

    def name(self) -> str:
        return f"t{next(self._numbers)}"

    def is_at_most(self, size: Size, limit: Size) -> bool:
        """Where the answer depends on the call, the program holds only for calls like this one."""
        room = limit - size
        if isinstance(room, int) or ix.is_nonnegative(room):
            return ix.is_nonnegative(room)
        self.conditions.append(sympy.Ge(source(room), 0))
        return self.sizes.holds(self.conditions[-1])

    def add(
        self, kind: type[S], shape: Sequence[Size], dtype: DType | None, *args: Any, **more: Any
    ) -> S:
        more.setdefault("device", self.device)
        stage = kind(self.name(), self.origin, tuple(shape), dtype, *args, **more)
        self.steps.append(stage)
        return stage

    def map(self, shape: Sequence[Size], element: Callable[..., Expr]) -> Value:
        body = element(*ix.axes(shape))
        return Value.of(self.add(stages.Map, shape, body.dtype, body))

    def stage(self, value: Value) -> Value:
        """The value as a stage of its own, so that the scheduler may store it."""
        return value if value.stage else self.map(value.shape, value.at)

    def stored(self, value: Value, may_alias: bool = False) -> Value:
        """The value in memory, in row-major order. `may_alias` spares a needless copy."""
        body, strides = value.at(*ix.axes(value.shape)), ix.dense_strides(value.shape)
        fields = body, strides, may_alias
        return Value.of(self.add(stages.Materialised, value.shape, value.dtype, *fields))

    def each(self, function: Callable[..., Expr], *values: Value) -> Value:
        return self.stage(lazy(function, *values))

    def reduce(
        self,
        op: str,
        value: Value,
        dims: Iterable[int],
        finish: Callable[[Expr], Expr] = lambda folded: folded,
    ) -> Value:
        """Folds `dims` away, leaving each with size one."""
        folded = sorted(dim for dim in dims if value.rank)
        shape = [1 if dim in folded else size for dim, size in enumerate(value.shape)]
        extents = tuple(value.shape[dim] for dim in folded)
        at = list(ix.axes(shape))
        for dim, axis in zip(folded, ix.axes(extents, len(shape)), strict=True):
            at[dim] = axis
        result = finish(ex.Folded(value.dtype, (), ()))
        fields = op, extents, value.at(*at), result
        return Value.of(self.add(stages.Reduce, shape, result.dtype, *fields))

    def unrolled(
        self, shape: Shape, extents: Shape, elements: Mapping[Any, Expr], folded: int = 0
    ) -> Value:
        dtype = next(iter(elements.values())).dtype
        return Value.of(self.add(stages.Unrolled, shape, dtype, extents, folded, elements))

    def update(self, base: Value, *writes: stages.Write, covered: bool = False) -> Value:
        if self.machine.scatters_atomically and any(write.accumulates for write in writes):
            require(not torch.are_deterministic_algorithms_enabled())
            require(base.dtype is not DType.BOOL)
            if (wide := base.dtype.compute) is not base.dtype:
                widened = (replace(write, value=write.value.to(wide)) for write in writes)
                return self.stage(self.update(base.widened, *widened).to(base.dtype))
        start = None if covered else base.at(*ix.axes(base.shape))
        return Value.of(self.add(stages.Update, base.shape, base.dtype, start, writes))

    def number(self, value: Any, dtype: DType) -> Expr:
        """A Python number, a size or a symbolic scalar, converted as PyTorch converts it."""
        if isinstance(value, ix.Polynomial):
            value = source(value)
        if isinstance(value, sympy.Basic):
            return self._host_scalar(value).at().to(dtype)
        if isinstance(value, complex):
            raise Declined
        if dtype.is_float:
            return ex.const(float(value), dtype.compute).to(dtype)
        if dtype is DType.BOOL:
            return ex.const(bool(value), dtype)
        least, greatest = map(int, dtype.limits)
        if isinstance(value, float) and not least <= value <= greatest:
            raise Declined
        return ex.const((int(value) - least) % (greatest - least + 1) + least, dtype)

    def _host_scalar(self, value: sympy.Basic) -> stages.Stage:
        if value not in self._host_scalars:
            dtype = DType.I64 if scalar_kind(value) is not float else DType.F64
            self._host_scalars[value] = self.add(stages.HostScalar, (), dtype, value)
        return self._host_scalars[value]


def scalar_kind(value: Any) -> type:
    if not isinstance(value, sympy.Basic):
        return type(value)
    if not isinstance(value, sympy.Expr):
        return bool
    return int if value.is_integer else float


def write(
    value: Value, coordinates: Callable[..., Sequence[Index]], accumulates: bool = False
) -> stages.Write:
    at = ix.axes(value.shape)
    return stages.Write(value.shape, tuple(coordinates(*at)), value.at(*at), accumulates)
