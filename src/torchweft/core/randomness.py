"""PyTorch's default generators, of which the host and each GPU have one."""

from __future__ import annotations

from typing import TypeAlias

import torch
from torch import Tensor

from torchweft.core import drivers

RandomState: TypeAlias = dict[torch.Generator, Tensor]


def draw_seed(device: str) -> int:
    return drivers.for_device(device).draw_seed()


def random_state() -> RandomState:
    return {generator: generator.get_state() for generator in drivers.default_generators()}


def restore(state: RandomState) -> None:
    for generator, own in state.items():
        generator.set_state(own)


def moved_since(state: RandomState) -> list[torch.Generator]:
    return [x for x, own in state.items() if not torch.equal(own, x.get_state())]
