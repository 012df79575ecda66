"""Layer, batch and group norm: one standardisation, over different dimensions."""

from __future__ import annotations

from collections.abc import Sequence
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


def _statistics(b: Builder, x: Value, dims: Sequence[int], eps: Any) -> tuple[Value, Value]:
    """The mean, and one over the standard deviation."""
    centre = mean(b, x, dims)
    floor = b.number(eps, x.dtype)
    return centre, mean(b, squared_distance(x, centre), dims, lambda v: rsqrt(v + floor))


def _input_gradient(
    b: Builder, grad: Value, normal: Value, scale: Value, dims: Sequence[int]
) -> Value:
    drift, tilt = mean(b, grad, dims), mean(b, lazy(Expr.__mul__, grad, normal), dims)
    return b.each(lambda g, n, s, d, t: (g - d - n * t) * s, grad, normal, scale, drift, tilt)


def _as_results(b: Builder, values: Sequence[Value], wanted: Sequence[bool] = ()) -> list[Maybe]:
    """Gives each wanted value the type of its result."""
    present = iter(b.results)
    if len(b.results) == len(values) or not wanted:
        wanted = [True] * len(values)
    kinds = [next(present) if is_wanted else None for is_wanted in wanted]
    return [
        v.to(k.dtype).reshape(k.shape) if k else None for v, k in zip(values, kinds, strict=True)
    ]


def _backward(
    b: Builder, grad: Value, x: Value, stats: Sequence[Value], weight: Maybe, *dims: Sequence[int]
) -> list[Value]:
    """`dims` are those of the statistics, then those that share one parameter."""
    normal = _standardised(x, *stats)
    weighted = lazy(Expr.__mul__, grad, weight) if weight else grad
    return [
        _input_gradient(b, weighted, normal, stats[1], dims[0]),
        b.reduce("add", lazy(Expr.__mul__, grad, normal), dims[1]),
        b.reduce("add", grad, dims[1]),
    ]


@RULES(aten.native_layer_norm)
def layer_norm(b: Builder, x: Value, shape: Any, weight: Maybe, bias: Maybe, eps: Any) -> Any:
    x, dims = x.widened, range(x.rank - len(shape), x.rank)
    stats = _statistics(b, x, dims, eps)
    parameters = (_fitted(p, x.shape[dims.start :], x) for p in (weight, bias))
    return _as_results(b, [_affine(b, _standardised(x, *stats), *parameters), *stats])


@RULES(aten.native_layer_norm_backward)
def layer_norm_backward(b: Builder, grad: Value, x: Value, shape: Any, *rest: Any) -> Any:
    centre, scale, weight, _, wanted = rest
    x, outer = x.widened, x.rank - len(shape)
    stats = [_fitted(s, x.shape[:outer] + (1,) * len(shape), x) for s in (centre, scale)]
    weight = _fitted(weight, x.shape[outer:], x)
    gradients = _backward(b, grad.widened, x, stats, weight, range(outer, x.rank), range(outer))
    return _as_results(b, gradients, wanted)


def _grouped(x: Value, groups: int) -> Value:
    """As (batch, group, channel in the group, position)."""
    per_group = ix.exact_quotient(x.shape[1], groups)
    if per_group is None:
        raise Declined
    return x.widened.reshape((x.shape[0], groups, per_group, ix.product(x.shape[2:])))


@RULES(aten.native_group_norm)
def group_norm(b: Builder, x: Value, weight: Maybe, bias: Maybe, *rest: Any) -> Any:
    *_, groups, eps = rest
    x = _grouped(x, groups)
    stats = _statistics(b, x, (2, 3), eps)
    parameters = (_fitted(p, (*x.shape[1:3], 1), x) for p in (weight, bias))
    return _as_results(b, [_affine(b, _standardised(x, *stats), *parameters), *stats])


@RULES(aten.native_group_norm_backward)
def group_norm_backward(b: Builder, grad: Value, x: Value, *rest: Any) -> Any:
    centre, scale, weight, *_, groups, wanted = rest
    grad, x = _grouped(grad, groups), _grouped(x, groups)
    stats = [_fitted(s, (*x.shape[:2], 1, 1), x) for s in (centre, scale)]
    weight = _fitted(weight, (*x.shape[1:3], 1), x)
    return _as_results(b, _backward(b, grad, x, stats, weight, (2, 3), (0, 3)), wanted)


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
    stats = [centre, scale] if is_training else [filled((0,), ex.const(0, x.dtype))] * 2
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
    return _as_results(b, [b.each(Expr.__mul__, grad, gain), tilt, drift], wanted)
