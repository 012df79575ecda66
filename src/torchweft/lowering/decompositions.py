"""Operators that are lowered by writing them in other operators while they are traced.

One that returns `NotImplemented` stays as it is.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor

from torchweft.compat.attributes import overload_name_of, schema_of
from torchweft.compat.private import decomposition_table
from torchweft.lowering import bags, random
from torchweft.lowering.builder import Rules, checked, overloads

aten = torch.ops.aten

# PyTorch's own decompositions, where they agree with eager and leave only what we fuse.
_FROM_PYTORCH = """
    _addmm_activation _chunk_cat _fused_rms_norm_backward _prelu_kernel _prelu_kernel_backward
    _reshape_alias _unsafe_masked_index _unsafe_masked_index_put_accumulate
    addr alias_copy aminmax binary_cross_entropy_backward binary_cross_entropy_with_logits
    block_diag channel_shuffle count_nonzero cudnn_batch_norm deg2rad diag_embed diagonal_copy dist
    elu elu_backward expand_copy eye frac glu glu_backward hardshrink hardsigmoid
    hardsigmoid_backward hardswish hardswish_backward hardtanh_backward heaviside huber_loss
    huber_loss_backward isinf isneginf isposinf leaky_relu leaky_relu_backward
    log_sigmoid_backward logaddexp logaddexp2 logit logsumexp mish mish_backward mse_loss
    mse_loss_backward mvlgamma nan_to_num nansum narrow_copy norm permute_copy pixel_shuffle
    pixel_unshuffle rad2deg renorm roll rot90 sinc soft_margin_loss soft_margin_loss_backward
    softplus softplus_backward softshrink special_entr special_xlog1py split_with_sizes_copy
    squeeze_copy t_copy threshold trace transpose_copy unbind_copy unfold_copy unsqueeze_copy
    view_copy xlogy upsample_nearest1d upsample_nearest2d upsample_nearest3d
    _upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d
"""

_MEAN = 1
_OURS = Rules()


@_OURS(aten.copy.default)
def _copy(target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    return source.to(target.device, target.dtype).expand(target.shape)


@_OURS(aten._is_all_true.default)
def _is_all_true(x: Tensor) -> Tensor:
    return x.all()


@_OURS(aten.fill.Tensor)
def _fill(target: Tensor, value: Tensor) -> Tensor:
    return _copy(target, value)


@_OURS(aten.hardshrink_backward, aten.softshrink_backward)
def _shrink_backward(grad: Tensor, x: Tensor, limit: float) -> Tensor:
    return torch.where((x >= -limit) & (x <= limit), 0, grad)


def _widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


@_OURS(aten.celu.default)
def _celu(x: Tensor, alpha: float = 1.0) -> Any:
    return aten.elu(x, alpha, 1.0, 1 / alpha) if alpha != 0 else NotImplemented


@_OURS(aten.binary_cross_entropy.default)
def _binary_cross_entropy(x: Tensor, target: Tensor, *rest: Any) -> Any:
    if x.dtype is not target.dtype or x.shape != target.shape or not x.is_floating_point():
        return NotImplemented
    loss = decomposition_table[aten.binary_cross_entropy.default](x, target, *rest)
    for name, p in (("input", x), ("target", target)):
        loss = checked(
            loss, (p >= 0) & (p <= 1), f"all elements of {name} should be between 0 and 1"
        )
    return loss


@_OURS(aten.smooth_l1_loss.default)
def _smooth_l1(x: Tensor, target: Tensor, reduction: int = 1, beta: float = 1.0) -> Any:
    loss = decomposition_table[aten.smooth_l1_loss.default]
    return loss(x, target, reduction, beta) if beta >= 0 else NotImplemented


@_OURS(aten.smooth_l1_loss_backward.default)
def _smooth_l1_backward(grad: Tensor, x: Tensor, target: Tensor, mode: int, beta: float) -> Any:
    if beta == 0:
        return NotImplemented
    slope = ((_widened(x) - target) / beta).clamp(-1, 1)  # Unlike a sign, this keeps a NaN.
    return (slope * grad / (slope.numel() if mode == _MEAN else 1)).to(x.dtype)


@_OURS(aten.logit_backward.default)
def _logit_backward(grad: Tensor, x: Tensor, eps: float | None = None) -> Tensor:
    wide = _widened(x)
    low, outside = (0.0, math.nan) if eps is None or eps < 0 else (eps, 0.0)
    is_outside = (wide < low) | (wide > 1 - low)
    # The slope is positive at -0 too. Eager's scalar loop agrees, though its vector loop does not.
    return torch.where(is_outside, outside, grad / (wide.abs() * (1 - wide))).to(x.dtype)


@_OURS(aten.log_sigmoid_forward)
def _log_sigmoid(x: Tensor) -> tuple[Tensor, Tensor]:
    wide = _widened(x)
    tail = (-wide.abs()).exp()
    kept = tail.to(x.dtype) if x.is_cpu else x.new_empty(0)
    return (wide.clamp_max(0) - tail.log1p()).to(x.dtype), kept


@_OURS(aten.fmax)
def _fmax(a: Tensor, b: Tensor) -> Tensor:
    return torch.where((a >= b) | b.isnan(), a, b)


@_OURS(aten.fmin)
def _fmin(a: Tensor, b: Tensor) -> Tensor:
    return torch.where((a <= b) | b.isnan(), a, b)


@_OURS(aten.linalg_cross.default)
def _cross(a: Tensor, b: Tensor, dim: int = -1) -> Any:
    """PyTorch's own looks every element up by a tensor of indices."""
    if a.dtype is not b.dtype or a.dtype is torch.bool:
        return NotImplemented
    x, y = (each.unbind(dim) for each in torch.broadcast_tensors(a, b))
    return torch.stack([x[i] * y[j] - x[j] * y[i] for i, j in ((1, 2), (2, 0), (0, 1))], dim)


