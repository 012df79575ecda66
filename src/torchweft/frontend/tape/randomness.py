"""Random numbers on a tape.

A program draws its own, from one seed. That cannot honour Python that winds the generator back to
get the same numbers again, so such a step gets eager's numbers, as with `eager_random=True`.
"""

from __future__ import annotations

import torch
from torch import Tensor

from torchweft.core.randomness import RandomState, moved_since

DROPOUTS = frozenset(
    getattr(torch.nn.functional, f"dropout{name}") for name in ("", "1d", "2d", "3d")
)
"""Each multiplies its input by noise that depends on the input's layout alone."""


class Winding:
    """Watches the generators during the first sights of one step."""

    def __init__(self) -> None:
        self._states: set[tuple[torch.Generator, int]] = set()
        self._seeds: dict[torch.Generator, int] = {}

    def forget(self) -> None:
        self._states.clear()
        self._seeds.clear()

    def is_seen(self, before: RandomState) -> bool:
        """`before` is from before a call that has just drawn."""
        is_seen = False
        for generator in moved_since(before):
            seed, state = generator.initial_seed(), hash(tuple(before[generator].tolist()))
            was_seeded = self._seeds.setdefault(generator, seed) != seed
            is_seen |= was_seeded or (generator, state) in self._states
            self._states.add((generator, state))
        return is_seen


def ones_like(tensor: Tensor) -> Tensor:
    """It reads no value, so `tensor` may be pending."""
    layout = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
    return torch.ones_like(layout, device=tensor.device)
