"""Turns a stage's axes into loops that suit memory: split, sorted, joined, and one vectorised."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto

from torchweft.ir import expr as ex
from torchweft.ir import index as ix
from torchweft.ir.index import Axis, Index, Shape, Size
from torchweft.ir.loops import Nest, Running, Scatter, Store
from torchweft.ir.simplify import simplified
from torchweft.ir.stages import Origin

_ENOUGH_ROWS = 256


class Role(Enum):
    PARALLEL = auto()
    SERIAL = auto()
    """Its steps may store to the same place."""
    FOLDED = auto()


@dataclass(frozen=True)
class _Loops:
    extents: Shape
    roles: tuple[Role, ...]
    store: Store
    watched: Index
    """An index that is carried through every change of the loops."""

    def indices(self) -> Iterator[Index]:
        """Every polynomial in the nest, nested ones included."""
        nodes = ex.walk(self.store.target, *self.store.exprs)
        for index in (self.watched, *(index for node in nodes for index in node.indices)):
            yield index
            yield from (operand for atom in ix.atoms(index) for operand in atom.operands)

    def changed(self, loops: Sequence[tuple[Size, Role]], old: dict[int, Index]) -> _Loops:
        """`old` gives each former axis in terms of the new ones."""
        rewrite = ex.Rewriter(old, simplified)
        extents, roles = tuple(e for e, _ in loops), tuple(r for _, r in loops)
        return _Loops(extents, roles, self.store.rewritten(rewrite), rewrite.index(self.watched))

    @property
    def listed(self) -> list[tuple[Size, Role]]:
        return list(zip(self.extents, self.roles, strict=True))


def step_of(offset: Index, position: int, steps: int = 1) -> int:
    """Roughly how far `offset` moves on the first steps of one loop."""

    def at(count: int, index: Index) -> int:
        def value(atom: ix.Atom) -> int:
            if isinstance(atom, ix.Symbol):
                return atom.hint
            if isinstance(atom, Axis):
                return count * (atom.position == position)
            if isinstance(atom, ex.Indirect):
                inner = (i for node in ex.walk(atom.value) for i in node.indices)
                return count * any(at(1, i) != at(0, i) for i in inner)
            operand, extent = at(count, atom.operands[0]), max(ix.hint(atom.extent), 1)
            if isinstance(atom, ix.Masked):
                return operand
            return operand // extent if isinstance(atom, ix.Quotient) else operand % extent

        return ix.evaluate(index, value)

    return abs(at(steps, offset) - at(0, offset))


def leading_offset(body: ex.Expr) -> Index:
    """The offset of the load that moves with the most loops; the first, if several do."""

    def reach(load: ex.Load) -> int:
        moving = {atom for node in ex.walk(load) for i in node.indices for atom in ix.atoms(i)}
        return ix.hint(ix.product(atom.extent for atom in moving if isinstance(atom, Axis)))

    loads = [node for node in ex.walk(body) if isinstance(node, ex.Load)]
    return max(loads, key=reach).indices[0] if loads else 0


def memory_order(offset: Index, positions: Sequence[int]) -> list[int]:
    """The loops from the slowest to the fastest. One that does not move `offset` stays in place."""
    steps = {position: step_of(offset, position) for position in positions}
    moving = iter(sorted((p for p in positions if steps[p]), key=lambda p: -steps[p]))
    return [next(moving) if steps[position] else position for position in positions]


def _find_split(loops: _Loops) -> tuple[Axis, Size, Size] | None:
    """An axis that some index divides, with the extents of the two loops that need no division."""
    for atom in (a for index in loops.indices() for a in ix.atoms(index)):
        if not isinstance(atom, ix.Quotient | ix.Remainder):
            continue
        for axis in (a for a in ix.atoms(atom.inner) if isinstance(a, Axis)):
            step = ix.coefficient(ix.unmasked(atom.inner), axis)
            inner = ix.exact_quotient(atom.extent, step) if ix.is_size(step) else None
            if inner is None or inner == 1 or not ix.is_nonnegative(inner):
                continue
            if (outer := ix.exact_quotient(axis.extent, inner)) not in (None, 1):
                return axis, outer, inner
    return None


def _split(loops: _Loops) -> _Loops:
    while found := _find_split(loops):
        axis, outer, inner = found
        at, listed = axis.position, loops.listed
        listed[at : at + 1] = [(outer, loops.roles[at]), (inner, loops.roles[at])]
        new = list(ix.axes([extent for extent, _ in listed]))
        new[at : at + 2] = [new[at] * inner + new[at + 1]]
        loops = loops.changed(listed, dict(enumerate(new)))
    return loops


def _joined(loops: _Loops, order: Sequence[int]) -> _Loops:
    """The loops in `order`, where neighbours that every index walks as one become one."""
    indices = set(loops.indices())

    def continues(outer: int, inner: int) -> bool:
        first, second = (Axis(n, loops.extents[n]) for n in (outer, inner))
        return loops.roles[outer] is loops.roles[inner] and all(
            ix.coefficient(index, first) == ix.coefficient(index, second) * second.extent
            for index in indices
        )

    runs: list[list[int]] = []
    for position in (n for n in order if loops.extents[n] != 1):
        if runs and continues(runs[-1][-1], position):
            runs[-1].append(position)
        else:
            runs.append([position])
    listed = [(ix.product(loops.extents[n] for n in run), loops.roles[run[0]]) for run in runs]
    old: dict[int, Index] = dict.fromkeys(range(len(loops.extents)), 0)
    old.update(zip((run[-1] for run in runs), ix.axes([e for e, _ in listed]), strict=True))
    return loops.changed(listed, old)


def _with_parallel_loop(loops: _Loops) -> _Loops:
    listed = [(1, Role.PARALLEL), *loops.listed]
    return loops.changed(listed, dict(enumerate(ix.axes(loops.extents, first=1))))


def _cuttable(positions: Sequence[int], vector: int) -> tuple[int, ...]:
    """Tiles run several loops as one, by division, which the vector loop cannot take part in."""
    return tuple(n for n in positions if n != vector or len(positions) == 1)


def elementwise_nest(origin: Origin, extents: Shape, store: Store) -> Nest:
    loops = _split(_Loops(extents, (Role.PARALLEL,) * len(extents), store, 0))
    loops = _joined(loops, memory_order(loops.store.target.indices[0], range(len(loops.extents))))
    extents = loops.extents or (1,)
    vector = len(extents) - 1
    tiled_loops = _cuttable(range(len(extents)), vector)
    return Nest(
        origins=(origin,),
        extents=extents,
        stores=(loops.store,),
        tiled_loops=tiled_loops,
        vector=vector,
    )


def scatter_nest(
    origin: Origin, extents: Shape, roles: Sequence[Role], store: Scatter, owner: tuple[Index, Size]
) -> Nest:
    """Cut by its leading parallel loops if it has any, and otherwise by the destination `owner`."""
    loops = _split(_Loops(extents, tuple(roles), store, owner[0]))
    # Parallel loops may go anywhere. The fastest in memory goes innermost, to be the vector's.
    order = list(range(len(loops.extents)))
    target = loops.store.target.indices[0]
    is_contiguous = {n: loops.roles[n] is Role.PARALLEL and step_of(target, n) == 1 for n in order}
    loops = _joined(loops, sorted(order, key=is_contiguous.__getitem__))
    extents, vector = loops.extents or (1,), max(len(loops.extents) - 1, 0)
    leading = (*loops.roles, Role.SERIAL).index(Role.SERIAL)
    tiled_loops = _cuttable(range(leading), vector)
    is_shared_out = not tiled_loops and vector not in ex.loops_of(ex.position(loops.watched))
    return Nest(
        origins=(origin,),
        extents=extents,
        stores=(loops.store,),
        tiled_loops=tiled_loops,
        vector=vector,
        owner=(loops.watched, owner[1]) if is_shared_out else None,
    )


def folding_nest(
    origin: Origin,
    extents: Shape,
    folded: Sequence[int],
    store: Store,
    lanes: int,
    should_split: Callable[[int, int, bool], bool],
) -> Nest:
    """`should_split(results, terms of each, whether the slowest loop in memory is folded)`."""
    roles = tuple(Role.FOLDED if n in folded else Role.PARALLEL for n in range(len(extents)))
    loops = _split(_Loops(extents, roles, store, leading_offset(store.value)))
    is_scan, everything = isinstance(store, Running), range(len(loops.extents))
    order = everything if is_scan else memory_order(loops.watched, everything)
    loops = _joined(loops, sorted(order, key=lambda n: loops.roles[n] is Role.FOLDED))
    if Role.PARALLEL not in loops.roles and (is_scan or not loops.roles):
        loops = _with_parallel_loop(loops)
    sizes, outer = [ix.hint(extent) for extent in loops.extents], loops.roles.count(Role.PARALLEL)
    steps = [step_of(loops.watched, n) for n in range(len(sizes))]
    across, along = outer - 1, len(sizes) - 1
    if is_scan or outer == len(sizes):
        vector = across
    elif outer == 0:
        vector = along
    else:
        vector = max(
            along, across, key=lambda n: min(sizes[n], lanes) * (4 if steps[n] == 1 else 1)
        )
    results, terms = ix.product(sizes[:outer]), ix.product(sizes[outer:])
    # Then the innermost loop stays whole, and no step of it has to divide its counter.
    has_rows_outside = math.prod(sizes[outer:-1]) >= _ENOUGH_ROWS
    rows_are_folded = max(steps[outer:], default=0) > max(steps[:outer], default=0)
    is_split = not is_scan and should_split(
        ix.hint(results), ix.hint(terms), rows_are_folded and vector < outer
    )
    return Nest(
        origins=(origin,),
        extents=loops.extents,
        stores=(loops.store,),
        tiled_loops=_cuttable(
            range(outer, len(sizes) - has_rows_outside) if is_split else range(outer), vector
        ),
        vector=vector,
        folded=len(sizes) - outer,
    )
