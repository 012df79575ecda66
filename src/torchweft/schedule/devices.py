"""Fits a program to its devices: how a GPU's nests are cut, and the order of work and waits."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from enum import IntEnum, auto

from torchweft.ir.buffer import Buffer
from torchweft.ir.dependences import Dependences
from torchweft.ir.loops import Extern, Nest, Program, Scatter, Step
from torchweft.ir.machine import Machine, Machines
from torchweft.ir.stages import Transfer


def assign_to_devices(program: Program, machines: Machines) -> Program:
    devices = {buffer.device for step in program.steps for buffer in step.written}
    accelerators = {device for device in devices if machines(device).is_accelerator}
    if not accelerators and not any(map(_transfer, program.steps)):
        return program
    steps = [
        _fitted(step, machines(step.device)) if isinstance(step, Nest) else step
        for step in program.steps
    ]
    inputs = {view.buffer for view in program.inputs}
    return replace(program, steps=tuple(_ordered(steps, inputs, accelerators)))


def _fitted(nest: Nest, machine: Machine) -> Nest:
    if machine.scatters_atomically and isinstance(scatter := nest.stores[0], Scatter):
        nest = replace(nest, stores=(replace(scatter, is_atomic=True),), owner=None)
    if not machine.tiles_every_loop:
        return nest
    outer = len(nest.extents) - nest.folded
    tiled_loops = range(outer, len(nest.extents)) if nest.is_split else range(outer)
    return replace(nest, tiled_loops=tuple(tiled_loops))


class _Urgency(IntEnum):
    """Of the steps that are ready the most urgent goes first, so a GPU gets long runs, early."""

    FEEDS_GPU = auto()
    UPLOAD = auto()
    ON_GPU = auto()
    DOWNLOAD = auto()
    ON_HOST = auto()
    WAIT = auto()


def _transfer(step: Step) -> Transfer | None:
    return step.call.transfer if isinstance(step, Extern) else None


def _device(step: Step) -> str | None:
    if isinstance(step, Extern):
        return next((view.buffer.device for view in step.results), None)
    return step.device


def _needs(steps: Sequence[Step], inputs: set[Buffer]) -> list[set[int]]:
    """For each step, the earlier ones that it must follow."""
    dependences, found = Dependences(steps, inputs), []
    # Calls stay in order, as they may have effects or reveal sizes. Nothing crosses a fallback.
    fallback: int | None = None
    last_call: int | None = None
    for at, step in enumerate(steps):
        needs, barriers = dependences.predecessors(at), [fallback]
        if isinstance(step, Extern) and not step.call.is_library:
            needs.update(range(fallback or 0, at))
            fallback = at
        elif isinstance(step, Extern) and not step.call.transfer:
            barriers.append(last_call)
            last_call = at
        found.append(needs.union(n for n in barriers if n is not None))
    return found


def _urgencies(
    steps: Sequence[Step], needs: Sequence[set[int]], accelerators: set[str]
) -> list[_Urgency]:
    feeding: set[int] = set()
    found = []
    for at, step in reversed(list(enumerate(steps))):
        if transfer := _transfer(step):
            found.append(_Urgency[transfer.name])
        elif _device(step) in accelerators:
            found.append(_Urgency.ON_GPU)
        else:
            found.append(_Urgency.FEEDS_GPU if at in feeding else _Urgency.ON_HOST)
        if found[-1] <= _Urgency.ON_GPU:
            feeding.update(needs[at])
    return found[::-1]


def _ordered(steps: Sequence[Step], inputs: set[Buffer], accelerators: set[str]) -> list[Step]:
    needs = _needs(steps, inputs)
    urgencies, waiting = _urgencies(steps, needs, accelerators), [*map(len, needs)]
    followers = defaultdict(list)
    for at, earlier in enumerate(needs):
        for need in earlier:
            followers[need].append(at)
    ready = sorted((urgencies[at], at) for at, count in enumerate(waiting) if not count)
    order = []
    while ready:
        _, at = heapq.heappop(ready)
        order.append(steps[at])
        for follower in followers[at]:
            waiting[follower] -= 1
            if not waiting[follower]:
                heapq.heappush(ready, (urgencies[follower], follower))
    return order
