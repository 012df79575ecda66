"""A loop that walks several dimensions of a tensor as one, such as the windows of a convolution.

Its counter is then a number in a mixed radix, and each digit has a stride of its own.
"""

from __future__ import annotations

from typing import NamedTuple

from torchweft.ir import index as ix
from torchweft.ir.index import Axis, Index, Size


class Digit(NamedTuple):
    extent: Size
    stride: Size


def mixed_radix_digits(offset: Index, axis: Axis) -> list[Digit] | None:
    """The fastest first. None if `offset` depends on the axis in any other way."""
    quotients = {
        atom.extent: atom
        for atom in ix.atoms(offset)
        if isinstance(atom, ix.Quotient) and atom.inner == axis.index
    }
    units = sorted(quotients, key=ix.hint)
    digits: list[Digit] = []
    unit: Size = 1
    carry: Size = 0
    for atom, next_unit in zip(
        [axis, *map(quotients.__getitem__, units)], [*units, axis.extent], strict=True
    ):
        factor, extent = ix.coefficient(offset, atom), ix.exact_quotient(next_unit, unit)
        if extent is None or not ix.is_size(factor):
            return None
        digits.append(Digit(extent, carry + factor))
        offset, unit, carry = offset - factor * atom.index, next_unit, (carry + factor) * extent
    return None if axis in ix.atoms(offset) else digits
