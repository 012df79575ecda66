"""Times other tiles and tactics for the heavy kernels, and remembers the best."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

from tqdm import tqdm

from torchweft.ir import index as ix
from torchweft.ir.loops import Kernel, Program
from torchweft.ir.machine import Machines
from torchweft.runtime.cache import digest, open_cache
from torchweft.targets.bench import Choice
from torchweft.targets.target import Code

# A heavy kernel takes at least this share of its program, with those that are the same as it.
_HEAVY_SHARE = 0.01


def tune(program: Program, code: Mapping[Kernel, Code], machines: Machines, level: int) -> Program:
    def key_of(kernel: Kernel) -> str:
        shapes = [[*map(ix.hint, nest.extents)] for nest in kernel.nests]
        machine, rows = machines(kernel.device), ix.hint(kernel.rows)
        return digest("choice", level, code[kernel].identity(kernel), machine, rows, shapes)

    def best(kernel: Kernel) -> Choice:
        return code[kernel].bench(kernel).best(level)

    alike: dict[str, list[Kernel]] = {}
    for kernel in (kernel for kernel in code if not kernel.trip):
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
        stretch, tactics = _remembered(key, partial(best, alike[key][0]))
        tuned |= {k: replace(k, stretch=stretch, tactics=tactics) for k in alike[key]}
    return replace(program, steps=tuple(tuned.get(step, step) for step in program.steps))


def _remembered(key: str, find: Callable[[], Choice]) -> Choice:
    with open_cache() as cache:
        entry = cache.find(key) or cache.write(key, json.dumps(find()).encode(), ".json")
        stretch, tactics = json.loads(entry.read_text())
        return Choice(tuple(stretch), tactics)
