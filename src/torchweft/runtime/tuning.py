"""Times other tile sizes for the heavy kernels, on made-up data, and remembers the best.

Tile sizes are arguments of a launch, so a candidate needs no compilation.
"""

from __future__ import annotations

import itertools
import json
import math
import timeit
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from tqdm import tqdm

from torchweft.ir import index as ix
from torchweft.ir.loops import Buffer, Kernel, Nest, Program
from torchweft.lowering.values import TORCH_TYPES
from torchweft.runtime.cache import digest, open_cache
from torchweft.runtime.plan import ARENA, Code, NestFunction, Planner, entry_point
from torchweft.runtime.processor import host_processor
from torchweft.schedule.costs import Machine
from torchweft.schedule.tiles import TileSizer

Stretch = tuple[float, float]
_STRETCHES: dict[int, tuple[tuple[float, ...], ...]] = {
    1: ((0.5, 2), (0.5,)),
    2: ((0.25, 0.5, 0.75, 1.5, 2, 4), (0.25, 0.5, 0.75)),
}
_ROUNDS = {1: 5, 2: 9}
# A heavy kernel takes at least this share of its program, with those that are the same as it.
_HEAVY_SHARE = 0.01
# A candidate must win by more than noise would.
_MARGIN = 0.96


def tune(
    program: Program,
    functions: Mapping[Nest, NestFunction],
    library: Any,
    machine: Machine,
    level: int,
) -> Program:
    alike: dict[str, list[Kernel]] = {}
    for kernel in (step for step in program.steps if isinstance(step, Kernel)):
        shapes = [(functions[n].name, [*map(ix.hint, n.extents)]) for n in kernel.nests]
        key = digest("tuning", level, host_processor(), machine, ix.hint(kernel.rows), shapes)
        alike.setdefault(key, []).append(kernel)
    cycles = {key: sum(map(machine.cycles, kernels[0].nests)) for key, kernels in alike.items()}
    least = _HEAVY_SHARE * sum(cycles[key] * len(kernels) for key, kernels in alike.items())
    heavy = [
        key
        for key, kernels in alike.items()
        if cycles[key] * len(kernels) >= least and cycles[key] > 3 * machine.launch_cycles
    ]
    code = Code(functions, library, {})
    tuned: dict[Kernel, Kernel] = {}
    for key in tqdm(heavy, "Weft is tuning", unit="kernel", leave=False, disable=None):
        stretch = _remembered(key, lambda: _Bench(alike[key][0], code, machine).best(level))  # noqa: B023
        tuned |= {kernel: replace(kernel, stretch=stretch) for kernel in alike[key]}
    return replace(program, steps=tuple(tuned.get(step, step) for step in program.steps))


def _remembered(key: str, find: Callable[[], Stretch]) -> Stretch:
    with open_cache() as cache:
        if (entry := cache.find(key)) is None:
            with cache.scratch() as scratch:
                (scratch / "stretch.json").write_text(json.dumps(find()))
                entry = cache.store(key, scratch / "stretch.json")
        return tuple(json.loads(entry.read_text()))


class _Bench:
    """One kernel, with memory of its own for everything that it touches."""

    def __init__(self, kernel: Kernel, code: Code, machine: Machine) -> None:
        self._kernel, self._code, self._machine = kernel, code, machine
        self._arenas: list[torch.Tensor] = []
        generator = torch.Generator().manual_seed(0)
        self._memory = {
            b: _made_up(b, generator) for b in kernel.buffers if b not in kernel.scratch
        }
        written = {store.target.buffer for nest in kernel.nests for store in nest.stores}
        self._before = {b: tensor.clone() for b, tensor in self._memory.items() if b in written}

    def best(self, level: int) -> Stretch:
        by_tiling: dict[Any, Stretch] = {}
        heights, widths = _STRETCHES[level]
        for stretch in itertools.product((1, *heights), (1, *widths)):
            sizer = TileSizer(replace(self._kernel, stretch=stretch), self._machine)
            by_tiling.setdefault(sizer(ix.hint), stretch)
        launches = {stretch: self._launcher(stretch) for stretch in by_tiling.values()}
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
            seconds[stretch] = min(seconds[stretch], timeit.timeit(launch, number=1))
        seconds[1, 1] *= _MARGIN
        return min(seconds, key=seconds.__getitem__)

    def _launcher(self, stretch: Stretch) -> Callable[[], int]:
        kernel = replace(self._kernel, stretch=stretch)
        places = {buffer: (slot, 0) for slot, buffer in enumerate(self._memory, ARENA + 1)}
        plan = Planner([kernel], self._code, set(places), self._machine)(ix.hint, places)
        arena = torch.zeros(plan.arena_bytes, dtype=torch.uint8, device="cpu")
        addresses = [0] * ARENA + [x.data_ptr() for x in (arena, *self._memory.values())]
        bases, run = torch.tensor(addresses, device="cpu"), entry_point(self._code.library)
        self._arenas.append(arena)
        return lambda: run(plan.address, bases.data_ptr(), 0, 1)

    def _restore(self) -> None:
        for buffer, content in self._before.items():
            self._memory[buffer].copy_(content)

    def _results(self, launch: Callable[[], int]) -> list[torch.Tensor] | None:
        self._restore()
        return None if launch() else [self._memory[buffer].clone() for buffer in self._before]


def _made_up(buffer: Buffer, generator: torch.Generator) -> torch.Tensor:
    """Small positive numbers keep roots and logarithms finite, and zero is an index anywhere."""
    size, dtype = ix.hint(buffer.size), TORCH_TYPES[buffer.dtype]
    if not buffer.dtype.is_float:
        return torch.zeros(size, dtype=dtype, device="cpu")
    return torch.empty(size, dtype=dtype, device="cpu").uniform_(0.01, 0.1, generator=generator)


def _agree(found: torch.Tensor, expected: torch.Tensor) -> bool:
    """Tiles change only the order of sums."""
    found, expected = found.double().nan_to_num(0, 0, 0), expected.double().nan_to_num(0, 0, 0)
    return bool((found - expected).norm() <= 1e-2 * expected.norm() + 1e-3 * len(expected) ** 0.5)
