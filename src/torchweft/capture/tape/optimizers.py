"""A stock optimizer's step as one entry, so that its Python need not run."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, optim
from torch.optim import Optimizer

from torchweft.core import private
from torchweft.core.errors import Untraceable

# Each of these steps reads and writes only its groups, its state and the gradients.
_STOCK = frozenset(
    getattr(optim, name)
    for name in "SGD Adam AdamW Adamax Adagrad Adadelta ASGD NAdam RAdam RMSprop Rprop Muon".split()
)
_FASTER_IN_EAGER = ("foreach", "fused")
_CONSTANTS = frozenset((bool, int, str, type(None)))
_NUMBER, _TENSOR, _PARAMETER, _GRADIENT = "a number", "a tensor", "a parameter", "a gradient"
T = TypeVar("T")


def is_stock(optimizer: Optimizer) -> bool:
    kind = type(optimizer)
    is_own = kind in _STOCK and private.unhooked_step(kind).__module__.startswith("torch.optim.")
    return is_own and not optimizer.defaults.get("differentiable")


class _Group(NamedTuple):
    settings: tuple[tuple[str, Any], ...]
    """With a mark in the place of each float and tensor."""
    state_names: tuple[tuple[str, ...], ...]
    """For each parameter that has a gradient."""


class Update(NamedTuple):
    """It takes the floats among the settings, and the tensors in the order of `describe`."""

    kind: type[Optimizer]
    groups: tuple[_Group, ...]

    def __call__(self, numbers: list[Any], tensors: list[Tensor]) -> None:
        """Steps a stand-in for the optimizer, since the user's may have changed by now."""
        is_traced = any(isinstance(tensor, private.FakeTensor) for tensor in tensors)
        floats, remaining = iter(numbers), iter(tensors)
        for group in self.groups:
            settings = {name: _setting(x, floats, remaining) for name, x in group.settings}
            own = [[next(remaining) for _ in range(2 + len(x))] for x in group.state_names]
            wide = own
            if is_traced:  # The plain implementation fuses. A fused one computes in float32.
                wide = [[*map(_widened, x)] for x in own] if settings.get("fused") else own
                settings |= {name: False for name in _FASTER_IN_EAGER if name in settings}
            with torch.no_grad():
                self._step(settings, group, wide)
                for narrow, widened in zip(own, wide, strict=True):
                    for n, (tensor, value) in enumerate(zip(narrow, widened, strict=True)):
                        if tensor is not value and n != 1:
                            tensor.copy_(value)

    def _step(self, settings: dict[str, Any], group: _Group, tensors: list[list[Tensor]]) -> None:
        state = {}
        for (parameter, gradient, *own), names in zip(tensors, group.state_names, strict=True):
            state[alias := parameter.detach()] = dict(zip(names, own, strict=True))
            alias.grad = gradient
        before = [[*map(id, entries.values())] for entries in state.values()]
        double = object.__new__(self.kind)
        vars(double).update(
            defaults=settings, state=state, param_groups=[settings | {"params": [*state]}]
        )
        private.unhooked_step(self.kind)(double)
        if before != [[*map(id, entries.values())] for entries in state.values()]:
            raise Untraceable("the optimizer replaces a tensor of its state")

    def roles(self) -> Iterator[str]:
        """What each tensor is: a setting, a parameter, a gradient, or the state of that name."""
        for group in self.groups:
            yield from (_TENSOR for _, mark in group.settings for _ in range(_tensor_count(mark)))
            for names in group.state_names:
                yield from (_PARAMETER, _GRADIENT, *names)

    def written(self, tensors: Sequence[T]) -> list[T]:
        pairs = zip(tensors, self.roles(), strict=True)
        return [tensor for tensor, role in pairs if role not in (_TENSOR, _GRADIENT)]

    def state(self, tensors: Sequence[T]) -> list[tuple[T, str]]:
        pairs = zip(tensors, self.roles(), strict=True)
        return [pair for pair in pairs if pair[1] not in (_TENSOR, _PARAMETER, _GRADIENT)]


def _widened(tensor: Tensor) -> Tensor:
    return tensor.detach().float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor


def _setting(mark: Any, numbers: Iterator[Any], tensors: Iterator[Tensor]) -> Any:
    if type(mark) is tuple:
        return tuple(_setting(part, numbers, tensors) for part in mark)
    return next(numbers) if mark is _NUMBER else next(tensors) if mark is _TENSOR else mark


def _tensor_count(mark: Any) -> int:
    return sum(map(_tensor_count, mark)) if type(mark) is tuple else mark is _TENSOR


def _mark(name: str, value: Any, numbers: list[float], tensors: list[Tensor]) -> Any:
    kind = type(value)
    if name == "momentum" and kind is float and value == 0:
        return 0  # Any other needs state.
    if (isinstance(value, float) and math.isfinite(value)) or (kind is int and name.endswith("lr")):
        numbers.append(float(value))
        return _NUMBER
    if kind in _CONSTANTS or kind is float:
        return value
    if isinstance(value, Tensor):
        tensors.append(value)
        return _TENSOR
    if kind is tuple or kind is list:
        return tuple([_mark(name, part, numbers, tensors) for part in value])
    numbers.append(float(value))  # Such as one of NumPy's.
    return _NUMBER


def describe(optimizer: Optimizer) -> tuple[Update, list[float], list[Any]]:
    """The next step, with its arguments."""
    groups, numbers, tensors = [], list[float](), list[Any]()
    for group in optimizer.param_groups:
        settings = [
            (name, x if type(x) is bool or x is None else _mark(name, x, numbers, tensors))
            for name, x in group.items()
            if name in optimizer.defaults
        ]
        names = []
        for parameter in group["params"]:
            if (gradient := parameter.grad) is not None:
                state = optimizer.state.get(parameter) or {}
                tensors += (parameter, gradient, *state.values())
                names.append(tuple(state))
        groups.append(_Group(tuple(settings), tuple(names)))
    return Update(type(optimizer), tuple(groups)), numbers, tensors
