"""Times each kernel of a call beside the least that its arithmetic and its memory traffic allow."""

from __future__ import annotations

import statistics
import timeit
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from torchweft.core.records import GraphRecord, KernelSummary
from torchweft.report.rehearsal import rehearsal

_RUNS = 5
_SHOWN = 30


@dataclass(frozen=True)
class KernelTime:
    """Seconds: the median of a few runs, and at the best rates of `torch.mm` and of a copy."""

    kernel: KernelSummary
    seconds: float
    flop_floor: float
    byte_floor: float


@dataclass(frozen=True)
class Profile:
    kernels: list[KernelTime]
    """In the order in which they were compiled."""

    def __str__(self) -> str:
        def row(name: str, *seconds: float) -> str:
            return "".join(f"{1e3 * value:11.3f}" for value in seconds) + f"  {name}"

        times = [(k.seconds, k.flop_floor, k.byte_floor) for k in self.kernels]
        slowest = sorted(zip(times, self.kernels, strict=True), key=lambda pair: -pair[0][0])
        return "\n".join(
            [
                f"{'ms':>11}{'FLOP floor':>11}{'byte floor':>11}",
                *(row(timed.kernel.name, *seconds) for seconds, timed in slowest[:_SHOWN]),
                row(f"all {len(times)} kernels", *map(sum, zip(*times, strict=True))),
            ]
        )

    __repr__ = __str__


def _best_rates() -> tuple[float, float]:
    """FLOPs and bytes per second."""
    square, source = (
        torch.ones(768, 768, dtype=torch.float32),
        torch.ones(1 << 26, dtype=torch.uint8),
    )
    target = source.clone()
    multiply = min(timeit.repeat(lambda: square @ square, number=1, repeat=10))
    copy = min(timeit.repeat(lambda: target.copy_(source), number=1, repeat=5))
    return 2 * len(square) ** 3 / multiply, 2 * len(source) / copy


def measure(call: Callable[[], Any], kernels: Callable[[], Sequence[KernelSummary]]) -> Profile:
    def run() -> None:
        outputs = [x for x in tree_leaves(call()) if isinstance(x, torch.Tensor) and x.grad_fn]
        torch.autograd.backward(outputs, [torch.ones_like(x) for x in outputs])

    for _ in range(2):
        run()
    seconds = _seconds_by_name([run])
    return _beside_floors(seconds, kernels())


def measure_on_made_up_data(graphs: Collection[GraphRecord]) -> Profile:
    """Runs none of the user's code, and touches none of the user's tensors."""
    executables = filter(None, (alive() for graph in graphs for alive in graph.executables))
    seconds = _seconds_by_name(filter(None, map(rehearsal, executables)))
    return _beside_floors(seconds, [kernel for graph in graphs for kernel in graph.kernels])


def _seconds_by_name(runs: Iterable[Callable[[], Any]]) -> dict[str, float]:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
        for run in runs:
            for _ in range(_RUNS):
                run()
    seconds = defaultdict(list)
    for event in profiler.events():
        seconds[event.name].append(event.time_range.elapsed_us() * 1e-6)
    return {name: statistics.median(times) for name, times in seconds.items()}


def _beside_floors(seconds: Mapping[str, float], kernels: Sequence[KernelSummary]) -> Profile:
    timed = [kernel for kernel in kernels if kernel.name in seconds]
    flop_rate, byte_rate = _best_rates() if timed else (1, 1)
    return Profile(
        [KernelTime(k, seconds[k.name], k.flops / flop_rate, k.bytes / byte_rate) for k in timed]
    )
