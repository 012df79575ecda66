"""Traces a function once, and copies its nodes for each later call with operands of those types.

The graph comes out as if every call had been traced. The calls of a differentiable function each
have one autograd node, whose backward copies a derivative that is likewise traced once.
"""

from __future__ import annotations

import contextlib
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor
from torch.fx import Node, map_arg

from torchweft.compat import private
from torchweft.compat.attributes import version_of
from torchweft.core import graph as aten_graph
from torchweft.core.graph import TensorType
from torchweft.core.symbolic import first_spelling, frozen
from torchweft.frontend.tracing.aliasing import geometry
from torchweft.frontend.tracing.recorder import Recorder
from torchweft.frontend.tracing.tracer import Tracer, reach_of
from torchweft.frontend.tracing.watches import Watch

FEWEST_CALLS = 3
"""Fewer are quicker to trace one by one."""
Function = Callable[[Sequence[Tensor]], Sequence[Tensor]]
Copies = dict[Node, Node]


class _NotCopyable(Exception):
    """A copy would differ from a trace in some way that the caller could tell."""


class Templates:
    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self._known: dict[Hashable, _Template | None] = {}

    def call(
        self, key: Hashable, function: Function, operands: Sequence[Tensor], may_fork: bool = False
    ) -> Sequence[Tensor] | None:
        """The results, or None if the caller must trace the function itself.

        Functions with equal keys make the same calls. With `may_fork`, several results may need a
        gradient, if one of them is computed from the others.
        """
        if not all(type(x) is private.FakeTensor for x in operands):
            return None
        key = key, may_fork, *((*_type_of(x), x.requires_grad, x.is_leaf) for x in operands)
        if key not in self._known:
            self._known[key] = None
            with contextlib.suppress(Exception):  # A call that fails will do so again in its place.
                self._known[key] = _Template(self._tracer, function, operands, may_fork)
        template = self._known[key]
        return template.call(operands) if template else None


def _type_of(tensor: Tensor) -> tuple[Any, ...]:
    *layout, _offset, dtype, is_conj, is_neg = geometry(tensor)
    return *layout, dtype, is_conj, is_neg, tensor.fake_device  # type: ignore[attr-defined]


def _require(holds: object) -> None:
    if not holds:
        raise _NotCopyable


