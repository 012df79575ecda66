"""How an operator pairs the elements of its operands with those of its results.

An operator is a set of loops, as in an einsum. Each step of them reads some elements of each
operand and adds to some elements of each result. That is all that the analyses know of it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Node

from torchweft.graph.rows.keys import KeyMasks
from torchweft.graph.rows.masks import ALL, Coordinates, Mask, Rows, Window, where_true
from torchweft.graph.rows.sources import Comparison
from torchweft.ir import index as ix
from torchweft.ir.index import Shape, Size
from torchweft.lowering.calls import operands_of
from torchweft.lowering.sizes import Sizes
from torchweft.lowering.values import replaced

aten = torch.ops.aten


def _remembered(method: Callable[..., Any]) -> Any:
    """The layers of a model share their signatures, and ask them the same questions."""
    return functools.cached_property(lambda self: functools.cache(method.__get__(self)))


@dataclass(frozen=True)
class Access:
    """Which elements of one tensor each step of the loops touches."""

    shape: Shape
    coordinates: Coordinates
    """The tensor's, in terms of the loops. None where each step takes the whole dimension."""
    loops: Coordinates
    """The inverse. None for a loop whose steps all touch the same elements."""
    guard: Mask = ALL
    """The steps that touch it at all."""
    neutral: float | None = 0
    """The value with which a step adds nothing. None if this tensor may stay as it is."""
    limit: tuple[Size, int | None] | None = None
    """For an index that the operator checks: its extent, and a value that is exempt."""
    inside: Mask = ALL
    """Of the elements that a step takes, those that count."""

    @_remembered
    def steps(self, elements: Mask) -> Mask:
        return elements.at(self.coordinates) & self.guard

    @_remembered
    def elements(self, steps: Mask) -> Mask:
        return (steps & self.guard).at(self.loops) & self.inside


@dataclass(frozen=True)
class Term:
    """A step adds something only if it is in `mask`, and all of these operands are not zero."""

    factors: Sequence[int] = ()
    mask: Mask = ALL


@dataclass(frozen=True)
class Signature:
    extents: Shape
    operands: Sequence[Access]
    """For the first of the tensors among the arguments. The others are read whole."""
    results: Sequence[Access | None]
    terms: Sequence[Term] = (Term(),)
    """A step that is in none of them gives zero."""
    row_loops: Sequence[range] = ()
    """The runs of loops that can become one loop over a list of rows."""
    broadcasts: bool = False
    takes_shape: bool = False
    """Whether its second argument is the shape of its result."""
    reads_all: bool = False
    """Whether it computes with elements that get no weight, which must then be finite."""
    sparing: Any = None
    """An operator that also takes a mask of the first operand's rows, and computes only those."""

    def shares(self, access: Access, loops: range) -> bool:
        """Whether all steps of these loops touch the same elements."""
        still = (None, 0) if self.broadcasts else (None,)
        return all(access.loops[loop] in still for loop in loops)

    def leads(self, access: Access, loops: range) -> bool:
        """Whether these loops walk the tensor's first dimensions."""
        shape, walked = self.extents[loops.start : loops.stop], map(access.loops.__getitem__, loops)
        return access.shape[: len(shape)] == shape and tuple(walked) == ix.axes(shape)

    def sums_over(self, loops: Iterable[int]) -> bool:
        """Whether several steps of any of these loops add to one element of a result."""
        return any(x.loops[loop] is None for loop in loops for x in self.results if x)

    def can_pack(self, loops: range) -> bool:
        """An operand that has the rows elsewhere is broadcast, or a product's and transposed."""
        return all(not x or self.shares(x, loops) or self.leads(x, loops) for x in self.results)

    @_remembered
    def rows_along(self, loops: range, steps: Mask) -> Rows:
        return Rows.of(steps, self.extents, loops)

    @_remembered
    def steps_of(self, loops: range, rows: Rows) -> Mask:
        return rows.steps(self.extents, loops)

    def rows(self, steps: Mask) -> Rows | None:
        """Along the first of `row_loops` where the steps may leave out half of the rows."""
        return next((rows for rows, _ in self._sparse(steps)), None)

    def in_whole_rows(self, steps: Mask) -> Mask:
        return next((self.steps_of(loops, rows) for rows, loops in self._sparse(steps)), ALL)

    def _sparse(self, steps: Mask) -> Iterator[tuple[Rows, range]]:
        for loops in self.row_loops:
            rows = self.rows_along(loops, steps)
            if rows.mask.dims and rows.least_share <= 1 / 2:
                yield rows, loops


