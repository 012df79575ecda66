"""The 64-bit words that a GPU's kernels share with the host: faults, and the host's scalars.

The first word says whether anything has faulted. Each fault has two: its extent plus one, and its
value. Scalars are read from here, not passed, so that a replayed graph sees each call's own.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from torchweft.core.drivers import Driver
from torchweft.core.symbolic import Values
from torchweft.ir import formulas
from torchweft.ir.plan import Allocate, DeviceRun, Fault, Free, Plan, Segment
from torchweft.runtime.frame import scalar_format


class StatusTable:
    def __init__(self, plan: Plan, scalars: Sequence[int], driver: Driver) -> None:
        self.slots = {buffer: slot for slot, buffer in enumerate(scalars, 1)}
        self._driver, self._faults = driver, list[Fault]()
        self._scalars = formulas.evaluator(tuple(plan.buffers[n].value for n in scalars))
        self._pack = struct.Struct(f"8x{scalar_format(plan, scalars)}").pack

    def reserve(self, faults: Sequence[Fault]) -> int:
        """The first word for these faults. Those that are reserved first are reported first."""
        self._faults += faults
        return 1 + len(self.slots) + 2 * (len(self._faults) - len(faults))

    def upload(self, values: Values) -> Tensor:
        words = bytearray(self._pack(*self._scalars(values)) + bytes(16 * len(self._faults)))
        return self._driver.upload(torch.frombuffer(words, dtype=torch.int64))

    @property
    def can_fault(self) -> bool:
        return bool(self._faults)

    def start_reading(self, table: Tensor) -> Callable[[], Exception | None]:
        """Gives a function that waits for the kernels before now, and finds their first fault."""
        words, wait = self._driver.start_download(table)

        def first_fault() -> Exception | None:
            wait()
            reports = words.tolist()[1 + len(self.slots) :]
            found = zip(self._faults, reports[::2], reports[1::2], strict=True)
            return next((x.error(value, extent - 1) for x, extent, value in found if extent), None)

        return first_fault


class UnreadStatus:
    """That of a step which has returned before its kernels have run.

    The host has counted that step for the optimizer, so a fault puts `counts` back as they are now.
    """

    def __init__(self, status: StatusTable, table: Tensor, counts: Sequence[Tensor]) -> None:
        self.flag, self._first_fault = table[:1], status.start_reading(table)
        self._counts = counts
        self._before = [count.item() for count in counts]

    def fault(self) -> Exception | None:
        if error := self._first_fault():
            for count, before in zip(self._counts, self._before, strict=True):
                count.data.fill_(before)
            error.add_note(
                "The GPU found this in the training step before, and skipped that step's update. "
                "Set CUDA_LAUNCH_BLOCKING=1 to have it raised in the step that causes it."
            )
        return error


def counts_after(run: DeviceRun, plan: Plan) -> list[int] | None:
    """The inputs that the host goes on to use. None if it does more than to count the step."""
    position = next(n for n, step in enumerate(plan.steps) if step is run)
    rest = [step for step in plan.steps[position + 1 :] if not isinstance(step, Allocate | Free)]
    segments = [step for step in rest if isinstance(step, Segment)]
    nests = (nest for step in segments for kernel in step.kernels for nest in kernel.nests)
    inputs = sorted({n for nest in nests for n in nest.buffers if n < plan.input_count})
    only_counts = segments == rest and all(plan.buffers[n].size == 1 for n in inputs)
    return inputs if only_counts else None
