"""Decompositions of random operators, each in terms of `rand`."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from torchweft.lowering.builder import Rules, checked

aten = torch.ops.aten
RULES = Rules()
# The gap between two numbers that `rand` can give.
_STEP = 2.0**-24


def _unit(like: Tensor) -> Tensor:
    return torch.rand(like.shape, dtype=torch.float32, device=like.device)


def _fine_unit(like: Tensor) -> Tensor:
    """With 48 random bits, so that a choice among millions is still even."""
    return _unit(like).double() + _unit(like).double() * _STEP


def _is_plain(x: Tensor, generator: Any, *numbers: Any) -> bool:
    """Whether float32 numbers will do, and the call is one that eager would not refuse."""
    is_known = all(isinstance(number, int | float) for number in numbers)
    return is_known and generator is None and x.dtype is torch.float32


@RULES(aten.native_dropout)
def _dropout(x: Tensor, p: float, train: bool | None) -> Any:
    if train is False:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    if not 0 <= p <= 1:
        return NotImplemented
    keep = _unit(x) >= p
    return aten.native_dropout_backward(x, keep, 0.0 if p == 1 else 1 / (1 - p)), keep


@RULES(aten.bernoulli.p)
def _bernoulli(x: Tensor, p: float = 0.5, *, generator: Any = None) -> Any:
    return (_unit(x) < p).to(x.dtype) if generator is None and 0 <= p <= 1 else NotImplemented


@RULES(aten.rand_like.default)
def _rand_like(x: Tensor, *, dtype: Any = None, device: Any = None, **_: Any) -> Any:
    return torch.rand(x.shape, dtype=dtype or x.dtype, device=device or x.device)


@RULES(aten.randn_like.default)
def _randn_like(x: Tensor, *, dtype: Any = None, device: Any = None, **_: Any) -> Any:
    return torch.randn(x.shape, dtype=dtype or x.dtype, device=device or x.device)


@RULES(aten.randn.default)
def _randn(shape: Any, *, dtype: Any = None, device: Any = None, **_: Any) -> Any:
    if (dtype or torch.get_default_dtype()) is not torch.float32:
        return NotImplemented
    radius, turn = (torch.rand(shape, dtype=torch.float32, device=device) for _ in range(2))
    return (-2 * (1 - radius).log()).sqrt() * (2 * math.pi * turn).cos()


@RULES(aten.normal_functional)
def _normal(x: Tensor, mean: float = 0, std: float = 1, *, generator: Any = None) -> Any:
    if not _is_plain(x, generator, mean, std) or std < 0:
        return NotImplemented
    return _randn_like(x) * std + mean


@RULES(aten.uniform.default)
def _uniform(x: Tensor, low: float = 0, high: float = 1, *, generator: Any = None) -> Any:
    if not _is_plain(x, generator, low, high) or not -1e38 < low <= high < 1e38:
        return NotImplemented
    value = _unit(x) * (high - low) + low
    return value.where(value < high, low)  # Rounding may reach the end, which is excluded.


@RULES(aten.exponential.default)
def _exponential(x: Tensor, rate: float = 1, *, generator: Any = None) -> Any:
    if not _is_plain(x, generator, rate) or not rate > 0:
        return NotImplemented
    return (1 - _unit(x)).log().neg().clamp_min(_STEP / 2) / rate  # Callers take its logarithm.


@RULES(aten.randint.low)
def _randint(
    low: Any, high: Any, shape: Any, *, dtype: Any = None, device: Any = None, **_: Any
) -> Any:
    is_known = all(isinstance(n, int) or n.node.has_hint() for n in (low, high))
    if dtype not in (None, torch.int64) or not is_known or not 0 < high - low <= 2**32:
        return NotImplemented
    return (_fine_unit(torch.empty(shape, device=device)) * (high - low)).long() + low


RULES(aten.randint.default)(lambda *args, **named: _randint(0, *args, **named))


@RULES(aten.multinomial.default)
def _multinomial(p: Tensor, count: Any, replaces: bool = False, *, generator: Any = None) -> Any:
    classes = p.shape[-1] if p.dim() in (1, 2) else None
    if not _is_plain(p, generator, count, classes) or not count > 0 or not classes:
        return NotImplemented
    if count == 1 or replaces:
        chosen = _by_bisection(p.double().cumsum(-1), count)
    elif count <= classes:
        chosen = (p / _exponential(p)).topk(count).indices
    else:
        return NotImplemented
    message = "probability tensor contains either `inf`, `nan` or element < 0"
    chosen = checked(chosen, (p >= 0) & (p < math.inf), message)
    message = "invalid multinomial distribution (sum of probabilities <= 0)"
    return checked(chosen, p.amax(-1) != 0, message)


def _by_bisection(totals: Tensor, count: int) -> Tensor:
    """For each of `count` draws, the first class whose running total passes it."""
    whole, last = totals[..., -1:].expand(*totals.shape[:-1], count), totals.shape[-1] - 1
    drawn, chosen = _fine_unit(whole) * whole, torch.zeros_like(whole, dtype=torch.int64)
    for bit in reversed(range(last.bit_length())):
        later = (chosen + 2**bit).clamp_max(last)
        chosen = later.where(totals.gather(-1, later - 1) <= drawn, chosen)
    return chosen
