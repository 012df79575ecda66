"""Kernels as C functions, and those as translation units."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from torchweft.ir.loops import Kernel, Microkernel, Nest
from torchweft.targets.cpu.microkernels import ROUTINES
from torchweft.targets.cpu.nests import write_nest
from torchweft.targets.cpu.signature import NestFunction

# Enough source to outweigh a compiler's start, and little enough to spread over the cores.
_UNIT_CHARACTERS = 12_000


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


def translation_units(functions: Mapping[Nest, NestFunction]) -> tuple[list[str], list[str]]:
    """Those of the nests, and those of the routines that the nests call."""
    units: list[list[NestFunction]] = [[]]
    for function in {function.name: function for function in functions.values()}.values():
        if sum(len(other.source) for other in units[-1]) > _UNIT_CHARACTERS:
            units.append([])
        units[-1].append(function)
    called = [nest for nest in functions if isinstance(nest, Microkernel)]
    routines = sorted({unit for nest in called for unit in ROUTINES[type(nest)].units(nest)})
    return [source_of(unit) for unit in units], routines
