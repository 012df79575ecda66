"""Memory that stays mapped between calls, so that a warm step takes no page faults."""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Sequence

import torch
from torch import Tensor, UntypedStorage

from torchweft.compat.attributes import handle_of
from torchweft.compat.private import empty_strided_cpu, storage_use_count
from torchweft.runtime.pages import prefer_huge_pages, reserve

# The system's allocator keeps smaller blocks mapped by itself.
_SMALLEST_POOLED_BYTES = 128 * 1024
# Idle blocks are let go once the pool is this much larger than the most that was ever in use.
_SLACK = 1.25
_MOST_EXCESS = 4


def _is_idle(blocks: list[UntypedStorage], n: int) -> bool:
    """Whether the pool alone refers to the block, from C++ and from Python."""
    return storage_use_count(handle_of(blocks[n])) == 1 and sys.getrefcount(blocks[n]) == 2


class Memory:
    """A pool for the tensors that outlive a call, and one arena for each calling thread."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._blocks: dict[int, list[UntypedStorage]] = {}
        self._most_in_use = 0
        self._thread = threading.local()

    def arena(self, size: int) -> int:
        """The address of `size` bytes that are this thread's until it asks again."""
        thread = self._thread
        if getattr(thread, "size", -1) < size:
            thread.size, thread.block = -1, None
            thread.address, thread.block = reserve(size)
            thread.size = size
        return thread.address

    def tensor(
        self, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, size: int
    ) -> Tensor:
        """An uninitialised tensor over `size` bytes."""
        if size < _SMALLEST_POOLED_BYTES:
            return empty_strided_cpu(shape, strides, dtype)
        with self._lock:
            block = self._reused(size) or self._fresh(size)
            return empty_strided_cpu((0,), (1,), dtype).set_(block, 0, shape, strides)

    def bytes(self, size: int) -> Tensor:
        """For Weft's own use, so a larger block will do. Batches of many lengths then share one."""
        with self._lock:
            idle = (
                length
                for length, blocks in self._blocks.items()
                if size <= length <= _MOST_EXCESS * size
                and any(_is_idle(blocks, n) for n in range(len(blocks)))
            )
            return self.tensor((size,), (1,), torch.uint8, min(idle, default=size))

    def _reused(self, size: int) -> UntypedStorage | None:
        blocks = self._blocks.get(size, [])
        for n in range(len(blocks)):
            if _is_idle(blocks, n):
                block = blocks.pop(n)
                if block.nbytes() != size or block.is_shared() or not block.resizable():
                    return None  # Its last user resized it or gave it away.
                blocks.append(block)
                return block
        return None

    def _fresh(self, size: int) -> UntypedStorage:
        idle = {s: [n for n in range(len(b)) if _is_idle(b, n)] for s, b in self._blocks.items()}
        held = size + sum(s * len(blocks) for s, blocks in self._blocks.items())
        in_use = held - sum(s * len(places) for s, places in idle.items())
        self._most_in_use = max(self._most_in_use, in_use)
        for other, places in idle.items():
            while places and held > _SLACK * self._most_in_use:
                del self._blocks[other][places.pop()]
                held -= other
            if not self._blocks[other]:
                del self._blocks[other]
        block = UntypedStorage(size, device="cpu")
        prefer_huge_pages(block.data_ptr(), size)
        self._blocks.setdefault(size, []).append(block)
        return block


@functools.cache
def process_memory() -> Memory:
    """Shared by every compiled graph, so that they do not each hold their own peak."""
    return Memory()
