"""Linear and cubic interpolation as the ATen operators that eager calls.

The Python dispatcher would trace other formulas, such as `a + (b - a) * t`, which is NaN between
two infinities.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from torchweft.core import private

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
    for spelling in (op, op.vec, op.default, getattr(torch._C._nn, op.__name__))
}


def as_in_eager(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Tensor | None:
    """None for any other function, and for a call that PyTorch is to refuse."""
    if func is torch.nn.functional.interpolate:
        return _interpolate(*args, **kwargs)
    if func not in _BY_SPELLING or kwargs:
        return None
    if len(args) == 4 and (args[1] is None or isinstance(args[3], list | tuple | None)):
        return _resize(_BY_SPELLING[func], *args)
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
    op = _BY_MODE_AND_RANK.get((mode, input.dim()))
    if op is None or antialias or (recompute_scale_factor and size is not None):
        return None
    if not input.is_cpu and torch.are_deterministic_algorithms_enabled():
        return None  # Eager too uses the other formulas then.
    size, scales = (
        x if isinstance(x, list | tuple | None) else [x] * (input.dim() - 2)
        for x in (size, scale_factor)
    )
    return _resize(op, input, size, bool(align_corners), scales, bool(recompute_scale_factor))


def _resize(
    op: Any, x: Tensor, size: Any, align_corners: bool, scales: Any, forgets_scales: bool = False
) -> Tensor | None:
    given = scales if size is None else size
    if (size is None) == (scales is None) or len(given) != x.dim() - 2:
        return None
    if size is None:
        size = [torch.sym_int(n * scale) for n, scale in zip(x.shape[2:], scales, strict=True)]
    kept = [] if scales is None or forgets_scales else [*map(float, scales)]
    with private.no_python_dispatcher():
        return op.default(x, size, align_corners, *kept)
