"""What a GPU has and Triton's interpreter lacks or rounds wrongly, which PyTorch then supplies."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl


def _interpreted(function: Callable[..., torch.Tensor], dtype: Any = None) -> Callable[..., Any]:
    from triton.runtime.interpreter import TensorHandle

    def call(*operands: Any) -> Any:
        widest = max(operands, key=lambda x: len(x.shape))
        element = dtype or widest.dtype
        data = function(*(torch.tensor(x.handle.data, device="cpu") for x in operands)).numpy()
        kind = tl.block_type(element, list(data.shape)) if widest.shape else element
        return tl.tensor(TensorHandle(data, element), kind)

    return call


class _InterpretedLibdevice:
    def __getattr__(self, name: str) -> Callable[..., Any]:
        return _interpreted(getattr(torch, "round" if name == "rint" else name))


if triton.knobs.runtime.interpret:
    libdevice: Any = _InterpretedLibdevice()
    to_bfloat16 = _interpreted(lambda x: x.bfloat16().view(torch.uint16), tl.bfloat16)
else:
    from triton.language.extra import libdevice  # type: ignore[no-redef]  # noqa: F401

    @triton.jit
    def to_bfloat16(x: tl.tensor) -> tl.tensor:
        return x.to(tl.bfloat16)
