"""A run of kernels as the tables that `launch.c` walks: where each argument is, at given sizes."""

from __future__ import annotations

import ctypes
import functools
from array import array
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torchweft.compat.private import TORCH_LIBRARY
from torchweft.ir.buffer import Buffer
from torchweft.ir.expr import Fault
from torchweft.ir.index import Size
from torchweft.ir.loops import Kernel, Nest
from torchweft.ir.machine import Machine
from torchweft.runtime.launch import TileFunction
from torchweft.schedule.memory import ALIGNMENT, Lifetimes, aligned
from torchweft.schedule.tiles import TileSizer

NOTHING, SCALARS, ARENA = range(3)
Place = tuple[int, int]
"""A slot in the table of base addresses, and a number of bytes past that base."""


@dataclass(frozen=True)
class NestFunction:
    """A nest in C. It takes an address for each buffer and offset in `pointers`, then `sizes`."""

    name: str
    source: str
    pointers: tuple[tuple[Buffer, Size], ...]
    sizes: tuple[Size, ...]
    faults: tuple[Fault, ...]


@dataclass(frozen=True)
class Code:
    """What a target made of a program. There is no library where there is no kernel."""

    functions: Mapping[Nest, NestFunction]
    library: Any
    names: Mapping[Kernel, str]
    tile_functions: Mapping[Any, TileFunction] = field(default_factory=dict)
    """For the kernels that run on a GPU."""


@dataclass(frozen=True)
class Plan:
    address: int
    arena_bytes: int
    tables: tuple[array[int], ...]
    """The head, the kernels, the steps and the arguments."""


def address_of(function: object) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0  # type: ignore[arg-type]


def entry_point(library: ctypes.CDLL) -> Callable[[int, Any, int, int], int]:
    """`weft_run(plan, bases, first kernel, last kernel)`, which releases the GIL."""
    run = library["weft_run"]
    run.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int, ctypes.c_int]
    return run


@functools.cache
def openmp() -> tuple[int, int]:
    """PyTorch's OpenMP entry points, or null where it has none and kernels run on one thread."""
    torch_library = ctypes.CDLL(TORCH_LIBRARY)
    names = "GOMP_parallel", "omp_get_thread_num"
    parallel, number = (address_of(getattr(torch_library, name, None)) for name in names)
    return parallel, number


class Planner:
    """Buffers that are not `outside` live in the arena, or in a thread's part of it."""

    def __init__(
        self,
        kernels: Sequence[Kernel],
        code: Code,
        outside: set[Buffer],
        machine: Machine,
    ) -> None:
        self._machine = machine
        self._kernels = [
            (kernel, TileSizer(kernel, machine), _scratch_lifetimes(kernel)) for kernel in kernels
        ]
        self._workspace_bytes = max(
            (machine.workspace_bytes(nest) for kernel in kernels for nest in kernel.nests),
            default=0,
        )
        self._functions = code.functions
        self._addresses = {
            n: address_of(code.library[code.functions[n].name]) for k in kernels for n in k.nests
        }
        self._lifetimes = Lifetimes(
            [[b for b in k.buffers if b not in outside and b not in k.scratch] for k in kernels]
        )

    def __call__(self, size: Callable[[Size], int], outside: Mapping[Buffer, Place]) -> Plan:
        """The arena holds the status, the buffers, then each thread's workspace and scratch."""
        machine = self._machine
        offsets, end = self._lifetimes.place(lambda buffer: size(buffer.bytes))
        places = {buffer: (ARENA, ALIGNMENT + at) for buffer, at in offsets.items()} | dict(outside)
        workspace, workspace_bytes = ALIGNMENT + end, self._workspace_bytes
        scratch_start = workspace + machine.threads * workspace_bytes
        kernels, steps, arguments, most_scratch = array("q"), array("q"), array("q"), 0
        for kernel, sizer, lifetimes in self._kernels:
            tiling = sizer(size)
            rows = max(tiling.rows, 1)
            per_row = {buffer: size(buffer.bytes) // rows for buffer in kernel.scratch}
            scratch, per_thread = lifetimes.place(lambda b: per_row[b] * tiling.tile_rows)  # noqa: B023
            most_scratch = max(most_scratch, per_thread)
            kernels.extend((*tiling, len(steps) // 4, len(kernel.nests)))
            for nest in kernel.nests:
                function = self._functions[nest]
                count = len(function.pointers) + len(function.sizes)
                steps.extend(
                    (
                        self._addresses[nest],
                        size(nest.tiled_extent) // rows,
                        len(arguments) // 6,
                        count,
                    )
                )
                written = {store.target.buffer for store in nest.stores}
                for buffer, offset in function.pointers:
                    width = buffer.dtype.bytes
                    if buffer in scratch:
                        at = scratch_start + scratch[buffer] + size(offset) * width
                        per_column = 0 if kernel.columns is None else width
                        arguments.extend((ARENA, at, per_thread, 0, per_row[buffer], per_column))
                    else:
                        slot, at = places[buffer]
                        is_sliced = buffer.is_partial and buffer in written
                        per_task = size(buffer.bytes) // machine.threads if is_sliced else 0
                        arguments.extend((slot, at + size(offset) * width, 0, per_task, 0, 0))
                for value in function.sizes:
                    arguments.extend((NOTHING, size(value), 0, 0, 0, 0))
        tables = kernels, steps, arguments
        head = array("q", (*openmp(), machine.threads, workspace, workspace_bytes))
        head.extend(table.buffer_info()[0] for table in tables)
        arena_bytes = aligned(scratch_start + machine.threads * most_scratch)
        return Plan(head.buffer_info()[0], arena_bytes, (head, *tables))


def _scratch_lifetimes(kernel: Kernel) -> Lifetimes:
    scratch = set(kernel.scratch)
    return Lifetimes([[b for b in nest.buffers if b in scratch] for nest in kernel.nests])
