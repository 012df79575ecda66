"""A program's GPU kernels as Triton functions, with those of one text side by side."""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torchweft.ir import index as ix
from torchweft.ir.buffer import Buffer
from torchweft.ir.dependences import Dependences
from torchweft.ir.expr import Fault
from torchweft.ir.index import Index, Size
from torchweft.ir.loops import Kernel, Program
from torchweft.targets.cuda.blocks import Layout, lay_out
from torchweft.targets.cuda.kernels import write_body
from torchweft.targets.cuda.machine import GPU
from torchweft.targets.cuda.transposes import PATCH, in_patches

_HEADER = """\
import triton
import triton.language as tl

from torchweft.targets.cuda.support import functions as weft
from torchweft.targets.cuda.support.intrinsics import libdevice, to_bfloat16
"""
# A launch's arguments must fit in 4 KiB.
_MOST_ARGUMENTS = 256
_MOST_MEMBERS = 32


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


def write_functions(kernels: Sequence[Kernel], program: Program) -> dict[Kernel, TileFunction]:
    can_fault = any(kernel.can_fault for kernel in kernels)
    # The host hears of a fault late, and a step that raises must leave its inputs as they were.
    protected = {view.buffer for view in program.inputs if can_fault}
    return {k: write_function(k, not protected.isdisjoint(k.written)) for k in kernels}


def write_function(kernel: Kernel, stops_after_fault: bool = False) -> TileFunction:
    patched = in_patches(kernel)
    kernel, layout = (patched, lay_out(patched, PATCH)) if patched else (kernel, lay_out(kernel))
    values = write_body(kernel, layout)
    arguments, body = values.arguments, values.lines
    if stops_after_fault:
        body = ["if tl.load(table) != 0:", "    return", *body]
    offsets = {f"{name}_offset": at for (_, at), name in arguments.pointers.items() if at != 0}
    body = [f"{name.removesuffix('_offset')} += {name}" for name in offsets] + body
    sizes = {"rows": kernel.rows} | offsets | {n: s.index for s, n in arguments.symbols.items()}
    slots = [*values.scalars.values(), *["faults"] * bool(arguments.faults)]
    uses_table = bool(slots) or stops_after_fault
    names = [*arguments.pointers.values()], [*sizes], slots
    # Members of one launch choose between their pointers, which must then be of one type.
    types = [buffer.dtype for buffer, _ in arguments.pointers]
    digest = hashlib.sha256(repr((names, types, body, layout.warps)).encode()).hexdigest()[:16]
    return TileFunction(
        name=f"weft_{digest}",
        source=partial(_source, f"weft_{digest}", *names, uses_table, body),
        buffers=tuple(buffer for buffer, _ in arguments.pointers),
        sizes=tuple(sizes.values()),
        scalars=tuple(values.scalars),
        faults=tuple(arguments.faults),
        uses_table=uses_table,
        programs=ix.floordiv(kernel.rows + layout.tile_rows - 1, layout.tile_rows)
        if layout.tile_rows
        else GPU.threads,
        warps=layout.warps,
        indices=tuple(dict.fromkeys(_indices(layout))),
    )


def _indices(layout: Layout) -> Iterator[Index]:
    """Every index that the kernel computes, and the number of steps of each nest."""
    for nest in (walk.nest for walk in layout.walks):
        yield ix.product(nest.extents)
        yield from (store.target.buffer.size for store in nest.stores)
        for index in (
            i for e in (*nest.nodes, *(s.target for s in nest.stores)) for i in e.indices
        ):
            yield index
            for atom in (a for a in ix.atoms(index) if not isinstance(a, ix.Symbol)):
                yield from (*atom.operands, atom.extent)


def _source(
    name: str,
    pointers: list[str],
    sizes: list[str],
    slots: list[str],
    uses_table: bool,
    body: list[str],
    members: int,
) -> str:
    """One launch serves several kernels: each program picks the arguments of its own."""

    def each(names: Iterable[str]) -> list[str]:
        return [f"{name}_{member}" for member in range(members) for name in names]

    def choice(member: int) -> list[str]:
        return [
            f"tile = program - tl.cast(first_{member}, INDEX)",
            *(f"{name} = {name}_{member}" for name in pointers),
            *(f"{name} = tl.cast({name}_{member}, INDEX)" for name in sizes + slots),
        ]

    positions = each(["first", *slots])
    parameters = [*["table"] * uses_table, *each(pointers), *each(sizes), *positions]
    lines = ["INDEX: tl.constexpr = tl.int64 if IS_WIDE else tl.int32"]
    lines += ["program = tl.program_id(0).to(INDEX)", *choice(0)]
    for member in range(1, members):
        lines += [f"if program >= first_{member}:", *(f"    {line}" for line in choice(member))]
    head = f"def {name}({', '.join(parameters)}, IS_WIDE: tl.constexpr):"
    indented = "".join(f"    {line}\n" for line in lines + body)
    return f"{_HEADER}\n\n@triton.jit(do_not_specialize={positions})\n{head}\n{indented}"


def source_of(functions: Iterable[TileFunction]) -> str:
    texts = dict.fromkeys(function.source(1).removeprefix(_HEADER) for function in functions)
    return "".join([_HEADER, *texts])


def gather_alike(program: Program, functions: Mapping[Kernel, TileFunction]) -> Program:
    """Moves a kernel up beside the last of its text, unless it needs what has run since."""
    inputs = {view.buffer for view in program.inputs}
    steps: list[Any] = []
    for device, run in itertools.groupby(program.steps, lambda s: s in functions and s.device):
        together = list(run)
        steps += _gathered(together, functions, inputs) if device else together
    return replace(program, steps=tuple(steps))


def _gathered(
    kernels: list[Kernel], functions: Mapping[Kernel, TileFunction], inputs: set[Buffer]
) -> list[Kernel]:
    groups: list[list[Kernel]] = []
    latest: dict[str, int] = {}
    dependences, places = Dependences(kernels, inputs), list[int]()
    for at, kernel in enumerate(kernels):
        name = functions[kernel].name
        if latest.get(name, -1) <= max(
            (places[n] for n in dependences.predecessors(at)), default=-1
        ):
            latest[name] = len(groups)
            groups.append([])
        places.append(latest[name])
        groups[latest[name]].append(kernel)
    return [kernel for group in groups for kernel in group]
