"""Layer, batch and group norm: one standardisation, over different dimensions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from torchweft.ir import expr as ex
from torchweft.ir import index as ix
from torchweft.ir.expr import Expr
from torchweft.ir.index import Shape
from torchweft.lowering.builder import Builder, Declined, Rules, require
from torchweft.lowering.pointwise import rsqrt
from torchweft.lowering.reductions import count, mean, squared_distance
from torchweft.lowering.values import Value, filled, lazy

aten = torch.ops.aten
RULES = Rules()
Maybe = Value | None


def _fitted(parameter: Maybe, shape: Shape, x: Value) -> Any:
    if parameter:
        has_count = ix.hint(parameter.count) == ix.hint(ix.product(shape))
        require(has_count and parameter.dtype.compute is x.dtype)
    return parameter and parameter.to(x.dtype).reshape(shape)


def _standardised(x: Value, centre: Value, scale: Value) -> Value:
    return lazy(lambda value, middle, factor: (value - middle) * factor, x, centre, scale)


def _affine(b: Builder, x: Value, weight: Maybe, bias: Maybe) -> Value:
    x = lazy(Expr.__mul__, x, weight) if weight else x
    return b.stage((lazy(Expr.__add__, x, bias) if bias else x).to(b.out.dtype))


def _input_gradient(grad: Expr, normal: Expr, scale: Expr, drift: Expr, tilt: Expr) -> Expr:
    return (grad - drift - normal * tilt) * scale


def _as_results(b: Builder, values: Sequence[Value], wanted: Sequence[bool] = ()) -> list[Maybe]:
    """Gives each wanted value the type of its result."""
    present = iter(b.results)
    if len(b.results) == len(values) or not wanted:
        wanted = [True] * len(values)
    kinds = [next(present) if is_wanted else None for is_wanted in wanted]
    return [
        v.to(k.dtype).reshape(k.shape) if k else None for v, k in zip(values, kinds, strict=True)
    ]


@RULES(aten.native_layer_norm)
def layer_norm(b: Builder, x: Value, shape: Any, weight: Maybe, bias: Maybe, eps: Any) -> Any:
    x, dims = x.widened, range(x.rank - len(shape), x.rank)
    centre, floor = mean(b, x, dims), b.number(eps, x.dtype)
    stats = centre, mean(b, squared_distance(x, centre), dims, lambda v: rsqrt(v + floor))
    parameters = (_fitted(p, x.shape[dims.start :], x) for p in (weight, bias))
    return _as_results(b, [_affine(b, _standardised(x, *stats), *parameters), *stats])


@RULES(aten.native_layer_norm_backward)
def layer_norm_backward(b: Builder, grad: Value, x: Value, shape: Any, *rest: Any) -> Any:
    centre, scale, weight, _, wanted = rest
    x, outer = x.widened, x.rank - len(shape)
    stats = [_fitted(s, x.shape[:outer] + (1,) * len(shape), x) for s in (centre, scale)]
    weight = _fitted(weight, x.shape[outer:], x)
    grad, normal, dims = grad.widened, _standardised(x, *stats), range(outer, x.rank)
    weighted = lazy(Expr.__mul__, grad, weight) if weight else grad
    drift, tilt = mean(b, weighted, dims), mean(b, lazy(Expr.__mul__, weighted, normal), dims)
    to_input = b.each(_input_gradient, weighted, normal, stats[1], drift, tilt)
    sums = (
        b.reduce("add", terms, range(outer)) for terms in (lazy(Expr.__mul__, grad, normal), grad)
    )
    return _as_results(b, [to_input, *sums], wanted)


class _Groups:
    """Passes over the data go channel by channel, as (batch, channel, position), so that they
    vectorise in any layout. Only their small results are combined by group."""

    def __init__(self, b: Builder, x: Value, groups: int) -> None:
        width = ix.exact_quotient(x.shape[1], groups)
        if width is None:
            raise Declined
        self._b, self._grouped = b, (x.shape[0], groups, width)
        self.shape = (*x.shape[:2], ix.product(x.shape[2:]))

    def combined(self, means: Value, finish: Callable[[Expr], Expr] = lambda m: m) -> Value:
        return mean(self._b, means.reshape(self._grouped), [2], finish)

    def spread(self, statistic: Value) -> Value:
        each = statistic.reshape((*self._grouped[:2], 1)).expand(self._grouped)
        return self._b.stored(each.widened).reshape((*self.shape[:2], 1))


@RULES(aten.native_group_norm)
def group_norm(b: Builder, x: Value, weight: Maybe, bias: Maybe, *rest: Any) -> Any:
    groups = _Groups(b, x, rest[-2])
    x = x.widened.reshape(groups.shape)
    floor = b.number(rest[-1], x.dtype)
    centre = groups.combined(mean(b, x, [2]))
    centres = groups.spread(centre)
    scale = groups.combined(mean(b, squared_distance(x, centres), [2]), lambda v: rsqrt(v + floor))
    y = _affine(b, _standardised(x, centres, groups.spread(scale)), *_per_channel(x, weight, bias))
    return _as_results(b, [y, centre, scale])


@RULES(aten.native_group_norm_backward)
def group_norm_backward(b: Builder, grad: Value, x: Value, *rest: Any) -> Any:
    centre, scale, weight, *_, count_of_groups, wanted = rest
    groups = _Groups(b, x, count_of_groups)
    grad, x = grad.widened.reshape(groups.shape), x.widened.reshape(groups.shape)
    (weight,), scale = _per_channel(x, weight), groups.spread(scale)
    normal = _standardised(x, groups.spread(centre), scale)

    def weighted(value: Value) -> Value:
        return lazy(Expr.__mul__, value, weight) if weight else value

    sums = [b.reduce("add", terms, [2]) for terms in (lazy(Expr.__mul__, grad, normal), grad)]
    tilt, drift = (
        groups.spread(groups.combined(weighted(total), lambda m: m / count(b, x, [2])))
        for total in sums
    )
    to_input = b.each(_input_gradient, weighted(grad), normal, scale, drift, tilt)
    return _as_results(b, [to_input, *(b.reduce("add", total, [0]) for total in sums)], wanted)


def _per_channel(x: Value, *values: Maybe) -> list[Any]:
    return [_fitted(value, (1, x.shape[1], *[1] * (x.rank - 2)), x) for value in values]


def _other_dims(x: Value) -> list[int]:
    return [0, *range(2, x.rank)]


@RULES(aten._native_batch_norm_legit_functional)
def batch_norm(b: Builder, x: Value, *rest: Any) -> Any:
    x, dims = x.widened, _other_dims(x)
    weight, bias, centre, variance = _per_channel(x, *rest[:4])
    is_training, momentum, eps = rest[4], b.number(rest[5], x.dtype), b.number(rest[6], x.dtype)
    running = [centre, variance] if centre else []
    if is_training:
        centre = mean(b, x, dims)
        variance = mean(b, squared_distance(x, centre), dims)
        unbiased = lazy(lambda v: v * count(b, x, dims) / (count(b, x, dims) - 1), variance)
        running = [
            b.each(lambda old, new: momentum * new + (1 - momentum) * old, *pair)
            for pair in zip(running, (centre, unbiased), strict=False)
        ]
    scale = b.each(lambda v: rsqrt(v + eps), variance)
    y = _affine(b, _standardised(x, centre, scale), weight, bias)
    is_empty = b.results[1].shape == (0,)  # In evaluation, on the CPU alone.
    stats = [filled((0,), ex.const(0, x.dtype))] * 2 if is_empty else [centre, scale]
    return _as_results(b, [y, *stats, *running][: len(b.results)])


@RULES(aten._native_batch_norm_legit.no_stats)
def batch_norm_without_history(b: Builder, x: Value, weight: Maybe, bias: Maybe, *rest: Any) -> Any:
    return batch_norm(b, x, weight, bias, None, None, *rest)


@RULES(aten._native_batch_norm_legit_no_training)
def batch_norm_in_evaluation(b: Builder, x: Value, *rest: Any) -> Any:
    return batch_norm(b, x, *rest[:4], False, *rest[4:])


@RULES(aten.native_batch_norm_backward)
def batch_norm_backward(b: Builder, grad: Value, x: Value, weight: Maybe, *rest: Any) -> Any:
    running_mean, running_variance, centre, scale, is_training, eps, wanted = rest
    grad, x, dims = grad.widened, x.widened, _other_dims(x)
    if not is_training:
        centre = running_mean
        scale = b.each(lambda v: rsqrt(v + b.number(eps, x.dtype)), running_variance.to(x.dtype))
    centre, scale, weight = _per_channel(x, centre, scale, weight)
    normal = _standardised(x, centre, scale)
    # The weight is constant over `dims`, so the parameters' gradients serve the input's too.
    tilt, drift = (
        b.reduce("add", lazy(Expr.__mul__, grad, normal), dims),
        b.reduce("add", grad, dims),
    )
    if is_training:
        share = 1 / count(b, x, dims)
        grad = lazy(lambda g, n, d, t: g - d * share - n * (t * share), grad, normal, drift, tilt)
    gain = lazy(Expr.__mul__, scale, weight) if weight else scale
    if len(b.results) > sum(wanted):  # PyTorch traces the input's gradient wanted or not.
        wanted = [True, *wanted[1:]]
    return _as_results(b, [b.each(Expr.__mul__, grad, gain), tilt, drift], wanted)
