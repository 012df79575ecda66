"""How a matrix product is shared out between tiles."""

from __future__ import annotations

from torchweft.ir import index as ix
from torchweft.ir.expr import Load
from torchweft.ir.index import Shape
from torchweft.ir.machine import Machine
from torchweft.ir.microkernels import Blocking
from torchweft.schedule.loop_order import step_of

_SHORT_ROWS = 96


def choose_blocking(
    extents: Shape, left: Load, right: Load, machine: Machine, is_invariant: bool
) -> Blocking:
    """Tiles of whole rows fuse with the most, but each of them reads all of the right operand.

    `is_invariant` says that the product is in a loop, and its right operand is made before that.
    """
    batches, rows, columns, depth = map(ix.hint, extents)
    width, (offset,) = left.dtype.bytes, left.indices
    left_is_transposed = step_of(offset, 1, rows - 1) < step_of(offset, 3, depth - 1)
    is_deep = depth >= max(256 * machine.threads, 4 * min(rows, columns))
    is_small = batches * rows * columns * width <= machine.l2_bytes // 2
    if extents[0] != 1:
        is_by_depth = step_of(offset, 0) < step_of(offset, 3) and left_is_transposed
        return Blocking.DEPTH if is_by_depth and is_deep and is_small else Blocking.ROWS
    # Cut by depth it can follow the rows of its operands, which then need never be stored whole.
    is_smaller = (
        2 * machine.threads * min(rows, columns) <= depth
        and rows * columns * width <= 16 * machine.l2_bytes
    )
    if left_is_transposed and is_deep and (is_small or is_smaller):
        return Blocking.DEPTH
    right_bytes = depth * columns * width
    if right_bytes <= machine.l1_bytes and step_of(right.indices[0], 2) == 1:
        return Blocking.ROWS
    if is_invariant and (right_bytes <= machine.l2_bytes // 2 or rows >= 6 * machine.threads):
        return Blocking.PACKED_ROWS
    # Packing once pays when enough rows use the result.
    affordable = machine.l2_bytes * (2 if rows < 512 else 16)
    is_tall = rows >= 8 * max(columns, depth)
    if (left_is_transposed and not is_tall) or rows < 16 or right_bytes > affordable:
        return Blocking.BLOCKS
    # One or two tiles do better to pack a small operand themselves, where it stays in cache.
    is_short = rows <= _SHORT_ROWS and right_bytes <= machine.l2_bytes // 4
    return Blocking.ROWS if machine.saves_memory or is_short else Blocking.PACKED_ROWS
