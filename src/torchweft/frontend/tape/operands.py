"""The arguments of a call as a template, which compares by value and can be filled in again.

In a template an `int` is the slot of a tensor, and the classes `int` and `float` stand for numbers.
The numbers themselves are kept apart, since they may vary while the path stays the same.
"""

from __future__ import annotations

import enum
import itertools
import math
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter

from torchweft.compat import private
from torchweft.compat.attributes import handle_of, version_of
from torchweft.core.graph import is_plain
from torchweft.frontend.tape import functions
from torchweft.frontend.tape.pending import Pending, computed, has_freed_graph

Layout = tuple[Sequence[Any], Sequence[Any]]
"""A shape and its strides."""
_CONSTANTS = frozenset(
    (type(None), type(...), str, torch.dtype, torch.device, torch.layout, torch.memory_format)
)
_TRUTHS = ((bool, False), (bool, True))  # A bare one would equal a slot.


class Obstacle(Exception):
    """The call cannot be deferred. The message is the cause, with a way out if there is one."""


class History(enum.Enum):
    NONE, OPEN, FREED = range(3)


class Kind(NamedTuple):
    """All that a program assumes of an input. The layout of one that may vary is only a rank."""

    cls: type
    is_inference: bool
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool
    history: History
    layout: int | Layout


def _kind(tensor: Tensor, layout: int | Layout) -> tuple[Any, ...]:
    if tensor.is_conj() or tensor.is_neg():
        raise Obstacle("a lazily conjugated or negated tensor is left to PyTorch")
    history = _NO_HISTORY
    if not tensor.is_leaf:
        history = History.FREED if has_freed_graph(tensor) else History.OPEN
    is_inference, requires_grad = tensor.is_inference(), tensor.requires_grad
    return type(tensor), is_inference, tensor.dtype, tensor.device, requires_grad, history, layout


class StateKinds:
    """Describes the tensors of one module or optimizer, at once while they stay as they were."""

    def __init__(self) -> None:
        self._guard: Any = None
        self._kinds: list[tuple[Any, ...]] = []
        self.has_histories = False
        self.placed: tuple[Any, ...] = (None,) * 4
        """Where `Slots.of_state` last found them, and where it put the new ones."""

    def __call__(self, tensors: Sequence[Tensor]) -> list[tuple[Any, ...]]:
        if len(tensors) != len(self._kinds) or not (self._guard and self._guard.check(*tensors)):
            self._guard = None
            if not all(isinstance(x, Tensor) and is_plain(x) for x in tensors):
                raise Obstacle(_NOT_DENSE)
            self._kinds = [_kind(x, (x.shape, x.stride())) for x in tensors]
            self.has_histories = not all(x.is_leaf for x in tensors)
            # The guard cannot tell a leaf from a tensor with a history.
            is_sure = all(isinstance(x, Parameter) or not x.requires_grad for x in tensors)
            guards: Any = private.TensorGuards
            self._guard = is_sure and guards(
                *tensors,
                dynamic_dims_sizes=[[*x.shape] for x in tensors],
                dynamic_dims_strides=[[*x.stride()] for x in tensors],
            )
        return self._kinds


_NO_HISTORY = History.NONE
_NOT_DENSE = "a sparse, nested or quantized tensor is left to PyTorch"


def is_exposed(tensor: Tensor) -> bool:
    """Whether NumPy or other code outside PyTorch may read and write its memory."""
    storage = tensor.untyped_storage()
    return not (storage.resizable() or storage.is_shared())


def are_private(tensors: Iterable[Tensor]) -> bool:
    """True for most tensors of which `is_exposed` is false, and quicker."""
    try:
        return all(map(torch.UntypedStorage.resizable, map(_storage_of, tensors)))
    except RuntimeError:
        return False


def is_viewed(tensor: Tensor) -> bool:
    """Whether an array may be looking at it. A weight mapped from a file is only exposed."""
    if not is_plain(tensor):
        return False
    is_whole = tensor.untyped_storage().nbytes() == tensor.nbytes
    return is_whole and is_shared(tensor) and is_exposed(tensor)


def is_shared(tensor: Tensor) -> bool:
    """Whether another tensor has its storage. The storage's Python object counts as a user."""
    return private.storage_use_count(handle_of(tensor.untyped_storage())) > 2


_storage_of = Tensor.untyped_storage


