"""Corrects the strides of fake results, for the operators where they are not those of CPU eager."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchweft.core.private import suggest_memory_format

aten = torch.ops.aten

# The first result has the memory format that the first argument suggests.
_FOLLOW_THEIR_INPUT = {
    aten.native_batch_norm,
    aten._native_batch_norm_legit,
    aten._native_batch_norm_legit_functional,
    aten._native_batch_norm_legit_no_training,
    aten.native_group_norm,
}


def as_in_eager(op: Any, args: Sequence[Any], result: Any) -> Any:
    if getattr(op, "overloadpacket", None) not in _FOLLOW_THEIR_INPUT or not args[0].is_cpu:
        return result
    first: Tensor = result[0]
    return torch.empty_like(first, memory_format=suggest_memory_format(args[0])), *result[1:]
