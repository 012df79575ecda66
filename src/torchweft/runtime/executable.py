"""The one executor: it runs a plan's steps in order, wherever the plan came from."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from torchweft.core.records import RECENT_RUNS, Span
from torchweft.core.symbolic import Values
from torchweft.ir.plan import Allocate, Call, Free, Plan, Transfer
from torchweft.runtime.calls import load_call, load_transfer
from torchweft.runtime.frame import (
    ACTIVATIONS_OUT,
    Frame,
    Loader,
    StepLoaders,
    addresses_of,
    load_allocate,
    load_free,
    per_sizes,
)
from torchweft.runtime.memory import process_memory

_COMMON_STEPS: StepLoaders = {
    Allocate: load_allocate,
    Free: load_free,
    Call: load_call,
    Transfer: load_transfer,
}


class Executable:
    """A plan that can be called. `loaders` know the steps that belong to a target."""

    inspector: Callable[..., tuple[list[Tensor], Tensor | None]] | None = None
    """While one is set, it gets each call: `inspector(executable, inputs, values, activations)`."""

    def __init__(self, plan: Plan, loaders: StepLoaders) -> None:
        self.plan, loader = plan, Loader(plan, {**_COMMON_STEPS, **loaders})
        self.runs: deque[Span] = deque(maxlen=RECENT_RUNS)
        self.last_values: Values = {}
        self._actions = loader.actions(plan.steps)
        self._outputs = [*map(loader.reader, plan.outputs)]
        self._spare = [None] * (len(plan.tensors) - plan.input_count)
        self._saved_bytes = per_sizes(lambda size: loader.offsets(plan.activations_out, size)[-1])

    def __call__(
        self,
        inputs: Sequence[Any],
        values: Values,
        activations: Tensor | None = None,
        addresses: list[int] | None = None,
    ) -> tuple[list[Tensor], Tensor | None]:
        if self.inspector:
            return self.inspector(self, inputs, values, activations)
        started = time.perf_counter()
        results = self.run(inputs, values, activations, addresses)
        self.runs.append((started, time.perf_counter()))
        self.last_values = values
        return results

    def run(
        self,
        inputs: Sequence[Any],
        values: Values,
        activations: Tensor | None = None,
        addresses: list[int] | None = None,
    ) -> tuple[list[Tensor], Tensor | None]:
        """The outputs that are tensors of their own, and the buffer that holds the others."""
        addresses = addresses or addresses_of(inputs)
        frame: Frame = [*inputs, *self._spare, activations, None, addresses, None]
        if self.plan.activations_out:
            size = self._saved_bytes(values)
            frame[ACTIVATIONS_OUT] = process_memory().bytes(size)
        for action in self._actions:
            action(frame, values)
        return [read(frame, values) for read in self._outputs], frame[ACTIVATIONS_OUT]
