"""Runs one kernel on made-up data with other tile sizes, checks each result, and times it."""

from __future__ import annotations

import itertools
import math
import timeit
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from typing import ClassVar

import torch

from torchweft.ir import index as ix
from torchweft.ir.buffer import Buffer
from torchweft.ir.loops import Kernel
from torchweft.lowering.values import TORCH_TYPES

Stretch = tuple[float, float]
_ROUNDS = {1: 5, 2: 9}
# A candidate must win by more than noise would.
_MARGIN = 0.96


class Bench(ABC):
    """One kernel, with memory of its own for everything that it touches."""

    _STRETCHES: ClassVar[Mapping[int, tuple[tuple[float, ...], tuple[float, ...]]]]

    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel
        generator = torch.Generator().manual_seed(0)
        kept = [buffer for buffer in kernel.buffers if buffer not in kernel.scratch]
        self._memory = {b: made_up(b, generator).to(kernel.device) for b in kept}
        self._before = {b: self._memory[b].clone() for b in kept if b in kernel.written}

    @abstractmethod
    def _schedule(self, kernel: Kernel) -> Hashable:
        """Equal for candidates that would run in the same way."""

    @abstractmethod
    def _launcher(self, kernel: Kernel) -> Callable[[], object]:
        """Gives a function that runs the kernel, and may say that it faulted."""

    def _seconds(self, launch: Callable[[], object]) -> float:
        return timeit.timeit(launch, number=1)

    def best(self, level: int) -> Stretch:
        distinct: dict[Hashable, Kernel] = {}
        first, second = self._STRETCHES[level]
        for stretch in itertools.product((1, *first), (1, *second)):
            candidate = replace(self._kernel, stretch=stretch)
            distinct.setdefault(self._schedule(candidate), candidate)
        launches = {kernel.stretch: self._launcher(kernel) for kernel in distinct.values()}
        expected = self._results(launches[1, 1])
        if expected is None:  # The made-up data raises.
            return 1, 1
        for stretch, launch in list(launches.items()):
            found = self._results(launch)
            if found is None or not all(map(_agree, found, expected)):
                del launches[stretch]
        seconds = dict.fromkeys(launches, math.inf)
        for _, (stretch, launch) in itertools.product(range(_ROUNDS[level]), launches.items()):
            self._restore()
            seconds[stretch] = min(seconds[stretch], self._seconds(launch))
        seconds[1, 1] *= _MARGIN
        return min(seconds, key=seconds.__getitem__)

    def _restore(self) -> None:
        for buffer, content in self._before.items():
            self._memory[buffer].copy_(content)

    def _results(self, launch: Callable[[], object]) -> list[torch.Tensor] | None:
        self._restore()
        return None if launch() else [self._memory[buffer].clone() for buffer in self._before]


def made_up(buffer: Buffer, generator: torch.Generator) -> torch.Tensor:
    """Small positive numbers keep roots and logarithms finite, and zero is an index anywhere."""
    size, dtype = ix.hint(buffer.size), TORCH_TYPES[buffer.dtype]
    if not buffer.dtype.is_float:
        return torch.zeros(size, dtype=dtype, device="cpu")
    return torch.empty(size, dtype=dtype, device="cpu").uniform_(0.01, 0.1, generator=generator)


def _agree(found: torch.Tensor, expected: torch.Tensor) -> bool:
    """Tiles change only the order of sums."""
    found, expected = found.double().nan_to_num(0, 0, 0), expected.double().nan_to_num(0, 0, 0)
    return bool((found - expected).norm() <= 1e-2 * expected.norm() + 1e-3 * len(expected) ** 0.5)
