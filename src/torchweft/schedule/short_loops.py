"""Gives whole vectors to a nest whose innermost loop is short only because of a few of its loads.

That is an optimizer's update of a filter, whose gradient lies in another order than its taps do.
"""

from __future__ import annotations

from dataclasses import replace

from torchweft.core.devices import HOST
from torchweft.ir import expr as ex
from torchweft.ir import index as ix
from torchweft.ir.buffer import Buffer
from torchweft.ir.loops import Nest, Store

_LONG_LOOP, _FEWEST_STEPS = 16, 4096
# The copies have the short loop instead, so they must be few beside the accesses that lose it.
_ACCESSES_FOR_A_COPY = 4


def with_long_loops(nest: Nest) -> tuple[Nest, ...]:
    """The nest, or else copies of those loads in its own order, and then the nest as one loop."""
    extents, axes = nest.extents, ix.axes(nest.extents)
    is_short = isinstance(extents[-1], int) and extents[-1] < _LONG_LOOP and len(extents) > 1
    if not (nest.device == HOST and nest.is_map and is_short):
        return (nest,)
    count, in_order = ix.product(extents), ix.flat_offset(axes, ix.dense_strides(extents))
    if ix.hint(count) < _FEWEST_STEPS or not all(map(_is_plain, nest.nodes)):
        return (nest,)

    def follows(place: ex.Load) -> bool:
        return ix.is_size(place.indices[0] - in_order)

    moving = {(at.buffer, at.indices): at for at in nest.loads if ex.loops_of(at)}
    strays = {key: at for key, at in moving.items() if not follows(at)}
    accesses = len(moving) - len(strays) + len(nest.stores)
    if (
        not 0 < _ACCESSES_FOR_A_COPY * len(strays) <= accesses
        or not all(follows(store.target) for store in nest.stores)
        or any(buffer in nest.written for buffer, _ in strays)
    ):
        return (nest,)
    name = nest.stores[0].target.buffer.name
    copies = {
        key: ex.load(Buffer(f"{name}_operand{n}", at.dtype, count), in_order)
        for n, (key, at) in enumerate(strays.items())
    }
    stores = tuple(Store(copies[key], at) for key, at in strays.items())
    (step,) = ix.axes((count,))

    def flattened(expr: ex.Expr) -> ex.Expr:
        if not isinstance(expr, ex.Load) or not ex.loops_of(expr):
            return expr
        place = copies.get((expr.buffer, expr.indices), expr)
        return ex.load(place.buffer, place.indices[0] - in_order + step)

    flat = nest.rewritten(ex.Rewriter(rule=flattened), extents=(count,), tiled_loops=(0,), vector=0)
    return replace(nest, stores=stores), flat


def _is_plain(expr: ex.Expr) -> bool:
    """Whether it knows of the loops only as a load does whose offset is not data."""
    return not ex.indirects(expr.indices) if isinstance(expr, ex.Load) else not expr.indices