def _has_a_gain_for_each_slice(v: Tensor, g: Tensor, dim: int) -> bool:
    return v.dim() > 0 and dim in (0, v.dim() - 1) and g.numel() == v.shape[dim]


def _sum_of_each_slice(x: Tensor, dim: int) -> Tensor:
    others = [other for other in range(x.dim()) if other != dim]
    return x.sum(others, keepdim=True) if others else x


@_OURS(aten._weight_norm_interface.default)
def _weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> Any:
    """PyTorch's own differs from eager for a vector, and for gains that do not broadcast."""
    if not _has_a_gain_for_each_slice(v, g, dim):
        return NotImplemented
    norms = _sum_of_each_slice(_widened(v).square(), dim).sqrt()
    return (v * (g.reshape_as(norms) / norms)).to(v.dtype), norms.reshape_as(g)


@_OURS(aten._weight_norm_interface_backward.default)
def _weight_norm_backward(grad: Tensor, v: Tensor, g: Tensor, norms: Tensor, dim: int) -> Any:
    if not _has_a_gain_for_each_slice(v, g, dim):
        return NotImplemented
    along = _sum_of_each_slice(_widened(grad) * v, dim)
    gain, norms = _widened(g).reshape_as(along), norms.reshape_as(along)
    grad_v = gain / norms * (grad - v * (along / norms.square()))
    return grad_v.to(v.dtype), (along / norms).reshape_as(g).to(g.dtype)


@_OURS(aten.native_batch_norm)
def _batch_norm(x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, *rest: Any) -> Any:
    """This operator writes the running statistics without saying so in its schema."""
    if mean is None:
        return aten._native_batch_norm_legit.no_stats(x, weight, bias, *rest)
    return aten._native_batch_norm_legit.default(x, weight, bias, mean, variance, *rest)


