"""How Triton's programs walk a kernel: each takes a tile of rows, and each nest in blocks.

Every nest gets just two loops, `x` and the folded `r`. Nests that cover the same elements get the
same blocks, so that where one block holds a whole tile they pass their values in registers.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from torchweft.ir import expr as ex
from torchweft.ir import index as ix
from torchweft.ir.dependences import conflicts, stays_in_tile
from torchweft.ir.index import Size
from torchweft.ir.loops import Kernel, Nest
from torchweft.ir.simplify import simplified
from torchweft.targets.cuda.machine import GPU

_BLOCK_ELEMENTS = 1024
_ELEMENTS_PER_WARP = 256
_MOST_WARPS = 16


@dataclass(frozen=True)
class Walk:
    """A nest of the loops `x` and `r`, and the size of a block along each."""

    nest: Nest
    block: tuple[int, int]


Walks = tuple[Walk, ...]


@dataclass(frozen=True)
class Layout:
    loops: tuple[Walks, ...]
    """The walks of each share their loop over `x`."""
    tile_rows: int
    """Zero in a split kernel, whose fixed number of programs share out the rows."""
    warps: int

    @property
    def walks(self) -> list[Walk]:
        return [walk for walks in self.loops for walk in walks]


def _power_of_two(at_least: float) -> int:
    return 1 << max(int(at_least) - 1, 0).bit_length()


def _extents(nest: Nest) -> tuple[Size, Size]:
    outer = len(nest.extents) - nest.folded
    return ix.product(nest.extents[:outer]), ix.product(nest.extents[outer:])


def _folds_columns(nest: Nest) -> bool:
    """Whether neighbours in memory belong to different results."""
    outer = len(nest.extents) - nest.folded
    if not nest.folded or nest.vector >= outer:
        return False
    # The CPU's vectors also lie across a scan, and across a fold that reads nothing as it goes.
    innermost = ix.Axis(len(nest.extents) - 1, nest.extents[-1])
    moving = (load for load in nest.loads if max(ex.loops_of(load), default=-1) >= outer)
    return any(ix.coefficient(ix.unmasked(load.indices[0]), innermost) != 1 for load in moving)


def _flattened(nest: Nest, extents: tuple[Size, Size]) -> Nest:
    (x, r), outer = ix.axes(extents), len(nest.extents) - nest.folded
    if nest.folded:
        old = (*ix.unravel(x, nest.extents[:outer]), *ix.unravel(r, nest.extents[outer:]))
    else:
        old = ix.unravel(x * extents[1] + r, nest.extents)
    rewrite = ex.Rewriter(dict(enumerate(old)), simplified)
    return nest.rewritten(rewrite, extents=extents, folded=min(nest.folded, 1))


def lay_out(kernel: Kernel, map_width: int = 1) -> Layout:
    """A map gets `map_width` steps along `r`, unless it goes with a fold."""
    rows, is_split = max(ix.hint(kernel.rows), 1), kernel.nests[0].is_split
    # A split kernel has few programs, so each must keep more loads in flight.
    elements = _power_of_two(_BLOCK_ELEMENTS * kernel.stretch[0] * (2 if is_split else 1))
    tile_rows = 0 if is_split else _tile_rows(kernel, rows, elements)
    row_folds = {
        ix.product(nest.extents): _extents(nest)
        for nest in kernel.nests
        if nest.folded
        and not _folds_columns(nest)
        and ix.exact_quotient(nest.tiled_extent, kernel.rows)
    }
    walks = []
    for nest in kernel.nests:
        extents = _extents(nest)
        if nest.is_map:
            extents = row_folds.get(extents[0], (ix.floordiv(extents[0], map_width), map_width))
        x, r = map(ix.hint, extents)
        if is_split:
            r = -(-r // GPU.threads)
        else:
            x = x * tile_rows // rows
        block = _block(x, r, elements, _folds_columns(nest))
        # A symbolic size may be far larger than it was in the example.
        height, width = (
            1 if extent == 1 else size if isinstance(extent, int) else max(size, least)
            for extent, size, least in zip(extents, block, (1, GPU.lanes), strict=True)
        )
        walks.append(Walk(_flattened(nest, extents), (height, width)))
    largest = max(walk.block[0] * walk.block[1] for walk in walks)
    warps = _power_of_two(largest / _ELEMENTS_PER_WARP * kernel.stretch[1])
    return Layout(_shared_loops(kernel, walks), tile_rows, min(warps, _MOST_WARPS))


def _shared_loops(kernel: Kernel, walks: Sequence[Walk]) -> tuple[Walks, ...]:
    """Folds of the same rows take each block of rows in turn, and so load it only once."""

    def can_share(first: int, second: int) -> bool:
        nests = kernel.nests[first], kernel.nests[second]
        (x, _), passed = _extents(nests[0]), conflicts(*nests)
        return (
            all(nest.folded and not nest.is_split for nest in nests)
            and _extents(nests[0]) == _extents(nests[1])
            and walks[first].block == walks[second].block
            and all(
                stays_in_tile(nest, place, x)
                for nest in nests
                for place, _ in nest.accesses()
                if place.buffer in passed
            )
        )

    groups: list[list[int]] = []
    for at in range(len(walks)):
        if not (groups and all(can_share(earlier, at) for earlier in groups[-1])):
            groups.append([])
        groups[-1].append(at)
    return tuple(tuple(walks[at] for at in group) for group in groups)


def _tile_rows(kernel: Kernel, rows: int, elements: int) -> int:
    """Enough to fill a block, and for a fold of columns to read whole lines of the cache."""
    widest = max(ix.hint(ix.product(nest.extents)) // rows for nest in kernel.nests)
    wanted = [elements // _power_of_two(widest), 1]
    for nest in filter(_folds_columns, kernel.nests):
        wanted.append(_power_of_two(GPU.lanes * rows / max(ix.hint(nest.tiled_extent), 1)))
    return min(max(wanted), _power_of_two(rows)) if isinstance(kernel.rows, int) else max(wanted)


def _block(x: int, r: int, elements: int, folds_columns: bool) -> tuple[int, int]:
    """For `x` by `r` steps in a tile. It is longest along what is contiguous in memory."""
    x, r = _power_of_two(x), _power_of_two(r)
    if folds_columns:
        height = min(x, max(4 * GPU.lanes, elements // r))
        return height, min(r, max(2 * elements // height, 1))
    width = r if r <= GPU.longest_row else 2 * elements
    return min(x, max(elements // width, 1)), width
