"""The signature of each operator that can work on some of its rows. Any other needs them all.

A rule takes the site, then each argument of the operator's schema. It may raise `Declined`.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Node

from torchweft.graph.rows.masks import ALL, Mask, where_true
from torchweft.graph.rows.signatures import (
    Access,
    Signature,
    Site,
    Term,
    aligned,
    leading,
    mapped,
    window,
)
from torchweft.graph.rows.sources import Gathered, Picked
from torchweft.ir import index as ix
from torchweft.ir.dtypes import DType
from torchweft.ir.index import Shape, Size
from torchweft.lowering import pointwise
from torchweft.lowering.builder import Rules, overloads, require
from torchweft.lowering.values import Value

aten = torch.ops.aten
RULES = Rules()
RESHAPES = overloads([aten.view.default, aten._unsafe_view, aten.squeeze, aten.unsqueeze])
PRODUCTS = (aten.mm.default, aten.addmm.default)

_FIRST = (Term([0]),)
"""For an operator that gives zero where its first operand is zero."""
_KEEP_ZERO = """
    _to_copy abs alias clone detach div gelu_backward native_dropout_backward neg sigmoid_backward
    silu_backward tanh_backward threshold_backward
"""
_DIVISIONS = (aten.div, aten.floor_divide, aten.fmod, aten.remainder, aten.pow)
_NO_REDUCTION = 0


def _pointwise(site: Site, terms: Sequence[Term] = (Term(),)) -> Signature:
    (extents,) = site.results
    may_raise = site.node.target.overloadpacket in _DIVISIONS  # type: ignore[union-attr]
    require(site.node.meta["type"].dtype.is_floating_point or not may_raise)
    operands = [aligned(site.shape(x), extents) for x in site.operands]
    result = aligned(extents, extents)
    return Signature(extents, operands, [result], terms, leading(len(extents)), broadcasts=True)


_POINTWISE = (op for op in pointwise.RULES if torch.Tag.pointwise in op.tags)
RULES(*_POINTWISE, aten.masked_fill)(lambda site, *_: _pointwise(site))


@RULES(*(getattr(aten, name) for name in _KEEP_ZERO.split()))
def _keeps_zero(site: Site, x: Any, *_: Any) -> Signature:
    require(isinstance(x, Node))
    return _pointwise(site, _FIRST)


@RULES(aten.expand)
def _expand(site: Site, *_: Any) -> Signature:
    return replace(_pointwise(site, _FIRST), takes_shape=True)


@RULES(aten.pow.Tensor_Scalar)
def _power(site: Site, _: Node, exponent: Any) -> Signature:
    return _pointwise(
        site, _FIRST if isinstance(exponent, int | float) and exponent > 0 else [Term()]
    )


@RULES(aten.mul, aten.logical_and, aten.bitwise_and)
def _times(site: Site, *_: Any) -> Signature:
    mask = ALL
    for x in site.operands:
        mask &= site.masking(x)
    return _pointwise(site, [Term(range(len(site.operands)), mask)])


@RULES(aten.add.Tensor, aten.sub.Tensor)
def _plus(site: Site, *_: Any) -> Signature:
    return _pointwise(site, [Term([0]), Term([1])] if len(site.operands) == 2 else [Term()])


def _choice(site: Site, branches: dict[int, Mask], *others: Term) -> Signature:
    """`branches` has the steps that take each operand."""
    found = _pointwise(site, [*(Term([n], mask) for n, mask in branches.items()), *others])
    operands = [replace(x, guard=branches.get(n, ALL)) for n, x in enumerate(found.operands)]
    return replace(found, operands=operands)


@RULES(aten.where.self)
def _where(site: Site, condition: Node, *_: Any) -> Signature:
    return _choice(site, {1: site.masking(condition), 2: site.masking(condition, aten.eq.Scalar)})


@RULES(aten.masked_fill.Scalar)
def _masked_fill(site: Site, _: Node, mask: Node, value: Any) -> Signature:
    filled = [] if value == 0 else [Term()]
    return _choice(site, {0: site.masking(mask, aten.eq.Scalar)}, *filled)


@RULES(*RESHAPES)
def _reshape(site: Site, x: Node, *_: Any) -> Signature:
    def coordinates(old: Shape, new: Shape) -> Any:
        return Value(old, DType.BOOL, lambda *at: at).reshape(new).at(*ix.axes(new))

    shape, (extents,) = site.shape(x), site.results
    operand = Access(shape, coordinates(shape, extents), coordinates(extents, shape))
    return Signature(extents, [operand], [aligned(extents, extents)], _FIRST)


@RULES(aten.permute)
def _permute(site: Site, x: Node, dims: Sequence[int]) -> Signature:
    extents = site.shape(x)
    dims = [dim % len(extents) for dim in dims]
    unmoved = next((n for n, dim in enumerate(dims) if dim != n), len(dims))
    result = mapped(site.results[0], extents, dims)
    return Signature(extents, [aligned(extents, extents)], [result], _FIRST, leading(unmoved))


@RULES(aten.transpose.int, aten.t)
def _transpose(site: Site, x: Node, first: int = 0, second: int = -1) -> Signature:
    dims = [*range(len(site.shape(x)))]
    require(dims)
    dims[first], dims[second] = dims[second], dims[first]
    return _permute(site, x, dims)


def _place(site: Site, place: Any, extent: Size) -> Size:
    """A position that may count from the end."""
    size = site.sizes.size(place or 0)
    size = size if ix.is_nonnegative(size) else size + extent
    require(ix.is_within(size, extent))
    return size


def _one_window(site: Site, whole: Shape, part: Shape, dim: int, start: Any) -> Signature:
    dim %= len(whole)
    length = part[dim] if len(part) == len(whole) else None
    result = window(whole, dim, _place(site, start, whole[dim]), length)
    return Signature(whole, [aligned(whole, whole)], [result], _FIRST, leading(dim))


def _inverse(cut: Signature, terms: Sequence[Term] = _FIRST) -> Signature:
    return replace(cut, operands=cut.results, results=cut.operands, terms=terms)  # type: ignore[arg-type]


@RULES(aten.slice.Tensor, aten.select.int)
def _slice(site: Site, x: Node, dim: int, start: Any, _: Any = None, step: Any = 1) -> Signature:
    if step != 1:
        return along(site, 1, dim, _FIRST)
    return _one_window(site, site.shape(x), site.results[0], dim, start)


@RULES(aten.slice_backward, aten.select_backward)
def _slice_backward(site: Site, grad: Node, _: Any, dim: int, start: Any, *rest: Any) -> Signature:
    if rest and rest[-1] != 1:
        return replace(along(site, 1, dim, _FIRST), takes_shape=True)
    cut = _one_window(site, site.results[0], site.shape(grad), dim, start)
    return replace(_inverse(cut), takes_shape=True)


def _windows(whole: Shape, parts: Sequence[Shape], dim: int) -> Signature:
    dim %= len(whole)
    lengths = [part[dim] if len(part) == len(whole) else None for part in parts]
    starts = itertools.accumulate((length or 1 for length in lengths), initial=0)
    results = [window(whole, dim, *part) for part in zip(starts, lengths, strict=False)]
    return Signature(whole, [aligned(whole, whole)], results, _FIRST, leading(dim))


@RULES(aten.split.Tensor, aten.split_with_sizes, aten.unbind.int)
def _split(site: Site, x: Node, *rest: Any) -> Signature:
    return _windows(site.shape(x), site.results, rest[-1])


@RULES(aten.cat.default, aten.stack.default)
def _cat(site: Site, parts: Sequence[Node], dim: int) -> Signature:
    cut = _windows(site.results[0], [*map(site.shape, parts)], dim)
    return _inverse(cut, [Term([n]) for n in range(len(parts))])


def _dims(shape: Shape, dims: int | Sequence[int] | None) -> set[int]:
    require(shape)
    return {
        dim % len(shape) for dim in ([dims] if isinstance(dims, int) else dims or range(len(shape)))
    }


def _reduced(shape: Shape, extents: Shape, dims: set[int]) -> Access:
    """With or without the dimensions that were folded away."""
    loops = [None if loop in dims else loop for loop in range(len(extents))]
    is_kept = len(shape) == len(extents)
    return mapped(shape, extents, loops if is_kept else [n for n in loops if n is not None])


@RULES(aten.sum.dim_IntList, aten.sum.default)
def _sum(site: Site, x: Node, *rest: Any) -> Signature:
    extents, has_dims = site.shape(x), site.node.target is aten.sum.dim_IntList
    result = _reduced(site.results[0], extents, _dims(extents, rest[0] if has_dims else None))
    rows = leading(len(extents) * has_dims)
    return Signature(extents, [aligned(extents, extents)], [result], _FIRST, rows)


def along(site: Site, count: int, dims: Any, terms: Sequence[Term] = (Term(),)) -> Signature:
    """Each step takes all of `dims` in the first `count` operands, and in the results."""
    extents = site.shape(site.operands[0])
    dims = _dims(extents, dims)
    operands = [aligned(site.shape(x), extents, dims) for x in site.operands[:count]]
    results = [shape if shape is None else _reduced(shape, extents, dims) for shape in site.results]
    return Signature(extents, operands, results, terms, leading(min(dims)))


@RULES(aten._log_softmax, aten.mean.dim, aten.amax, aten.amin)
@RULES(aten.max.dim, aten.min.dim, aten.argmax, aten.argmin)
@RULES(aten.var.correction, aten.var_mean.correction, aten.std.correction)
def _by_row(site: Site, _: Node, dims: Any, *__: Any) -> Signature:
    return along(site, 1, dims)


RULES(aten.linalg_vector_norm)(lambda site, _, order, dims, *__: along(site, 1, dims))
RULES(aten._log_softmax_backward_data)(lambda site, grad, y, dim, _: along(site, 2, dim, _FIRST))
RULES(aten.native_layer_norm)(lambda site, x, shape, *_: along(site, 1, range(-len(shape), 0)))


@RULES(aten.native_layer_norm_backward)
def _layer_norm_backward(site: Site, grad: Node, _: Node, shape: Any, *__: Any) -> Signature:
    extents = site.shape(grad)
    dims = range(len(extents) - len(shape), len(extents))
    operands = [aligned(site.shape(x), extents, dims) for x in site.operands[:4]]
    require(all(len(x.shape) == len(extents) for x in operands))
    results = [x if x is None else aligned(x, extents, dims) for x in site.results]
    return Signature(extents, operands, results, _FIRST, leading(dims.start))


@RULES(*PRODUCTS)
def _product(site: Site, *_: Any) -> Signature:
    """The loops are over rows, terms and columns."""
    *bias, left, right = map(site.shape, site.operands)
    extents, shape = (*left, right[1]), site.results[0]
    operands = [mapped(left, extents, (0, 1)), mapped(right, extents, (1, 2))]
    result = mapped(shape, extents, (0, 2))
    if not bias:
        return Signature(extents, operands, [result], [Term([0, 1])], [range(1), range(1, 2)])
    loops = [0 if n != 1 else None for n in bias[0][:-1]] + [None] * len(bias[0][-1:])
    operands.insert(0, mapped(bias[0], extents, loops))
    return Signature(extents, operands, [result], row_loops=[range(1)])


@RULES(aten.bmm.default)
def _batched_product(site: Site, *_: Any) -> Signature:
    left, right = map(site.shape, site.operands)
    extents = (*left, right[2])
    operands = [mapped(left, extents, (0, 1, 2)), mapped(right, extents, (0, 2, 3))]
    result = mapped(site.results[0], extents, (0, 1, 3))
    return Signature(extents, operands, [result], [Term([0, 1])])


def _labelled(site: Site, x: Node, labels: Node, ignored: Any) -> tuple[Access, Access, Mask]:
    """The accesses to the scores and the labels, and the steps whose label counts."""
    extents = site.shape(labels)
    require(extents and len(site.shape(x)) == len(extents) + 1 and isinstance(ignored, int))
    require(labels.meta["type"].dtype is torch.int64)
    scores = mapped(site.shape(x), extents, (0, None, *range(1, len(extents))))
    counts = site.compared(labels, aten.ne.Scalar, ignored)
    return scores, aligned(extents, extents, neutral=ignored), counts


@RULES(aten.nll_loss_forward, aten.nll_loss2d_forward)
def _loss(site: Site, x: Node, given: Node, _: Any, reduction: int, ignored: Any) -> Signature:
    scores, labels, counts = _labelled(site, x, given, ignored)
    extents, checked = labels.shape, replace(labels, limit=(scores.shape[1], ignored))
    total = mapped((), extents, ())
    results = [aligned(extents, extents), None] if reduction == _NO_REDUCTION else [total, total]
    operands = [replace(scores, neutral=None), checked]
    return Signature(extents, operands, results, [Term((), counts)], leading(1))


@RULES(aten.nll_loss_backward, aten.nll_loss2d_backward)
def _loss_backward(site: Site, grad: Node, x: Node, given: Node, *rest: Any) -> Signature:
    scores, labels, counts = _labelled(site, x, given, rest[2])
    extents = labels.shape
    operands = [aligned(site.shape(grad), extents), scores, labels]
    return Signature(extents, operands, [scores], [Term([0], counts)], leading(1))


def _in_each_row(site: Site, dim: int, terms: Sequence[Term]) -> Signature:
    """For a tensor, an index along `dim`, and perhaps values to put there."""
    shapes = [*map(site.shape, site.operands)]
    require(len({(len(x), *x[:dim], *x[dim + 1 :]) for x in shapes}) == 1)
    found = along(site, len(shapes), dim, terms)
    x, index, *values = found.operands
    return replace(found, operands=[x, replace(index, limit=(shapes[0][dim], None)), *values])


def _rows_at(site: Site, source: Hashable, rows: Shape, indices: Sequence[Node]) -> Mask:
    require(all(x in site.known and x.meta["type"].dtype is torch.int64 for x in indices))
    return where_true(source, ix.flat_offset(ix.axes(rows), ix.dense_strides(rows)))


def _picking(site: Site, x: Node, picked: Mask) -> Signature:
    extents, (shape,) = site.shape(x), site.results
    result = mapped(shape, extents, [None] * len(shape))
    return Signature(extents, [aligned(extents, extents, guard=picked)], [result])


def _putting(site: Site, x: Node, picked: Mask) -> Signature:
    same = aligned(site.shape(x), site.shape(x))
    return Signature(same.shape, [same], [same], [Term([0]), Term((), picked)])


@RULES(aten.gather.default, aten.scatter_add.default)
def _gather(site: Site, x: Node, dim: int, index: Node, values: Any) -> Signature:
    shape, is_scatter = site.shape(x), isinstance(values, Node)
    (dim,) = _dims(shape, dim)
    if dim == len(shape) - 1:
        return _in_each_row(site, dim, [Term([0]), Term([2])] if is_scatter else _FIRST)
    picked = _rows_at(site, Gathered(shape, dim, index), shape[:-1], [index])
    return (_putting if is_scatter else _picking)(site, x, picked)


def _indexed(site: Site, x: Node, indices: Sequence[Node]) -> Mask:
    rows = site.shape(x)[: len(indices)]
    return _rows_at(site, Picked(rows, tuple(indices)), rows, indices)


RULES(aten.index.Tensor)(lambda site, x, indices: _picking(site, x, _indexed(site, x, indices)))
RULES(aten.index_put.default, aten._index_put_impl.default)(
    lambda site, x, indices, *_: _putting(site, x, _indexed(site, x, indices))
)
