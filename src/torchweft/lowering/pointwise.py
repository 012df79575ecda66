"""Pointwise operators, each as scalar maths, with broadcasting and type promotion.

Like eager, an operator widens narrow operands, computes, and rounds its result once.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from torchweft.ir.dtypes import DType
from torchweft.ir.expr import Const, Expr, Fault, Nonzero, apply, const, select
from torchweft.lowering.builder import Builder, Declined, Rule, Rules, require, scalar_kind
from torchweft.lowering.values import ELEMENT_TYPES, TORCH_TYPES, Value, lazy

aten = torch.ops.aten
RULES = Rules()
Maths = Callable[..., Expr]
_ZERO_DIVISOR = Fault(RuntimeError, "ZeroDivisionError")


def _promoted(*operands: Any) -> DType:
    def stand_in(x: Any) -> Any:
        if isinstance(x, Value):
            return torch.empty([1] * min(x.rank, 1), dtype=TORCH_TYPES[x.dtype], device="meta")
        return scalar_kind(x)(1)

    if (dtype := ELEMENT_TYPES.get(torch.result_type(*map(stand_in, operands)))) is None:
        raise Declined
    return dtype


def _rule(maths: Maths, operand_type: Callable[..., DType] | None, mask: int | None) -> Rule:
    def rule(b: Builder, *args: Any) -> Value:
        dtype = operand_type(*args) if operand_type else b.out.dtype
        # Eager's arithmetic keeps a scalar in float32 beside 16-bit tensors; its comparisons don't.
        scalar_type = dtype.compute if dtype.is_float and not operand_type else dtype

        def element(*at: Any) -> Expr:
            operands: list[Any] = []
            for place, arg in enumerate(args):
                if arg is None or isinstance(arg, str):
                    operands.append(arg)
                elif not isinstance(arg, Value):
                    operands.append(b.number(arg, scalar_type).to(dtype.compute))
                elif place == mask:
                    operands.append(arg.expand(b.out.shape).at(*at).to(DType.BOOL))
                else:
                    exact = scalar_type if arg.rank == 0 and len(b.out.shape) > 0 else dtype
                    operands.append(arg.expand(b.out.shape).at(*at).to(exact).to(dtype.compute))
            return maths(*operands).to(b.out.dtype)

        return b.map(b.out.shape, element)

    return rule


def pointwise(
    *ops: Any, operand_type: Callable[..., DType] | None = None, mask: int | None = None
) -> Callable[[Maths], Maths]:
    """Operands take the result's type, or `operand_type`; the one at `mask` is boolean."""

    def register(maths: Maths) -> Maths:
        RULES(*ops)(_rule(maths, operand_type, mask))
        return maths

    return register


def _call(name: str) -> Maths:
    return functools.partial(apply, name)


def _if_float(name: str) -> Maths:
    return lambda x: apply(name, x) if x.dtype.is_float else x


exp, log, sqrt, tanh, erf = map(_call, ("exp", "log", "sqrt", "tanh", "erf"))
maximum, minimum = _call("max"), _call("min")

_SAME_NAME = """
    abs acos acosh asin asinh atan atan2 atanh copysign cos cosh erf erfc exp exp2 expm1 hypot
    lgamma log log10 log1p log2 neg sin sinh sqrt tan tanh mul
"""
for _name in _SAME_NAME.split():
    pointwise(getattr(aten, _name))(_call(_name))
for _name in ("ceil", "floor", "trunc", "round"):
    pointwise(getattr(aten, _name).default)(_if_float(_name))
for _name in ("and", "or", "xor", "not"):
    pointwise(getattr(aten, f"bitwise_{_name}"))(_call(_name))
    pointwise(getattr(aten, f"logical_{_name}"))(_call(_name))
for _name in ("eq", "ne", "lt", "le"):
    pointwise(getattr(aten, _name), operand_type=_promoted)(_call(_name))
pointwise(aten.gt, operand_type=_promoted)(lambda a, b: a > b)
pointwise(aten.ge, operand_type=_promoted)(lambda a, b: a >= b)
pointwise(aten.isnan, operand_type=lambda x: x.dtype)(lambda x: x.ne(x))
pointwise(aten.bitwise_left_shift, aten.__lshift__)(_call("shl"))
pointwise(aten.bitwise_right_shift, aten.__rshift__)(_call("shr"))
pointwise(aten.maximum, aten.clamp_min, aten.max.other)(maximum)
pointwise(aten.minimum, aten.clamp_max, aten.min.other)(minimum)
pointwise(aten.where.self, mask=0)(select)
pointwise(aten.masked_fill, mask=1)(lambda x, mask, value: select(mask, value, x))
pointwise(aten.reciprocal)(lambda x: 1 / x)
pointwise(aten._neg_view)(_call("neg"))


@pointwise(aten.signbit, operand_type=lambda x: x.dtype)
def signbit(x: Expr) -> Expr:
    return apply("signbit", x) if x.dtype.is_float else x < 0


def _scaled(x: Expr, factor: Expr) -> Expr:
    return x if isinstance(factor, Const) and factor.value == 1 else x * factor


pointwise(aten.add)(lambda a, b, alpha: a + _scaled(b, alpha))
pointwise(aten.sub)(lambda a, b, alpha: a - _scaled(b, alpha))
pointwise(aten.rsub)(lambda a, b, alpha: b - _scaled(a, alpha))
pointwise(aten.addcmul)(lambda x, a, b, value: x + _scaled(a, value) * b)
pointwise(aten.addcdiv)(lambda x, a, b, value: x + _scaled(a, value) / b)


def _divisor(x: Expr) -> Expr:
    if x.dtype.is_float or (isinstance(x, Const) and x.value != 0):
        return x
    return Nonzero(x.dtype, (x,), (), _ZERO_DIVISOR)


