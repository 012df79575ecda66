"""A GPU's memory that stays at one address between calls, as a CUDA graph needs it to."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchweft.compat.attributes import handle_of
from torchweft.compat.private import storage_use_count
from torchweft.ir import index as ix
from torchweft.ir.plan import Plan
from torchweft.runtime.arena import Lifetimes
from torchweft.runtime.frame import SizeOf, bytes_of

_ALIGNMENT = 256
"""As PyTorch's allocator gives, and cuBLAS likes."""
_LEAST_GROWTH = 1.125


class Layout(NamedTuple):
    dtype: torch.dtype
    shape: Sequence[int]
    strides: Sequence[int]
    offset: int = 0

    @classmethod
    def of(cls, tensor: Tensor) -> Layout:
        return cls(tensor.dtype, tensor.shape, tensor.stride())

    @property
    def span(self) -> int:
        """The elements from its first to its last."""
        return ix.hint(ix.span(self.shape, self.strides))

    @property
    def bytes(self) -> int:
        return self.span * self.dtype.itemsize


class Block:
    def __init__(self, size: int, device: str) -> None:
        self._storage = torch.empty(size, dtype=torch.uint8, device=device).untyped_storage()
        self.size, self._address, self._device = size, self._storage.data_ptr(), device

    @property
    def identity(self) -> int:
        """That of the storage of its tensors."""
        return id(self._storage)

    def tensor(self, layout: Layout) -> Tensor:
        empty = torch.empty(0, dtype=layout.dtype, device=self._device)
        return empty.set_(self._storage, layout.offset, layout.shape, layout.strides)

    def is_idle(self) -> bool:
        """Whether nothing else refers to it, and its last user has left it as it was."""
        return (
            storage_use_count(handle_of(self._storage)) == 1
            and sys.getrefcount(self._storage) == 2
            and (self._storage.nbytes(), self._storage.data_ptr()) == (self.size, self._address)
        )


class GraphMemory:
    """What all the graphs on one stream share. They run one at a time, and leave nothing in it."""

    def __init__(self, device: str) -> None:
        self.arena, self._device = Block(0, device), device
        self.last_graph: Any = None
        """It keeps alive the pool from which the calls to PyTorch in every graph allocate."""
        self.results = weakref.WeakValueDictionary[int, Block]()
        """By identity: the blocks in which graphs hand out their results."""

    def reserve(self, size: int) -> Block:
        if size > self.arena.size:
            size = max(size, int(self.arena.size * _LEAST_GROWTH))
            self.arena = Block(0, self._device)  # The old one goes first.
            self.arena = Block(size, self._device)
        return self.arena


def lay_out_arena(
    plan: Plan, lifetimes: Lifetimes, size: SizeOf
) -> tuple[list[tuple[int, Layout]], int]:
    """Each buffer with its place, and the size of the arena."""
    offsets, end = lifetimes.place(
        lambda n: max(-(-bytes_of(plan.buffers[n], size) // _ALIGNMENT), 1) * _ALIGNMENT
    )

    def layout(number: int) -> Layout:
        view, buffer = plan.tensors[number], plan.buffers[number]
        shape, strides = [*map(size, view.shape)], [*map(size, view.strides)]
        start = offsets[number] // buffer.element_bytes
        return Layout(getattr(torch, buffer.dtype), shape, strides, start)

    return [(number, layout(number)) for number in offsets], end
