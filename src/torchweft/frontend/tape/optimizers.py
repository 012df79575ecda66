"""A stock optimizer's step as one entry, so that its Python need not run."""

from __future__ import annotations

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, compress, islice, repeat
from operator import attrgetter, is_, is_not
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, optim
from torch.optim import Optimizer

from torchweft.compat import private
from torchweft.core.errors import Untraceable
from torchweft.core.symbolic import first_spelling
from torchweft.frontend.tracing.templates import FEWEST_CALLS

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


_Group = tuple[tuple[tuple[str, Any], ...], tuple[tuple[str, ...], ...]]
"""Its settings, with a mark in the place of each float and tensor; and the names in the state of
each parameter that has a gradient."""


class Update(NamedTuple):
    """It takes the floats among the settings, and the tensors in the order of `_roles`."""

    kind: type[Optimizer]
    groups: tuple[_Group, ...]

    def __call__(self, numbers: list[Any], tensors: list[Tensor], copied: Any = None) -> None:
        """Steps a stand-in for the optimizer, since the user's may have changed by now.

        A trace gives `Templates.call` as `copied`, so that weights of one shape are traced once.
        """
        floats, remaining = iter(numbers), iter(tensors)
        for group, (marks, names) in enumerate(self.groups):
            own = [*islice(floats, sum(_count(_NUMBER, mark) for _, mark in marks))]
            shared = [*islice(remaining, sum(_count(_TENSOR, mark) for _, mark in marks))]
            gradients, weights = ([*islice(remaining, len(names))] for _ in range(2))
            states = [[*islice(remaining, len(each))] for each in names]
            if copied is None:
                self._update(marks, names, own, [*shared, *gradients, *weights, *chain(*states)])
                continue
            key = self.kind, marks, group, *map(first_spelling, own)
            shapes = Counter(weight.shape for weight in weights)
            for each, gradient, weight, state in zip(
                names, gradients, weights, states, strict=True
            ):
                update = functools.partial(self._update, marks, [each], own)
                operands = [*shared, gradient, weight, *state]
                if (
                    shapes[weight.shape] < FEWEST_CALLS
                    or copied((key, each), update, operands) is None
                ):
                    update(operands)

    def _update(self, marks: Any, names: Any, numbers: list[Any], tensors: list[Tensor]) -> Any:
        """Some of one group's weights. It has no results."""
        floats, remaining = iter(numbers), iter(tensors)
        settings = {name: _setting(mark, floats, remaining) for name, mark in marks}
        gradients = [*islice(remaining, len(names))]
        written = wide = [*remaining]
        if any(isinstance(tensor, private.FakeTensor) for tensor in tensors):
            # The plain implementation fuses. A fused one computes in float32.
            if settings.get("fused"):
                gradients, wide = [*map(_widened, gradients)], [*map(_widened, written)]
            if not (settings.get("nesterov") and settings.get("foreach")):  # Adds to `grad`.
                settings |= {name: False for name in _FASTER_IN_EAGER if name in settings}
        with torch.no_grad():
            self._step(settings, names, gradients, wide)
            for tensor, value in zip(written, wide, strict=True):
                if tensor is not value:
                    tensor.copy_(value)
        return ()

    def _step(
        self, settings: dict[str, Any], names: Any, gradients: list[Tensor], written: list[Tensor]
    ) -> None:
        state, remaining = {}, iter(written[len(names) :])
        for parameter, gradient, own in zip(written, gradients, names, strict=False):
            state[alias := parameter.detach()] = dict(zip(own, remaining, strict=False))
            alias.grad = gradient
        before = [[*map(id, entries.values())] for entries in state.values()]
        double = object.__new__(self.kind)
        groups = [settings | {"params": [*state]}]
        vars(double).update(defaults=settings, state=defaultdict(dict, state), param_groups=groups)
        private.unhooked_step(self.kind)(double)
        if before != [[*map(id, entries.values())] for entries in state.values()]:
            raise Untraceable("the optimizer replaces a tensor of its state")

    def _roles(self) -> Iterator[str]:
        """What each tensor is: a setting, a gradient, a parameter, or the state of that name."""
        for marks, state_names in self.groups:
            yield from [_TENSOR] * sum(_count(_TENSOR, mark) for _, mark in marks)
            yield from [_GRADIENT] * len(state_names) + [_PARAMETER] * len(state_names)
            yield from chain.from_iterable(state_names)

    def written(self, tensors: Sequence[T]) -> list[T]:
        pairs = zip(tensors, self._roles(), strict=True)
        return [tensor for tensor, role in pairs if role != _TENSOR]

    def state(self, tensors: Sequence[T]) -> list[tuple[T, str]]:
        pairs = zip(tensors, self._roles(), strict=True)
        return [pair for pair in pairs if pair[1] not in (_TENSOR, _PARAMETER, _GRADIENT)]


def _widened(tensor: Tensor) -> Tensor:
    return tensor.detach().float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor


def _setting(mark: Any, numbers: Iterator[Any], tensors: Iterator[Tensor]) -> Any:
    if type(mark) is tuple:
        return tuple(_setting(part, numbers, tensors) for part in mark)
    return next(numbers) if mark is _NUMBER else next(tensors) if mark is _TENSOR else mark


def _count(kind: str, mark: Any) -> int:
    return sum(_count(kind, part) for part in mark) if type(mark) is tuple else mark is kind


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


class Describer:
    """Reads one optimizer before each step. It marks a group's settings only when they change."""

    def __init__(self) -> None:
        self._marked: dict[int, tuple[Any, ...]] = {}
        self.parameters: list[Tensor] = []

    def __call__(self, optimizer: Optimizer) -> tuple[Update, list[float], list[Any]]:
        """The next step, with its arguments."""
        groups, numbers, tensors, self.parameters = [], list[float](), list[Any](), []
        for n, group in enumerate(optimizer.param_groups):
            values = [*map(group.get, optimizer.defaults)]
            if n not in self._marked or not all(map(is_, values, self._marked[n][0])):
                self._marked[n] = _marked(optimizer.defaults, values)
            _, marks, own_numbers, own_tensors = self._marked[n]
            parameters = group["params"]
            gradients = [*map(_gradient_of, parameters)]
            if not all(is_there := [*map(is_not, gradients, repeat(None))]):
                parameters, gradients = ([*compress(x, is_there)] for x in (parameters, gradients))
            states = [*map(optimizer.state.get, parameters, repeat({}))]
            numbers += own_numbers
            tensors += chain(own_tensors, gradients, parameters, *map(dict.values, states))
            self.parameters += parameters
            groups.append((marks, tuple(map(tuple, states))))
        return Update(type(optimizer), tuple(groups)), numbers, tensors


_gradient_of = attrgetter("grad")


def _marked(names: Iterable[str], values: list[Any]) -> tuple[Any, ...]:
    numbers, tensors = list[float](), list[Tensor]()
    marks = [
        (name, _mark(name, x, numbers, tensors)) for name, x in zip(names, values, strict=True)
    ]
    known = [object() if type(x) is list else x for x in values]  # A list may change in place.
    return known, tuple(marks), numbers, tensors
