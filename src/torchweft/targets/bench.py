"""Runs one kernel on made-up data with other tiles and tactics, and finds the fastest."""

from __future__ import annotations

import itertools
import math
import timeit
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import ClassVar, NamedTuple

import torch

from torchweft.ir import index as ix
from torchweft.ir.buffer import Buffer
from torchweft.ir.loops import Kernel
from torchweft.lowering.values import TORCH_TYPES

_ROUNDS = {1: 3, 2: 6}
# A candidate must win by more than noise would.
_MARGIN = 0.96


class Choice(NamedTuple):
    """The fields of a `Kernel` that tuning sets."""

    stretch: tuple[float, float] = 1, 1
    tactics: int = 0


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

    def _tactic_choices(self) -> Sequence[Sequence[int]]:
        """Flags of `Kernel.tactics`, in groups of which each gives at most one."""
        return ()

    def best(self, level: int) -> Choice:
        """Settles the tiles, and then the tactics: in one race, or at level 2 in one a group."""
        kernel, (first, second) = self._kernel, self._STRETCHES[level]
        expected = self._results(self._launcher(kernel))
        if expected is not None:  # The made-up data may raise.
            stretches = itertools.product((1, *first), (1, *second))
            rivals = [replace(kernel, stretch=stretch) for stretch in stretches]
            kernel = self._winner(kernel, rivals, expected, level)
            groups = self._tactic_choices()
            for flags in groups if level == 2 else [[*itertools.chain(*groups)]]:
                rivals = [replace(kernel, tactics=kernel.tactics | flag) for flag in flags]
                kernel = self._winner(kernel, rivals, expected, level)
        return Choice(kernel.stretch, kernel.tactics)

    def _winner(
        self, holder: Kernel, rivals: Iterable[Kernel], expected: list[torch.Tensor], level: int
    ) -> Kernel:
        """The fastest rival must be right, and must win again: among many, one is always lucky."""
        distinct: dict[Hashable, Kernel] = {}
        for kernel in (holder, *rivals):
            distinct.setdefault(self._schedule(kernel), kernel)
        if len(distinct) == 1:
            return holder
        launches = {kernel: self._launcher(kernel) for kernel in distinct.values()}
        seconds = self._race(launches, _ROUNDS[level])
        for rival in sorted(seconds, key=seconds.__getitem__):
            if seconds[rival] >= _MARGIN * seconds[holder]:
                break
            found = self._results(launches[rival])
            if found is not None and all(map(_agree, found, expected)):
                again = self._race({k: launches[k] for k in (holder, rival)}, 2 * _ROUNDS[level])
                return rival if again[rival] < _MARGIN * again[holder] else holder
        return holder

    def _race(
        self, launches: Mapping[Kernel, Callable[[], object]], rounds: int
    ) -> dict[Kernel, float]:
        seconds = dict.fromkeys(launches, math.inf)
        for _, (kernel, launch) in itertools.product(range(rounds), launches.items()):
            self._restore()
            seconds[kernel] = min(seconds[kernel], self._seconds(launch))
        return seconds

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
    """Tiles and tactics change only the order of sums."""
    found, expected = found.double().nan_to_num(0, 0, 0), expected.double().nan_to_num(0, 0, 0)
    return bool((found - expected).norm() <= 1e-2 * expected.norm() + 1e-3 * len(expected) ** 0.5)
