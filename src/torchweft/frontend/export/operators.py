"""The operators of a joint graph that are traced as something other than themselves."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from torchweft.compat import private
from torchweft.compat.export import ON_COPIES, with_effects
from torchweft.core.graph import strided_scatter
from torchweft.core.symbolic import frozen
from torchweft.frontend.export.joint import LINE
from torchweft.frontend.tracing.recorder import Recorder

aten = torch.ops.aten


def _effect(token: None, op: Any, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
    """The recorder makes a chain of tokens of its own."""
    result = op(*args, **kwargs)
    return (token, *result) if isinstance(result, tuple) else (token, result)


def _assertion(holds: Any, message: str) -> None:
    """It is checked on each call, and the rest of the trace may rely on it."""
    aten._assert_scalar.default(holds, message)
    private.assume(holds, lambda: message)


def _strided_view(base: Tensor, shape: Any, strides: Any, offset: Any) -> Tensor:
    """The offset counts from `base`, which a caller may have cut out of a larger storage."""
    if frozen(offset) != 0 and frozen(base.numel()) != 0:
        last = sum((size - 1) * step for size, step in zip(base.shape, base.stride(), strict=True))
        base = base.as_strided([last + 1], [1])[offset:]
    return base.as_strided(shape, strides)


def _strided_scatter(base: Tensor, value: Tensor, shape: Any, strides: Any, offset: Any) -> Tensor:
    return strided_scatter(base, value, strides, offset)


def _bernoulli(like: Tensor, p: float, *, generator: Any = None) -> Tensor:
    return torch.empty_like(like).bernoulli_(p, generator=generator)


def _dropout(x: Tensor, p: float, train: bool | None) -> Any:
    if train is False or not 0 < p < 1:
        return aten.native_dropout.default(x, p, train)
    keep = _bernoulli(x, 1 - p).bool()
    return aten.native_dropout_backward(x, keep, 1 / (1 - p)), keep


_ANYWHERE: dict[Any, Any] = {
    **ON_COPIES,
    with_effects: _effect,
    aten._assert_scalar.default: _assertion,
    aten.lift_fresh_copy.default: torch.clone,
}
# Eager draws in the order of memory, and the functional operators in that of the indices.
_AS_EAGER_DRAWS = {aten.bernoulli.p: _bernoulli, aten.native_dropout.default: _dropout}


def meaning_of(node: Node, args: Sequence[Any], recorder: Recorder) -> Any:
    op, is_exported = node.target, LINE in node.meta
    if op in _AS_EAGER_DRAWS and recorder.options.eager_random and args[0].is_cpu:
        return _AS_EAGER_DRAWS[op]
    if is_exported and op is aten.as_strided.default and recorder.storages.of(args[0]).source:
        return _strided_view
    if is_exported and op is aten.as_strided_scatter.default and len(args) == 5:
        return _strided_scatter
    return _ANYWHERE.get(op, op)
