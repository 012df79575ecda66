"""Functions that are traced in Weft's own way.

PyTorch's Python dispatcher, which symbolic sizes need, runs most of them unlike eager. The others
would compile to slow code.
"""

from __future__ import annotations

from typing import Any, cast

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torchweft.compat import private
from torchweft.frontend import recurrent
from torchweft.frontend.tracing import losses, resampling
from torchweft.frontend.tracing.steps import Scan
from torchweft.targets.registry import Targets

_DROPOUTS = (
    torch.nn.functional.dropout,
    torch.dropout,
    torch.ops.aten.dropout,
    torch.ops.aten.dropout.default,
)
# Under the Python dispatcher, these would be other formulas, which differ at infinities and NaN.
_KEPT_WHOLE = (
    torch.nn.functional.softshrink,
    torch.nn.functional.multi_margin_loss,
    torch.nn.functional.multilabel_margin_loss,
)


class EagerComposites(TorchFunctionMode):
    def __init__(self, eager_random: bool, scan: Scan) -> None:
        super().__init__()
        self._eager_random, self._scan = eager_random, scan

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(func is dropout for dropout in _DROPOUTS) and not kwargs.get("inplace"):
            return self._dropout(*args, **kwargs)
        if func in (torch.tensor, torch.as_tensor) and isinstance(args[0], torch.SymFloat):
            dtype = kwargs.get("dtype") or torch.get_default_dtype()
            return torch.full((), cast(float, args[0]), **kwargs | {"dtype": dtype})
        if func in recurrent.CELLS and not kwargs:
            return recurrent.layers(recurrent.CELLS[func], self._scan, self._dropout, *args)
        if func in recurrent.FUSED_ON_A_GPU and not kwargs and _is_on_accelerator(args[0]):
            return recurrent.stepped(recurrent.FUSED_ON_A_GPU[func], *args)
        if (resized := resampling.as_in_eager(func, args, kwargs)) is not None:
            return resized
        if (loss := losses.by_rows(func, args, kwargs)) is not None:
            return loss
        if func in _KEPT_WHOLE:
            with private.no_python_dispatcher():
                return func(*args, **kwargs)
        return func(*args, **kwargs)

    def _dropout(
        self, input: Tensor, p: Any, train: bool = True, training: bool = True, inplace: Any = None
    ) -> Tensor:
        """The arguments have the names that any of the dropout functions gives them."""
        if not 0 <= p <= 1:
            raise ValueError(f"dropout probability has to be between 0 and 1, but got {p}")
        if not (train and training) or p == 0:
            return input
        if p == 1:
            return input * input.new_zeros(())
        if isinstance(p, torch.SymFloat) and not self._eager_random:
            return (
                input * (torch.rand(input.shape, device=input.device) >= p) / (1 - cast(float, p))
            )
        if self._eager_random and not input.is_cuda:  # There, eager has a fused kernel.
            return input * torch.empty_like(input).bernoulli_(1 - p).div_(1 - p)
        return torch.dropout(input, p, True)


def _is_on_accelerator(tensor: Tensor) -> bool:
    return Targets.local().machine(str(tensor.device)).is_accelerator
