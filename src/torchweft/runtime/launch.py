"""One launch of a Triton function, for one kernel or for several that differ only in arguments."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torchweft.compat import private
from torchweft.core.drivers import Driver
from torchweft.core.errors import ToolchainError
from torchweft.core.symbolic import Values
from torchweft.ir import index as ix
from torchweft.ir.buffer import Buffer
from torchweft.ir.expr import Fault
from torchweft.ir.index import Index, Size
from torchweft.runtime.cache import digest, open_cache
from torchweft.runtime.registers import TABLE, RegisterFile, Registers, SizeOf, by_sizes
from torchweft.runtime.table import Table

# A launch's arguments must fit in 4 KiB.
_MOST_ARGUMENTS = 256
_MOST_MEMBERS = 32
# A block may reach this far past the last index.
_NARROW_LIMIT = 2**31 - 2**20


@dataclass(frozen=True)
class TileFunction:
    """A kernel in Triton. `source(n)` is the module of a function that serves `n` like it.

    That takes the table if it is used, then for all its members their `buffers`, their `sizes`,
    and their first program with their slots in the table; and last, whether to index in 64 bits.
    """

    name: str
    source: Callable[[int], str]
    buffers: tuple[Buffer, ...]
    sizes: tuple[Size, ...]
    scalars: tuple[Buffer, ...]
    faults: tuple[Fault, ...]
    uses_table: bool
    programs: Size
    warps: int
    indices: tuple[Index, ...]

    @property
    def most_members(self) -> int:
        arguments = len(self.buffers) + len(self.sizes) + len(self.scalars) + 2
        return min(_MOST_ARGUMENTS // arguments, _MOST_MEMBERS)


@functools.lru_cache(4096)
def load_function(name: str, source: str) -> Any:
    """Triton reads a function's text from its file, and compiles it when it is first launched."""
    key, namespace = digest("triton", source), {"__name__": name}
    with open_cache() as cache:
        if (entry := cache.find(key)) is None:
            with cache.scratch() as scratch:
                (scratch / "kernel.py").write_text(source)
                entry = cache.store(key, scratch / "kernel.py")
        try:
            exec(compile(source, entry, "exec"), namespace)
        except ModuleNotFoundError as error:
            raise ToolchainError(
                f"GPU kernels need Triton, which comes with PyTorch's CUDA build: {error}. "
                "Install it with `pip install triton`."
            ) from error
    return namespace[name]


def _magnitude(index: Index, size: SizeOf) -> int:
    """No less than that of any value that computing the index goes through."""

    def of_atom(atom: ix.Atom) -> int:
        if isinstance(atom, ix.Symbol):
            return abs(size(atom.index))
        if isinstance(atom, ix.Quotient):
            return _magnitude(atom.inner, size) // max(size(atom.extent), 1)
        return size(atom.extent)

    magnitudes = ({atoms: abs(factor)} for atoms, factor in ix.terms(index))
    return sum(ix.evaluate(ix.Polynomial(term), of_atom) for term in magnitudes)


def launch_numbers(
    members: Sequence[TileFunction], slots: Sequence[Sequence[int]], size: SizeOf
) -> tuple[int, list[int]]:
    """How many programs a launch has, and the arguments that follow its tensors."""
    programs, numbers = 0, [size(n) for member in members for n in member.sizes]
    for member, own_slots in zip(members, slots, strict=True):
        numbers += (programs, *own_slots)
        programs += size(member.programs)
    is_wide = any(_magnitude(i, size) > _NARROW_LIMIT for m in members for i in m.indices)
    return programs, [*numbers, is_wide]


class Launch:
    def __init__(
        self,
        members: Sequence[TileFunction],
        label: str,
        file: RegisterFile,
        table: Table,
        driver: Driver,
    ) -> None:
        first = members[0]
        self._function = load_function(first.name, first.source(len(members)))
        self._label, self._warps, self._driver = label, first.warps, driver
        self._registers = [TABLE] * first.uses_table
        self._registers += (file.numbers[buffer] for member in members for buffer in member.buffers)
        slots = [
            [table.slots[scalar] for scalar in member.scalars]
            + ([table.reserve(member.faults)] if member.faults else [])
            for member in members
        ]
        sizes = [n for member in members for n in (*member.sizes, *member.indices)]
        self._plan = by_sizes(sizes, functools.partial(launch_numbers, members, slots))

    def __call__(self, registers: Registers, values: Values) -> None:
        programs, numbers = self._plan(values)
        if programs:
            arguments = [*map(registers.__getitem__, self._registers), *numbers]
            with private.profiler_range(self._label):
                self._driver.launch(self._function, programs, self._warps, arguments)
