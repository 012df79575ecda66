"""Blocks on huge pages."""

import ctypes
import mmap
import re
from pathlib import Path

import pytest

from torchweft.runtime.memory import Memory
from torchweft.runtime.pages import HUGE_PAGE_BYTES, reserve

needs_huge_pages = pytest.mark.skipif(
    not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="the system has none"
)


def flags_at(address):
    mappings = re.findall(
        r"^(\w+)-(\w+) .*?^VmFlags:(.*?)$", Path("/proc/self/smaps").read_text(), re.M | re.S
    )
    return next(flags.split() for a, b, flags in mappings if int(a, 16) <= address < int(b, 16))


@pytest.mark.parametrize("size", [64, HUGE_PAGE_BYTES // 4, HUGE_PAGE_BYTES + 1])
@pytest.mark.parametrize("has_advice", [True, False])
def test_every_reserved_byte_is_usable(size, has_advice, monkeypatch):
    if not has_advice:
        monkeypatch.delattr(mmap, "MADV_HUGEPAGE", raising=False)
    address, _keeper = reserve(size)
    ctypes.memset(address, 7, size)
    assert address % 64 == 0
    assert ctypes.string_at(address, size) == b"\7" * size


@needs_huge_pages
def test_an_arena_is_on_huge_pages_that_a_forked_process_would_not_share():
    memory, size = Memory(), HUGE_PAGE_BYTES + 4096
    address = memory.arena(size)
    for flags in map(flags_at, (address, address + size - 1)):
        assert {"hg", "wf"} <= set(flags) and "sh" not in flags


@needs_huge_pages
def test_a_large_block_of_the_pool_is_on_huge_pages():
    block = Memory().bytes(3 * HUGE_PAGE_BYTES)
    assert "hg" in flags_at(block.data_ptr() + HUGE_PAGE_BYTES)


def test_too_large_a_block_raises_what_pytorch_would():
    with pytest.raises(RuntimeError, match="allocate"):
        reserve(1 << 60)
