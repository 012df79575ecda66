"""Kernels as C functions, and those as translation units."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace

from torchweft.ir.forms import form_of
from torchweft.ir.loops import Kernel, Microkernel, Nest
from torchweft.targets.cpu.microkernels import ROUTINES
from torchweft.targets.cpu.nests import write_nest
from torchweft.targets.cpu.signature import NestFunction

# Enough source to outweigh a compiler's start.
_LEAST_CHARACTERS = 6_000


def write_functions(
    kernels: Iterable[Kernel], widths: Sequence[int], threads: int
) -> dict[Nest, NestFunction]:
    """Only the first nest of each form is written."""
    functions, firsts = dict[Nest, NestFunction](), dict[Hashable, Nest]()
    for kernel in kernels:
        cuts_columns = kernel.columns is not None
        for nest in kernel.nests:
            if (first := firsts.setdefault((form_of(nest), cuts_columns), nest)) is not nest:
                ours = dict(zip(first.buffers, nest.buffers, strict=True))
                pointers = tuple((ours[buffer], at) for buffer, at in functions[first].pointers)
                functions[nest] = replace(functions[first], pointers=pointers)
            elif isinstance(nest, Microkernel):
                functions[nest] = ROUTINES[type(nest)].write(nest)
            else:
                functions[nest] = write_nest(nest, cuts_columns, widths, threads)
    return functions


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
