"""One step of a recurrence as a Python function, and the plain ways to run all of its steps."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

Tensors = Sequence[Tensor]


class Operands(NamedTuple):
    carries: Tensors
    sequences: Tensors
    invariants: Tensors

    @property
    def flat(self) -> list[Tensor]:
        return [*itertools.chain(*self)]

    def holding(self, flat: Tensors) -> Operands:
        items = iter(flat)
        return Operands(*([next(items) for _ in group] for group in self))


Step = Callable[[Tensors, Tensors, Tensors], tuple[Tensors, Tensors]]
"""From the carries, a slice of each sequence and the invariants: the next carries, and outputs."""


class Recurrence(NamedTuple):
    step: Step
    trips: Any
    operands: Operands
    is_reversed: bool = False


Scan = Callable[[Recurrence], tuple[Tensors, Tensors]]
"""Gives the last carries, and each output stacked over the trips."""


def unrolled(recurrence: Recurrence) -> tuple[Tensors, Tensors]:
    step, trips, (carries, sequences, invariants), is_reversed = recurrence
    pieces, order, outputs = [x.unbind() for x in sequences], -1 if is_reversed else 1, []
    for trip in range(trips)[::order]:
        carries, output = step(carries, [each[trip] for each in pieces], invariants)
        outputs.append(output)
    return carries, [torch.stack(each) for each in zip(*outputs[::order], strict=True)]


def only_shapes(recurrence: Recurrence) -> tuple[Tensors, Tensors]:
    step, trips, (carries, sequences, invariants), _ = recurrence
    carries, outputs = step(carries, [x[0] for x in sequences], invariants)
    return carries, [x.new_empty((trips, *x.shape)) for x in outputs]
