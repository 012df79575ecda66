"""Puts what a forward saved back in the layout that its backward was compiled for.

A saved-tensor hook, or an assignment to `.data`, may have changed the strides or the type.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchweft.core.errors import WeftError
from torchweft.core.graph import with_strides
from torchweft.runtime.arena import ALIGNMENT

_kind_of = operator.attrgetter("shape", "dtype", "device")
Layouts = tuple[list[Any], list[tuple[int, ...]]]


def layouts_of(tensors: Sequence[Tensor]) -> Layouts:
    return [*map(_kind_of, tensors)], [*map(Tensor.stride, tensors)]


def as_saved(unpacked: Sequence[Any], layouts: Layouts) -> list[Any]:
    """`unpacked` is the saved-activation buffer or None, then the tensors with these `layouts`."""
    activations, *tensors = unpacked
    if layouts_of(tensors) != layouts or any(map(Tensor.is_neg, tensors)):
        tensors = [_restored(*each) for each in zip(tensors, *layouts, strict=True)]
    return [activations if activations is None else _as_activations(activations), *tensors]


def _restored(tensor: Tensor, kind: Any, strides: tuple[int, ...]) -> Tensor:
    shape, dtype, device = kind
    if tensor.shape != shape:
        raise WeftError(
            f"A tensor of shape {[*shape]} was saved for the backward, but it now has shape "
            f"{[*tensor.shape]}. Keep its shape in saved_tensors_hooks, and assign to its .data "
            "only after the backward."
        )
    return with_strides(tensor.to(device, dtype), strides)


def _as_activations(tensor: Tensor) -> Tensor:
    is_whole = tensor.is_cpu and tensor.is_contiguous() and not tensor.storage_offset()
    if is_whole and tensor.dtype is torch.uint8 and not tensor.data_ptr() % ALIGNMENT:
        return tensor
    return torch.empty(tensor.shape, dtype=torch.uint8, device="cpu").copy_(tensor)
