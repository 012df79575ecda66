"""Interpolation as the ATen operators that eager calls.

The Python dispatcher would trace other formulas, such as `a + (b - a) * t`, which is NaN between
two infinities.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from torchweft.compat import private

aten = torch.ops.aten
_BY_MODE_AND_RANK = {
    ("linear", 3): aten.upsample_linear1d,
    ("bilinear", 4): aten.upsample_bilinear2d,
    ("bicubic", 4): aten.upsample_bicubic2d,
    ("trilinear", 5): aten.upsample_trilinear3d,
}
_BY_SPELLING = {
    spelling: op
    for op in _BY_MODE_AND_RANK.values()
    for spelling in (op, op.vec, op.default, getattr(private.nn_functions, op.__name__))
}
_NEAREST = {3: aten.upsample_nearest1d, 4: aten.upsample_nearest2d, 5: aten.upsample_nearest3d}
_NEAREST_OVERLOADS = {op.default for op in _NEAREST.values()}


def is_left_whole(op: Any, args: Sequence[Any]) -> bool:
    """Some of eager's nearest kernels ignore a scale that gives the same size, or twice it."""
    return op in _NEAREST_OVERLOADS and any(map(_may_be_ignored, args[2:]))


def _may_be_ignored(scale: Any) -> bool:
    return scale is not None and 1 < scale < 3 and scale != 2


def as_in_eager(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Tensor | None:
    """None for any other function, and for a call that PyTorch is to refuse."""
    if func is torch.nn.functional.interpolate:
        return _interpolate(*args, **kwargs)
    op = _BY_SPELLING.get(func)
    if kwargs or not (op or is_left_whole(func, args)):
        return None
    if op and len(args) == 4 and (args[1] is None or isinstance(args[3], list | tuple | None)):
        return _resize(op, args[0], args[1], args[3], args[2])
    with private.no_python_dispatcher():
        return func(*args)


def _interpolate(
    input: Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor | None:
    is_nearest = mode == "nearest" and align_corners is None
    op = _NEAREST.get(input.dim()) if is_nearest else _BY_MODE_AND_RANK.get((mode, input.dim()))
    if op is None or antialias or (recompute_scale_factor and size is not None):
        return None
    if not input.is_cpu and torch.are_deterministic_algorithms_enabled():
        return None  # Eager too uses the other formulas then.
    size, scales = (
        x if isinstance(x, list | tuple | None) else [x] * (input.dim() - 2)
        for x in (size, scale_factor)
    )
    if not is_nearest:
        forgets = bool(recompute_scale_factor)
        return _resize(op, input, size, scales, bool(align_corners), forgets_scales=forgets)
    is_whole = not recompute_scale_factor and any(map(_may_be_ignored, scales or ()))
    return _resize(op, input, size, scales) if is_whole else None


def _resize(
    op: Any, x: Tensor, size: Any, scales: Any, *settings: bool, forgets_scales: bool = False
) -> Tensor | None:
    given = scales if size is None else size
    if (size is None) == (scales is None) or len(given) != x.dim() - 2:
        return None
    if size is None:
        size = [torch.sym_int(n * scale) for n, scale in zip(x.shape[2:], scales, strict=True)]
    kept = [] if scales is None or forgets_scales else [*map(float, scales)]
    with private.no_python_dispatcher():
        return op.default(x, size, *settings, *kept)
