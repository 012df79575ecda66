"""Which target generates code for a device."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import NamedTuple

import torch

HOST = "cpu"
_HOST_DEVICE = torch.device(HOST)


def target_name(device: torch.device | str) -> str | None:
    """TORCHWEFT_TRITON_DEVICE gives the GPU's target another type of device, for an interpreter."""
    kind = str(device).partition(":")[0]
    if kind == os.environ.get("TORCHWEFT_TRITON_DEVICE", "cuda"):
        return "cuda"
    return "cpu" if kind == HOST else None


def has_target(device: torch.device) -> bool:
    return device == _HOST_DEVICE or target_name(device) is not None


def autocast_devices() -> tuple[str, ...]:
    return (HOST, "cuda") if torch.cuda.is_available() else (HOST,)


class Autocasts(NamedTuple):
    """For each device: its type, and whether autocast is on."""

    states: tuple[tuple[str, torch.dtype, bool], ...]

    @classmethod
    def now(cls) -> Autocasts:
        devices = autocast_devices()
        return cls(
            tuple((d, torch.get_autocast_dtype(d), torch.is_autocast_enabled(d)) for d in devices)
        )

    @contextlib.contextmanager
    def again(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for state in self.states:
                stack.enter_context(torch.autocast(*state))
            yield


@contextlib.contextmanager
def autocast(dtype: torch.dtype | None) -> Iterator[None]:
    """On every device that has a target. With no type, it changes nothing."""
    with contextlib.ExitStack() as stack:
        for device in autocast_devices() if dtype else ():
            stack.enter_context(torch.autocast(device, dtype))
        yield
