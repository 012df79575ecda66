"""How long a step's tapes take in a warm PyTorch. Their first sights were cold, and far slower."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

from torchweft.core.graph import TensorType
from torchweft.frontend.tape.entries import Numbers
from torchweft.frontend.tape.operands import History
from torchweft.frontend.tape.playing import play
from torchweft.frontend.tape.program import Program
from torchweft.frontend.timing import made_up, seconds_in_eager

Run = tuple[Program, Sequence[Numbers]]


def eager_step_seconds(in_python: float, runs: Sequence[Run]) -> float | None:
    """On made-up data. None if that could have an effect, or fails."""
    if not all(program.can_be_repeated for program, _ in runs):
        return None
    times = [_seconds(*run) for run in runs]
    return in_python + sum(sum(pair) for pair in times if pair) if all(times) else None


def _seconds(program: Program, numbers: Sequence[Numbers]) -> tuple[float, float] | None:
    def inputs() -> list[Any]:
        tensors: list[Any] = [None] * program.entries[-1].end
        for entry, own in zip(program.entries, numbers, strict=True):
            for slot, kind, layout in zip(
                entry.inputs, entry.kinds, entry.layouts(own), strict=True
            ):
                like = TensorType(tuple(layout[0]), tuple(layout[1]), kind.dtype, kind.device)
                tensor = made_up(like, kind.requires_grad)
                tensors[slot] = tensor if kind.history is History.NONE else tensor.clone()
        return tensors

    def forward(*given: Any) -> list[Any]:
        tensors, kept = [*given], {*program.inputs, *program.outputs}
        play(program.entries, numbers, tensors, kept, lambda region: contextlib.nullcontext())
        return [tensors[slot] for slot in program.outputs if slot not in program.freed]

    return seconds_in_eager(inputs, forward, has_backward=bool(program.compilation.backwards))
