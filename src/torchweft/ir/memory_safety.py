"""Proofs that accesses are in bounds, and that the tiles of a kernel never meet where one writes.

Each is tried first in the index algebra, which covers all sizes but may fail on a true claim. It
is then decided exactly at the sizes of the example call, by computing the offsets of all steps.
The answer is None where that would take too long, or where the sizes depend on data.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from torchweft.ir import expr as ex
from torchweft.ir import index as ix
from torchweft.ir.dependences import is_sequential, stays_in_tile
from torchweft.ir.index import Atom, Axis, Index
from torchweft.ir.loops import Kernel, Nest

_MOST_STEPS = 1 << 20

Access = tuple[Nest, ex.Load, bool]
"""A nest, a place that it touches, and whether it writes there."""


def is_in_bounds(nest: Nest, place: ex.Load) -> bool | None:
    offset = place.indices[0]
    if ix.is_within(offset, place.buffer.size):
        return True
    if not _has_example(nest, place):
        return None
    if 0 in map(ix.hint, nest.extents):
        return True
    least = greatest = 0
    for part, masks in _independent_parts(offset, nest.masks):
        if (found := _at_every_step([part], masks)) is None:
            return None
        if not found[0].size:
            return True
        least, greatest = least + int(found[0].min()), greatest + int(found[0].max())
    return least >= 0 and greatest < ix.hint(place.buffer.size)


def are_tiles_disjoint(kernel: Kernel, accesses: Sequence[Access]) -> bool | None:
    """Whether no tile touches what another writes, given all accesses to one buffer."""
    if kernel.columns is not None:
        if all(is_sequential(nest, place) for nest, place, _ in accesses):
            return True
    elif all(stays_in_tile(nest, place, kernel.rows) for nest, place, _ in accesses):
        return True
    if not all(_has_example(nest, place) for nest, place, _ in accesses):
        return None
    accesses = [access for access in accesses if 0 not in map(ix.hint, access[0].extents)]
    if not accesses:
        return True
    is_one_place = len({(nest, place.indices) for nest, place, _ in accesses}) == 1
    if is_one_place and _tells_tiles_apart(kernel, *accesses[0][:2]):
        return True
    offsets, tiles, written = [], [], []
    for nest, place, writes in accesses:
        if (found := _at_every_step([place.indices[0], _tile(kernel, nest)], nest.masks)) is None:
            return None
        offsets.append(found[0])
        tiles.append(found[1])
        written.append(found[0] if writes else found[0][:0])
    order = np.argsort(np.concatenate(offsets))
    offset, tile = np.concatenate(offsets)[order], np.concatenate(tiles)[order]
    shared = offset[1:][(offset[1:] == offset[:-1]) & (tile[1:] != tile[:-1])]
    return not np.isin(shared, np.concatenate(written)).any()


def _has_example(nest: Nest, place: ex.Load) -> bool:
    indices = *nest.extents, place.buffer.size, place.indices[0]
    sizes = [atom.extent for atom in ix.atoms(indices[-1]) if not isinstance(atom, ix.Symbol)]
    found = (atom for index in (*indices, *sizes) for atom in ix.atoms(index))
    return not any(isinstance(atom, ix.Symbol) and atom.depends_on_data for atom in found)


def _tile(kernel: Kernel, nest: Nest) -> Index:
    """The number of the tile that runs a step, with the smallest tiles that the kernel allows."""
    counters = ix.axes(nest.extents)
    strides = ix.dense_strides([nest.extents[n] for n in nest.tiled_loops])
    step = ix.flat_offset([counters[n] for n in nest.tiled_loops], strides)
    per_row = ix.hint(nest.tiled_extent) // max(ix.hint(kernel.rows), 1)
    row = ix.Quotient(nest.owner[0] if nest.owner else step, max(per_row, 1)).index
    return row if kernel.columns is None else row * kernel.columns + counters[nest.vector]


def _tells_tiles_apart(kernel: Kernel, nest: Nest, place: ex.Load) -> bool:
    """Whether the offset is strided with no overlap, and moves with all that decides the tile."""
    offset = place.indices[0]
    variables = _variables([offset])
    if not all(isinstance(atom, ix.Symbol) or atom in variables for atom in ix.atoms(offset)):
        return False
    strides = [ix.coefficient(offset, variable) for variable in variables]
    return (
        all(map(ix.is_size, strides))
        and set(_variables([_tile(kernel, nest)])) <= set(variables)
        and not ix.may_overlap([variable.extent for variable in variables], strides)
    )


def _variables(indices: Iterable[Index]) -> list[Atom]:
    """The loop counters, and the indices that are data, which may be anything in their range."""
    found = (atom for index in indices for atom in ix.atoms(index))
    return [*dict.fromkeys(x for x in found if isinstance(x, Axis | ix.Trip | ex.Indirect))]


def _independent_parts(
    offset: Index, masks: Sequence[ix.Masked]
) -> list[tuple[Index, list[ix.Masked]]]:
    """The offset as a sum of parts with no variable in common, each with the masks on it."""
    pieces: list[tuple[Index, list[ix.Masked]]] = [(0, [mask]) for mask in masks]
    for monomial, factor in ix.terms(offset):
        pieces.append((ix.product((atom.index for atom in monomial), factor), []))
    parts: list[tuple[set[Atom], Index, list[ix.Masked]]] = []
    for index, own in pieces:
        variables = set(_variables([index, *(mask.index for mask in own)]))
        for other in [part for part in parts if part[0] & variables]:
            parts.remove(other)
            variables, index, own = variables | other[0], index + other[1], own + other[2]
        parts.append((variables, index, own))
    return [(index, own) for _, index, own in parts]


def _at_every_step(indices: Sequence[Index], masks: Sequence[ix.Masked]) -> list[Any] | None:
    """Each index as an array over the steps that no mask turns off."""
    variables = _variables([*indices, *(mask.index for mask in masks)])
    shape = [ix.hint(variable.extent) for variable in variables]
    if math.prod(shape) > _MOST_STEPS:
        return None
    counters = dict(zip(variables, np.indices(shape, sparse=True), strict=True))
    is_active = np.ones(shape, bool)

    def value(atom: Atom) -> Any:
        if isinstance(atom, ix.Symbol):
            return atom.hint
        if atom in counters:
            return counters[atom]
        inner, extent = ix.evaluate(atom.operands[0], value), ix.hint(atom.extent)
        if isinstance(atom, ix.Masked):
            is_active[...] &= (inner >= 0) & (inner < extent)
            return inner
        return divmod(inner, max(extent, 1))[isinstance(atom, ix.Remainder)]

    for mask in masks:
        value(mask)
    values = [ix.evaluate(index, value) for index in indices]
    return [np.broadcast_to(found, shape)[is_active] for found in values]
