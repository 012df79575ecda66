"""Views, and the operators that only move elements: padding, joining and the views' gradients."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import torch

from torchweft.core import graph
from torchweft.ir import expr as ex
from torchweft.ir import index as ix
from torchweft.ir.dtypes import DType
from torchweft.ir.expr import Expr
from torchweft.ir.index import Index, Shape, Size
from torchweft.lowering.builder import Builder, Declined, Expected, Rule, Rules, require, write
from torchweft.lowering.values import Value, filled, replaced

aten = torch.ops.aten
RULES = Rules()

_RESHAPES = (aten.view.default, aten._unsafe_view, aten.squeeze, aten.unsqueeze)
_COPIES = (aten.alias, aten.detach, aten.clone, aten.lift_fresh_copy)
RULES(*_RESHAPES, *_COPIES)(lambda b, x, *_: x.reshape(b.out.shape))
RULES(aten.expand)(lambda b, x, *_: x.expand(b.out.shape))
RULES(aten.permute)(lambda b, x, dims: x.permute(dims))
RULES(aten.t)(lambda b, x: x.permute(range(x.rank)[::-1]))


@RULES(aten.transpose.int)
def transpose(b: Builder, x: Value, first: int, second: int) -> Value:
    swap = {x.dim(first): x.dim(second), x.dim(second): x.dim(first)}
    return x.permute([swap.get(dim, dim) for dim in range(x.rank)])


def narrow(x: Value, dim: int, start: Size, length: Size, step: Size = 1) -> Value:
    shape = replaced(x.shape, dim, length)
    return x.view(shape, lambda *at: replaced(at, dim, start + at[dim] * step))


def _from_the_front(b: Builder, place: Any, extent: Size) -> Size:
    """A position that may count from the end."""
    size = b.sizes.size(place)
    if ix.is_nonnegative(size):
        return size
    if ix.is_nonnegative(-size - 1):
        return b.sizes.at_least_zero(size + extent)
    raise Declined


def _slice(b: Builder, shape: Shape, x: Value, dim: int, start: Any, _: Any, step: Any) -> Value:
    dim = x.dim(dim)
    first = _from_the_front(b, start or 0, x.shape[dim])
    return narrow(x, dim, first, shape[dim], b.sizes.size(step))


def _select(b: Builder, shape: Shape, x: Value, dim: int, place: Any) -> Value:
    dim = x.dim(dim)
    chosen = _from_the_front(b, place, x.shape[dim])
    if not isinstance(place, int) and not ix.is_within(chosen, x.shape[dim]):
        raise Declined  # Eager raises if it is out of range.
    return x.view(shape, lambda *at: (*at[:dim], chosen, *at[dim:]))


def _diagonal(b: Builder, shape: Shape, x: Value, offset: int, first: int, second: int) -> Value:
    shifts = {x.dim(first): max(-offset, 0), x.dim(second): max(offset, 0)}

    def source(*at: Index) -> list[Index]:
        others = iter(at)
        return [at[-1] + shifts[dim] if dim in shifts else next(others) for dim in range(x.rank)]

    return x.view(shape, source)


def _unfold(b: Builder, shape: Shape, x: Value, dim: int, _: int, step: int) -> Value:
    if x.rank == 0:
        return x.expand(shape)
    dim = x.dim(dim)
    return x.view(shape, lambda *at: replaced(at[:-1], dim, at[dim] * step + at[-1]))


def _scatter(b: Builder, view: Rule, base: Value, value: Value, *args: Any, adds: bool) -> Value:
    """Writes `value` where `view` would read: the view is taken of the coordinates themselves."""
    if 0 in value.shape:
        return base.reshape(base.shape)
    coordinates = view(b, value.shape, Value(base.shape, base.dtype, lambda *at: at), *args)
    return b.update(base, write(value.to(base.dtype), coordinates.at, adds))


def zeros(like: Expected | Value) -> Value:
    return filled(like.shape, ex.const(0, like.dtype))


def _fills_view(b: Builder, op: Any, base: Value, value: Value, *args: Any) -> bool:
    """Whether `value` has the shape of the view, which tracing a scatter does not check."""
    try:
        whole = torch.empty([*map(ix.hint, base.shape)], device="meta")
        part = op(whole, *(arg if arg is None else b.sizes.hint(arg) for arg in args))
    except (IndexError, RuntimeError):
        return False
    return part.shape == tuple(map(ix.hint, value.shape))


def _register_view(view: Rule, op: Any, scatter: Any, backward: Any) -> None:
    def put(b: Builder, base: Value, value: Value, *args: Any) -> Value:
        require(_fills_view(b, op, base, value, *args))
        places = view(b, value.shape, Value(base.shape, base.dtype, lambda *at: at), *args)
        ends = zip(places.at(*(n - 1 for n in value.shape)), base.shape, strict=True)
        require(all(b.is_at_most(last + 1, extent) for last, extent in ends))
        return _scatter(b, view, base, value, *args, adds=False)

    RULES(op)(lambda b, *args: view(b, b.out.shape, *args))
    if scatter:
        RULES(scatter)(put)
    RULES(backward)(
        lambda b, grad, _, *args: _scatter(b, view, zeros(b.out), grad, *args, adds=not scatter)
    )


_register_view(_slice, aten.slice.Tensor, aten.slice_scatter, aten.slice_backward)
_register_view(_select, aten.select.int, aten.select_scatter, aten.select_backward)
_register_view(_diagonal, aten.diagonal.default, aten.diagonal_scatter, aten.diagonal_backward)
_register_view(_unfold, aten.unfold, None, aten.unfold_backward)


def placed(x: Value, shape: Shape, starts: Sequence[Size], around: Value) -> Value:
    """`x`, moved to `starts` within `shape`, and `around` wherever it is not."""

    def element(*at: Index) -> Expr:
        inside = [i - start for i, start in zip(at, starts, strict=True)]
        result = x.at(*map(ix.masked, inside, x.shape))
        elsewhere = around.at(*at)
        for place, extent in zip(inside, x.shape, strict=True):
            if not ix.is_within(place, extent):
                result = ex.select(ex.within(place, extent), result, elsewhere)
        return result

    return Value(shape, x.dtype, element)


@RULES(aten.slice_backward)
def slice_backward(b: Builder, grad: Value, _: Any, dim: int, *bounds: Any) -> Value:
    start, _, step = bounds
    if step != 1:
        return _scatter(b, _slice, zeros(b.out), grad, dim, *bounds, adds=False)
    dim = grad.dim(dim)
    starts = replaced([0] * grad.rank, dim, _from_the_front(b, start, b.out.shape[dim]))
    return b.stage(placed(grad, b.out.shape, starts, zeros(b.out)))


@RULES(aten.constant_pad_nd)
def constant_pad(b: Builder, x: Value, pads: Sequence[Any], fill: Any) -> Value:
    starts = [0] * (x.rank - len(pads) // 2) + [*b.sizes.shape(pads[::2][::-1])]
    return b.stage(placed(x, b.out.shape, starts, filled(b.out.shape, b.number(fill, x.dtype))))


def _starts(lengths: Sequence[Size]) -> list[Size]:
    return list(itertools.accumulate(lengths[:-1], initial=0))


@RULES(aten.cat.default)
def cat(b: Builder, given: Sequence[Value], dim: int) -> Value:
    pieces = [piece.to(b.out.dtype) for piece in given if 0 not in piece.shape]
    dim = pieces[0].dim(dim)
    starts = _starts([piece.shape[dim] for piece in pieces])
    writes = [
        write(piece, lambda *at, start=start: replaced(at, dim, at[dim] + start))
        for piece, start in zip(pieces, starts, strict=True)
    ]
    return b.update(zeros(b.out), *writes, covered=True)


@RULES(aten.stack.default)
def stack(b: Builder, pieces: Sequence[Value], dim: int) -> Value:
    dim %= len(b.out.shape)
    return cat(b, [piece.reshape(replaced(b.out.shape, dim, 1)) for piece in pieces], dim)


@RULES(aten.split.Tensor, aten.unsafe_split.Tensor)
@RULES(aten.split_with_sizes, aten.unsafe_split_with_sizes)
def split(b: Builder, x: Value, _: Any, dim: int) -> list[Value]:
    dim = x.dim(dim)
    lengths = [result.shape[dim] for result in b.results]
    return [narrow(x, dim, *piece) for piece in zip(_starts(lengths), lengths, strict=True)]


@RULES(aten.unbind.int)
def unbind(b: Builder, x: Value, dim: int) -> list[Value]:
    return [_select(b, result.shape, x, dim, n) for n, result in enumerate(b.results)]


@RULES(aten.flip)
def flip(b: Builder, x: Value, dims: Sequence[int]) -> Value:
    flipped = set(map(x.dim, dims))
    return x.view(
        x.shape, lambda *at: [x.shape[d] - 1 - i if d in flipped else i for d, i in enumerate(at)]
    )


@RULES(aten.repeat)
def repeat(b: Builder, x: Value, _: Any) -> Value:
    return x.view(b.out.shape, lambda *at: [*map(ix.modulo, at[len(at) - x.rank :], x.shape)])


def _edge_pad(b: Builder, x: Value, pads: Sequence[Any], reflects: bool) -> Value:
    starts = b.sizes.shape(pads[::2][::-1])
    kept = x.rank - len(starts)

    def nearest(at: Index, start: Size, extent: Size) -> Index:
        place, last = ex.position(at - start), ex.position(extent - 1)
        if reflects:
            place = last - ex.apply("abs", last - ex.apply("abs", place))
        else:
            place = ex.apply("min", ex.apply("max", place, 0), last)
        return ex.Indirect(place, extent, False, None).index

    return x.view(
        b.out.shape, lambda *at: (*at[:kept], *map(nearest, at[kept:], starts, x.shape[kept:]))
    )


def _register_edge_pad(name: str, reflects: bool) -> None:
    def backward(b: Builder, grad: Value, x: Value, pads: Sequence[Any]) -> Value:
        b.results = [Expected(grad.shape, (), grad.dtype)]
        coordinates = _edge_pad(b, Value(x.shape, x.dtype, lambda *at: at), pads, reflects)
        return b.update(zeros(x), write(grad, coordinates.at, accumulates=True))

    RULES(getattr(aten, name))(lambda b, x, pads: b.stage(_edge_pad(b, x, pads, reflects)))
    RULES(getattr(aten, f"{name}_backward"))(backward)


for _rank in (1, 2, 3):
    _register_edge_pad(f"reflection_pad{_rank}d", reflects=True)
    _register_edge_pad(f"replication_pad{_rank}d", reflects=False)


def _triangle(b: Builder, x: Value, diagonal: Any, upper: bool) -> Value:
    def element(*at: Index) -> Expr:
        above = ex.position(at[-1] - at[-2]) - b.number(diagonal, DType.I64)
        return ex.select(above >= 0 if upper else above <= 0, x.at(*at), 0)

    return b.map(x.shape, element)


RULES(aten.triu)(lambda b, x, diagonal: _triangle(b, x, diagonal, upper=True))
RULES(aten.tril)(lambda b, x, diagonal: _triangle(b, x, diagonal, upper=False))


def _strided(b: Builder, shape: Shape, base: Value, strides: Any, offset: Any) -> Value:
    """The memory of `base` has no gaps, so a place in it is one element's coordinates."""
    order = sorted(range(base.rank), key=lambda dim: -ix.hint(b.first.strides[dim]))
    dense = ix.dense_strides(base.shape, order)
    if any(n != 1 and s != d for n, s, d in zip(base.shape, b.first.strides, dense, strict=True)):
        raise Declined
    memory = base.permute(order).reshape([base.count])
    steps, start = b.sizes.shape(strides), b.sizes.size(offset)
    require(b.is_at_most(start + ix.span(shape, steps), base.count))
    return memory.view(shape, lambda *at: [start + ix.flat_offset(at, steps)])


RULES(graph.strided_view)(lambda b, base, _, *place: _strided(b, b.out.shape, base, *place))
RULES(graph.strided_scatter)(lambda b, *args: _scatter(b, _strided, *args, adds=False))
