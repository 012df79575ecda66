"""Records a traced loop as a `scan`, under an autograd node whose backward records the reverse."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from torchweft.compat import private
from torchweft.compat.attributes import version_of
from torchweft.core import graph as aten_graph
from torchweft.core.devices import Autocasts
from torchweft.core.errors import Untraceable
from torchweft.core.graph import Body, TensorType
from torchweft.frontend.tracing.effects import tensor_nodes
from torchweft.frontend.tracing.recorder import Recorder
from torchweft.frontend.tracing.steps import Recurrence, Tensors, unrolled
from torchweft.frontend.tracing.watches import Watch
from torchweft.graph.loop_partition import JointBody
from torchweft.lowering.sizes import Sizes

aten = torch.ops.aten
Nodes = Sequence[Node]
Gradients = dict[int | None, Tensor]
"""By place among the operands."""


def record_scan(
    recorder: Recorder, joint: JointBody, recurrence: Recurrence, draws: int
) -> tuple[Tensors, Tensors]:
    """`draws` counts the streams of random numbers in one trip."""
    loop = _Loop(recorder, joint, recurrence)
    recorder.draws += draws and draws * recurrence.trips
    results = _Differentiable.apply(loop, *recurrence.operands.flat)
    copies = [x.clone() for x in results]  # The caller may write to them.
    Watch(recorder, [*recurrence.operands.flat, *copies]).until_backward_of(results)
    return copies[: joint.carries], copies[joint.carries :]


class _Loop:
    def __init__(self, recorder: Recorder, joint: JointBody, recurrence: Recurrence) -> None:
        self.joint, self._recorder, self._recurrence = joint, recorder, recurrence
        self._nodes = [*map(self._read, recurrence.operands)]
        """A later write to an operand makes a new node, and leaves these as they are."""
        self._versions = [*map(version_of, recurrence.operands.flat)]
        self._autocasts, self._first_stream = Autocasts.now(), recorder.draws

    def forward(self) -> list[Tensor]:
        return self._record(self.joint.forward(), self._recurrence.trips, *self._nodes)

    def backward(self, tangents: dict[int, Tensor], saved: Tensors) -> Gradients:
        """The tangents go by place among the results."""
        joint, trips = self.joint, self._recurrence.trips
        pieces: list[Gradients] = []
        while True:  # Like eager, it leaves out what only an unused last carry was made from.
            is_peeled = len(pieces) < joint.carries and not joint.is_safe_with_zeros([*tangents])
            count = 1 if is_peeled else trips
            start = self._recurrence.trips - trips if joint.is_reversed else trips - count
            pieces.append(found := self._reverse(tangents, saved, start, count, is_peeled))
            tangents = {n: x for n, x in tangents.items() if n >= joint.carries}
            tangents |= {n: found[n] for n in range(joint.carries) if n in found}
            if not is_peeled or (trips := trips - 1) == 0:
                return self._joined(pieces, count)

    def _reverse(
        self, tangents: dict[int, Tensor], saved: Tensors, start: Any, count: Any, is_one: bool
    ) -> Gradients:
        """Over `count` trips from `start`."""
        if not tangents:
            return {}
        reverse = self.joint.reverse([*tangents], is_one)
        initial = self._recurrence.operands.carries
        carries = [
            tangents[n] if n in tangents else torch.zeros_like(initial[n]) for n in reverse.carried
        ]
        stacks = [*(tangents[n] for n in reverse.tangents), *saved]
        sequences = [*self._read(stacks), *self._nodes[1]]
        if count is not self._recurrence.trips:
            sequences = [self._part(sequence, start, count) for sequence in sequences]
        results = self._record(reverse.body, count, self._read(carries), sequences, self._nodes[2])
        return dict(zip(reverse.gradients, results, strict=True))

    def _part(self, sequence: Node, start: Any, count: Any) -> Node:
        kind = replace(sequence.meta["type"], shape=(count, *sequence.meta["type"].shape[1:]))
        part = self._recorder.emit(aten.slice.Tensor, (sequence, 0, start, start + count), kind)
        part.meta["view"] = True
        return part

    def _joined(self, pieces: list[Gradients], last: Any) -> Gradients:
        """The gradients from single trips, and then from the `last` ones together."""
        joint, flat = self.joint, self._recurrence.operands.flat
        if len(pieces) == 1:
            return pieces[0]
        found: Gradients = {n: pieces[-1][n] for n in range(joint.carries) if n in pieces[-1]}
        for n in (n for n in range(joint.carries, len(flat)) if any(n in x for x in pieces)):
            if n >= joint.carries + joint.sequences:
                found[n] = functools.reduce(torch.add, (x[n] for x in pieces if n in x))
                continue
            shapes = ((count, *flat[n].shape[1:]) for count in [*[1] * (len(pieces) - 1), last])
            parts = [
                x[n] if n in x else flat[n].new_zeros(shape)
                for x, shape in zip(pieces, shapes, strict=True)
            ]
            found[n] = torch.cat(parts if joint.is_reversed else parts[::-1])
        return found

    def differentiable_backward(self, tangents: dict[int, Tensor]) -> Gradients:
        """For a higher derivative the steps run again, unrolled, with the same random numbers."""
        recorder, operands = self._recorder, self._recurrence.operands
        if [*map(version_of, operands.flat)] != self._versions:
            raise Untraceable("an operand of a loop is written to before its second derivative")
        flat = [x.view_as(x) for x in operands.flat]  # One may come from another, or come twice.
        recorder.draws, draws = self._first_stream, recorder.draws
        with self._autocasts.again():
            carries, stacks = unrolled(self._recurrence._replace(operands=operands.holding(flat)))
        recorder.draws = draws
        results = [[*carries, *stacks][n] for n in tangents]
        sources = {n: x for n, x in enumerate(flat) if x.requires_grad}
        settings = {"create_graph": True, "allow_unused": True}
        found = torch.autograd.grad(results, [*sources.values()], [*tangents.values()], **settings)
        return dict(zip(sources, found, strict=True))

    @contextlib.contextmanager
    def _unrecorded(self) -> Iterator[None]:
        fake_mode = self._recorder.fake_mode
        with private.disable_dispatch_modes(), fake_mode, private.enable_python_dispatcher():
            yield

    def _read(self, tensors: Tensors) -> Nodes:
        with self._unrecorded():
            return [self._recorder.storages.read(self._recorder.fake_of(x)) for x in tensors]

    def _record(self, body: Body, trips: Any, carries: Nodes, *others: Nodes) -> list[Tensor]:
        """An operand that the body does not read is left out, or a backward would keep it."""
        recorder, inputs = self._recorder, iter(aten_graph.placeholders(body.graph)[len(carries) :])
        tags = {key: value for key, value in recorder.tags().items() if key != "line"}
        for node in body.graph.nodes:
            node.meta.pop("backward", None)
            node.meta.update(tags)
        used = [[x for x in group if next(inputs).users] for group in others]
        for node in aten_graph.placeholders(body.graph)[len(carries) :]:
            if not node.users:
                body.graph.erase_node(node)
        with self._unrecorded():
            results = [*self._empty_results(body, trips, len(carries))]
        arguments = body, trips, carries, *used
        loop = recorder.emit(aten_graph.scan, arguments, (*map(TensorType.of, results),))
        for result, node in zip(results, tensor_nodes(recorder.emit, loop), strict=True):
            recorder.storages.define(result, node)
        return results

    def _empty_results(self, body: Body, trips: Any, carries: int) -> Iterator[Tensor]:
        env = self._recorder.fake_mode.shape_env

        def live(size: Any) -> Any:
            return (
                size
                if isinstance(size, int)
                else env.create_symintnode(size, hint=Sizes(env).hint(size))
            )

        for n, node in enumerate(aten_graph.outputs(body.graph)):
            kind, is_stacked = node.meta["type"], carries <= n < carries + body.stacked
            shape = [trips] * is_stacked + [*map(live, kind.shape)]
            yield torch.empty(shape, dtype=kind.dtype, device=kind.device)


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loop: _Loop, *operands: Tensor) -> Any:
        joint, results, ctx.loop = loop.joint, loop.forward(), loop
        own = results[: joint.carries + joint.stacks]
        ctx.save_for_backward(*results[len(own) :])
        ctx.mark_non_differentiable(
            *(x for n, x in enumerate(own) if n not in joint.differentiable)
        )
        ctx.set_materialize_grads(False)
        return tuple(own)

    @staticmethod
    def backward(ctx: Any, *tangents: Any) -> Any:
        loop, saved, found = ctx.loop, ctx.saved_tensors, {}
        if present := {
            n: tangents[n] for n in loop.joint.differentiable if tangents[n] is not None
        }:
            is_higher = torch.is_grad_enabled()
            found = (
                loop.differentiable_backward(present)
                if is_higher
                else loop.backward(present, saved)
            )
        return None, *map(found.get, range(len(ctx.needs_input_grad) - 1))
