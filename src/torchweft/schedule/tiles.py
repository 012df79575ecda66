"""Gives each nest of a kernel one loop for tiles to cut, and finds its scratch."""

from __future__ import annotations

from dataclasses import replace

from torchweft.ir import expr as ex
from torchweft.ir import index as ix
from torchweft.ir.buffer import Buffer
from torchweft.ir.dependences import live_ranges, slices, stays_in_tile
from torchweft.ir.index import Index, Size
from torchweft.ir.loops import Kernel, Microkernel, Nest, Program
from torchweft.ir.machine import Machine, Machines, TileLimits
from torchweft.ir.simplify import simplified


def tile(program: Program, machines: Machines) -> Program:
    lives = live_ranges(step.buffers for step in program.steps)
    private = {buffer for buffer, (first, last) in lives.items() if first == last}
    private.difference_update(view.buffer for view in program.inputs + program.outputs)
    steps = [
        _tiled(step, private, machines(step.device)) if isinstance(step, Kernel) else step
        for step in program.steps
    ]
    return replace(program, steps=tuple(steps))


def _tiled(kernel: Kernel, private: set[Buffer], machine: Machine) -> Kernel:
    """`private` holds the buffers that only one step uses."""
    nests = kernel.nests
    if not machine.tiles_every_loop:
        nests = tuple(_with_one_tiled_loop(nest, kernel.rows) for nest in nests)
    local = kernel.written & private
    for nest in kernel.nests:
        for place, _ in nest.accesses():
            if place.buffer in local and not stays_in_tile(nest, place, kernel.rows):
                local.remove(place.buffer)
    scratch = {buffer: buffer for buffer in kernel.buffers if buffer in local}
    if kernel.columns is not None:
        width = block_limits(kernel, machine).most_columns
        scratch = {buffer: replace(buffer, size=kernel.rows * width) for buffer in scratch}
        nests = tuple(_in_narrow_rows(nest, scratch, width) for nest in nests)
    return replace(kernel, nests=nests, scratch=tuple(scratch.values()))


def block_limits(kernel: Kernel, machine: Machine) -> TileLimits:
    """Those of the nest that makes tiles cut the kernel's columns."""
    return machine.tile_limits(next(n for n in kernel.nests if n.tiled_columns is not None))


def _with_one_tiled_loop(nest: Nest, rows: Size) -> Nest:
    """Runs as one the fewest leading tiled loops that hold a whole number of rows."""
    if isinstance(nest, Microkernel) or len(nest.tiled_loops) < 2:
        return nest
    start, extents = nest.tiled_loops[0], nest.extents
    stops = range(start + 1, nest.tiled_loops[-1] + 2)
    stop = next(
        (n for n in stops if ix.exact_quotient(ix.product(extents[start:n]), rows)), stops[-1]
    )
    if stop == start + 1:
        return replace(nest, tiled_loops=(start,))
    joined = (*extents[:start], ix.product(extents[start:stop]), *extents[stop:])
    new, fewer = ix.axes(joined), stop - start - 1
    old = (*new[:start], *ix.unravel(new[start], extents[start:stop]), *new[start + 1 :])
    is_folded = start >= len(extents) - nest.folded
    return nest.rewritten(
        ex.Rewriter(dict(enumerate(old)), simplified),
        extents=joined,
        tiled_loops=(start,),
        vector=nest.vector - fewer * (nest.vector > start),
        folded=nest.folded - fewer * is_folded,
    )


def _in_narrow_rows(nest: Nest, scratch: dict[Buffer, Buffer], width: int) -> Nest:
    row, column = ix.axes(nest.extents)[nest.vector - 1 : nest.vector + 1]
    offset: Index = row * width + column

    def rule(expr: ex.Expr) -> ex.Expr:
        is_scratch = isinstance(expr, ex.Load) and expr.buffer in scratch
        return ex.load(scratch[expr.buffer], offset) if is_scratch else expr  # type: ignore[attr-defined]

    return nest.rewritten(ex.Rewriter(rule=rule))


def streamed_bytes(kernel: Kernel) -> Size:
    """The most memory that one of its nests walks through along with the rows."""
    walked = ({at.buffer for at, _ in n.accesses() if slices(n, at) != 1} for n in kernel.nests)
    return max((ix.total(buffer.bytes for buffer in each) for each in walked), key=ix.hint)
