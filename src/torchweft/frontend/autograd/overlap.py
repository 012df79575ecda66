"""Finds inputs that share memory with one that is written. A graph takes its inputs to be apart."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

from torch.fx import Node

from torchweft.core.graph import TensorType
from torchweft.core.symbolic import Values, evaluator

_REMEMBERED = 8


class OverlapCheck:
    def __init__(self, inputs: Sequence[Node], written: Collection[int]) -> None:
        kinds = {n: node.meta["type"] for n, node in enumerate(inputs)}
        tensors = {
            n: kind
            for n, kind in kinds.items()
            if isinstance(kind, TensorType) and 0 not in kind.shape
        }
        self._positions = [n for n, kind in tensors.items() if kind.device.type != "meta"]
        self._is_written = [n in written for n in self._positions]
        # The allocator hands batches the same few addresses again and again.
        self._apart: list[tuple[Any, ...]] = []
        self._bytes = evaluator([_extent(tensors[n]) for n in self._positions])

    def __call__(self, addresses: list[int], values: Values) -> bool:
        known = addresses, self._bytes(values)
        if known in self._apart:
            return False
        starts = map(addresses.__getitem__, self._positions)
        any_end = written_end = 0
        for start, size, is_written in sorted(zip(starts, known[1], self._is_written, strict=True)):
            if start < (any_end if is_written else written_end):
                return True
            any_end = max(any_end, start + size)
            if is_written:
                written_end = max(written_end, start + size)
        self._apart = [known, *self._apart[:_REMEMBERED]]
        return False


def _extent(kind: TensorType) -> Any:
    last = sum((size - 1) * stride for size, stride in zip(kind.shape, kind.strides, strict=True))
    return (last + 1) * kind.dtype.itemsize