class _Template:
    def __init__(
        self, tracer: Tracer, function: Function, operands: Sequence[Tensor], may_fork: bool
    ) -> None:
        self._outer, self._counts = tracer.recorder, dict[Node, Any]()
        self._checkpoints = tracer.checkpoints
        with tracer.nested() as self._inner:
            recorder, self._first_stream = self._inner.recorder, self._inner.recorder.draws
            self._inputs = [
                self._inner.stand_in(x, "operand", x.requires_grad, x.is_leaf) for x in operands
            ]
            self._placeholders = aten_graph.placeholders(recorder.graph)
            recorder.read_count = partial(self._read_count, operands)
            before = [(_state_of(x), version_of(x)) for x in self._inputs]
            with self._inner.recording():
                self._outputs = function(self._inputs)
                self._study_autograd(may_fork)
        storages, self._draws = recorder.storages, recorder.draws - self._first_stream
        _require([state for state, _ in before] == [*map(_state_of, self._inputs)])
        self._written = {
            n: storages.of(x).root for n, x in enumerate(self._inputs) if storages.of(x).is_written
        }
        self._bumped = [n for n, x in enumerate(self._inputs) if version_of(x) != before[n][1]]
        _require(all(map(self._is_alone, self._outputs)))
        self._results = [*map(storages.read, self._outputs)]
        self._forward = self._nodes_after(len(operands))
        self._derivatives: dict[Hashable, tuple[list[Node], list[Node], list[Any]]] = {}

    def _study_autograd(self, may_fork: bool) -> None:
        """Our node must be reached, and lose its saved tensors, just when eager's many would."""
        trained = [x for x in self._outputs if x.requires_grad]
        reach, storages = reach_of(trained), self._inner.recorder.storages
        saved = {node: private.saved_tensors_of(node) for node in reach}
        for n, output in enumerate(trained):
            _require(output.grad_fn and any(saved[x] for x in reach if reach[x] >> n & 1))
        is_after_all = (
            all(reach[x.grad_fn] >> n & 1 for x in trained) for n in range(len(trained))
        )
        _require(len(trained) < 2 or (may_fork and any(is_after_all)))
        edges = (
            x.requires_grad and torch.autograd.graph.get_gradient_edge(x) for x in self._inputs
        )
        self.reached = [n for n, edge in enumerate(edges) if edge and edge.node in reach]
        held = {storages.find(tensor) for tensors in saved.values() for tensor in tensors}
        self.is_saved = [storages.of(x) in held for x in (*self._inputs, *self._outputs)]
        self.is_trained = [x.requires_grad for x in self._outputs]

    def _is_alone(self, output: Tensor) -> bool:
        """Whether it is all of a storage that no operand and no other result shares."""
        storages = self._inner.recorder.storages
        storage = storages.of(output)
        sizes = (math.prod(map(first_spelling, x.shape)) for x in (output, storage.kind))
        is_whole = len({*sizes}) == 1 and frozen(output.storage_offset()) == 0
        sharers = sum(storages.of(x) is storage for x in self._outputs)
        return (
            is_whole
            and sharers == 1
            and not (storage.source or output.is_conj() or output.is_neg())
        )

    def _nodes_after(self, count: int) -> list[Node]:
        """An operand may be a view of more than its stand-in has, which strides could reach."""
        recorder = self._inner.recorder
        nodes = [*recorder.graph.nodes][count:]
        views = (x for x in nodes if x.target is aten_graph.strided_view)
        _require(not any(aten_graph.viewed(view).op == "placeholder" for view in views))
        _require(not (recorder.lifted or any(x.target is aten_graph.ordered for x in nodes)))
        return nodes

    def _read_count(self, operands: Sequence[Tensor], node: Node) -> Any:
        """An optimizer reads its count. Each call's counts must then be the same symbols."""
        needed, copies = sorted(aten_graph.needed_for([node])), Copies()
        for source in (x for x in needed if x.op == "placeholder"):
            operand = operands[self._placeholders.index(source)]
            copies[source] = self._outer.storages.read(operand)
            self._counts[source] = first_spelling(self._outer.read_count(copies[source]))
        self._copy([x for x in needed if x not in copies], copies, 0)
        _require((value := self._outer.read_count(copies[node])) is not None)
        return value

    def call(self, operands: Sequence[Tensor]) -> Sequence[Tensor] | None:
        storages = self._outer.storages
        with _unrecorded(self._outer):
            owners = [*map(storages.of, operands)]
            if any(owners.count(owners[n]) > 1 for n in self._written):
                return None
            copies = dict(zip(self._placeholders, map(storages.read, operands), strict=True))
        if any(
            first_spelling(self._outer.read_count(copies[x])) != n for x, n in self._counts.items()
        ):
            return None
        if not self.reached:
            return self.forward(operands, copies)
        with torch.enable_grad():
            return _Call.apply(self, operands, copies, *map(operands.__getitem__, self.reached))

    def forward(self, operands: Sequence[Tensor], copies: Copies) -> list[Tensor]:
        outer = self._outer
        self._copy(self._forward, copies, outer.draws - self._first_stream)
        outer.draws += self._draws
        with _unrecorded(outer):
            for n, node in self._written.items():
                outer.storages.write(operands[n], copies[node])
            private.increment_versions([operands[n] for n in self._bumped])
            return self._tensors(self._results, copies)

    def backward(self, tangents: Sequence[Tensor | None], copies: Copies) -> list[Any]:
        present = {n: x for n, x in enumerate(tangents) if x is not None and self.is_trained[n]}
        if not present:
            return [None] * len(self.reached)
        with _unrecorded(self._outer):
            key = tuple((n, _type_of(x)) for n, x in present.items())
            given = [*map(self._outer.storages.read, present.values())]
        if key not in self._derivatives:
            self._derivatives[key] = self._derivative(present)
        placeholders, nodes, gradients = self._derivatives[key]
        copies.update(zip(placeholders, given, strict=True))
        self._copy(nodes, copies, 0)
        with _unrecorded(self._outer):
            return self._tensors(gradients, copies)

    def _derivative(self, tangents: dict[int, Tensor]) -> tuple[list[Node], list[Node], list[Any]]:
        """Its placeholders, its other nodes, and the gradients. It also has earlier ones' views."""
        inner, count = self._inner, len(self._placeholders) + len(self._forward)
        with private.disable_dispatch_modes():
            given = [inner.stand_in(x, "tangent") for x in tangents.values()]
            results = [*map(self._outputs.__getitem__, tangents)]
            sources = [*map(self._inputs.__getitem__, self.reached)]
            with inner.recording():
                found = torch.autograd.grad(results, sources, given, True, allow_unused=True)
        read = inner.recorder.storages.read
        placeholders, gradients = [*map(read, given)], [x if x is None else read(x) for x in found]
        needed = aten_graph.needed_for(filter(None, gradients))
        nodes = [x for x in self._nodes_after(count) if x in needed and x.op != "placeholder"]
        return placeholders, nodes, gradients

    def _copy(self, nodes: Sequence[Node], copies: Copies, streams: int) -> None:
        """`streams` is how far the streams of random numbers move."""
        tags, checkpoints = self._outer.tags(), defaultdict[int, int](self._checkpoints.__next__)
        if any("checkpoint" in node.meta for node in nodes):
            tags.pop("checkpoint", None)
        for node in nodes:
            args, kwargs = map_arg((node.args, node.kwargs), copies.__getitem__)
            if node.target is aten_graph.uniform:
                args = cast(int, args[0]) + streams, *args[1:]
            own: dict[str, Any] = {
                key: node.meta[key] for key in ("line", "type", "view") if key in node.meta
            }
            if "checkpoint" in node.meta:
                own["checkpoint"] = checkpoints[node.meta["checkpoint"]]
            copies[node] = self._outer.add(node.target, args, kwargs, tags | own)

    def _tensors(self, nodes: Sequence[Node | None], copies: Copies) -> list[Any]:
        """Each has a storage of its own, and so needs a node that no other tensor stands for."""
        tensors: list[Any] = [None] * len(nodes)
        for n, node in enumerate(nodes):
            if node is not None:
                kind: TensorType = node.meta["type"]
                tensors[n], root = kind.empty(), copies[node]
                if node.op == "placeholder" or node in nodes[:n]:
                    root = self._outer.emit(torch.ops.aten.clone.default, [root], kind)
                self._outer.storages.define(tensors[n], root)
        return tensors


def _state_of(tensor: Tensor) -> tuple[Any, ...]:
    return geometry(tensor), tensor.requires_grad, tensor.grad_fn


@contextlib.contextmanager
def _unrecorded(recorder: Recorder) -> Any:
    with private.disable_functions(), private.disable_dispatch_modes(), recorder.fake_mode:
        yield


class _Call(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, template: _Template, operands: Sequence[Tensor], copies: Copies, *_: Tensor
    ) -> Any:
        results, ctx.template, ctx.copies = template.forward(operands, copies), template, copies
        pairs = zip((*operands, *results), template.is_saved, strict=True)
        with _unrecorded(template._outer):
            inner = torch.empty(())  # For all that is saved inside.
        ctx.save_for_backward(inner, *(saved := [x for x, is_saved in pairs if is_saved]))
        ctx.watch = Watch(template._outer, saved)
        pairs = zip(results, template.is_trained, strict=True)
        ctx.mark_non_differentiable(*(x for x, is_trained in pairs if not is_trained))
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *tangents: Any) -> Any:
        ctx.watch.require_no_hidden_write()
        return None, None, None, *ctx.template.backward(tangents, ctx.copies)
