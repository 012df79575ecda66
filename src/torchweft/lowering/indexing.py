"""Gathers, scatters, embeddings and the loss that picks a label. Indices are checked."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from torchweft.core import graph
from torchweft.ir import expr as ex
from torchweft.ir import index as ix
from torchweft.ir.dtypes import DType
from torchweft.ir.expr import Expr, Fault
from torchweft.ir.index import Index, Shape, Size
from torchweft.lowering.builder import Builder, Declined, Rules, require, write
from torchweft.lowering.ranges import has_valid_indices
from torchweft.lowering.values import Value, broadcast_shape, filled, lazy, replaced
from torchweft.lowering.views import zeros

aten = torch.ops.aten
RULES = Rules()
Coordinates = Callable[..., Sequence[Index]]

_OUT_OF_BOUNDS = "index {value} is out of bounds for a dimension of size {extent}"
_INDEX_ERROR, _RUNTIME_ERROR = (
    Fault(IndexError, _OUT_OF_BOUNDS),
    Fault(RuntimeError, _OUT_OF_BOUNDS),
)
_BAD_ROW = Fault(IndexError, "index out of range in self: {value} is not one of {extent} rows")
_BAD_LABEL = Fault(IndexError, "Target {value} is out of bounds.")
_NO_REDUCTION, _MEAN = 0, 1


def _pick(value: Expr, extent: Size, fault: Fault | None, wraps: bool = False) -> Index:
    # A bad index becomes zero, so there must be an element there.
    require(value.dtype in (DType.I32, DType.I64) and ix.is_nonnegative(extent - 1))
    return ex.Indirect(value.to(DType.I64), extent, wraps, fault).index


def _if_possible(b: Builder, fault: Fault) -> Fault | None:
    return None if has_valid_indices(b.origin.node, b.sizes) else fault


def _unchecked(atom: ix.Atom) -> Index:
    return (replace(atom, fault=None) if isinstance(atom, ex.Indirect) else atom).index


def _gather(b: Builder, x: Value, shape: Shape, source: Coordinates) -> Value:
    is_valid = has_valid_indices(b.origin.node, b.sizes)

    def element(*at: Index) -> Expr:
        coordinates = tuple(source(*at))
        if b.is_repeat:  # The first time checked these, and a late check would hold up updates.
            return x.at(*(ix.replace(index, _unchecked) for index in coordinates))
        if is_valid:
            return x.at(*coordinates)
        checks = tuple(atom.index for atom in ex.indirects(coordinates))
        return ex.Checked(x.dtype, (x.at(*coordinates),), checks)

    return b.map(shape, element)


def _at_least_1d(x: Value) -> Value:
    return x if x.rank else x.reshape([1])


def _advanced(b: Builder, x: Value, indices: Sequence[Value | None]) -> tuple[Shape, Coordinates]:
    """The shape of `x[indices]`, and where each of its elements is in `x`."""
    given = {dim: index for dim, index in enumerate(indices) if index}
    if not given or any(index.dtype not in (DType.I32, DType.I64) for index in given.values()):
        raise Declined
    common = broadcast_shape(list(given.values()))
    others = [dim for dim in range(x.rank) if dim not in given]
    # Adjacent indices leave their dimensions in place; separated ones move them to the front.
    start = min(given) if max(given) - min(given) + 1 == len(given) else 0
    stop = start + len(common)
    kept, fault = [x.shape[dim] for dim in others], _if_possible(b, _INDEX_ERROR)

    def source(*at: Index) -> list[Index]:
        found = dict(zip(others, at[:start] + at[stop:], strict=True))
        for dim, index in given.items():
            value = index.expand(common).at(*at[start:stop])
            found[dim] = _pick(value, x.shape[dim], fault, wraps=True)
        return [found[dim] for dim in range(x.rank)]

    return (*kept[:start], *common, *kept[start:]), source


@RULES(aten.index.Tensor, aten._unsafe_index.Tensor)
def index(b: Builder, x: Value, indices: Sequence[Value | None]) -> Value:
    return _gather(b, x, *_advanced(b, x, indices))


@RULES(aten.index_put.default, aten._unsafe_index_put, aten._index_put_impl.default)
def index_put(b: Builder, x: Value, indices: Any, values: Value, adds: bool, *_: Any) -> Value:
    if len(indices) == 1 and indices[0].dtype is DType.BOOL and values.count == 1:
        require(indices[0].shape == x.shape[: indices[0].rank])
        mask = indices[0].reshape(indices[0].shape + (1,) * (x.rank - indices[0].rank))

        def put(old: Expr, chosen: Expr, new: Expr) -> Expr:
            return ex.select(chosen, old + new if adds else new, old).to(x.dtype)

        return b.each(put, x.widened, mask, values.to(x.dtype).widened.reshape(()))
    shape, source = _advanced(b, x, indices)
    extra = max(values.rank - len(shape), 0)
    wanted = zip(values.shape[::-1], (*shape[::-1], *[1] * extra), strict=False)
    require(values.dtype is x.dtype and all(n in (1, m) for n, m in wanted))
    values = values.reshape(values.shape[extra:])
    return b.update(x, write(values.expand(shape), source, adds))


def _along(
    x: Value, dim: int, places: Value, fault: Fault | None, wraps: bool = False
) -> Coordinates:
    """Each slice along `dim` goes to, or comes from, the place that a vector names."""
    require(places.rank <= 1)
    places = _at_least_1d(places)
    return lambda *at: replaced(at, dim, _pick(places.at(at[dim]), x.shape[dim], fault, wraps))


@RULES(aten.index_select.default)
def index_select(b: Builder, x: Value, dim: int, places: Value) -> Value:
    x, dim = _at_least_1d(x), x.dim(dim)
    source = _along(x, dim, places, _if_possible(b, _RUNTIME_ERROR if dim == 1 else _BAD_ROW))
    return _gather(b, x, replaced(x.shape, dim, places.count), source).reshape(b.out.shape)


def _require_slices(x: Value, dim: int, places: Value, slices: Value) -> None:
    require(slices.dtype is x.dtype and slices.shape == replaced(x.shape, dim, places.count))


@RULES(aten.index_add.default)
def index_add(b: Builder, x: Value, dim: int, places: Value, terms: Value, alpha: Any) -> Value:
    x, terms, dim = _at_least_1d(x), _at_least_1d(terms), x.dim(dim)
    _require_slices(x, dim, places, terms)
    as_scatter = x.rank > 1 and dim in (0, x.rank - 1) and places.dtype is DType.I64 and alpha == 1
    if alpha != 1:
        factor = b.number(alpha, x.dtype.compute)
        terms = lazy(lambda term: (term * factor).to(x.dtype), terms.widened)
    target = _along(x, dim, places, _if_possible(b, _RUNTIME_ERROR if as_scatter else _BAD_ROW))
    return b.update(x, write(terms, target, accumulates=True)).reshape(b.out.shape)


@RULES(aten.index_copy.default)
def index_copy(b: Builder, x: Value, dim: int, places: Value, slices: Value) -> Value:
    x, dim = _at_least_1d(x), x.dim(dim)
    _require_slices(x, dim, places, _at_least_1d(slices))
    target = _along(x, dim, places, _if_possible(b, _INDEX_ERROR))
    return b.update(x, write(_at_least_1d(slices), target)).reshape(b.out.shape)


def _as_value(b: Builder, value: Any, dtype: DType) -> Value:
    return value.to(dtype) if isinstance(value, Value) else filled((), b.number(value, dtype))


@RULES(aten.index_fill.int_Scalar, aten.index_fill.int_Tensor)
def index_fill(b: Builder, x: Value, dim: int, places: Value, value: Any) -> Value:
    x, dim = _at_least_1d(x), x.dim(dim)
    slices = _as_value(b, value, x.dtype).expand(replaced(x.shape, dim, places.count))
    target = _along(x, dim, places, _INDEX_ERROR, wraps=True)
    return b.update(x, write(slices, target)).reshape(b.out.shape)


def _elementwise(b: Builder, x: Value, dim: int, places: Value) -> Coordinates:
    fault = _if_possible(b, _RUNTIME_ERROR)
    return lambda *at: replaced(at, dim, _pick(places.at(*at), x.shape[dim], fault))


@RULES(aten.gather.default)
def gather(b: Builder, x: Value, dim: int, places: Value, _: bool) -> Value:
    x, places = _at_least_1d(x), _at_least_1d(places)
    return _gather(b, x, places.shape, _elementwise(b, x, x.dim(dim), places)).reshape(b.out.shape)


@RULES(aten.scatter.src, aten.scatter.value)
def scatter(b: Builder, x: Value, dim: int, places: Value, src: Any, adds: bool = False) -> Value:
    x, places, src = _at_least_1d(x), _at_least_1d(places), _as_value(b, src, x.dtype)
    values, dim = src.view(places.shape, lambda *at: at[: src.rank]), x.dim(dim)
    if places.shape == replaced(x.shape, dim, 1):
        return _one_in_each_line(b, x, dim, places, values, adds).reshape(b.out.shape)
    return b.update(x, write(values, _elementwise(b, x, dim, places), adds)).reshape(b.out.shape)


def _one_in_each_line(
    b: Builder, x: Value, dim: int, places: Value, values: Value, adds: bool
) -> Value:
    """As a comparison, which fuses. The backwards of `max` and of picking a logit are such."""

    def put(old: Expr, position: Expr, place: Expr, new: Expr) -> Expr:
        new = (old.to(x.dtype.compute) + new.to(x.dtype.compute)).to(x.dtype) if adds else new
        return ex.select(position.eq(place.to(DType.I64)), new, old)

    positions = Value(x.shape, DType.I64, lambda *at: ex.position(at[dim]))
    if not has_valid_indices(b.origin.node, b.sizes):
        places = checked_index(b, places, x.shape[dim], None)
    return b.each(put, x, positions, places, values)


RULES(aten.scatter_add.default)(lambda *args: scatter(*args, adds=True))


@RULES(aten.scatter_reduce.two)
def scatter_reduce(b: Builder, *args: Any) -> Value:
    if args[-2:] != ("sum", True):
        raise Declined
    return scatter(b, *args[:-2], adds=True)


@RULES(graph.take_rows)
def take_rows(b: Builder, x: Value, count: Any, rows: Value, _: Any) -> Value:
    extent = b.sizes.size(count)
    width: Any = ix.exact_quotient(x.count, extent)
    x, rows = x.reshape((extent, width)), rows.reshape([rows.count])

    def element(n: Index, column: Index) -> Expr:
        row = rows.at(n)
        is_there = (row >= 0) & (row < ex.position(extent))
        return ex.select(is_there, x.at(ex.Indirect(row, extent, False, None).index, column), 0)

    return b.stage(Value((rows.count, width), x.dtype, element).reshape(b.out.shape))


@RULES(graph.checked_index)
def checked_index(b: Builder, index: Value, extent: Any, ignored: int | None) -> Value:
    def element(value: Expr) -> Expr:
        counted = value if ignored is None else ex.select(value.eq(ignored), 0, value)
        fault = _RUNTIME_ERROR if ignored is None else _BAD_LABEL
        return ex.Checked(value.dtype, (value,), (_pick(counted, b.sizes.size(extent), fault),))

    return b.map(index.shape, lambda *at: element(index.at(*at)))


@RULES(aten.embedding)
def embedding(b: Builder, table: Value, ids: Value, *_: Any) -> Value:
    rows = table.shape[0]
    return _gather(
        b, table, b.out.shape, lambda *at: (_pick(ids.at(*at[:-1]), rows, _BAD_ROW), at[-1])
    )


@RULES(aten.embedding_dense_backward)
def embedding_backward(b: Builder, grad: Value, ids: Value, *rest: Any) -> Value:
    _, padding, scales_by_frequency = rest
    if scales_by_frequency:
        raise Declined
    if padding != -1:
        skipped, column = b.number(padding, DType.I64), ids.to(DType.I64).reshape((*ids.shape, 1))
        grad = lazy(lambda g, row: ex.select(row.eq(skipped), 0, g), grad, column)
    rows = b.out.shape[0]

    def target(*at: Index) -> tuple[Index, Index]:
        return _pick(ids.at(*at[:-1]), rows, None), at[-1]  # The forward checked these ids.

    return b.update(zeros(b.out), write(grad, target, accumulates=True))


class _Labels:
    """The labels of a loss. An ignored one picks class zero, and does not count."""

    def __init__(self, b: Builder, x: Value, given: Value, weight: Value | None, ignored: Any):
        require(given.dtype in (DType.I64, DType.U8) and (not weight or weight.dtype is x.dtype))
        self.class_dim = min(1, x.rank - 1)
        self.shape = replaced(x.shape, self.class_dim)
        require(given.count == ix.product(self.shape))
        self._classes, self._dtype = x.shape[self.class_dim], x.dtype.compute
        self._given, self._weight = given.to(DType.I64).reshape(self.shape), weight
        self._ignored = b.number(ignored, DType.I64)

    def counts(self, *at: Index) -> Expr:
        return self._given.at(*at).ne(self._ignored)

    def picked(self, at: Sequence[Index], fault: Fault | None) -> Index:
        return _pick(ex.select(self.counts(*at), self._given.at(*at), 0), self._classes, fault)

    def weight(self, *at: Index) -> Expr:
        if self._weight is None:
            return ex.const(1, self._dtype)
        return self._weight.at(self.picked(at, None)).to(self._dtype)


@RULES(aten.nll_loss_forward, aten.nll_loss2d_forward)
def nll_loss(b: Builder, x: Value, given: Value, *rest: Any) -> tuple[Value, Value]:
    weight, reduction, ignored = rest
    labels, dtype = _Labels(b, x, given, weight, ignored), x.dtype
    dim, dims = labels.class_dim, range(len(labels.shape))
    picked = _gather(
        b, x, labels.shape, lambda *at: (*at[:dim], labels.picked(at, _BAD_LABEL), *at[dim:])
    )

    def counted(term: Callable[..., Expr]) -> Value:
        return Value(
            labels.shape, dtype.compute, lambda *at: ex.select(labels.counts(*at), term(*at), 0)
        )

    losses = counted(lambda *at: -picked.widened.at(*at) * labels.weight(*at))
    if reduction == _NO_REDUCTION and x.rank > 1:
        return b.stage(losses.to(dtype)), zeros(b.results[1])
    total, mass = (b.reduce("add", v, dims).reshape(()) for v in (losses, counted(labels.weight)))
    loss = lazy(Expr.__truediv__, total, mass) if reduction == _MEAN else total
    return b.stage(loss.to(dtype)), mass.to(dtype)


@RULES(aten.nll_loss_backward, aten.nll_loss2d_backward)
def nll_loss_backward(b: Builder, grad: Value, x: Value, given: Value, *rest: Any) -> Value:
    weight, reduction, ignored, mass = rest
    labels, grad = _Labels(b, x, given, weight, ignored), grad.widened
    if reduction == _MEAN:
        grad = lazy(Expr.__truediv__, grad, mass.widened)
    each = grad.expand(labels.shape)

    def element(*at: Index) -> Expr:
        sample = replaced(at, labels.class_dim)
        is_label = ex.within(at[labels.class_dim] - labels.picked(sample, None), 1)
        share = ex.select(labels.counts(*sample), -each.at(*sample) * labels.weight(*sample), 0)
        return ex.select(is_label, share, 0).to(x.dtype)

    return b.map(x.shape, element)