def leading(count: int) -> list[range]:
    return [range(stop) for stop in range(1, count + 1)]


def mapped(shape: Shape, extents: Shape, loops: Sequence[int | None], **more: Any) -> Access:
    """`loops` has the loop that walks each dimension, or None."""
    steps, axes = ix.axes(extents), dict(zip(loops, ix.axes(shape), strict=True))
    coordinates = [None if loop is None else steps[loop] for loop in loops]
    return Access(shape, coordinates, [*map(axes.get, range(len(extents)))], **more)


def aligned(shape: Shape, extents: Shape, whole: Container[int] = (), **more: Any) -> Access:
    """Broadcast against the loops. Each step takes all of the dimensions in `whole`."""
    loops = [
        None if loop in whole or size != extents[loop] else loop
        for loop, size in enumerate(shape, len(extents) - len(shape))
    ]
    return mapped(shape, extents, loops, **more)


def window(extents: Shape, dim: int, start: Size, length: Size | None) -> Access:
    """A slice of the loops. With no length it is one position, and lacks that dimension."""
    steps, kept = ix.axes(extents), [] if length is None else [length]
    shape = replaced(extents, dim, *kept)
    axes, size = ix.axes(shape), length or 1
    coordinates = replaced(steps, dim, *[steps[dim] - start] * len(kept))
    loops = (*axes[:dim], start + sum(axes[dim : dim + len(kept)]), *axes[dim + len(kept) :])
    inside = Window(size, ix.hint(size) / ix.hint(extents[dim]))
    is_within_row = dim == len(extents) - 1  # Then nothing is gained by knowing where it lies.
    guard = ALL if is_within_row else where_true(inside, steps[dim] - start)
    return Access(shape, coordinates, loops, guard)


@dataclass
class Site:
    """One node, as the rule for its operator sees it."""

    node: Node
    sizes: Sizes
    known: Container[Node]
    """The nodes whose values follow cheaply from the step's inputs."""
    keys: KeyMasks
    operands: list[Node] = field(init=False)

    def __post_init__(self) -> None:
        self.operands = operands_of(self.node)

    def shape(self, node: Node) -> Shape:
        return self.sizes.shape(node.meta["type"].shape)

    @property
    def results(self) -> list[Any]:
        """Their shapes, with None for one that is not computed."""
        kinds = self.node.meta["type"]
        each = kinds if isinstance(kinds, tuple | list) else [kinds]
        return [kind and self.sizes.shape(kind.shape) for kind in each]

    def compared(self, x: Node, op: Any, value: Any, by_row: bool = False) -> Mask:
        """The elements of `x` where `op(x, value)` may hold."""
        shape = self.shape(x)[:-1] if by_row else self.shape(x)
        if x not in self.known or ix.product(shape) == 1:
            return ALL
        place = ix.flat_offset(ix.axes(shape), ix.dense_strides(shape))
        return where_true(Comparison(x, op, value, by_row), place)

    def masking(self, x: Node, op: Any = aten.ne.Scalar) -> Mask:
        """The steps of a pointwise operator where `op(x, 0)` may hold, if `x` looks like a mask.

        A mask has a value for each row. A gain or a table of positions is shared between rows.
        """
        shape, extents = self.shape(x), self.results[0]
        if not shape or len(shape) != len(extents):
            return ALL
        if shape[-1] != 1 and shape[:-1] != extents[:-1]:
            return ALL
        return aligned(shape, extents).steps(self.compared(x, op, 0, by_row=len(shape) > 2))
