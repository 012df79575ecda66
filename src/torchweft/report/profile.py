"""Times each kernel of a call beside the least that its arithmetic and its memory traffic allow."""

from __future__ import annotations

import functools
import statistics
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.profiler import ProfilerActivity

from torchweft.compat.pytree import tree_leaves
from torchweft.core import drivers
from torchweft.core.devices import HOST
from torchweft.core.records import GraphRecord, KernelSummary
from torchweft.report.dry_run import dry_run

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


def _best_rates(device: str) -> tuple[float, float]:
    """FLOPs and bytes per second."""
    square = torch.ones(768, 768, dtype=torch.float32, device=device)
    source = torch.ones(1 << 26, dtype=torch.uint8, device=device)
    target, seconds = source.clone(), drivers.for_device(device).seconds
    square @ square  # A GPU's library starts up on its first call.
    multiply = min(seconds(lambda: square @ square) for _ in range(10))
    copy = min(seconds(lambda: target.copy_(source)) for _ in range(5))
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
    programs = [each for graph in graphs for each in graph.in_full().scheduled.values()]
    seconds = _seconds_by_name(filter(None, map(dry_run, programs)))
    return _beside_floors(seconds, [kernel for graph in graphs for kernel in graph.kernels])


def _seconds_by_name(runs: Iterable[Callable[[], Any]]) -> dict[str, tuple[float, str]]:
    """Each with its device. The host's clock would show only how long a GPU's launch takes."""
    activities = [ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * torch.cuda.is_initialized()]
    with torch.profiler.profile(activities=activities) as profiler:
        for run in runs:
            for _ in range(_RUNS):
                run()
    seconds, on_gpu = defaultdict(list), set()
    for event in profiler.events():
        seconds[event.name].append((event.device_time_total or event.cpu_time_total) * 1e-6)
        if event.device_time_total:
            on_gpu.add(event.name)
    return {
        name: (statistics.median(times), "cuda" if name in on_gpu else HOST)
        for name, times in seconds.items()
    }


def _beside_floors(
    timings: Mapping[str, tuple[float, str]], kernels: Sequence[KernelSummary]
) -> Profile:
    rates = functools.cache(_best_rates)

    def timed(kernel: KernelSummary) -> KernelTime:
        seconds, device = timings[kernel.name]
        flop_rate, byte_rate = rates(device)
        return KernelTime(kernel, seconds, kernel.flops / flop_rate, kernel.bytes / byte_rate)

    return Profile([timed(kernel) for kernel in kernels if kernel.name in timings])
