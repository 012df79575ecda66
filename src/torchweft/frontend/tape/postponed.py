"""Logits that Python still holds after their backward, and will probably never read.

A library's output object keeps them alive. As an output of the program they would be needed in
every row. So the program gives copies of their operands instead, and they stay pending.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torchweft.compat import private
from torchweft.frontend.tape import gradients, modes, pending
from torchweft.frontend.tape.entries import Entry
from torchweft.frontend.tape.modules import Blueprint

LEAST_BYTES = 1 << 22
MOST_READS = 3
"""Logits that have been read in that many steps in a row are an output from then on."""
_PRODUCTS = (nn.functional.linear, torch.matmul, Tensor.matmul, Tensor.__matmul__)


def _is_product(entry: Entry) -> bool:
    func = entry.func
    return func.kind is nn.Linear if isinstance(func, Blueprint) else func in _PRODUCTS


def head_of(entries: Sequence[Entry], tensors: Sequence[Any], live: Collection[int]) -> int | None:
    """The position of the last product before a backward, if it is worth postponing."""
    ends = [n for n, entry in enumerate(entries) if entry.func is gradients.of_leaves]
    products = [n for n in range(ends[0] if ends else 0) if _is_product(entries[n])]
    head = entries[products[-1]] if products else None
    if not head or head.reads >= MOST_READS or not head.results or head.results[0] not in live:
        return None
    with private.disable_functions():
        size = tensors[head.results[0]].nbytes
        copied = sum(tensors[slot].nbytes for slot in head.operands)
    return products[-1] if size >= max(LEAST_BYTES, copied // 2) else None


class Postponed:
    """Those of one session that are alive."""

    def __init__(self) -> None:
        self._waiting: dict[int, tuple[Callable[[], Any], Entry, Sequence[Tensor]]] = {}

    def add(self, tensor: Tensor, entry: Entry, operands: Sequence[Tensor]) -> None:
        key, waiting = id(tensor), self._waiting

        def forget(_: object) -> None:
            if waiting.pop(key, None):
                entry.reads = 0

        waiting[key] = weakref.ref(tensor, forget), entry, operands

    def compute(self, tensor: Tensor) -> bool:
        """False for any other tensor."""
        if id(tensor) not in self._waiting:
            return False
        _, entry, operands = self._waiting[id(tensor)]
        args, kwargs = entry.arguments(dict(zip(entry.operands, operands, strict=False)), [])
        with modes.clean_slate(), private.disable_functions():
            with modes.applied(entry.modes):
                value = entry.func(*args, **kwargs).detach()
            pending.settle(tensor, pending.with_freed_graph(value))
        del self._waiting[id(tensor)]
        entry.reads += 1
        return True

    def compute_all(self) -> None:
        """A tensor may be pending only while its session's mode is there to see its uses."""
        for held, _, _ in [*self._waiting.values()]:
            self.compute(held())
