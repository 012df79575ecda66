"""What a user can choose."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Literal

import torch

# The modes of `torch.compile`, and the search space of each.
_MODES = {
    None: 0,
    "default": 0,
    "reduce-overhead": 0,
    "max-autotune": 2,
    "max-autotune-no-cudagraphs": 2,
}
_AUTOCAST_TYPES = {None: None, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class TapeOptions:
    """What only a way in that runs the user's Python can choose."""

    fullgraph: bool = False
    """Raise where a step would be cut."""
    dynamic: bool | None = None
    """Sizes are inputs from the start (True), never (False), or once they have varied."""

    def __post_init__(self) -> None:
        if not isinstance(self.fullgraph, bool):
            raise ValueError(f"fullgraph must be True or False, not {self.fullgraph!r}")
        if not isinstance(self.dynamic, bool | None):
            raise ValueError(f"dynamic must be True, False or None, not {self.dynamic!r}")


@dataclass(frozen=True)
class Options:
    eager_random: bool = False
    """Draw random numbers with PyTorch, so that they are eager's very numbers."""
    precision: Literal["bf16", "fp16"] | None = None
    """Run the forward under autocast to this type."""
    memory_budget: float = 1.0
    """The share of the default's activation memory to aim for, by recomputing more."""
    search_space: Literal[0, 1, 2] = 0
    """Tile sizes come from the cost model (0), or from timing a few (1) or many (2)."""
    cuda_graphs: bool = True
    """Replay the GPU's part of a warm step as one CUDA graph."""
    skip_rows: bool = True
    """Leave out the rows that have no effect on the results, such as padding."""
    winograd: bool = True
    """Let large 3 x 3 convolutions on a CPU use fewer multiplications, with more rounding error."""

    def __post_init__(self) -> None:
        if self.search_space not in (0, 1, 2):
            raise ValueError(f"search_space must be 0, 1 or 2, not {self.search_space!r}")
        if not isinstance(self.memory_budget, int | float) or not 0 < self.memory_budget <= 1:
            raise ValueError(f"memory_budget must be in (0, 1], not {self.memory_budget!r}")
        for name in ("eager_random", "cuda_graphs", "skip_rows", "winograd"):
            if not isinstance(getattr(self, name), bool):
                raise ValueError(f"{name} must be True or False, not {getattr(self, name)!r}")
        if self.precision not in tuple(_AUTOCAST_TYPES):
            raise ValueError(f"precision must be 'bf16', 'fp16' or None, not {self.precision!r}")

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> Options:
        given = dict(given)
        mode = given.pop("mode", None)
        if mode not in tuple(_MODES):
            raise ValueError(f"Weft has no mode {mode!r}")
        given.setdefault("search_space", _MODES[mode])
        given.setdefault("cuda_graphs", mode != "max-autotune-no-cudagraphs")
        known = [field.name for field in fields(cls)]
        if unknown := [name for name in given if name not in known]:
            raise TypeError(f"Weft has no option {unknown[0]!r}; it has {', '.join(known)}")
        return cls(**given)

    @property
    def autocast_type(self) -> torch.dtype | None:
        return _AUTOCAST_TYPES[self.precision]
