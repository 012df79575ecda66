"""The dependence analysis: which steps must keep their order, and which tiles meet in memory.

Between steps it works on whole buffers. Inside a kernel it works on slices: an access has `n`
slices when the kth of `n` equal pieces of the nest's tiled loops stays inside the kth of `n` equal
pieces of the buffer. It then has every divisor of `n` too. Nests may share tiles of `r` rows when
each access to a buffer that one of them writes has `r` slices.
"""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from torchweft.ir import expr as ex
from torchweft.ir import index as ix
from torchweft.ir.buffer import Buffer
from torchweft.ir.index import Axis, Index, Shape, Size
from torchweft.ir.loops import Nest, Step
from torchweft.ir.mixed_radix import mixed_radix_digits

B = TypeVar("B")
"""A buffer, or its number in a plan."""


class Dependences:
    """Of steps that run in the order given. A step is known by its position."""

    def __init__(self, steps: Sequence[Step], inputs: Collection[Buffer] = ()) -> None:
        self._steps, self._inputs = steps, inputs
        self.readers: dict[Buffer, list[int]] = defaultdict(list)
        self.writers: dict[Buffer, list[int]] = defaultdict(list)
        for at, step in enumerate(steps):
            for buffer in step.read:
                self.readers[buffer].append(at)
            for buffer in step.written:
                self.writers[buffer].append(at)
        self.faulting = [at for at, step in enumerate(steps) if step.can_fault]

    def last_writer(self, buffer: Buffer, before: int) -> int | None:
        count = bisect_left(self.writers[buffer], before)
        return self.writers[buffer][count - 1] if count else None

    def last_reader(self, buffer: Buffer, before: int) -> int | None:
        """Of those that leave the buffer as it was."""
        readers = reversed(_between(self.readers[buffer], 0, before))
        return next((at for at in readers if buffer not in self._steps[at].written), None)

    def predecessors(self, at: int) -> set[int]:
        """Earlier steps that this one must follow. It follows the others through them."""
        step, found = self._steps[at], set()
        for buffer in step.buffers:
            writer = self.last_writer(buffer, at)
            if writer is not None:
                found.add(writer)
            if buffer in step.written:
                found.update(_between(self.readers[buffer], writer or 0, at))
                if buffer in self._inputs:  # A program that raises leaves its inputs as they were.
                    found.update(_between(self.faulting, 0, at))
        return found


def _between(positions: list[int], start: int, stop: int) -> list[int]:
    return positions[bisect_left(positions, start) : bisect_left(positions, stop)]


def conflicts(first: Step, second: Step) -> set[Buffer]:
    """The buffers that both use and at least one writes."""
    return (first.written | second.written).intersection(first.buffers, second.buffers)


def live_ranges(uses: Iterable[Iterable[B]]) -> dict[B, tuple[int, int]]:
    """The first and the last step that uses each buffer, given the buffers of each step."""
    ranges: dict[B, tuple[int, int]] = {}
    for at, buffers in enumerate(uses):
        for buffer in buffers:
            ranges[buffer] = ranges.get(buffer, (at, at))[0], at
    return ranges


@dataclass(frozen=True)
class Footprint:
    """How some accesses to one buffer fall on it. `a | b` is that of both together."""

    slices: Size
    writes: bool
    is_sequential: bool

    def __or__(self, other: Footprint) -> Footprint:
        return Footprint(
            ix.gcd(self.slices, other.slices),
            self.writes or other.writes,
            self.is_sequential and other.is_sequential,
        )


def footprints(nest: Nest) -> dict[Buffer, Footprint]:
    found: dict[Buffer, Footprint] = {}
    for place, writes in nest.accesses():
        own = Footprint(slices(nest, place), writes, is_sequential(nest, place))
        found[place.buffer] = own | found[place.buffer] if place.buffer in found else own
    return found


def is_sequential(nest: Nest, place: ex.Load) -> bool:
    """Whether the nest's nth result goes with the buffer's nth element."""
    shape = nest.extents[: len(nest.extents) - nest.folded]
    is_whole = place.buffer.size == ix.product(shape)
    return is_whole and ix.remembered(_is_row_major, place.indices[0], shape)


def _is_row_major(offset: Index, shape: Shape) -> bool:
    return offset == ix.flat_offset(ix.axes(shape), ix.dense_strides(shape))


def stays_in_tile(nest: Nest, place: ex.Load, rows: Size) -> bool:
    """Whether each of a kernel's `rows` touches only its own fraction of the buffer."""
    return ix.exact_quotient(slices(nest, place), rows) is not None


def slices(nest: Nest, place: ex.Load) -> Size:
    offset, size = place.indices[0], place.buffer.size
    if nest.owner:
        owner = ix.sole_atom(nest.owner[0])
        return _slices_along(offset, size, [owner]) if owner else 1
    has_digits = nest.has_mixed_radix_loops and ix.Quotient in map(type, ix.atoms(offset))
    count = _slices_along_digits if has_digits else _slices_along_loops
    return ix.remembered(count, offset, size, nest.extents, nest.tiled_loops)


def _slices_along_loops(offset: Index, size: Size, extents: Shape, loops: Sequence[int]) -> Size:
    return _slices_along(offset, size, [Axis(n, extents[n]) for n in loops])


def _slices_along(offset: Index, size: Size, axes: Sequence[ix.Atom]) -> Size:
    rest, piece = offset, size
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


def _slices_along_digits(offset: Index, size: Size, extents: Shape, loops: Sequence[int]) -> Size:
    """With a loop for each digit, the offset has no division to hide its bounds."""
    count = 0
    tiled: list[Axis] = []
    old: dict[int, Index] = {}
    for position, extent in enumerate(extents):
        digits = mixed_radix_digits(offset, Axis(position, extent))
        shape = [digit.extent for digit in reversed(digits)] if digits else [extent]
        old[position] = ix.flat_offset(ix.axes(shape, count), ix.dense_strides(shape))
        if position in loops:
            tiled += (Axis(n, each) for n, each in enumerate(shape, count))
        count += len(shape)
    return _slices_along(ex.Rewriter(old).index(offset), size, tiled)
