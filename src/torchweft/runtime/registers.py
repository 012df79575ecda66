"""Where the buffers that are not in the arena live during a call.

What a forward saves for its backward lies in one slab. Any other buffer that crosses the edge of a
native segment is a tensor. Each slab and each tensor has a register: a place in a list.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchweft.core.devices import HOST
from torchweft.core.symbolic import Values, evaluator
from torchweft.ir import index as ix
from torchweft.ir.buffer import Buffer
from torchweft.ir.index import Size
from torchweft.ir.loops import View
from torchweft.lowering.values import TORCH_TYPES
from torchweft.runtime.memory import process_memory
from torchweft.schedule.memory import aligned

SLAB_IN, SLAB_OUT, INPUT_ADDRESSES, FIRST_INPUT = range(4)
TABLE = -1
Registers = list[Any]
Action = Callable[[Registers, Values], None]
SizeOf = Callable[[Size], int]
_REMEMBERED_SIZES = 256


def by_sizes(sizes: Iterable[Size], work: Callable[[SizeOf], Any]) -> Callable[[Values], Any]:
    """`work`, done once for each value of the symbols in `sizes`."""
    symbols = list({a: 0 for size in sizes for a in ix.atoms(size) if isinstance(a, ix.Symbol)})
    if not symbols:
        result = work(ix.hint)
        return lambda values: result
    key = evaluator([symbol.source for symbol in symbols])

    @functools.lru_cache(_REMEMBERED_SIZES)
    def at(numbers: tuple[int, ...]) -> Any:
        return work(functools.partial(ix.value_at, known=dict(zip(symbols, numbers, strict=True))))

    return lambda values: at(key(values))


def addresses_of(inputs: Sequence[Any]) -> list[int]:
    try:
        return [*map(Tensor.data_ptr, inputs)]
    except TypeError:  # An object that only calls take.
        return [x.data_ptr() if isinstance(x, Tensor) else 0 for x in inputs]


def slab_offsets(buffers: Sequence[Buffer], size: SizeOf) -> list[int]:
    """Where each buffer starts, and at the end, how large the slab is."""
    return list(itertools.accumulate((aligned(size(b.bytes)) for b in buffers), initial=0))


class RegisterFile:
    """`tensors` gives each buffer the view that its register holds; the first for it counts."""

    def __init__(
        self, slabs: Sequence[Sequence[Buffer]], inputs: Sequence[View], tensors: Iterable[View]
    ) -> None:
        self.slabs = slabs
        self.slab_of = {buffer: n for n, slab in enumerate(slabs) for buffer in slab}
        self.views: dict[Buffer, View] = {}
        self.inputs = [view.buffer for view in inputs if view.buffer not in self.slab_of]
        for view in (*inputs, *tensors):
            if view.buffer not in self.slab_of and view.buffer.host_source is None:
                self.views.setdefault(view.buffer, view)
        self.numbers = {buffer: n for n, buffer in enumerate(self.views, start=FIRST_INPUT)}

    def allocator(self, buffers: Sequence[Buffer]) -> Action:
        views = {self.numbers[buffer]: self.views[buffer] for buffer in buffers}
        on_host = process_memory().tensor

        def request(view: View, size: SizeOf) -> Callable[[], Tensor]:
            shape, strides = (tuple(map(size, sizes)) for sizes in (view.shape, view.strides))
            dtype, device = TORCH_TYPES[view.buffer.dtype], view.buffer.device
            if device == HOST:
                return functools.partial(on_host, shape, strides, dtype, size(view.buffer.bytes))
            return functools.partial(
                torch.empty_strided, shape, strides, dtype=dtype, device=device
            )

        requests = by_sizes(
            [n for view in views.values() for n in view.shape + view.strides],
            lambda size: [(number, request(view, size)) for number, view in views.items()],
        )

        def allocate(registers: Registers, values: Values) -> None:
            for number, new_tensor in requests(values):
                registers[number] = new_tensor()

        return allocate

    def reader(self, view: View) -> Callable[[Registers, Values], Any]:
        """Gives the view as a tensor."""
        buffer, slab = view.buffer, self.slab_of.get(view.buffer)
        number, dtype = self.numbers[buffer] if slab is None else slab, TORCH_TYPES[buffer.dtype]
        if self.views.get(buffer) == view:
            return lambda registers, values: registers[number]
        before = [] if slab is None else self.slabs[slab][: self.slabs[slab].index(buffer)]

        def geometry(size: SizeOf) -> tuple[Any, ...]:
            start = slab_offsets(before, size)[-1] // buffer.dtype.bytes + size(view.offset)
            return [*map(size, view.shape)], [*map(size, view.strides)], start

        sizes = [*view.shape, *view.strides, view.offset, *(other.size for other in before)]
        place = by_sizes(sizes, geometry)

        def read(registers: Registers, values: Values) -> Tensor:
            base = registers[number] if slab is None else registers[number].view(dtype)
            shape, strides, start = place(values)
            return base.as_strided(shape, strides, base.storage_offset() + start)

        return read
