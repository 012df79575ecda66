"""Where tensors are during a call, and how a plan's steps become functions that work on them.

A frame is a list. It has a slot for each buffer that is a tensor, at that buffer's number, and the
four slots below at its end. What a forward saves for its backward shares one tensor of bytes: the
saved-activation buffer.
"""

from __future__ import annotations

import functools
import itertools
import operator
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from torchweft.core.devices import HOST
from torchweft.core.symbolic import Values
from torchweft.ir import formulas
from torchweft.ir.plan import Allocate, Buffer, Free, Plan, Size, View
from torchweft.runtime.arena import aligned
from torchweft.runtime.memory import process_memory

ACTIVATIONS_IN, ACTIVATIONS_OUT, INPUT_ADDRESSES, TARGET_SLOT = range(-4, 0)
"""The last is for a target's own use."""
Frame = list[Any]
Action = Callable[[Frame, Values], None]
Reader = Callable[[Frame, Values], Any]
SizeOf = Callable[[Size], int]
StepLoaders = Mapping[type, Callable[[Any, "Loader"], Action]]
T = TypeVar("T")
_REMEMBERED_SIZES = 256


class SizesInCall(dict[Size, int]):
    """The value of each size in one call. It notes the symbols that it has needed."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self.symbols: set[str] = set()
        self._values = values

    def __missing__(self, size: Size) -> int:
        self.symbols |= formulas.symbols_in(size)
        self[size] = formulas.evaluator(size)(self._values)
        return self[size]


def per_sizes(work: Callable[[SizeOf], T]) -> Callable[[Values], T]:
    """`work`, done once for each value of the symbols that it turns out to need."""
    symbols, lock = set[str](), threading.Lock()
    memo: tuple[Callable[[Values], Any], dict[Any, T]] = lambda values: (), {}

    def recall(values: Values) -> T:
        key, results = memo
        try:
            return results[key(values)]
        except KeyError:
            pass
        return compute(values)

    def compute(values: Values) -> T:
        nonlocal memo
        result = work((size := SizesInCall(values)).__getitem__)
        with lock:
            if not size.symbols <= symbols:
                symbols.update(size.symbols)
                memo = operator.itemgetter(*symbols), {}
            key, results = memo
            if len(results) == _REMEMBERED_SIZES:
                del results[next(iter(results))]
            results[key(values)] = result
        return result

    return recall


def addresses_of(inputs: Sequence[Any]) -> list[int]:
    try:
        return [*map(Tensor.data_ptr, inputs)]
    except TypeError:  # An object that only calls take.
        return [x.data_ptr() if isinstance(x, Tensor) else 0 for x in inputs]


def bytes_of(buffer: Buffer, size: SizeOf) -> int:
    return size(buffer.size) * buffer.element_bytes


class Loader:
    """Turns the steps of one plan into actions. `loaders` has a function for each kind of step."""

    def __init__(self, plan: Plan, loaders: StepLoaders) -> None:
        self.plan, self._loaders = plan, loaders
        self.libraries: dict[str, Any] = {}
        """Those that a target has loaded, by key."""
        self.activations = {ACTIVATIONS_IN: plan.activations_in}
        self.activations[ACTIVATIONS_OUT] = plan.activations_out
        self.packed_in = {n: slot for slot, numbers in self.activations.items() for n in numbers}
        """The slot of the saved-activation buffer that holds each of these buffers."""

    def actions(self, steps: Iterable[Any], more: StepLoaders | None = None) -> list[Action]:
        loaders = {**self._loaders, **(more or {})}
        return [loaders[type(step)](step, self) for step in steps]

    def offsets(self, packed: Sequence[int], size: SizeOf) -> list[int]:
        """Where each of these buffers starts, and at the end, how many bytes they take."""
        lengths = (aligned(bytes_of(self.plan.buffers[n], size)) for n in packed)
        return list(itertools.accumulate(lengths, initial=0))

    def reader(self, view: View) -> Reader:
        """Gives the view as a tensor."""
        number, buffer = view.buffer, self.plan.buffers[view.buffer]
        slot, dtype = self.packed_in.get(number, number), getattr(torch, buffer.dtype)
        if slot == number and self.plan.tensors[number] == view:
            return lambda frame, values: frame[number]
        packed = self.activations.get(slot)
        before = packed[: packed.index(number)] if packed else ()

        @per_sizes
        def geometry(size: SizeOf) -> tuple[Any, ...]:
            start = self.offsets(before, size)[-1] // buffer.element_bytes + size(view.offset)
            return [*map(size, view.shape)], [*map(size, view.strides)], start

        def read(frame: Frame, values: Values) -> Tensor:
            base = frame[slot].view(dtype) if packed else frame[slot]
            shape, strides, start = geometry(values)
            return base.as_strided(shape, strides, base.storage_offset() + start)

        return read


def load_allocate(step: Allocate, loader: Loader) -> Action:
    plan, on_host = loader.plan, process_memory().tensor

    def request(number: int, size: SizeOf) -> Callable[[], Tensor]:
        view, buffer = plan.tensors[number], plan.buffers[number]
        shape, strides = (tuple(map(size, sizes)) for sizes in (view.shape, view.strides))
        dtype, device = getattr(torch, buffer.dtype), buffer.device
        if device == HOST:
            return functools.partial(on_host, shape, strides, dtype, bytes_of(buffer, size))
        return functools.partial(torch.empty_strided, shape, strides, dtype=dtype, device=device)

    requests = per_sizes(lambda size: [(n, request(n, size)) for n in step.buffers])

    def allocate(frame: Frame, values: Values) -> None:
        for number, new_tensor in requests(values):
            frame[number] = new_tensor()

    return allocate


def load_free(step: Free, loader: Loader) -> Action:
    def free(frame: Frame, values: Values) -> None:
        for number in step.buffers:
            frame[number] = None

    return free


def scalar_format(plan: Plan, scalars: Iterable[int]) -> str:
    """For `struct`. Kernels read each host scalar as 64 bits."""
    return "".join("d" if "float" in plan.buffers[n].dtype else "q" for n in scalars)
