"""Sets of a tensor's elements that are known before its values are.

A mask is a union of terms, and a term is an intersection of bits. A bit reads one element of a
small boolean tensor, at an index that is a function of the coordinates. Wherever a mask cannot be
kept exactly it grows, so it always holds at least the elements that it stands for.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torchweft.ir import index as ix
from torchweft.ir.expr import Rewriter
from torchweft.ir.index import Axis, Index, Shape, Size

Coordinates = Sequence["Index | None"]
"""None stands for every position along its dimension."""
_MOST_TERMS = 16
_MANY_ROWS = 16


@dataclass(frozen=True)
class Window:
    """A source that is true from zero up to `length`: the part of a dimension that a slice sees."""

    length: Size
    share: float = field(compare=False, repr=False)


@dataclass(frozen=True)
class Bit:
    """The element of `source` at a row-major `index`. It is false where there is none."""

    source: Any
    index: Index

    @property
    def dims(self) -> set[int]:
        return {atom.position for atom in ix.atoms(self.index) if isinstance(atom, Axis)}

    def tells_apart(self, rows: Size) -> bool:
        """Whether it is data that is likely to leave out some of this many rows.

        One bit for many rows is an example's label or weight, and those are seldom ignored.
        """
        first, last = ix.bounds(self.index) or (0, rows)
        is_fine = ix.hint(last - first + 1) * _MANY_ROWS > ix.hint(rows)
        return is_fine and not isinstance(self.source, Window)


@dataclass(frozen=True)
class Mask:
    terms: frozenset[frozenset[Bit]]

    @classmethod
    def of(cls, terms: Iterable[Iterable[Bit]]) -> Mask:
        """In normal form: no bit that is always true, and no term that another one holds."""
        found = {frozenset(bit for bit in term if not _is_certain(bit)) for term in terms}
        kept = frozenset(term for term in found if not any(other < term for other in found))
        return cls(kept) if len(kept) <= _MOST_TERMS else ALL

    def __or__(self, other: Mask) -> Mask:
        if self <= other or other <= self:
            return other if self <= other else self
        return Mask.of(self.terms | other.terms)

    def __and__(self, other: Mask) -> Mask:
        if self <= other or other <= self:
            return self if self <= other else other
        both = Mask.of(a | b for a in self.terms for b in other.terms)
        return self if both == ALL else both

    def __le__(self, other: Mask) -> bool:
        """Whether it is certain to be a subset."""
        return all(any(b <= a for b in other.terms) for a in self.terms)

    def at(self, coordinates: Coordinates) -> Mask:
        """The mask at these coordinates. A bit that varies along a None counts as true."""
        if self in (ALL, NONE):
            return self
        known = {dim: index for dim, index in enumerate(coordinates) if index is not None}
        moved = Rewriter(known).index
        return Mask.of(
            [
                Bit(bit.source, ix.without_remainders(moved(bit.index)))
                for bit in term
                if bit.dims <= known.keys()
            ]
            for term in self.terms
        )

    @property
    def dims(self) -> set[int]:
        """The dimensions along which it varies."""
        return {dim for term in self.terms for bit in term for dim in bit.dims}

    @property
    def depends_on_data(self) -> bool:
        return any(not isinstance(bit.source, Window) for term in self.terms for bit in term)


def _is_certain(bit: Bit) -> bool:
    return isinstance(bit.source, Window) and ix.is_within(bit.index, bit.source.length)


ALL, NONE = Mask(frozenset({frozenset()})), Mask(frozenset())


class Rows(NamedTuple):
    """Some of `total` rows."""

    total: Size
    mask: Mask

    @classmethod
    def of(cls, steps: Mask, extents: Shape, loops: range) -> Rows:
        """A run of loops counted as one, and those of its steps that hold any of `steps`."""
        total = ix.product(shape := extents[loops.start : loops.stop])
        places = dict(zip(loops, ix.unravel(ix.axes([total])[0], shape), strict=True))
        return cls(total, steps.at([*map(places.get, range(len(extents)))]))

    @property
    def least_share(self) -> float:
        """Roughly, the share of the rows that it holds in any likely batch."""
        return sum(min([1.0, *map(self._least_share_of, term)]) for term in self.mask.terms)

    def _least_share_of(self, bit: Bit) -> float:
        if bit.tells_apart(self.total):
            return 0
        return bit.source.share if isinstance(bit.source, Window) else 1

    def steps(self, extents: Shape, loops: range) -> Mask:
        shape = extents[loops.start : loops.stop]
        return self.mask.at([ix.flat_offset(ix.axes(shape, loops.start), ix.dense_strides(shape))])


def where_true(source: Hashable, index: Index) -> Mask:
    return Mask.of([[Bit(source, index)]])
