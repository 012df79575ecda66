"""Which tiles of a nest touch which part of a buffer.

An access has grain `g` when the nth of `g` equal pieces of the tiled loops stays inside the nth
of `g` equal pieces of the buffer. Every divisor of `g` is then a grain too. Nests may share tiles
of `r` rows when `r` divides the grain of each access to a buffer that one of them writes.
"""

from __future__ import annotations

from collections.abc import Sequence

from torchweft.ir import expr as ex
from torchweft.ir import index as ix
from torchweft.ir.index import Axis, Index, Shape, Size
from torchweft.ir.loops import Nest
from torchweft.ir.mixed_radix import mixed_radix_digits


def _grain(place: ex.Load, axes: Sequence[ix.Atom]) -> Size:
    rest, piece = place.indices[0], place.buffer.size
    pieces: Size = 1
    best: Size = 1
    for axis in (axis for axis in axes if axis.extent != 1):
        step = ix.exact_quotient(piece, axis.extent)
        if step is None or ix.coefficient(rest, axis) != step:
            break
        rest, piece, pieces = rest - axis.index * step, step, pieces * axis.extent
        if ix.is_within(rest, step):
            best = pieces
    return best


def grain(nest: Nest, place: ex.Load) -> Size:
    if nest.owner:
        owner = ix.sole_atom(nest.owner[0])
        return _grain(place, [owner]) if owner else 1
    if nest.has_mixed_radix_loops and ix.Quotient in map(type, ix.atoms(place.indices[0])):
        return _grain_by_digits(nest, place)
    return _grain(place, [Axis(n, nest.extents[n]) for n in nest.tiled_loops])


def _grain_by_digits(nest: Nest, place: ex.Load) -> Size:
    """With a loop for each digit, the offset has no division to hide its bounds."""
    count = 0
    swept: list[Axis] = []
    old: dict[int, Index] = {}
    for position, extent in enumerate(nest.extents):
        digits = mixed_radix_digits(place.indices[0], Axis(position, extent))
        shape = [digit.extent for digit in reversed(digits)] if digits else [extent]
        old[position] = ix.flat_offset(ix.axes(shape, count), ix.dense_strides(shape))
        if position in nest.tiled_loops:
            swept += (Axis(n, size) for n, size in enumerate(shape, count))
        count += len(shape)
    return _grain(ex.load(place.buffer, ex.Rewriter(old).index(place.indices[0])), swept)


def is_in_step(nest: Nest, place: ex.Load) -> bool:
    """Whether the nest's nth result goes with the buffer's nth element."""
    shape = nest.extents[: len(nest.extents) - nest.folded]
    walked = ix.flat_offset(ix.axes(shape), ix.dense_strides(shape))
    return place.indices[0] == walked and place.buffer.size == ix.product(shape)


def refined(nest: Nest, extents: Shape) -> Nest | None:
    """An elementwise nest with each of its loops split into consecutive loops of `extents`."""
    if nest.extents == extents:
        return nest
    new, old, start = ix.axes(extents), {}, 0
    for position, extent in enumerate(nest.extents):
        ends = range(len(extents), start, -1)
        stop = next((n for n in ends if ix.product(extents[start:n]) == extent), None)
        if stop is None:
            return None
        old[position] = ix.flat_offset(new[start:stop], ix.dense_strides(extents[start:stop]))
        start = stop
    if start != len(extents):
        return None
    vector = len(extents) - 1
    return nest.rewritten(
        ex.Rewriter(old), extents=extents, vector=vector, tiled_loops=tuple(range(vector))
    )


def with_columns(nest: Nest, columns: Size) -> Nest | None:
    """An elementwise nest as rows of `columns`, if its innermost loop holds whole rows."""
    rows = ix.exact_quotient(nest.extents[-1], columns)
    if not nest.is_map or rows is None:
        return None
    is_row = rows == 1 and len(nest.extents) > 1
    return nest if is_row else refined(nest, (*nest.extents[:-1], rows, columns))
