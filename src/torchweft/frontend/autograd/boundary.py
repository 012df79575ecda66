"""How the tensors that a function returns and writes relate to its inputs and to each other.

The compiled graph returns only tensors with memory of their own. What eager would return as a view
is taken again from those, and autograd sees it being taken.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from torchweft.compat.attributes import base_of
from torchweft.core.errors import Untraceable
from torchweft.core.graph import strided_view
from torchweft.core.symbolic import SYMBOLIC_TYPES, Deferred, Values, frozen
from torchweft.frontend.tracing import subclasses
from torchweft.frontend.tracing.aliasing import Storage, Storages, geometry

Take = Callable[[Sequence[Any], Sequence[Any], Values], Any]
"""From the inputs, the results of the level below, and the symbols' values.

It is no closure, so that the cache of programs can hold it."""


@dataclass(frozen=True)
class Result:
    """A tensor that the autograd node returns: an output, the base of one, or a written input."""

    is_input: bool
    position: int
    is_base: bool = False

    def among(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> Tensor:
        tensor = (inputs if self.is_input else outputs)[self.position]
        return base_of(tensor) if self.is_base else tensor


@dataclass(frozen=True)
class Written:
    """An input that is written outside the graph, where autograd can see it."""

    position: int
    result: int
    is_differentiated: bool
    bumps_version: bool


def _take_view(source: Take, place: Deferred, detaches: bool, *call: Any) -> Tensor:
    view = strided_view(source(*call), *place(call[-1]))
    return view.detach() if detaches else view


def _take_input(position: int, inputs: Sequence[Any], results: Any, values: Values) -> Any:
    return inputs[position]


def _take_result(position: int, inputs: Any, results: Sequence[Any], values: Values) -> Any:
    return results[position]


def _take_value(value: Any, inputs: Any, results: Any, values: Values) -> Any:
    return value(values) if isinstance(value, Deferred) else value


def _view_taker(source: Take, tensor: Tensor, storage: Storage, detaches: bool) -> Take:
    place = Deferred((tuple(tensor.shape), *storage.place_of(tensor)))
    return partial(_take_view, source, place, detaches)


def _input(position: int) -> Take:
    return partial(_take_input, position)


def _result(position: int) -> Take:
    return partial(_take_result, position)


def is_plain_view(tensor: Tensor) -> bool:
    """Whether autograd differentiates the tensor as a view of its base and nothing more."""
    base, node = base_of(tensor), tensor.grad_fn
    if base is None or not tensor.requires_grad:
        return False
    if node is None or not base.requires_grad:
        raise Untraceable("an output is a view that was taken under no_grad or made a leaf")
    while node is not None and node is not base.grad_fn and node.next_functions:
        if isinstance(node, torch.autograd.function.BackwardCFunction):
            return False
        node = node.next_functions[0][0]
    return True


class Boundary:
    """`takes` give the function's outputs, from its inputs and the node's `results`."""

    def __init__(self, inputs: Sequence[Any], outputs: Sequence[Any], storages: Storages) -> None:
        self.results: list[Result] = []
        self.tensors: list[Tensor] = []
        self._storages = storages
        self._inputs = {id(x): n for n, x in enumerate(inputs) if isinstance(x, Tensor)}
        self._input_storages = {
            storages.of(x): n
            for n, x in enumerate(inputs)
            if isinstance(x, Tensor) and subclasses.parts(x)[0] is x
        }
        distinct = {id(x): x for x in outputs if isinstance(x, Tensor)}.values()
        self._sharers = Counter(id(base_of(x)) if is_plain_view(x) else id(x) for x in distinct)
        self.takes = [self._take(output, position) for position, output in enumerate(outputs)]

    def add(self, tensor: Tensor, result: Result) -> int:
        for position, known in enumerate(self.tensors):
            if known is tensor:
                return position
        self.tensors.append(tensor)
        self.results.append(result)
        return len(self.results) - 1

    def _take(self, output: Any, position: int) -> Take:
        if not isinstance(output, Tensor):
            is_symbolic = isinstance(output, SYMBOLIC_TYPES)
            return partial(_take_value, Deferred(output) if is_symbolic else output)
        if id(output) in self._inputs:
            return _input(self._inputs[id(output)])
        is_plain, base = subclasses.parts(output)[0] is output, base_of(output)
        if is_plain_view(output) and (id(base) in self._inputs or self._sharers[id(base)] > 1):
            assert base is not None
            if not is_plain or 0 in map(frozen, base.stride()):
                raise Untraceable("an output is a view of a subclass or of an expanded tensor")
            if id(base) in self._inputs:
                source = _input(self._inputs[id(base)])
            else:
                source = _result(self.add(base, Result(False, position, is_base=True)))
            storage = self._storages.of(output)
            if geometry(base)[-4:] != storage.geometry[-4:]:
                raise Untraceable("an output is a view of a detached view")
            return _view_taker(source, output, storage, detaches=False)
        if is_plain and not output.requires_grad:
            storage = self._storages.of(output)
            if storage in self._input_storages:
                return _view_taker(
                    _input(self._input_storages[storage]), output, storage, detaches=True
                )
        return _result(self.add(output, Result(False, position)))


def plain_results(
    tensors: Sequence[Tensor],
    written: Sequence[Written],
    inputs: Sequence[Storage | None],
    storages: Storages,
) -> tuple[list[Node], list[Take]]:
    """The outputs of the graph, and how to take from them each plain tensor of the results."""
    new_values = {write.result for write in written}
    parts = [
        (part, n in new_values)
        for n, tensor in enumerate(tensors)
        for part in subclasses.parts(tensor)
    ]
    sharers = Counter(storages.of(part) for part, _ in parts)
    nodes: list[Node] = []
    takes: list[Take] = []
    taken: set[Storage] = set()
    for part, is_new_value in parts:
        storage = storages.of(part)
        if storage.source and not is_new_value:
            if storage not in inputs or any(
                storages.of(p) is storage for p, is_new in parts if is_new
            ):
                raise Untraceable("an output is a constant, or a custom view of a written input")
            takes.append(_view_taker(_input(inputs.index(storage)), part, storage, detaches=False))
            continue
        is_retyped = geometry(part)[-3:] != storage.geometry[-3:] and sharers[storage] == 1
        node = storages.read(part) if is_retyped else storage.root
        if node not in nodes:
            nodes.append(node)
        source = _result(nodes.index(node))
        is_whole = is_retyped or (geometry(part) == storage.geometry and storage not in taken)
        takes.append(source if is_whole else _view_taker(source, part, storage, detaches=True))
        taken.add(storage)
    return nodes, takes