@RULES(aten._functional_assert_async.msg)
def assertion(b: Builder, holds: Value, message: str, x: Value) -> Value:
    require(holds.count == 1)
    fault = Fault(RuntimeError, message.replace("{", "{{").replace("}", "}}"))
    one = lazy(
        lambda test: Nonzero(DType.I32, (test.to(DType.I32),), (), fault), holds.to(DType.BOOL)
    )
    return b.each(lambda one, value: select(one.ne(0), value, 0), b.stored(one.reshape(())), x)


@pointwise(aten.div)
def div(a: Expr, b: Expr, rounding: str | None = None) -> Expr:
    if rounding is None:
        return a / b
    if rounding == "floor":
        return apply("floordiv", a, _divisor(b))
    return apply("trunc", a / b) if a.dtype.is_float else apply("truncdiv", a, _divisor(b))


pointwise(aten.floor_divide)(lambda a, b: div(a, b, "floor"))
pointwise(aten.remainder)(lambda a, b: apply("remainder", a, _divisor(b)))
pointwise(aten.fmod)(lambda a, b: apply("fmod", a, _divisor(b)))


@pointwise(aten.rsqrt)
def rsqrt(x: Expr) -> Expr:
    return 1 / sqrt(x)


_POWERS: dict[float, Maths] = {
    0: lambda x: const(1, x.dtype),
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    0.5: sqrt,
    -0.5: rsqrt,
    -1: lambda x: 1 / x,
    -2: lambda x: 1 / (x * x),
}


@pointwise(aten.pow.Tensor_Scalar)
def power(x: Expr, exponent: Expr) -> Expr:
    known = isinstance(exponent, Const) and (x.dtype.is_float or exponent.value >= 0)
    if known and isinstance(exponent, Const) and exponent.value in _POWERS:
        return _POWERS[exponent.value](x)
    if not x.dtype.is_float and not known:
        raise Declined  # Eager raises for a negative exponent.
    return apply("pow", x, exponent)


pointwise(aten.pow.Tensor_Tensor, aten.pow.Scalar)(_call("pow"))


@pointwise(aten.sign, aten.sgn)
def sign(x: Expr) -> Expr:
    return x if x.dtype is DType.BOOL else (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


@pointwise(aten.clamp, aten.hardtanh)
def clamp(x: Expr, low: Expr | None, high: Expr | None) -> Expr:
    x = x if low is None else maximum(x, low)
    return x if high is None else minimum(x, high)


@pointwise(aten.lerp)
def lerp(start: Expr, end: Expr, weight: Expr) -> Expr:
    near = apply("abs", weight) < 0.5
    return apply("fma", select(near, weight, weight - 1), end - start, select(near, start, end))


pointwise(aten.relu)(lambda x: select(x < 0, 0, x))
pointwise(aten.threshold_backward)(lambda grad, x, threshold: select(x <= threshold, 0, grad))
pointwise(aten.sigmoid_backward)(lambda grad, y: grad * (1 - y) * y)
pointwise(aten.tanh_backward)(lambda grad, y: grad * apply("fma", -y, y, 1))
pointwise(aten.native_dropout_backward)(lambda grad, keep, scale: grad * (keep * scale))


def _activation(op: Any) -> Callable[[Maths], Maths]:
    """The maths first takes whether it may use the operations of `Machine.has_activations`."""

    def register(maths: Maths) -> Maths:
        @RULES(op)
        def rule(b: Builder, *args: Any) -> Value:
            is_native = b.machine.has_activations and b.out.dtype.compute is DType.F32
            return _rule(functools.partial(maths, is_native), None, None)(b, *args)

        return maths

    return register


@_activation(aten.sigmoid)
def sigmoid(is_native: bool, x: Expr) -> Expr:
    return apply("sigmoid", x) if is_native else 1 / (1 + exp(-x))


_activation(aten.silu)(lambda is_native, x: x * sigmoid(is_native, x))


@_activation(aten.silu_backward)
def silu_backward(is_native: bool, grad: Expr, x: Expr) -> Expr:
    gate = sigmoid(is_native, x)
    return grad * gate * (1 + x * (1 - gate))


_GELU_SCALE, _GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715
_NORMAL_PEAK = 1 / math.sqrt(2 * math.pi)


def _gelu_gate(x: Expr, approximate: str) -> Expr:
    if approximate == "tanh":
        return tanh(_GELU_SCALE * (x + _GELU_CUBIC * (x * x * x)))
    return erf(x * math.sqrt(0.5))


@_activation(aten.gelu)
def gelu(is_native: bool, x: Expr, approximate: str) -> Expr:
    if is_native and approximate == "none":
        return x * apply("normal_cdf", x)
    return 0.5 * x * (1 + _gelu_gate(x, approximate))


@_activation(aten.gelu_backward)
def gelu_backward(is_native: bool, grad: Expr, x: Expr, approximate: str) -> Expr:
    if is_native and approximate == "none":
        return grad * apply("fma", x * _NORMAL_PEAK, apply("bell", x), apply("normal_cdf", x))
    gate = _gelu_gate(x, approximate)
    if approximate == "tanh":
        slope = 0.5 * (1 - gate * gate) * (_GELU_SCALE * (1 + 3 * _GELU_CUBIC * (x * x)))
    else:
        slope = exp(-0.5 * x * x) * _NORMAL_PEAK
    return grad * (0.5 * (1 + gate) + x * slope)


@RULES(aten._to_copy)
def to_copy(b: Builder, x: Value, *_: Any) -> Value:
    return x.reshape(x.shape) if x.dtype is b.out.dtype else b.stage(x.to(b.out.dtype))
