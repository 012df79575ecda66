"""What a step's last call was like, kept without its data, so that the step can be saved for it."""

from __future__ import annotations

import contextlib
import weakref
from collections import UserDict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torchweft.compat import private
from torchweft.core.errors import Unsavable
from torchweft.frontend.snapshot import trees
from torchweft.frontend.snapshot.state import ATOMS

_FORGOTTEN = object()
_MOST_ITEMS, _MOST_LEVELS = 256, 6


def _is_small(values: Iterable[Any], levels: int = _MOST_LEVELS) -> bool:
    """An argument may be a whole data set, or hold itself."""
    for value in values:
        if type(value) is Tensor or isinstance(value, ATOMS):
            continue
        if isinstance(value, tuple | list | dict | UserDict) and len(value) > _MOST_ITEMS:
            return False
        keys, children = trees.children_of(value) or ((), ())
        if not (levels and all(isinstance(key, ATOMS) for key in keys)):
            return False
        if not _is_small(children, levels - 1):
            return False
    return True


def _without_data(leaf: Any) -> Any:
    """No leaf is a tuple or a weak reference, so those can stand for tensors and objects."""
    if isinstance(leaf, Tensor):
        if leaf.layout is not torch.strided:
            return _FORGOTTEN
        try:  # The value of one element may decide a branch.
            value = (
                leaf.item() if leaf.numel() == 1 and type(leaf) is Tensor and leaf.is_cpu else None
            )
            return leaf.shape, leaf.stride(), leaf.dtype, leaf.device, leaf.requires_grad, value
        except RuntimeError:  # It is nested, for one.
            return _FORGOTTEN
    if isinstance(leaf, ATOMS):
        return leaf
    try:
        return weakref.ref(leaf)
    except TypeError:
        parts = getattr(leaf, "__dict__", {}).values()
        is_light = all(isinstance(x, ATOMS) for x in parts) and not hasattr(leaf, "__slots__")
        return leaf if is_light else _FORGOTTEN


def _made_up(leaf: Any) -> Any:
    if (type(leaf) is weakref.ref and (leaf := leaf()) is None) or leaf is _FORGOTTEN:
        raise Unsavable(
            "an argument of its last call was too large to remember, or is gone. "
            "Pass the arguments to `save`, after the folder"
        )
    if type(leaf) is not tuple:
        return leaf
    shape, strides, dtype, device, requires_grad, value = leaf
    if value is None:  # Zero is an index into anything, and a half is a probability.
        value = 0.5 if dtype.is_floating_point else dtype is torch.bool
    tensor = torch.empty_strided(shape, strides, dtype=dtype, device=device)
    return tensor.fill_(value).requires_grad_(requires_grad)


class LastCall:
    def __init__(self, roots: Sequence[nn.Module]) -> None:
        self.structure: trees.Structure = None
        self.varying: set[int] = set()
        """The places, among the leaves, of the numbers that have differed from call to call."""
        self._leaves: list[Any] = []
        self._guard: Any = None
        """Tells at once that a call has only tensors, like the last one's."""
        self._modules = [module for root in roots for module in root.modules()]

    def note(self, args: Any, kwargs: Any) -> None:
        self._training = [module.training for module in self._modules]
        self._has_grad = torch.is_grad_enabled()
        self._autocast = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu")
        is_as_long = not kwargs and len(args) == len(self._leaves)
        if self._guard and is_as_long and self._guard.check(*args):
            return
        if not (_is_small(args) and _is_small(kwargs.values())):
            args, kwargs = (_FORGOTTEN,), {}
        structure, leaves = trees.flatten_call(args, kwargs)
        self.structure, self.varying = structure, self.varying_with(structure, leaves)
        with private.disable_functions():
            self._leaves = own = [*map(_without_data, leaves)]
            is_usual = leaves is args and all(type(x) is tuple and x[-1] is None for x in own)
            self._guard = is_usual and private.TensorGuards(
                *args,
                dynamic_dims_sizes=[[*x[0]] for x in own],  # type: ignore[misc]
                dynamic_dims_strides=[[*x[1]] for x in own],  # type: ignore[misc]
            )

    def varying_with(self, structure: trees.Structure, leaves: Sequence[Any]) -> set[int]:
        """If the next call had these."""
        if structure != self.structure:
            return set()
        return {
            n
            for n, (old, new) in enumerate(zip(self._leaves, leaves, strict=False))
            if is_number(new) and (n in self.varying or (is_number(old) and old != new))
        }

    def leaves(self) -> list[Any]:
        return [*map(_made_up, self._leaves)]

    @contextlib.contextmanager
    def modes(self) -> Iterator[None]:
        """A step is often saved straight after an evaluation, which is not what it does."""
        now = {module: module.training for module in self._modules}
        try:
            for module, is_training in zip(self._modules, self._training, strict=True):
                module.training = is_training
            with (
                torch.inference_mode(False),
                torch.set_grad_enabled(self._has_grad),
                torch.autocast("cpu", self._autocast or None, bool(self._autocast), False),
            ):
                yield
        finally:
            for module, is_training in now.items():
                module.training = is_training


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)
