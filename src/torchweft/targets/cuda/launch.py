"""Runs a GPU's steps. A launch serves one kernel, or several that differ only in arguments."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from torchweft.compat import private
from torchweft.core import drivers
from torchweft.core.errors import ToolchainError
from torchweft.core.symbolic import MAY_LAG, Values
from torchweft.ir.plan import Allocate, DeviceRun, Launch, Member
from torchweft.runtime.arena import Lifetimes
from torchweft.runtime.cache import digest, open_cache
from torchweft.runtime.frame import (
    TARGET_SLOT,
    Action,
    Frame,
    Loader,
    SizeOf,
    load_allocate,
    per_sizes,
)
from torchweft.targets.cuda.device import shared_state
from torchweft.targets.cuda.graphs import GraphReplay
from torchweft.targets.cuda.memory import Block, lay_out_arena
from torchweft.targets.cuda.status import StatusTable, UnreadStatus, counts_after

# A block may reach this far past the last index.
_NARROW_LIMIT = 2**31 - 2**20


@functools.lru_cache(4096)
def load_function(name: str, source: str) -> Any:
    """Triton reads a function's text from its file, and compiles it when it is first launched."""
    key, namespace = digest("triton", source), {"__name__": name}
    with open_cache() as cache:
        entry = cache.find(key) or cache.write(key, source.encode(), ".py")
        try:
            exec(compile(source, entry, "exec"), namespace)
        except ModuleNotFoundError as error:
            raise ToolchainError(
                f"GPU kernels need Triton, which comes with PyTorch's CUDA build: {error}. "
                "Install it with `pip install triton`."
            ) from error
    return namespace[name]


def launch_numbers(
    members: Sequence[Member], slots: Sequence[Sequence[int]], size: SizeOf
) -> tuple[int, list[int]]:
    """How many programs a launch has, and the arguments that follow its tensors."""
    programs, numbers = 0, [size(n) for member in members for n in member.sizes]
    for member, own_slots in zip(members, slots, strict=True):
        numbers += (programs, *own_slots)
        programs += size(member.programs)
    is_wide = any(size(bound) > _NARROW_LIMIT for x in members for bound in x.index_bounds)
    return programs, [*numbers, is_wide]


class DeviceAction:
    """During its steps, the frame's `TARGET_SLOT` holds the status table."""

    def __init__(self, run: DeviceRun, loader: Loader) -> None:
        plan, launches = loader.plan, [step for step in run.steps if isinstance(step, Launch)]
        scalars = (n for launch in launches for member in launch.members for n in member.scalars)
        self._driver = driver = drivers.for_device(run.device)
        self._device = shared_state(driver)
        self._status = StatusTable(plan, [*dict.fromkeys(scalars)], driver)
        self._uses_status = any(launch.uses_status for launch in launches)
        self._actions = loader.actions(run.steps, {Launch: self._load_launch})
        self._allocate = load_allocate(Allocate(run.results), loader)
        self._arena = per_sizes(functools.partial(lay_out_arena, plan, Lifetimes(run.lifetimes)))
        self._updates = any(n < plan.input_count for launch in launches for n in launch.written)
        self._counts = counts_after(run, plan) if self._updates and self._status.can_fault else None
        """None if the status must be read before the call goes on."""
        floats = (n for n in run.results if "float" in plan.buffers[n].dtype)
        self._losses = [n for n in floats if plan.buffers[n].size == 1 and self._counts is not None]
        self._replay = run.graph and GraphReplay(
            run, run.graph, self._allocate, self._run_steps, self._device.graph_memory(), driver
        )

    def _load_launch(self, step: Launch, loader: Loader) -> Action:
        function, status, driver = (
            load_function(step.function, step.source),
            self._status,
            self._driver,
        )
        tensors = [TARGET_SLOT] * step.uses_status + [n for x in step.members for n in x.buffers]
        slots = [
            [status.slots[scalar] for scalar in member.scalars]
            + ([status.reserve(member.faults)] if member.faults else [])
            for member in step.members
        ]
        numbers_for = per_sizes(functools.partial(launch_numbers, step.members, slots))

        def launch(frame: Frame, values: Values) -> None:
            programs, numbers = numbers_for(values)
            if programs:
                arguments = [*map(frame.__getitem__, tensors), *numbers]
                with private.profiler_range(step.label):
                    driver.launch(function, programs, step.warps, arguments)

        return launch

    def _run_steps(self, frame: Frame, values: Values, arena: Block) -> None:
        for n, layout in self._arena(values)[0]:
            frame[n] = arena.tensor(layout)
        for action in self._actions:
            action(frame, values)
        for n in self._losses:  # Python may read one before it hears of the fault.
            frame[n].masked_fill_(frame[TARGET_SLOT].view(torch.bool)[0], math.nan)

    def _run(self, frame: Frame, values: Values, is_at_home: bool) -> None:
        size = self._arena(values)[1]
        if self._replay and is_at_home:
            arena = self._replay.memory.reserve(size)
            if not private.is_profiling():
                return self._replay(frame, values)
        else:
            arena = Block(size, self._driver.device)
        self._allocate(frame, values)
        self._run_steps(frame, values, arena)

    def __call__(self, frame: Frame, values: Values) -> None:
        device, driver = self._device, self._driver
        with driver.current(), device.lock:
            stream = driver.stream()
            is_at_home = device.is_home(stream)
            may_lag = is_at_home and values.get(MAY_LAG) and driver.is_asynchronous
            if may_lag and self._counts is not None:
                return self._run_ahead(frame, values, self._counts)
            if stream is not None and (self._updates or not may_lag):
                device.raise_unread_fault()
            frame[TARGET_SLOT] = self._status.upload(values) if self._uses_status else None
            self._run(frame, values, is_at_home)
            first_fault = self._status.can_fault and self._status.start_reading(frame[TARGET_SLOT])
        if first_fault and (error := first_fault()):
            raise error

    def _run_ahead(self, frame: Frame, values: Values, counts: Sequence[int]) -> None:
        """Reads the last step's status only once this one is queued, so the GPU is never idle."""
        device, frame[TARGET_SLOT] = self._device, self._status.upload(values)
        if device.unread:  # A fault there stops this update too.
            frame[TARGET_SLOT][:1].copy_(device.unread.flag)
        self._run(frame, values, is_at_home=True)
        unread = UnreadStatus(self._status, frame[TARGET_SLOT], [frame[n] for n in counts])
        device.raise_unread_fault()
        device.unread = unread
