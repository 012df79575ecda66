"""The 64-bit words that a GPU's kernels share with the host: faults, and the host's scalars.

The first word says whether anything has faulted. Each fault has two: its extent plus one, and its
value. Scalars are read from here, not passed, so that a replayed graph sees each call's own.
"""

from __future__ import annotations

import struct
from collections.abc import Sequence

import torch
from torch import Tensor

from torchweft.core.drivers import Driver
from torchweft.core.symbolic import Values
from torchweft.ir import formulas
from torchweft.ir.plan import Fault, Plan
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

    def raise_any_fault(self, table: Tensor) -> None:
        """Waits for the kernels, if any of them can fault."""
        if not self._faults:
            return
        words, wait = self._driver.start_download(table)
        wait()
        reports = words.tolist()[1 + len(self.slots) :]
        for fault, extent, value in zip(self._faults, reports[::2], reports[1::2], strict=True):
            if extent:
                raise fault.error(value, extent - 1)