def _even_windows(x: Tensor, size: Sequence[int]) -> list[int] | None:
    pairs = list(zip(x.shape[-2:], size[-2:], strict=True))
    is_even = all(type(n) is int and type(m) is int and n and m and n % m == 0 for n, m in pairs)
    return [n // m for n, m in pairs] if is_even else None


@_OURS(aten._adaptive_avg_pool2d)
def _adaptive_average(x: Tensor, size: Sequence[int]) -> Any:
    taps = _even_windows(x, size)
    return aten.avg_pool2d(x, taps) if taps else NotImplemented


@_OURS(aten._adaptive_avg_pool2d_backward)
def _adaptive_average_backward(grad: Tensor, x: Tensor) -> Any:
    taps = _even_windows(x, grad.shape)
    return (
        aten.avg_pool2d_backward(grad, x, taps, taps, [0], False, True, None)
        if taps
        else NotImplemented
    )


@_OURS(aten.upsample_nearest2d_backward)
def _upsample_backward(grad: Tensor, size: Any, shape: Any, *scales: float | None) -> Any:
    taps = _even_windows(grad, shape)
    if not taps or any(scale not in (None, tap) for scale, tap in zip(scales, taps, strict=False)):
        return NotImplemented
    return aten.avg_pool2d(grad, taps, divisor_override=1)


_ONE_OF_EACH: dict[str, Callable[..., Any]] = {
    "norm": lambda x, ord=2, dtype=None: torch.linalg.vector_norm(x, ord, dtype=dtype),
    "maximum": Tensor.clamp_min,
    "maximum_": Tensor.clamp_min_,
    "minimum": Tensor.clamp_max,
    "minimum_": Tensor.clamp_max_,
}


def one_by_one(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """A `_foreach_` operator, as the operator for each of its tensors."""
    name = op.overloadpacket.__name__.removeprefix("_foreach_")
    single = _ONE_OF_EACH.get(name) or getattr(Tensor, name, None)
    has_tensor_of_scalars = name.startswith("addc") and overload_name_of(op) == "Tensor"
    if single is None or has_tensor_of_scalars or not isinstance(args[0], list) or "out" in kwargs:
        return NotImplemented
    results = []
    for n in range(len(args[0])):
        each = [arg[n] if isinstance(arg, list) else arg for arg in args]
        weight = {"value": each.pop()} if name.startswith("addc") and len(each) == 4 else {}
        results.append(single(*each, **({} if name == "copy_" else kwargs), **weight))
    return None if schema_of(op).is_mutable else results


def _unscale(grads: Sequence[Tensor], found_inf: Tensor, inverse_scale: Tensor) -> None:
    are_finite = torch.stack([grad.isfinite().all() for grad in grads]).all()
    found_inf.copy_(torch.where(are_finite, found_inf, 1))
    for grad in grads:
        grad.mul_(inverse_scale.reshape(()))


def _update_scale(
    scale: Tensor, streak: Tensor, found_inf: Tensor, growth: float, backoff: float, interval: int
) -> Tensor:
    has_overflowed, is_due = found_inf != 0, streak + 1 == interval
    grown, shrunk = ((scale.double() * factor).float() for factor in (growth, backoff))
    kept = torch.where(is_due & grown.isfinite(), grown, scale)
    streak.copy_(torch.where(has_overflowed | is_due, 0, streak + 1))
    return scale.copy_(torch.where(has_overflowed, shrunk, kept))


def _from_pytorch() -> dict[Any, Callable[..., Any]]:
    ops = overloads(getattr(aten, name) for name in _FROM_PYTORCH.split())
    return {op: decomposition_table[op] for op in ops if op in decomposition_table}


DECOMPOSITIONS = MappingProxyType(_from_pytorch() | _OURS | bags.RULES)
RANDOM_DECOMPOSITIONS = MappingProxyType(random.RULES)
"""In terms of `rand`, which becomes generated code unless `eager_random` is set."""
IN_PLACE_DECOMPOSITIONS: Mapping[Any, Callable[..., Any]] = MappingProxyType(
    {
        aten._amp_foreach_non_finite_check_and_unscale_.default: _unscale,
        aten._amp_update_scale_.default: _update_scale,
    }
)
