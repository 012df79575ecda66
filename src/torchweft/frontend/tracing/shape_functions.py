"""What to do where PyTorch cannot run an operator on fake tensors."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from torchweft.compat import private
from torchweft.core.errors import Untraceable, WeftError

aten = torch.ops.aten
_GROUPED_TYPES = (torch.float32, torch.float16, torch.bfloat16)
_RESAMPLERS = """
    upsample_linear1d upsample_bilinear2d upsample_trilinear3d upsample_bicubic2d
    _upsample_bilinear2d_aa _upsample_bicubic2d_aa upsample_nearest1d upsample_nearest2d
    upsample_nearest3d
"""


def _like(tensor: Tensor, shape: Sequence[Any]) -> Tensor:
    layout = private.suggest_memory_format(tensor)
    with private.enable_python_dispatcher():
        return torch.empty(shape, dtype=tensor.dtype, device=tensor.device, memory_format=layout)


def _resampled(x: Tensor, size: Sequence[Any], *rest: Any, **named: Any) -> Tensor:
    return _like(x, [*x.shape[:2], *size])


def _resampled_back(grad: Tensor, size: Any, shape: Any, *rest: Any, **named: Any) -> Tensor:
    return _like(grad, shape)


def _like_input(grad: Tensor, x: Tensor, *rest: Any, **named: Any) -> Tensor:
    return _like(x, x.shape)


def _grouped_product(a: Tensor, b: Tensor, ends: Any = None, *rest: Any, **named: Any) -> Tensor:
    """PyTorch's own takes only bfloat16. Eager starts each row at a multiple of 16 bytes."""
    groups = [x.shape[0] for x in (a, b) if x.dim() == 3]
    is_plain = a.is_cpu and a.dtype is b.dtype and all(x is None for x in (*rest, *named.values()))
    has_ends = ends is not None and ends.dtype is torch.int32 and ends.dim() == 1
    if not (
        is_plain and has_ends and groups in ([], [ends.shape[0]]) and a.dtype in _GROUPED_TYPES
    ):
        return aten._grouped_mm.default(a, b, ends, *rest, **named)
    shape, unit = [*ends.shape[: not groups], a.shape[-2], b.shape[-1]], 16 // a.itemsize
    row = (shape[-1] + unit - 1) // unit * unit
    return a.new_empty_strided(shape, [shape[-2] * row, row, 1][-len(shape) :])


def _weight_and_norms(v: Tensor, g: Tensor, dim: int = 0) -> tuple[Tensor, Tensor]:
    return v.new_empty(v.shape), torch.empty_like(
        g, dtype=torch.promote_types(g.dtype, torch.float)
    )


# PyTorch's own are missing or wrong, fail on symbolic sizes, or trace the whole computation.
_OURS: dict[Any, Callable[..., Any]] = {
    getattr(aten, name + suffix).default: function
    for name in _RESAMPLERS.split()
    for suffix, function in (("", _resampled), ("_backward", _resampled_back))
} | dict.fromkeys(
    (
        aten.fractional_max_pool3d_backward.default,
        aten.multi_margin_loss_backward.default,
        aten.multilabel_margin_loss_backward.default,
        aten.softshrink_backward.default,
    ),
    _like_input,
)
_OURS[aten._grouped_mm.default] = _grouped_product
_OURS[aten._weight_norm_interface.default] = _weight_and_norms
_OURS[aten._functional_assert_async.msg] = lambda holds, message, x: torch.empty_like(x)


def of(op: Any) -> Callable[..., Any]:
    """A function that gives the fake result of `op`."""
    return _OURS.get(op, op)


@contextlib.contextmanager
def failures_as_untraceable() -> Iterator[None]:
    """For a backward. Dynamo has tried each operator of the forward, but none of these.

    If the fault is the program's, PyTorch raises it when that backward really runs.
    """
    try:
        yield
    except WeftError:
        raise
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        raise Untraceable(f"PyTorch cannot trace its backward: {cause}") from error
