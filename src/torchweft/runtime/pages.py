"""Huge pages, on systems that give them on request.

They spare a product most misses of the TLB. They are also contiguous in physical memory, so a block
that is sized for the L2 cache spreads evenly over its sets.
"""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import sys

from torch import UntypedStorage

HUGE_PAGE_BYTES = 2 << 20
_MADV_WIPEONFORK = 18


def _advise(address: int, length: int, advice: int) -> None:
    """The system is free to refuse."""
    ctypes.CDLL(None).madvise(ctypes.c_void_p(address), ctypes.c_size_t(length), advice)


def prefer_huge_pages(address: int, size: int) -> None:
    """For those that lie wholly in the range."""
    skipped = -address % HUGE_PAGE_BYTES
    length = (size - skipped) // HUGE_PAGE_BYTES * HUGE_PAGE_BYTES
    if length > 0 and sys.platform == "linux" and hasattr(mmap, "MADV_HUGEPAGE"):
        _advise(address + skipped, length, mmap.MADV_HUGEPAGE)


def reserve(size: int) -> tuple[int, object]:
    """The address of `size` bytes, and the object that keeps them. A fork may lose their content.

    A large block is mapped afresh: the allocator's may already be made of small pages.
    """
    if sys.platform == "linux" and size >= HUGE_PAGE_BYTES // 4:
        length = size + -size % HUGE_PAGE_BYTES
        with contextlib.suppress(OSError):  # PyTorch then raises its own error for lack of memory.
            mapped = mmap.mmap(-1, length + HUGE_PAGE_BYTES, flags=mmap.MAP_PRIVATE)
            address = ctypes.addressof(ctypes.c_char.from_buffer(mapped))
            address += -address % HUGE_PAGE_BYTES
            prefer_huge_pages(address, length)
            # Sharing them with a data loader's workers would break the pages up at the next write.
            _advise(address, length, _MADV_WIPEONFORK)
            return address, mapped
    block = UntypedStorage(size, device="cpu")
    return block.data_ptr(), block
