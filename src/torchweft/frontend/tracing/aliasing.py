"""Makes a program with views and writes functional, by following each tensor to its storage.

A storage has a root: the node for the tensor that it was made for, as it stands now. A write makes
a new root, after which every view that it may have touched is taken again from that.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from torchweft.compat.attributes import handle_of
from torchweft.core import graph
from torchweft.core.errors import Untraceable
from torchweft.core.graph import TensorType
from torchweft.core.symbolic import first_spelling, frozen

aten = torch.ops.aten
Geometry = tuple[Any, ...]
_REMEMBERED_VIEWS = 16


def geometry(tensor: Tensor) -> Geometry:
    """All that tells one view of a storage from another."""
    numbers = (*tensor.shape, *tensor.stride(), tensor.storage_offset())
    return (*map(first_spelling, numbers), tensor.dtype, tensor.is_conj(), tensor.is_neg())


@dataclass(eq=False)
class Storage:
    handle: torch.UntypedStorage
    """Held so that its address, which identifies it, is not used again."""
    root: Node
    kind: TensorType
    offset: Any
    geometry: Geometry
    source: Node | None
    """The placeholder, if the storage is an input's."""
    views: dict[Geometry, Node] = field(default_factory=dict)

    @property
    def is_written(self) -> bool:
        return self.source is not None and self.root is not self.source

    def place_of(self, tensor: Tensor) -> tuple[Any, Any]:
        """The strides of a view of the root's element type, and its offset from the root."""
        if geometry(tensor)[-3:] != self.geometry[-3:]:
            raise Untraceable("a tensor is written or returned through a view of another type")
        offset = tensor.storage_offset() - self.offset
        if isinstance(offset, torch.SymInt) and not offset.node.has_hint():
            raise Untraceable("a view at a place that depends on data is written or returned")
        return tuple(tensor.stride()), offset


class Storages:
    """`emit(target, args, type)` adds a node to the graph."""

    def __init__(self, emit: Callable[..., Node]) -> None:
        self._emit = emit
        self._by_address: dict[int, Storage] = {}

    def find(self, tensor: Tensor) -> Storage | None:
        if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
            raise Untraceable(f"a tensor is sparse, nested or quantized ({tensor.layout})")
        return self._by_address.get(handle_of(tensor.untyped_storage()))

    def of(self, tensor: Tensor) -> Storage:
        if (storage := self.find(tensor)) is None:
            raise Untraceable("a tensor was made without PyTorch's dispatcher")
        return storage

    def define(self, tensor: Tensor, node: Node) -> None:
        """Notes that `node` computes `tensor`, which is new or a view."""
        if storage := self.find(tensor):
            node.meta["view"] = True
            storage.views.setdefault(geometry(tensor), node)
        else:
            self._start(tensor, node)

    def _start(self, tensor: Tensor, node: Node) -> None:
        handle, shape = tensor.untyped_storage(), geometry(tensor)
        source = node if node.op == "placeholder" else None
        kind, offset = TensorType.of(tensor), tensor.storage_offset()
        self._by_address[handle_of(handle)] = Storage(
            handle, node, kind, offset, shape, source, {shape: node}
        )

    def read(self, tensor: Tensor) -> Node:
        storage, shape = self.of(tensor), geometry(tensor)
        if shape not in storage.views:
            args = storage.root, tuple(tensor.shape), *storage.place_of(tensor)
            self.define(tensor, self._emit(graph.strided_view, args, TensorType.of(tensor)))
        return storage.views[shape]

    def write(self, tensor: Tensor, value: Node) -> None:
        """`value` has the shape of `tensor`, and no other tensor stands for it."""
        storage, shape, kind = self.of(tensor), geometry(tensor), TensorType.of(tensor)
        if value.meta["type"].dtype != tensor.dtype:
            value = self._emit(aten._to_copy.default, (value,), kind, {"dtype": tensor.dtype})
        views: dict[Geometry, Node] = {}
        if shape == storage.geometry:
            is_own = value.target is not operator.getitem and not graph.is_view(value)
            is_as_stored = is_own and _is_alike(value.meta["type"], kind)
            root = value if is_as_stored else self._emit(aten.clone.default, (value,), kind)
        elif 0 in map(frozen, storage.kind.shape) and 0 not in map(frozen, tensor.shape):
            if storage.source:
                raise Untraceable("an input is resized")
            return self._start(tensor, self._emit(aten.clone.default, (value,), kind))
        else:
            args = storage.root, value, *storage.place_of(tensor)
            root = self._emit(graph.strided_scatter, args, storage.kind)
            recent = list(storage.views.items())[-_REMEMBERED_VIEWS:]
            untouched = {other: node for other, node in recent if _are_apart(storage, shape, other)}
            views = untouched | {shape: self._emit(aten.clone.default, (value,), kind)}
        storage.root, storage.views = root, views | {storage.geometry: root}


def _is_alike(first: TensorType, second: TensorType) -> bool:
    """It adds no guard."""
    ours, theirs = ([*map(first_spelling, x.shape + x.strides)] for x in (first, second))
    return ours == theirs and first.device == second.device


def _box(storage: Storage, view: Geometry) -> list[range] | None:
    """The range of each of the root's dimensions, if the view is a block of a static root."""
    numbers, root = view[:-3], storage.geometry[:-3]
    if view[-3:] != storage.geometry[-3:] or not all(type(n) is int for n in numbers + root):
        return None

    def dims(layout: Geometry) -> list[tuple[int, int]]:
        rank = len(layout) // 2
        return [(layout[rank + d], layout[d]) for d in range(rank) if layout[d] != 1]

    lengths, rest, box = dict(dims(numbers)), numbers[-1] - root[-1], []
    if len(lengths) < len(dims(numbers)) or any(0 in dim for dim in dims(root)):
        return None
    for stride, size in sorted(dims(root), reverse=True):
        start, rest = divmod(rest, stride)
        box.append(range(start, start + lengths.pop(stride, 1)))
        if start < 0 or box[-1].stop > size:
            return None
    return None if lengths or rest else box


def _are_apart(storage: Storage, first: Geometry, second: Geometry) -> bool:
    a, b = _box(storage, first), _box(storage, second)
    return (
        a is not None
        and b is not None
        and any(x.stop <= y.start or y.stop <= x.start for x, y in zip(a, b, strict=True))
    )
