"""What the slots hold during a trace in place of their values: symbols, for numbers that vary."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch

from torchweft.capture.snapshot.state import Contents, Slot, is_record
from torchweft.capture.step.scalars import Scalars, is_number
from torchweft.core.symbolic import frozen

_OTHER_IMPLEMENTATIONS = ("foreach", "fused")


@dataclass
class Varying:
    """What has been seen to change from call to call, and so is traced as a symbol."""

    slots: dict[Any, Any] = field(default_factory=dict)
    """By identity. Each holder is kept, so that its address stays its own."""
    numbers: set[int] = field(default_factory=set)
    dims: dict[int, set[int]] = field(default_factory=dict)
    """By the position of a leaf of the arguments, as `numbers` is."""

    def __bool__(self) -> bool:
        return bool(self.slots or self.numbers or any(self.dims.values()))

    def add(self, slots: Iterable[Slot]) -> None:
        self.slots.update((slot.identity, slot.holder) for slot in slots)


class StandIns:
    def __init__(self, scalars: Scalars, varying: Varying) -> None:
        self.values: dict[Slot, Any] = {}
        self.symbols: dict[Slot, list[Any]] = {}
        """The expression of each number in the slot."""
        self.followed: set[Slot] = set()
        """Slots that may hold another container on each call, with contents like this one's."""
        self._scalars, self._varying = scalars, varying

    def substitute(self, slot: Slot, optimizers: list[torch.optim.Optimizer]) -> bool:
        """Whether the slot is to be followed."""
        is_setting = any(slot.holder is group for o in optimizers for group in o.param_groups)
        is_count = type(slot.value) is int and slot.value > 1  # Such as Muon's `ns_steps`.
        is_rate = is_setting and not is_count
        is_inside = isinstance(slot.holder, Contents)
        varies = is_inside or slot.identity in self._varying.slots
        numbers = slot.value if type(slot.value) is tuple else [slot.value]
        is_writable = not is_inside or not isinstance(slot.holder.slot.value, tuple)
        if is_setting and slot.key in _OTHER_IMPLEMENTATIONS:
            self.values[slot] = False  # The plain one computes the same, and fuses.
        elif (is_rate or varies) and is_writable and numbers and all(map(is_number, numbers)):
            symbols = [self._scalars.symbol(float(n) if is_rate else n, slot.path) for n in numbers]
            self.symbols[slot] = [*map(frozen, symbols)]
            self.values[slot] = tuple(symbols) if type(slot.value) is tuple else symbols[0]
        elif varies and is_record(slot.value):
            self.followed.add(slot)
        if slot in self.values:
            slot.write(self.values[slot])
        return slot in self.followed

    def overlooked(self, assigned: Iterable[Slot]) -> list[Slot]:
        """Those that were traced as constants, though the step itself changes them."""
        return [
            slot
            for slot in assigned
            if slot not in self.values
            and slot not in self.followed
            and (is_number(slot.value) or is_record(slot.value))
        ]
