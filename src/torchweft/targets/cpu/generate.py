"""Kernels as C functions, and those as translation units."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from torchweft.ir.loops import Kernel, Microkernel, Nest
from torchweft.targets.cpu.microkernels import ROUTINES
from torchweft.targets.cpu.nests import write_nest
from torchweft.targets.cpu.signature import NestFunction

# Enough source to outweigh a compiler's start.
_LEAST_CHARACTERS = 6_000


def write_functions(
    kernels: Iterable[Kernel], widths: Sequence[int], threads: int
) -> dict[Nest, NestFunction]:
    def write(nest: Nest, kernel: Kernel) -> NestFunction:
        if isinstance(nest, Microkernel):
            return ROUTINES[type(nest)].write(nest)
        return write_nest(nest, kernel.columns is not None, widths, threads)

    return {nest: write(nest, kernel) for kernel in kernels for nest in kernel.nests}


def source_of(functions: Iterable[NestFunction]) -> str:
    return "\n".join(['#include "nest.h"\n', *dict.fromkeys(f.source for f in functions)])


def translation_units(functions: Iterable[NestFunction], cores: int) -> list[str]:
    """One for each core that has enough to do, since each must parse the headers again."""
    distinct = {function.name: function for function in functions}.values()
    count = sum(len(function.source) for function in distinct) // _LEAST_CHARACTERS
    units: list[list[NestFunction]] = [[] for _ in range(max(min(count, cores), 1))]
    lengths = [0] * len(units)
    for function in sorted(distinct, key=lambda function: -len(function.source)):
        units[shortest := lengths.index(min(lengths))].append(function)
        lengths[shortest] += len(function.source)
    return [source_of(unit) for unit in units if unit]


def routines_of(nests: Iterable[Nest]) -> list[str]:
    """The translation units that define what the nests call."""
    called = (nest for nest in nests if isinstance(nest, Microkernel))
    return sorted({unit for nest in called for unit in ROUTINES[type(nest)].units(nest)})
