"""Which target generates code for a device."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator

import torch

HOST = "cpu"


def uses_triton(device: torch.device | str) -> bool:
    """TORCHWEFT_TRITON_DEVICE gives Triton another type of device, to run in its interpreter."""
    return str(device).partition(":")[0] == os.environ.get("TORCHWEFT_TRITON_DEVICE", "cuda")


def has_target(device: torch.device) -> bool:
    return device.type == HOST or uses_triton(device)


def autocast_devices() -> tuple[str, ...]:
    return (HOST, "cuda") if torch.cuda.is_available() else (HOST,)


@contextlib.contextmanager
def autocast(dtype: torch.dtype | None) -> Iterator[None]:
    """On every device that has a target. With no type, it changes nothing."""
    with contextlib.ExitStack() as stack:
        for device in autocast_devices() if dtype else ():
            stack.enter_context(torch.autocast(device, dtype))
        yield
