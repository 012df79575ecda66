"""Reductions, scans and softmax. What needs a statistic of its row takes one more pass over it."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from torchweft.ir import expr as ex
from torchweft.ir import index as ix
from torchweft.ir import stages
from torchweft.ir.dtypes import DType
from torchweft.ir.expr import Expr
from torchweft.ir.index import Index
from torchweft.lowering.builder import BetterInPyTorch, Builder, Declined, Rule, Rules, require
from torchweft.lowering.pointwise import exp, log, maximum, sqrt
from torchweft.lowering.values import Value, filled, lazy, replaced
from torchweft.lowering.views import narrow, placed

aten = torch.ops.aten
RULES = Rules()
Dims = int | Sequence[int] | None


def _dims(x: Value, dims: Dims) -> list[int]:
    """None and the empty list both mean every dimension."""
    given = [dims] if isinstance(dims, int) else dims or range(x.rank)
    return [x.dim(dim) for dim in given if x.rank]


def count(b: Builder, x: Value, dims: Sequence[int]) -> Expr:
    return b.number(ix.product(x.shape[dim] for dim in dims), x.dtype)


def mean(
    b: Builder, x: Value, dims: Sequence[int], finish: Callable[[Expr], Expr] = lambda m: m
) -> Value:
    return b.reduce("add", x, dims, lambda total: finish(total / count(b, x, dims)))


def squared_distance(x: Value, centre: Value) -> Value:
    return lazy(lambda value, middle: (value - middle) * (value - middle), x, centre)


def _fold(op: str) -> Rule:
    def rule(b: Builder, x: Value, dims: Dims = None, *_: Any) -> Value:
        dtype = b.out.dtype
        source = x.to(dtype).widened
        return b.reduce(op, source, _dims(x, dims), lambda r: r.to(dtype)).reshape(b.out.shape)

    return rule


def _over_everything(rule: Rule) -> Rule:
    def whole(b: Builder, x: Value, *_: Any) -> Value:
        if b.sizes.depends_on_data(x.count):
            raise BetterInPyTorch  # Whether to split it over threads can only be told at run time.
        return rule(b, x)

    return whole


def _truth(op: str) -> Rule:
    def rule(b: Builder, x: Value, dims: Dims = None, *_: Any) -> Value:
        folded = [] if dims == [] else _dims(x, dims)
        return b.reduce(op, x.to(DType.BOOL), folded).to(b.out.dtype).reshape(b.out.shape)

    return rule


@RULES(aten.mean.dim)
def _mean(b: Builder, x: Value, dims: Dims = None, *_: Any) -> Value:
    dtype = b.out.dtype
    return mean(b, x.to(dtype.compute), _dims(x, dims), lambda m: m.to(dtype)).reshape(b.out.shape)


RULES(aten.sum.dim_IntList)(_fold("add"))
RULES(aten.prod.dim_int)(_fold("mul"))
RULES(aten.amax, aten.max.default)(_fold("max"))
RULES(aten.amin, aten.min.default)(_fold("min"))
RULES(aten.sum.default)(_over_everything(_fold("add")))
RULES(aten.prod.default)(_over_everything(_fold("mul")))
RULES(aten.mean.default)(_over_everything(_mean))
RULES(aten.any)(_truth("max"))
RULES(aten.all)(_truth("min"))


def first_match(b: Builder, x: Value, best: Value, dims: Sequence[int]) -> Value:
    """The row-major position along `dims` of the first NaN or element equal to `best`."""
    extents = [x.shape[dim] for dim in dims]
    strides, everywhere, total = (
        ix.dense_strides(extents),
        best.expand(x.shape),
        ix.product(extents),
    )
    dtype = DType.I32 if isinstance(total, int) and total < 2**31 else DType.I64

    def candidate(*at: ix.Index) -> Expr:
        value, place = x.at(*at), ix.flat_offset([at[dim] for dim in dims], strides)
        matches = value.eq(everywhere.at(*at)) | value.ne(value)
        return ex.select(matches, ex.position(place).to(dtype), dtype.limits[1])

    return b.reduce("min", Value(x.shape, dtype, candidate), dims, lambda p: p.to(DType.I64))


def _extreme(op: str) -> Rule:
    def rule(b: Builder, x: Value, dim: int | None, *_: Any) -> tuple[Value, Value]:
        best = b.reduce(op, x.widened, _dims(x, dim))
        place = first_match(b, x.widened, best, _dims(x, dim))
        return best.to(x.dtype).reshape(b.out.shape), place.reshape(b.out.shape)

    return rule


RULES(aten.max.dim)(_extreme("max"))
RULES(aten.min.dim)(_extreme("min"))
RULES(aten.argmax)(lambda *args: _extreme("max")(*args)[1])
RULES(aten.argmin)(lambda *args: _extreme("min")(*args)[1])


def _spread(finish: Callable[[Expr], Expr], with_mean: bool) -> Rule:
    def rule(b: Builder, given: Value, dim: Dims, correction: Any, _: bool) -> Any:
        x, dims, dtype = given.widened, _dims(given, dim), b.out.dtype
        lost = b.number(1 if correction is None else correction, x.dtype)
        freedom = maximum(count(b, x, dims) - lost, 0)
        # Eager keeps the mean in float64. The mean of the residuals is what rounding it lost.
        rough = mean(b, x, dims)
        rest = mean(b, lazy(Expr.__sub__, x, rough), dims)
        squares = squared_distance(lazy(Expr.__sub__, x, rough), rest)
        spread = b.reduce("add", squares, dims, lambda total: finish(total / freedom).to(dtype))
        centre = b.each(lambda m, r: ex.select(r.eq(r), m + r, m).to(dtype), rough, rest)
        results = spread.reshape(b.out.shape), centre.reshape(b.out.shape)
        return results if with_mean else results[0]

    return rule


RULES(aten.var.correction)(_spread(lambda v: v, with_mean=False))
RULES(aten.var_mean.correction)(_spread(lambda v: v, with_mean=True))
RULES(aten.std.correction)(_spread(sqrt, with_mean=False))
RULES(aten.std_mean.correction)(_spread(sqrt, with_mean=True))


@RULES(aten.linalg_vector_norm)
def vector_norm(b: Builder, x: Value, order: Any, dims: Dims, *_: Any) -> Value:
    if not isinstance(order, int | float):
        raise Declined
    norms: dict[float, tuple[str, Callable[[Expr], Expr], Callable[[Expr], Expr]]] = {
        0: ("add", lambda v: v.ne(0).to(v.dtype), lambda r: r),
        1: ("add", lambda v: v, lambda r: r),
        2: ("add", lambda v: v * v, sqrt),
        math.inf: ("max", lambda v: v, lambda r: r),
        -math.inf: ("min", lambda v: v, lambda r: r),
    }
    general = "add", lambda v: ex.apply("pow", v, order), lambda r: ex.apply("pow", r, 1 / order)
    op, term, root = norms.get(order, general)
    dtype, folded = b.out.dtype, _dims(x, dims)
    if all(x.shape[dim] == 1 for dim in folded) and order != 0:
        op, term, root = norms[1]  # Eager takes no power of a lone element, which might overflow.
    terms = lazy(lambda v: term(ex.apply("abs", v)), x.to(dtype.compute))
    return b.reduce(op, terms, folded, lambda r: root(r).to(dtype)).reshape(b.out.shape)


def _in_chunks(x: Value, dim: int, length: int, fill: float) -> Value:
    """`dim` becomes two, of which the second has `length`. The last chunk is filled up."""
    count = ix.floordiv(x.shape[dim] + length - 1, length)
    shape = replaced(x.shape, dim, count * length)
    whole = placed(x, shape, [0] * x.rank, filled(shape, ex.const(fill, x.dtype)))
    return whole.view(
        replaced(x.shape, dim, count, length),
        lambda *at: (*at[:dim], at[dim] * length + at[dim + 1], *at[dim + 2 :]),
    )


def _running(b: Builder, op: str, x: Value, dim: int) -> Value:
    return Value.of(b.add(stages.Cumulative, x.shape, x.dtype, op, dim, x.at(*ix.axes(x.shape))))


def _running_sum_in_chunks(b: Builder, x: Value, dim: int, length: int) -> Value:
    """Each chunk is scanned by itself, and gets the total of those before it."""
    inner = _running(b, "add", _in_chunks(x, dim, length, 0), dim + 1)
    totals = _running(b, "add", narrow(inner, dim + 1, length - 1, 1), dim)

    def element(*at: Index) -> Expr:
        chunk, place = ix.floordiv(at[dim], length), ix.modulo(at[dim], length)
        before = totals.at(*replaced(at, dim, ix.masked(chunk - 1, totals.shape[dim]), 0))
        return before + inner.at(*replaced(at, dim, chunk, place))

    return b.map(x.shape, element)


def _scan(op: str) -> Rule:
    def rule(b: Builder, x: Value, dim: int, _: Any) -> Value:
        dtype = b.out.dtype
        if x.rank == 0:
            return b.stage(x.to(dtype))
        require(dtype is not DType.BOOL)
        wide = DType.F64 if dtype is DType.F32 else dtype.compute
        x, dim, length = x.to(dtype).to(wide), x.dim(dim), b.machine.longest_row
        terms = max(ix.hint(x.shape[dim]), 1)
        # A chunk's product could overflow where the whole one does not.
        if (
            op == "add"
            and length
            and b.machine.should_split(ix.hint(x.count) // terms, terms, False)
        ):
            return _running_sum_in_chunks(b, x, dim, length).to(dtype)
        return _running(b, op, x, dim).to(dtype)

    return rule


RULES(aten.cumsum)(_scan("add"))
RULES(aten.cumprod)(_scan("mul"))


def _softmax(b: Builder, x: Value, dim: int, is_safe: bool) -> Value:
    """A safe softmax gives zeros, not NaN, for a row that is all minus infinity."""
    dims, dtype = _dims(x, dim), b.out.dtype
    x = x.to(dtype).widened
    peak = b.reduce("max", x, dims, lambda m: ex.select(m.eq(-math.inf), 0, m) if is_safe else m)
    powers = b.each(lambda value, top: exp(value - top), x, peak)
    scale = b.reduce("add", powers, dims, lambda s: ex.select(s.eq(0), 0, 1 / s))
    return b.each(lambda power, factor: (power * factor).to(dtype), powers, scale)


RULES(aten._softmax)(lambda b, x, dim, _: _softmax(b, x, dim, is_safe=False))
RULES(aten._safe_softmax)(lambda b, x, dim, _: _softmax(b, x, dim, is_safe=True))


def _log_softmax_in_chunks(b: Builder, x: Value, dim: int, length: int) -> Value:
    """The online softmax: each chunk's sum has its own maximum, so one pass over `x` gives both."""
    chunks = _in_chunks(x.widened, dim, length, -math.inf)
    peaks = b.reduce("max", chunks, [dim + 1])
    shifted = lazy(lambda v, m: v - ex.select(m.eq(-math.inf), 0, m), chunks, peaks)
    sums, peak = b.reduce("add", lazy(exp, shifted), [dim + 1]), b.reduce("max", peaks, [dim])
    total = b.reduce("add", lazy(lambda s, m, top: s * exp(m - top), sums, peaks, peak), [dim], log)
    parts = (part.reshape(replaced(x.shape, dim, 1)) for part in (peak, total))
    return b.each(lambda v, top, scale: (v - top - scale).to(b.out.dtype), x.widened, *parts)


