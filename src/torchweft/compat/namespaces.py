"""Where PyTorch keeps its functions, and what other code has registered for its operators."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from types import (
    BuiltinFunctionType,
    MethodDescriptorType,
    WrapperDescriptorType,
)
from typing import Any

import torch
import torch.utils.checkpoint
from torch._functorch.autograd_function import autograd_function_apply
from torch._library.simple_registry import singleton

_NATIVE = (BuiltinFunctionType, MethodDescriptorType, WrapperDescriptorType)
_ABOVE_THE_RECORDER = ("Autograd", "Autocast", "Composite")
# Libraries wrap these, as Lightning does `compile`, and no function of tensors calls them.
_NEVER_TRACED = ("compile", "load", "save", "seed", "manual_seed")


def of_functions() -> dict[str, Mapping[str, Any]]:
    """The members of each place from which a model calls functions of tensors."""
    modules = (
        *(torch.nn.functional, torch.functional, torch.autograd, torch.return_types),
        *(torch._C._nn, torch._C._linalg, torch._C._special, torch._C._fft),  # type: ignore[attr-defined]
        *(torch.amp.autocast_mode, torch.Tensor, torch._C.TensorBase),
    )
    hidden = torch._C._VariableFunctions
    return {
        "torch._VF": {x: getattr(hidden, x) for x in dir(hidden) if not x.startswith("__")},
        "torch": {name: x for name, x in vars(torch).items() if name not in _NEVER_TRACED},
        **{module.__name__: vars(module) for module in modules},
        "others": {
            "autograd_function_apply": autograd_function_apply,
            "checkpoint": torch.utils.checkpoint.checkpoint,
            "data": torch._C._autograd._get_data_attr,  # type: ignore[attr-defined]
            "set_grad_enabled": torch._C._set_grad_enabled,
        },
    }


def is_native(function: Any) -> bool:
    """Whether it is written in C, or is a callable object of PyTorch's or of `typing`'s."""
    home = type(function).__module__.partition(".")[0]
    return isinstance(function, _NATIVE) or home in ("torch", "typing", "typing_extensions")


def has_replaced_formulas() -> bool:
    """Whether `torch.library` has given an ATen operator Python that would run in a trace."""
    registered = (x.rpartition("/")[2] for x in torch.library._impls if x.startswith("aten/"))
    return any(key.startswith(_ABOVE_THE_RECORDER) for key in registered)


def operators_with_effects(namespaces: Collection[str]) -> list[str]:
    declared = (name for name, entry in singleton._data.items() if entry.effect.effect)
    return sorted(name for name in declared if name.partition("::")[0] in namespaces)
