"""A backward under `vmap`, as in a vectorised Jacobian, runs once for each of the batch."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from torchweft.compat import private

Gradients = Sequence[Tensor | None]


def is_batched(tangent: Tensor) -> bool:
    return private.is_legacy_batched(tangent) or private.functorch.is_batchedtensor(tangent)


@contextlib.contextmanager
def _outside_legacy_vmap() -> Iterator[int]:
    level = private.leave_legacy_vmap() + 1
    try:
        yield level
    finally:
        private.enter_legacy_vmap()


@contextlib.contextmanager
def _outside_vmap() -> Iterator[int]:
    level = private.functorch.current_level()
    with private.outside_innermost_transform():
        yield level


def one_at_a_time(backward: Callable[[Gradients], Gradients], tangents: Gradients) -> Gradients:
    """Takes off the innermost batch dimension. `backward` must take off any others."""
    is_legacy = any(t is not None and private.is_legacy_batched(t) for t in tangents)
    batching: Any = torch if is_legacy else private.functorch
    with _outside_legacy_vmap() if is_legacy else _outside_vmap() as level:
        # A tangent without this dimension comes back with a batch of one.
        batches = [t if t is None else batching._remove_batch_dim(t, level, 1, 0) for t in tangents]
        size = max(len(batch) for batch in batches if batch is not None)
        rows = [backward([b if b is None else b[n % len(b)] for b in batches]) for n in range(size)]
        columns: list[Any] = list(zip(*rows, strict=True))
        stacks = [None if column[0] is None else torch.stack(column) for column in columns]
    return [s if s is None else batching._add_batch_dim(s, 0, level) for s in stacks]
