"""PyTorch's generators, of which the host and each GPU have one, and those of others."""

from __future__ import annotations

import pickle
import sys
from typing import Any, TypeAlias

import torch
from torch import Tensor

from torchweft.core import drivers

RandomState: TypeAlias = dict[torch.Generator, Tensor]
_FOREIGN = {"random": ("getstate", "setstate"), "numpy.random": ("get_state", "set_state")}


def draw_seed(device: str) -> int:
    return drivers.for_device(device).draw_seed()


def random_state() -> RandomState:
    return {generator: generator.get_state() for generator in drivers.default_generators()}


def restore(state: RandomState) -> None:
    for generator, own in state.items():
        generator.set_state(own)


def moved_since(state: RandomState) -> list[torch.Generator]:
    return [x for x, own in state.items() if not torch.equal(own, x.get_state())]


class ForeignState:
    """That of Python's and NumPy's global generators, by the name of the module."""

    def __init__(self) -> None:
        self._states = {name: _foreign_state(name) for name in _FOREIGN if name in sys.modules}

    def moved(self) -> list[str]:
        before = {name: pickle.dumps(state) for name, state in self._states.items()}
        return [name for name in before if before[name] != pickle.dumps(_foreign_state(name))]

    def restore(self) -> None:
        for name, state in self._states.items():
            getattr(sys.modules[name], _FOREIGN[name][1])(state)


def _foreign_state(name: str) -> Any:
    return getattr(sys.modules[name], _FOREIGN[name][0])()
