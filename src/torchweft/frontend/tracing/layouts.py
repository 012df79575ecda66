"""Corrects the strides of fake results, for the operators where they are not those of CPU eager."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchweft.compat.attributes import schema_of
from torchweft.compat.private import compute_elementwise_output_strides, suggest_memory_format

aten = torch.ops.aten

# The first result has the memory format that the first argument suggests.
_FOLLOW_THEIR_INPUT = {
    aten.native_batch_norm,
    aten._native_batch_norm_legit,
    aten._native_batch_norm_legit_functional,
    aten._native_batch_norm_legit_no_training,
    aten.native_group_norm,
    aten.channel_shuffle,
    aten.max_unpool2d,
    aten.reflection_pad2d,
    aten.reflection_pad3d,
    aten.replication_pad2d,
    aten.replication_pad3d,
    aten.roll,
}
# The result is laid out like that of any other pointwise operator.
_POINTWISE = {
    aten.copysign,
    aten.div,
    aten.floor_divide,
    aten.native_dropout_backward,
    aten.special_xlog1py,
    aten.xlogy,
}
_CONTIGUOUS = aten.log_sigmoid_forward


def _indexed(x: Tensor, indices: Sequence[Tensor | None], result: Tensor) -> Tensor:
    """Eager lays the result out after the source, and where that is silent, after the indices."""
    given = {dim: index for dim, index in enumerate(indices) if index is not None}
    are_masks = any(index.dtype in (torch.bool, torch.uint8) for index in given.values())
    if are_masks or all(index.dim() < 2 for index in given.values()):
        return result
    first = min(given) if max(given) - min(given) < len(given) else 0
    kept = [stride for dim, stride in enumerate(x.stride()) if dim not in given]
    picked, later = result.dim() - len(kept), len(kept) - first
    source = x.new_empty_strided(result.shape, [*kept[:first], *[0] * picked, *kept[first:]])
    spread = (index[(..., *[None] * later)].expand(result.shape) for index in given.values())
    return x.new_empty_strided(result.shape, compute_elementwise_output_strides(source, *spread))


def as_in_eager(op: Any, args: Sequence[Any], result: Any) -> Any:
    if op is aten.index.Tensor and result.is_cpu:
        return _indexed(args[0], args[1], result)
    packet = getattr(op, "overloadpacket", None)
    if not (packet in _FOLLOW_THEIR_INPUT or packet in _POINTWISE or packet is _CONTIGUOUS):
        return result
    first = result[0] if isinstance(result, tuple) else result
    if not first.is_cpu or any(argument.is_out for argument in schema_of(op).arguments):
        return result
    if packet in _POINTWISE:
        operands = [x for x in args if isinstance(x, Tensor)]
        first = torch.empty_like(aten.mul(operands[0], operands[-1]), dtype=first.dtype)
    elif packet is _CONTIGUOUS or (packet is aten.roll and not any(args[2:])):
        first = torch.empty_like(first, memory_format=torch.contiguous_format)
    else:
        first = torch.empty_like(first, memory_format=suggest_memory_format(args[0]))
    return (first, *result[1:]) if isinstance(result, tuple) else first
