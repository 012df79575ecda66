"""`torch.utils.checkpoint` on a tape.

A checkpoint that has ended by the time the tape runs is only a request to recompute, which the
compiler honours. Its function's Python still runs again at the backward, as it does in eager.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchweft.compat import private
from torchweft.core.randomness import RandomState, random_state, restore
from torchweft.frontend.tape.entries import Entry
from torchweft.frontend.tape.modes import HOOKS
from torchweft.frontend.tape.operands import Obstacle, slots_in


@dataclass
class _Region:
    hooks: Any
    frame: Any
    random_state: RandomState


class _Enough(BaseException):
    """Eager too stops as soon as it has recomputed the last tensor that was saved."""


class Checkpoints:
    """Those of one tape, by number. One is None once it is of no more use."""

    def __init__(self) -> None:
        self.regions: list[_Region | None] = []
        self._repeating: Iterator[tuple[Entry, bool]] | None = None

    def number_of(self, hooks: Any) -> int:
        for number, region in enumerate(self.regions):
            if region and region.hooks == hooks:
                return number
        if (frame := private.checkpoint_frame(hooks[0])) is None:
            raise Obstacle("`saved_tensors_hooks` must see each tensor that eager saves")
        self.regions.append(_Region(hooks, frame, random_state()))
        return len(self.regions) - 1

    def saved_count(self, number: int | None) -> int:
        region = None if number is None else self.regions[number]
        return len(region.frame.weak_holders) if region else 0

    def release_ended(self) -> bool:
        """They hold their inputs, which would count as live. Says whether any is still open."""
        self.regions = [r if r and not r.frame.forward_completed else None for r in self.regions]
        return any(self.regions)

    @contextlib.contextmanager
    def reopened(self, entries: Sequence[Entry], number: int | None) -> Iterator[None]:
        """PyTorch is to recompute this one, so its calls must save as eager's do."""
        if number is None or (region := self.regions[number]) is None:
            yield
            return
        draws = any(entry.outcome.draws and entry.modes[HOOKS] == number for entry in entries)
        if draws:
            restore(region.random_state)
            region.random_state = {}
        with torch.autograd.graph.saved_tensors_hooks(*region.hooks):
            yield

    @property
    def is_repeating(self) -> bool:
        return self._repeating is not None

    def repeat_python(self, entries: Sequence[Entry]) -> None:
        """Of those that the last entry, a backward, reaches. Their calls must go to `repeated`."""
        for number in _reached(entries):
            region = self.regions[number]
            if not region or region.frame.weak_holders or not region.frame.forward_completed:
                continue  # PyTorch recomputes it.
            own = [n for n, entry in enumerate(entries) if entry.modes[HOOKS] == number]
            saving = [n for n in own if entries[n].outcome.saves]
            stop = saving[-1] if region.frame.early_stop else None
            self._repeating = ((entries[n], n == stop) for n in range(own[0], own[-1] + 1))
            try:
                with torch.autograd.graph.saved_tensors_hooks(_same, _same), torch.enable_grad():
                    region.frame.recompute_fn(*private.checkpoint_inputs(region.frame))
            except _Enough:
                pass
            finally:
                self._repeating = None

    def repeated(self, func: Any, tensors: Sequence[Tensor]) -> Any:
        """What the call returned in the forward."""
        entry, is_last = next(self._repeating or iter(()), (None, True))
        if entry is None or is_last or entry.func != func:
            raise _Enough
        return entry.returned(tensors)


def _reached(entries: Sequence[Entry]) -> list[int]:
    """The checkpoints whose saved tensors a backward needs, in the order that it comes to them."""
    needed, numbers = set(slots_in(entries[-1].key[2][:1])), dict[int, None]()
    for entry in reversed(entries[:-1]):
        results = entry.outcome.results
        is_on_the_way = not needed.isdisjoint(entry.outcome.returns)
        if is_on_the_way and (not results or any(result.requires_grad for result in results)):
            needed.update(entry.operands)
            if entry.outcome.saves:
                numbers[entry.modes[HOOKS]] = None
    return [*numbers]


def _same(tensor: Tensor) -> Tensor:
    return tensor
