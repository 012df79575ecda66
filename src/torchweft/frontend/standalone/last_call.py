"""What a step's last call was like, kept without its data, so that the step can be saved for it."""

from __future__ import annotations

import contextlib
import weakref
from collections import UserDict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from torchweft.compat import private
from torchweft.core.errors import Unsavable
from torchweft.frontend.origins import is_users_own
from torchweft.frontend.snapshot import trees
from torchweft.frontend.snapshot.state import ATOMS, Slot, State, is_same
from torchweft.frontend.standalone.numbers import is_number

_FORGOTTEN = object()
_MOST_ITEMS, _MOST_LEVELS, _MOST_SLOTS = 256, 6, 20_000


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


class _Nearby(State):
    """What a step seems to reach, from the names in the user's own code. Nothing has to run."""

    def _open(self, value: Any, path: str) -> None:
        is_bulk = isinstance(value, Tensor | Iterator) or type(value).__module__.startswith("numpy")
        is_long = isinstance(value, tuple | list | set | dict | deque) and len(value) > _MOST_ITEMS
        if not (is_bulk or is_long or len(self.slots) > _MOST_SLOTS):
            super()._open(value, path)
            if isinstance(value, FunctionType) and is_users_own(value.__code__.co_filename):
                self.learn_from(value.__code__, value.__globals__)


class Numbers:
    """Those that a step could reach at one time. It keeps nothing else alive."""

    def __init__(self, roots: Iterable[Any]) -> None:
        state = _Nearby()
        with contextlib.suppress(Exception):  # The step must run, whatever its objects are like.
            for root in roots:
                state.reach(root, "")
        self._values = {(id(x.holder), x.key): x.value for x in state.slots if is_number(x.value)}

    def differ(self, slot: Slot) -> bool:
        return not is_same(self._values.get((id(slot.holder), slot.key), slot.value), slot.value)


class LastCall:
    first_numbers: Numbers

    def __init__(self, step: Callable[..., Any], roots: Sequence[nn.Module]) -> None:
        self._roots = step, *roots
        self.structure: trees.TreeDef = None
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
        if self.structure is None:
            self.first_numbers = Numbers(self._roots)
        if not (_is_small(args) and _is_small(kwargs.values())):
            args, kwargs = (_FORGOTTEN,), {}
        structure, leaves = trees.flatten((args, kwargs))
        self.structure, self.varying = structure, self.varying_with(structure, leaves)
        with private.disable_functions():
            self._leaves = own = [*map(_without_data, leaves)]
            is_flat = not kwargs and {*map(type, args)} == {Tensor}
            is_usual = is_flat and all(type(x) is tuple and x[-1] is None for x in own)
            self._guard = is_usual and private.TensorGuards(
                *args,
                dynamic_dims_sizes=[[*x[0]] for x in own],  # type: ignore[misc]
                dynamic_dims_strides=[[*x[1]] for x in own],  # type: ignore[misc]
            )

    def varying_with(self, structure: trees.TreeDef, leaves: Sequence[Any]) -> set[int]:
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
    def unchanged(self) -> Iterator[None]:
        """The calls inside are forgotten."""
        before = dict(vars(self))
        try:
            yield
        finally:
            vars(self).update(before)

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
