"""Random numbers on a tape.

A program draws its own, from one seed. That cannot honour Python that winds the generator back to
get the same numbers again, so such a step gets eager's numbers, as with `eager_random=True`.
"""

from __future__ import annotations

import torch
from torch import Tensor

DROPOUTS = frozenset(
    getattr(torch.nn.functional, f"dropout{name}") for name in ("", "1d", "2d", "3d")
)
"""Each multiplies its input by noise that depends on the input's layout alone."""


class Winding:
    """Watches the generator during the first sights of one step."""

    def __init__(self) -> None:
        self._states: set[int] = set()
        self._seed = 0

    def forget(self) -> None:
        self._states.clear()

    def is_seen(self, state: Tensor) -> bool:
        """`state` is the generator's before a call that has just drawn."""
        if torch.equal(state, torch.get_rng_state()):  # It drew on a GPU.
            return False
        before, self._seed = self._seed, torch.initial_seed()
        was_seeded = bool(self._states) and before != self._seed
        count = len(self._states)
        self._states.add(hash(tuple(state.tolist())))
        return was_seeded or len(self._states) == count


def ones_like(tensor: Tensor) -> Tensor:
    """It reads no value, so `tensor` may be pending."""
    layout = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
    return torch.ones_like(layout, device=tensor.device)
