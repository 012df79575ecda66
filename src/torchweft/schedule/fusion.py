"""Groups nests into kernels, wherever sharing tiles is legal and the cost model says that it pays.

Nests are taken in program order. Each starts as a kernel of its own and then tries to join those
that touch the same data: producers first, or siblings that read it too.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import Any

from torchweft.ir import index as ix
from torchweft.ir.buffer import Buffer
from torchweft.ir.dependences import Dependences, Footprint, footprints, live_ranges
from torchweft.ir.index import Size
from torchweft.ir.loops import Kernel, Nest, Program, Step
from torchweft.ir.machine import Machine, Machines
from torchweft.schedule.loop_splitting import with_columns

# Bounds on the search, which keep fusion linear in the size of the graph.
_MOST_MOVED_KERNELS = 24
_MOST_CANDIDATES = 6
# Kernels this close are joined whatever that does to the lives of their buffers.
_NEAR = 4


def fuse(program: Program, machines: Machines, is_loop_body: bool = False) -> Program:
    inputs = {view.buffer for view in program.inputs}
    lives = live_ranges(step.buffers for step in program.steps)
    last_users = {buffer: program.steps[last] for buffer, (_, last) in lives.items()}
    last_users |= dict.fromkeys([*inputs, *(view.buffer for view in program.outputs)])
    steps: list[Step] = []
    for device, run in itertools.groupby(program.steps, lambda s: isinstance(s, Nest) and s.device):
        found = list(run)
        if device:
            found = _Fuser(found, machines(device), inputs, last_users, is_loop_body).kernels()
        steps += found
    return replace(program, steps=tuple(steps))


@dataclass(eq=False)
class _Group:
    nests: list[Nest]
    rows: Size
    columns: Size | None
    uses: dict[Buffer, Footprint]
    cycles: float
    can_fault: bool
    writes_input: bool
    widest: int = 0
    """The bytes of the largest buffer that its nests pass to each other."""
    needs: set[_Group] = field(default_factory=set)
    needed_by: set[_Group] = field(default_factory=set)
    place: int = 0
    absorbed_by: _Group | None = None

    @property
    def current(self) -> _Group:
        group = self
        while group.absorbed_by:
            group = group.absorbed_by
        return group

    @property
    def rescans(self) -> int:
        """The steps that each tile walks again, to find those whose destination it owns."""
        scatters = (nest for nest in self.nests if nest.owner)
        return sum(ix.hint(ix.product(nest.extents[: nest.vector])) for nest in scatters)


class _Fuser:
    def __init__(
        self,
        nests: list[Nest],
        machine: Machine,
        inputs: set[Buffer],
        last_users: dict[Buffer, Any],
        is_loop_body: bool,
    ) -> None:
        self._is_loop_body = is_loop_body
        self._machine, self._inputs, self._last_users = machine, inputs, last_users
        self._dependences = Dependences(nests, inputs)
        self._order: list[_Group] = []
        self._started: list[_Group] = []
        """The group that each nest began in."""
        for at, nest in enumerate(nests):
            group = self._start(nest, at)
            for candidate in self._candidates(group, at):
                if candidate.current is not group.current:
                    pair = sorted((candidate.current, group.current), key=lambda g: g.place)
                    self._try_to_join(*pair)

    def kernels(self) -> list[Kernel]:
        """Neighbours too small for threads become one kernel, whether or not they share data."""
        groups: list[_Group] = []
        for group in self._order:
            is_wanted = groups and (self._is_loop_body or self._is_small(groups[-1], group))
            if not (is_wanted and self._join(groups[-1], group)):
                groups.append(group)
        return [Kernel(tuple(group.nests), group.rows, group.columns, ()) for group in groups]

    def _is_small(self, first: _Group, second: _Group) -> bool:
        return first.cycles + second.cycles < self._machine.small_cycles

    def _start(self, nest: Nest, at: int) -> _Group:
        group = _Group(
            [nest],
            nest.tiled_extent,
            nest.tiled_columns,
            footprints(nest),
            self._machine.cycles(nest),
            nest.can_fault,
            writes_input=not self._inputs.isdisjoint(nest.written),
            needs={self._started[n].current for n in self._dependences.predecessors(at)},
            place=len(self._order),
        )
        for need in group.needs:
            need.needed_by.add(group)
        self._order.append(group)
        self._started.append(group)
        return group

    def _candidates(self, group: _Group, at: int) -> list[_Group]:
        traffic: dict[_Group, int] = defaultdict(int)
        for buffer, use in group.uses.items():
            size = ix.hint(buffer.bytes)
            if (writer := self._dependences.last_writer(buffer, at)) is not None:
                traffic[self._started[writer].current] += 2 * size
            if (
                use.slices != 1
                and (reader := self._dependences.last_reader(buffer, at)) is not None
            ):
                traffic[self._started[reader].current] += size
        return sorted(traffic, key=lambda g: (-traffic[g], -g.place))[:_MOST_CANDIDATES]

    def _between(self, first: _Group, second: _Group) -> list[_Group] | None:
        """The kernels after `first` that `second` needs, unless one of them needs `first`."""
        found: set[_Group] = set()
        pending = [second]
        while pending and len(found) <= _MOST_MOVED_KERNELS:
            group = pending.pop()
            group.needs = {need.current for need in group.needs} - {group}
            if group is not second and first in group.needs:
                return None
            later = {need for need in group.needs if need.place > first.place} - found
            found |= later
            pending += later
        return None if pending else sorted(found, key=lambda group: group.place)

    def _growth(self, group: _Group) -> int:
        """The bytes that the kernel brings to life, less those that it is the last to need."""
        nests, growth = set(group.nests), 0
        for buffer, use in group.uses.items():
            is_last = self._last_users[buffer] in nests
            is_first = (
                use.writes
                and self._started[self._dependences.writers[buffer][0]].current is group
                and buffer not in self._inputs
            )
            growth += (is_first - is_last) * ix.hint(buffer.bytes)
        return growth

    def _is_better_late(self, group: _Group) -> bool:
        """Whether it makes more than it needs, so that less is alive while it waits."""
        made = (
            buffer
            for buffer, use in group.uses.items()
            if use.writes and self._last_users[buffer] not in group.nests
        )
        read = (buffer for buffer, use in group.uses.items() if not use.writes)
        made_bytes, read_bytes = (
            sum(ix.hint(b.bytes) for b in side if b not in self._inputs) for side in (made, read)
        )
        return made_bytes >= read_bytes

    def _try_to_join(self, first: _Group, second: _Group) -> None:
        """Moves `second` up to `first`, or else `first` down, whichever keeps less memory alive."""
        start, is_near = first.place, second.place - first.place <= _NEAR
        slack = self._machine.l1_bytes
        moved = self._between(first, second) if is_near or self._growth(second) <= slack else None
        may_sink = moved is None and all(
            user.current is first or user.current.place >= second.place for user in first.needed_by
        )
        if (moved is None and not (may_sink and self._is_better_late(first))) or not self._join(
            first, second
        ):
            return
        if moved is None:
            self._order[start:] = [first if g is second else g for g in self._order[start + 1 :]]
        elif moved:
            gone = {second, *moved}
            self._order[start:] = moved + [g for g in self._order[start:] if g not in gone]
        else:  # An update may join a kernel far back, and nothing between them moves.
            del self._order[(start := second.place)]
        for place in range(start, len(self._order)):
            self._order[place].place = place

    def _join(self, first: _Group, second: _Group) -> bool:
        """Makes `second` part of `first`, if that is legal and pays."""
        few, many = sorted((first.uses, second.uses), key=len)
        shared = {buffer: use | many[buffer] for buffer, use in few.items() if buffer in many}
        passed = {buffer: use for buffer, use in shared.items() if use.writes}
        if any(buffer.is_partial for buffer in passed):
            return False
        if not self._machine.can_share_tiles(first.nests[0], second.nests[0]):
            return False
        if (first.can_fault or second.can_fault) and (first.writes_input or second.writes_input):
            return False
        shape = self._tiling(first, second, passed)
        if shape is None:
            return False
        rows, columns, nests = shape
        widest = max([first.widest, second.widest, *(ix.hint(buffer.bytes) for buffer in passed)])
        if columns is None and not self._pays(first, second, shared, ix.hint(rows), widest):
            return False
        first.nests, first.rows, first.columns, first.widest = nests, rows, columns, widest
        first.uses.update(second.uses | shared)
        first.cycles += second.cycles
        first.can_fault |= second.can_fault
        first.writes_input |= second.writes_input
        first.needs |= second.needs
        first.needed_by |= second.needed_by
        second.absorbed_by = first
        return True

    def _tiling(
        self, first: _Group, second: _Group, passed: dict[Buffer, Footprint]
    ) -> tuple[Size, Size | None, list[Nest]] | None:
        """The rows, the columns and the nests of the joined kernel."""
        if first.columns is None and second.columns is None:
            rows = ix.gcd(first.rows, second.rows)
            for use in passed.values():
                rows = ix.gcd(rows, use.slices)
            return rows, None, first.nests + second.nests
        blocked = first if first.columns is not None else second
        if not passed or not all(use.is_sequential for use in passed.values()):
            return None
        assert blocked.columns is not None
        nests = []
        for group in (first, second):
            if group.columns is not None:
                if (group.rows, group.columns) != (blocked.rows, blocked.columns):
                    return None
                nests += group.nests
                continue
            inner = [use for use in group.uses.values() if use.writes]
            fitted = [with_columns(nest, blocked.columns) for nest in group.nests]
            if not all(use.is_sequential for use in inner):
                return None
            if not all(nest and nest.tiled_extent == blocked.rows for nest in fitted):
                return None
            nests += filter(None, fitted)
        return blocked.rows, blocked.columns, nests

    def _pays(
        self, first: _Group, second: _Group, shared: dict[Buffer, Footprint], rows: int, widest: int
    ) -> bool:
        if self._is_small(first, second):
            return True
        machine, sizes = self._machine, [ix.hint(group.rows) for group in (first, second)]
        if self._is_loop_body and rows >= min(machine.threads, *sizes):
            return True  # If the body becomes one kernel, no trip waits for the other threads.
        for group, finer in zip((first, second), sizes, strict=True):
            written = (
                ix.hint(b.bytes) for b, use in group.uses.items() if use.writes and use.slices != 1
            )
            if rows < finer and max(widest, *written, 0) > rows * machine.l2_bytes // 2:
                return False  # What its own tiles held in cache would no longer fit.
        is_tiled = any(use.slices != 1 for use in shared.values())
        kept = sum(ix.hint(b.bytes) for b, use in shared.items() if use.slices != 1)
        saving = kept * machine.cycles_per_byte / machine.threads
        saving -= 2 * (first.rescans + second.rescans) * widest / machine.l1_bytes
        apart = machine.elapsed(first.cycles, sizes[0]) + machine.elapsed(second.cycles, sizes[1])
        return is_tiled and machine.elapsed(first.cycles + second.cycles, rows) - saving <= apart
