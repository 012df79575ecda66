"""Times other tile sizes for the heavy kernels, and remembers the best."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from tqdm import tqdm

from torchweft.core import drivers
from torchweft.ir import index as ix
from torchweft.ir.loops import Kernel, Program
from torchweft.ir.machine import Machine, Machines
from torchweft.runtime.bench import GpuBench, HostBench, Stretch
from torchweft.runtime.cache import digest, open_cache
from torchweft.runtime.launch import TileFunction
from torchweft.runtime.plan import Code
from torchweft.runtime.processor import host_processor

# A heavy kernel takes at least this share of its program, with those that are the same as it.
_HEAVY_SHARE = 0.01


def tune(
    program: Program,
    code: Code,
    machine: Machine,
    machines: Machines,
    level: int,
    write_for_gpu: Callable[[Kernel], TileFunction],
) -> Program:
    def key_of(kernel: Kernel) -> str:
        if function := code.tile_functions.get(kernel):
            where, texts = drivers.for_device(kernel.device).name(), [function.name]
        else:
            where, texts = repr(host_processor()), [code.functions[n].name for n in kernel.nests]
        shapes = [[*map(ix.hint, nest.extents)] for nest in kernel.nests]
        return digest("tuning", level, where, machine, ix.hint(kernel.rows), texts, shapes)

    def best(kernel: Kernel) -> Stretch:
        if kernel in code.tile_functions:
            return GpuBench(kernel, machine, write_for_gpu).best(level)
        return HostBench(kernel, machine, code).best(level)

    alike: dict[str, list[Kernel]] = {}
    for kernel in (step for step in program.steps if isinstance(step, Kernel)):
        alike.setdefault(key_of(kernel), []).append(kernel)
    costs = {key: machines(kernels[0].device) for key, kernels in alike.items()}
    cycles = {key: sum(map(costs[key].cycles, kernels[0].nests)) for key, kernels in alike.items()}
    least = _HEAVY_SHARE * sum(cycles[key] * len(kernels) for key, kernels in alike.items())
    heavy = [
        key
        for key, kernels in alike.items()
        if cycles[key] * len(kernels) >= least and cycles[key] > 3 * costs[key].launch_cycles
    ]
    tuned: dict[Kernel, Kernel] = {}
    for key in tqdm(heavy, "Weft is tuning", unit="kernel", leave=False, disable=None):
        stretch = _remembered(key, partial(best, alike[key][0]))
        tuned |= {kernel: replace(kernel, stretch=stretch) for kernel in alike[key]}
    return replace(program, steps=tuple(tuned.get(step, step) for step in program.steps))


def _remembered(key: str, find: Callable[[], Stretch]) -> Stretch:
    with open_cache() as cache:
        if (entry := cache.find(key)) is None:
            with cache.scratch() as scratch:
                (scratch / "stretch.json").write_text(json.dumps(find()))
                entry = cache.store(key, scratch / "stretch.json")
        return tuple(json.loads(entry.read_text()))
