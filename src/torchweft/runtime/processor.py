"""What code generation needs to know about the processor that will run the kernels."""

import dataclasses
import functools
import os

import torch

from torchweft.core.errors import ToolchainError

VECTOR_WIDTHS = ("128", "256", "512")

# Virtual machines often report no cache sizes. Tiles made for these fit nearly any processor.
MODEST_L1_BYTES = 32 * 1024
MODEST_L2_BYTES = 256 * 1024
# A larger one is shared between cores.
LARGEST_L2_BYTES = 2 * 1024 * 1024


@dataclasses.dataclass(frozen=True)
class Processor:
    """Machine code built for one processor runs on any other with the same `identity`."""

    vector_bits: int
    l1_bytes: int
    l2_bytes: int
    identity: str

    def has(self, *extensions: str) -> bool:
        return set(extensions) <= set(self.identity.split())


def host_processor() -> Processor:
    """This machine's processor, with any vector width and cache sizes that the environment sets."""
    found = _detect()
    width = os.environ.get("TORCHWEFT_VECTOR_BITS")
    if width and width not in VECTOR_WIDTHS:
        raise ToolchainError(f"TORCHWEFT_VECTOR_BITS must be 128, 256 or 512, not {width!r}")
    return Processor(
        int(width or found.vector_bits),
        _chosen_bytes("TORCHWEFT_L1_KB", 16 * 1024, MODEST_L2_BYTES) or found.l1_bytes,
        _chosen_bytes("TORCHWEFT_L2_KB", MODEST_L2_BYTES, LARGEST_L2_BYTES) or found.l2_bytes,
        found.identity,
    )


def _chosen_bytes(variable: str, least: int, most: int) -> int | None:
    if not (text := os.environ.get(variable)):
        return None
    if not (text.isdecimal() and least <= int(text) << 10 <= most):
        raise ToolchainError(f"{variable} must be from {least >> 10} to {most >> 10}, not {text!r}")
    return int(text) << 10


@functools.cache
def _detect() -> Processor:
    found = torch.cpu.get_capabilities()
    extensions = sorted(name for name, present in found.items() if present is True)
    return Processor(
        vector_bits=512 if found.get("avx512_f") else 256 if found.get("avx2") else 128,
        l1_bytes=found.get("l1d_cache_size") or MODEST_L1_BYTES,
        l2_bytes=min(max(found.get("l2_cache_size") or 0, MODEST_L2_BYTES), LARGEST_L2_BYTES),
        identity=" ".join([found["architecture"], found.get("cpu_name", ""), *extensions]),
    )