class Slots:
    """The tensors of a tape, numbered as they appear, and what the current call has added."""

    def __init__(self) -> None:
        self.tensors: list[Any] = []
        """A result that PyTorch has computed is held weakly, so that it dies as in eager."""
        self.by_id: dict[int, int] = {}
        self.versions: list[tuple[Tensor, int]] = []
        self.numbers: list[Any] = []
        self.sizes: list[int] = []
        self.kinds: list[tuple[Any, ...]] = []
        self.steadied: tuple[Tensor, ...] = ()
        """The operands of which the tape has taken copies."""
        self.histories: list[Any] = []
        """The autograd nodes of the inputs."""
        self.call: Any = None
        """The function and the arguments that a template is being made of, if it may write."""

    def at(self, slot: int) -> Any:
        tensor = self.tensors[slot]
        return tensor() if type(tensor) is weakref.ref else tensor

    def leaves_at(self, slots: Sequence[int]) -> list[Tensor]:
        """One that has died is in no graph, so any tensor without a gradient can take its slot."""
        leaves = [*map(self.tensors.__getitem__, slots)]
        if {*map(type, leaves)}.isdisjoint((weakref.ref, type(None))):
            return leaves
        leaves = [*map(self.at, slots)]
        for n, slot in enumerate(slots):
            if leaves[n] is None:
                leaves[n] = torch.empty(0)
                self.hold_weakly(slot, leaves[n])
        return leaves

    def hold_weakly(self, slot: int, tensor: Tensor) -> None:
        key, by_id = id(tensor), self.by_id
        by_id[key], self.tensors[slot] = slot, weakref.ref(tensor, lambda _: by_id.pop(key, None))

    def is_result(self, tensor: Tensor) -> bool:
        slot = self.by_id.get(id(tensor))
        return slot is not None and (
            isinstance(tensor, Pending) or type(self.tensors[slot]) is weakref.ref
        )

    def begin_call(self, count: int) -> None:
        """Forgets what a call that did not become an entry has added after the first `count`."""
        self.numbers, self.sizes, self.kinds, self.steadied = [], [], [], ()
        while len(self.tensors) > count:
            tensor = self.tensors.pop()
            self.by_id.pop(id(tensor), None)
            if self.versions and self.versions[-1][0] is tensor:
                self.versions.pop()

    def template(self, values: Iterable[Any]) -> tuple[Any, ...]:
        parts: list[Any] = []
        by_id = self.by_id
        for value in values:
            if id(value) in by_id:
                parts.append(by_id[id(value)])
            elif (kind := type(value)) in _CONSTANTS:
                parts.append(value)
            elif kind is int or (kind is float and 0 < abs(value) < math.inf):
                self.numbers.append(value)
                parts.append(kind)
            elif kind is bool:
                parts.append(_TRUTHS[value])
            elif isinstance(value, Tensor):
                parts.append(self._input(value))
            elif kind is tuple or kind is list:
                known = [*map(by_id.get, map(id, value))] if kind is list else [None]
                parts.append((kind, *(self.template(value) if None in known else known)))
            else:
                parts.append(self._unusual(value))
        return tuple(parts)

    def _unusual(self, value: Any) -> Any:
        if isinstance(value, slice):
            return slice, *self.template((value.start, value.stop, value.step))
        if isinstance(value, tuple | list):
            return list if isinstance(value, list) else tuple, *self.template(value)
        if type(value) is float and repr(value) == "0.0":
            self.numbers.append(value)
            return float
        if type(value) in (float, complex):  # No symbol stands for these, and NaN equals nothing.
            return type(value), repr(value)
        if (numpy := sys.modules.get("numpy")) and isinstance(value, numpy.number | numpy.bool_):
            return self.template([value.item()])[0]
        raise Obstacle(f"an argument is a {type(value).__name__}, so the call runs in PyTorch")

    def _input(self, tensor: Tensor) -> int:
        if isinstance(tensor, Pending):
            return self.template([computed(tensor)])[0]
        try:
            if issubclass(type(tensor), Parameter):
                kind = _kind(tensor, (tensor.shape, tensor.stride()))
            else:
                if is_exposed(tensor) and not tensor.requires_grad:
                    tensor = self._steadied(tensor)
                kind = _kind(tensor, len(shape := tensor.shape))
                self.sizes += shape
                self.sizes += tensor.stride()
                if kind[5] is not _NO_HISTORY:
                    self.histories.append(tensor.grad_fn)
                if not kind[1]:
                    self.versions.append((tensor, version_of(tensor)))
        except RuntimeError:
            raise Obstacle(_NOT_DENSE) from None
        self.kinds.append(kind)
        self.by_id[id(tensor)] = slot = len(self.tensors)
        self.tensors.append(tensor)
        return slot

    def _steadied(self, tensor: Tensor) -> Tensor:
        """A copy, as NumPy may change the memory before the tape runs."""
        if self.call and any(x is tensor for x in functions.written_by(*self.call)):
            if functions.keeps_statistics(self.call[0]):
                return tensor  # A checkpoint that is mapped from its file looks the same.
            raise Obstacle("it writes to memory that NumPy or a file shares. Give it a clone")
        self.steadied += (tensor,)
        return tensor.clone()

    def of_state(self, tensors: Sequence[Tensor], describe: StateKinds) -> tuple[Any, ...]:
        """As `template`, for many tensors whose sizes do not vary."""
        slots = tuple(map(self.by_id.get, map(id, tensors)))
        if None not in slots:
            return slots
        keys, first = [*map(id, tensors)], len(self.tensors)
        if describe.placed[0] != (keys, slots, first):
            places = {key: n for n, key in enumerate(keys) if slots[n] is None}
            new = dict(zip(places, itertools.count(first)))
            filled_in = tuple(map(new.get, keys, slots))
            describe.placed = (keys, slots, first), [*places.values()], new, filled_in
        _, picked, new, filled_in = describe.placed
        added = [*map(tensors.__getitem__, picked)]
        self.kinds += describe(added)
        if describe.has_histories:
            self.histories += (tensor.grad_fn for tensor in added)
        self.tensors += added
        self.by_id.update(new)
        return filled_in


def filled(template: Sequence[Any], tensors: Any, numbers: Iterator[Any]) -> list[Any]:
    return [_filled(part, tensors, numbers) for part in template]


def _filled(part: Any, tensors: Any, numbers: Iterator[Any]) -> Any:
    if type(part) is int:
        return tensors[part]
    if part is int or part is float:
        return next(numbers)
    if type(part) is not tuple:
        return part
    kind, *inner = part
    if kind in (bool, float, complex):
        return kind(*inner)
    items = filled(inner, tensors, numbers)
    return slice(*items) if kind is slice else kind(items)


def slots_in(template: Sequence[Any]) -> Iterator[int]:
    for part in template:
        if type(part) is int:
            yield part
        elif type(part) is tuple:
            yield from slots_in(part)


def with_slots(template: Sequence[Any], slot: Callable[[int], Any]) -> tuple[Any, ...]:
    """With `slot` of each slot in its place."""
    return tuple(
        slot(part) if type(part) is int else with_slots(part, slot) if type(part) is tuple else part
        for part in template
    )
