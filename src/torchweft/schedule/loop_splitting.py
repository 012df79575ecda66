"""Splits the loops of an elementwise nest, so that it can follow the loops of another."""

from __future__ import annotations

from torchweft.ir import expr as ex
from torchweft.ir import index as ix
from torchweft.ir.index import Shape, Size
from torchweft.ir.loops import Nest


def split_loops(nest: Nest, extents: Shape) -> Nest | None:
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
    return nest if is_row else split_loops(nest, (*nest.extents[:-1], rows, columns))
