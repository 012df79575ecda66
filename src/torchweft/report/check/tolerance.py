"""Whether a value is wrong: further from float64 than rounding takes eager itself."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterable
from typing import TypeVar

import torch
from torch import Tensor

from torchweft.report.check.modes import Jitter

Key = TypeVar("Key")

_ALWAYS_ALLOWED = {torch.float64: 1e-11, torch.float32: 1e-4}
_TIMES_EAGER, _TIMES_JITTERED, _TRIALS = 4, 2, 6
_MASK = 1e8
"""Larger numbers stand for infinity, and say nothing of the size of the rest."""


def _as_real(tensor: Tensor) -> Tensor:
    tensor = tensor.detach().to_dense().resolve_conj()
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


class Comparison:
    """Of one tensor. `before` is what it was updated from: then only the change counts."""

    def __init__(
        self, found: Tensor, eager: Tensor, exact: Tensor, before: Tensor | None = None
    ) -> None:
        self._found, self._eager, self._exact = map(_as_real, (found, eager, exact))
        self._before = None if before is None or before.shape != eager.shape else _as_real(before)
        self._is_alike = (found.shape, found.dtype) == (eager.shape, eager.dtype)
        self._error = self._distance(self._found) if self._is_alike else math.inf
        self._allowed = 0.0
        if self._error and self._is_alike and self._eager.is_floating_point():
            least = _ALWAYS_ALLOWED.get(self._eager.dtype) or 2 * torch.finfo(eager.dtype).eps
            self._allowed = max(least, _TIMES_EAGER * self._distance(self._eager))

    @property
    def differs(self) -> bool:
        return self._error > self._allowed

    def allow_for(self, jittered: Tensor) -> None:
        jittered = _as_real(jittered)
        if self._is_alike and jittered.shape == self._eager.shape:
            finite = torch.where(jittered.double().isfinite(), jittered, self._eager)
            self._allowed = max(self._allowed, _TIMES_JITTERED * self._distance(finite))

    def _distance(self, value: Tensor) -> float:
        """The largest relative error; for integers, how many differ."""
        errors = self._errors(value)
        if not errors.numel():
            return 0.0
        return float(errors.max() if value.is_floating_point() else errors.sum())

    def _errors(self, value: Tensor) -> Tensor:
        if not self._eager.is_floating_point():
            return (value != self._eager).double()
        x, eager, exact = value.double(), self._eager.double(), self._exact.double()
        size = (exact if self._before is None else exact - self._before.double()).abs()
        limits = torch.finfo(self._eager.dtype)
        typical = size[size < _MASK].mean().nan_to_num(0.0) + limits.tiny
        excess = ((x - exact).abs() - 2 * limits.eps * exact.abs()).clamp_min(0)
        errors = (excess / (size + typical)).nan_to_num(math.inf, math.inf)
        is_same = x.isclose(eager, 0, 0, equal_nan=True) | x.isclose(exact, 0, 0, equal_nan=True)
        is_moot = eager.isfinite() != exact.isfinite()
        return errors.masked_fill(is_moot | (is_same & ~errors.isfinite()), 0)

    def __str__(self) -> str:
        found, eager, exact = self._found, self._eager, self._exact
        if not self._is_alike:
            return f"is {found.dtype} {[*found.shape]}, but in eager {eager.dtype} {[*eager.shape]}"
        worst = [*map(int, torch.unravel_index(self._errors(found).argmax(), found.shape))]
        weft, plain, wide = (f"{x[tuple(worst)].item():.8g}" for x in (found, eager, exact))
        where = f" at {worst}" if worst else ""
        return f"is {weft}{where}, where eager has {plain} and float64 has {wide}"


def beyond_rounding(
    suspects: dict[Key, Comparison], run: Callable[[Jitter], Iterable[tuple[Key, Tensor]]]
) -> dict[Key, Comparison]:
    """Those that still differ once eager has been `run` with other roundings."""
    for trial in range(_TRIALS):
        if not (suspects := _differing(suspects)):
            break
        with contextlib.suppress(RuntimeError):  # An operator may refuse a value that was moved.
            for key, value in run(Jitter(trial)):
                if key in suspects:
                    suspects[key].allow_for(value)
    return _differing(suspects)


def _differing(comparisons: dict[Key, Comparison]) -> dict[Key, Comparison]:
    return {key: comparison for key, comparison in comparisons.items() if comparison.differs}