@RULES(aten._log_softmax)
def log_softmax(b: Builder, x: Value, dim: int, _: bool) -> Value:
    dims, length = _dims(x, dim), b.machine.longest_row
    if x.rank and length and ix.hint(x.shape[dim]) > 2 * length:
        return _log_softmax_in_chunks(b, x, x.dim(dim), length)
    shifted = lazy(Expr.__sub__, x.widened, b.reduce("max", x.widened, dims))
    total = b.reduce("add", lazy(exp, shifted), dims, log)
    return b.each(lambda value, scale: (value - scale).to(b.out.dtype), shifted, total)


@RULES(aten._softmax_backward_data)
def softmax_backward(b: Builder, grad: Value, y: Value, dim: int, _: Any) -> Value:
    grad, y = grad.widened, y.widened
    dot = b.reduce("add", lazy(Expr.__mul__, grad, y), _dims(y, dim))
    return b.each(lambda g, p, d: (p * (g - d)).to(b.out.dtype), grad, y, dot)


@RULES(aten._log_softmax_backward_data)
def log_softmax_backward(b: Builder, grad: Value, y: Value, dim: int, _: Any) -> Value:
    grad, y = grad.widened, y.widened
    total = b.reduce("add", grad, _dims(y, dim))
    return b.each(lambda g, p, s: (g - exp(p) * s).to(b.out.dtype), grad, y, total)
