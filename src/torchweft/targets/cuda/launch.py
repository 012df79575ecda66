"""Runs a GPU's steps. A launch serves one kernel, or several that differ only in arguments."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from torchweft.compat import private
from torchweft.core import drivers
from torchweft.core.errors import ToolchainError
from torchweft.core.symbolic import Values
from torchweft.ir.plan import DeviceRun, Launch, Member
from torchweft.runtime.cache import digest, open_cache
from torchweft.runtime.frame import TARGET_SLOT, Action, Frame, Loader, SizeOf, per_sizes
from torchweft.targets.cuda.graphs import GraphReplay
from torchweft.targets.cuda.status import StatusTable

# A block may reach this far past the last index.
_NARROW_LIMIT = 2**31 - 2**20


@functools.lru_cache(4096)
def load_function(name: str, source: str) -> Any:
    """Triton reads a function's text from its file, and compiles it when it is first launched."""
    key, namespace = digest("triton", source), {"__name__": name}
    with open_cache() as cache:
        if (entry := cache.find(key)) is None:
            with cache.scratch() as scratch:
                (scratch / "kernel.py").write_text(source)
                entry = cache.store(key, scratch / "kernel.py")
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
        launches = [step for step in run.steps if isinstance(step, Launch)]
        scalars = (n for launch in launches for member in launch.members for n in member.scalars)
        self._driver = drivers.for_device(run.device)
        self._status = StatusTable(loader.plan, [*dict.fromkeys(scalars)], self._driver)
        self._uses_status = any(launch.uses_status for launch in launches)
        self._actions = loader.actions(run.steps, {Launch: self._load_launch})
        self._run: Action = self._run_actions
        if run.graph:
            shared, inputs = [TARGET_SLOT] * self._uses_status, loader.plan.input_count
            self._run = GraphReplay(self._run_actions, run.graph, shared, inputs, self._driver)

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

    def _run_actions(self, frame: Frame, values: Values) -> None:
        for action in self._actions:
            action(frame, values)

    def __call__(self, frame: Frame, values: Values) -> None:
        with self._driver.current():
            if self._uses_status:
                frame[TARGET_SLOT] = self._status.upload(values)
            self._run(frame, values)
            self._status.raise_any_fault(frame[TARGET_SLOT])
