"""Weft's own operators in PyTorch, written apart from the kernels that they are to check."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchweft.compat import private
from torchweft.core.graph import Attending
from torchweft.core.symbolic import SEED, Values, evaluator

_LOW, _WHOLE = 2**32 - 1, 2**64 - 1


def uniform(seed: int, stream: int, shape: Sequence[int], device: Any) -> Tensor:
    """The hash of `random.h`. Products wrap in int64, which leaves their low halves right."""
    key = (seed + stream) & _WHOLE
    key = (key ^ key >> 30) * 0xBF58476D1CE4E5B9 & _WHOLE
    key = (key ^ key >> 27) * 0x94D049BB133111EB & _WHOLE
    key ^= key >> 31
    key_low, key_high = key & _LOW, key >> 32
    with private.disable_dispatch_modes():
        counter = torch.arange(math.prod(shape), device=device).view(tuple(shape))
        low, high = counter & _LOW, counter >> 32
        x = (low ^ key_low) * 0x9E3779B1 & _LOW
        x = ((x ^ x >> 16) + high + key_high) * 0xED5AD4BB & _LOW
        x = ((x ^ x >> 15) + (high ^ key_low)) * 0xAC4C1B51 & _LOW
        x = (x ^ x >> 16) * 0x31848BAB & _LOW
        return (x >> 8).float() * 2.0**-24


def _spread(values: Values, bias: Tensor, scores: Tensor, how: Attending) -> Tensor:
    return bias.expand(*evaluator(how.heads)(values), *scores.shape[-2:]).reshape(scores.shape)


def _scores(values: Values, q: Tensor, k: Tensor, bias: Tensor | None, how: Attending) -> Tensor:
    scores = q @ k.mT * how.scale
    if bias is not None:
        bias = _spread(values, bias, scores, how)
        scores = torch.where(bias != 0, bias, scores) if how.bias_replaces else scores + bias
    if how.is_causal:
        scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -math.inf)
    return scores


def _dropped(values: Values, x: Tensor, how: Attending) -> Tensor:
    if not how.drop:
        return x
    keep = uniform(values[SEED.name], evaluator(how.stream)(values), x.shape, x.device) >= how.drop
    return x * keep / (1 - how.drop)


def attention(values: Values, q: Tensor, k: Tensor, v: Tensor, bias: Any, *rest: Any) -> Any:
    how, *needed = rest
    scores = _scores(values, q, k, bias, how)
    peak = scores.amax(-1, keepdim=True).clamp_min(torch.finfo(torch.float32).min)
    weights = (scores - peak).exp()
    total = weights.sum(-1, keepdim=True)
    reciprocal = (1 / total).masked_fill(total == 0, 0 if how.is_safe else math.nan)
    results = _dropped(values, weights * reciprocal, how) @ v, torch.cat([peak, reciprocal], -1)
    return tuple(x.where(needed[0], 0) for x in results) if needed else results


def attention_backward(values: Values, grad: Tensor, out: Tensor, *rest: Any) -> Any:
    statistics, q, k, v, bias, how = rest
    weights = (_scores(values, q, k, bias, how) - statistics[..., :1]).exp() * statistics[..., 1:]
    mean = (grad * out).sum(-1, keepdim=True)
    grad_scores = weights * (_dropped(values, grad @ v.mT, how) - mean) * how.scale
    if how.bias_replaces:
        grad_scores = grad_scores.masked_fill(_spread(values, bias, weights, how) != 0, 0)
    return grad_scores @ k, grad_scores.mT @ q, _dropped(values, weights, how).mT @ grad
