"""Traces one step of a recurrence, and records all of its steps as one `scan`.

The step and its derivative are traced together, once. The backward is a second scan that runs the
other way. A step that cannot be the body of a loop is unrolled, which is always right.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.fx import Graph

from torchweft.compat import private
from torchweft.core import graph as aten_graph
from torchweft.core.devices import autocast_devices
from torchweft.core.graph import Body, TensorType
from torchweft.core.symbolic import frozen
from torchweft.frontend.tracing.effects import tensor_nodes
from torchweft.graph.loop_partition import JointBody
from torchweft.graph.simplify import must_run, without_dead_nodes
from torchweft.ir.stages import Call
from torchweft.lowering.lower import lower
from torchweft.lowering.sizes import Sizes
from torchweft.lowering.values import element_type
from torchweft.targets.registry import Targets

if TYPE_CHECKING:
    from torchweft.frontend.tracing.tracer import Tracer

Tensors = Sequence[Tensor]


class Operands(NamedTuple):
    carries: Tensors
    sequences: Tensors
    invariants: Tensors

    @property
    def flat(self) -> list[Tensor]:
        return [*itertools.chain(*self)]

    def holding(self, flat: Tensors) -> Operands:
        items = iter(flat)
        return Operands(*([next(items) for _ in group] for group in self))


Step = Callable[[Tensors, Tensors, Tensors], tuple[Tensors, Tensors]]
"""From the carries, a slice of each sequence and the invariants: the next carries, and outputs."""
Scan = Callable[[Step, Any, Operands, bool], tuple[Tensors, Tensors]]
"""From a step, the trips, operands and whether to go backwards: the last carries, and stacks."""


def unrolled(step: Step, trips: Any, operands: Operands, is_reversed: bool) -> Any:
    carries, order, outputs = operands.carries, -1 if is_reversed else 1, []
    pieces = [sequence.unbind() for sequence in operands.sequences]
    for trip in range(trips)[::order]:
        carries, output = step(carries, [each[trip] for each in pieces], operands.invariants)
        outputs.append(output)
    return carries, [torch.stack(each) for each in zip(*outputs[::order], strict=True)]


def shapes_of_scan(step: Step, trips: Any, operands: Operands, is_reversed: bool) -> Any:
    carries, outputs = step(
        operands.carries, [x[0] for x in operands.sequences], operands.invariants
    )
    return carries, [x.new_empty((trips, *x.shape)) for x in outputs]


def can_hold(tensor: Tensor) -> bool:
    """Whether a loop can have it as an operand."""
    is_plain = type(tensor) in (Tensor, torch.nn.Parameter, private.FakeTensor)
    return (
        is_plain
        and element_type(TensorType.of(tensor)) is not None
        and Targets.local().machine(str(tensor.device)).runs_loops
        and 0 not in map(frozen, tensor.shape)
        and not private.are_transforms_active()
        and forward_ad.unpack_dual(tensor).tangent is None
    )


def scan(tracer: Tracer, step: Step, trips: Any, operands: Operands, is_reversed: bool) -> Any:
    return as_loop(tracer, step, trips, operands, is_reversed) or unrolled(
        step, trips, operands, is_reversed
    )


def as_loop(
    tracer: Tracer,
    step: Step,
    trips: Any,
    operands: Operands,
    is_reversed: bool,
    accepts: Callable[[Operands, Tensors, Tensors], bool] = lambda *_: True,
) -> Any:
    """What `scan` returns, or None if it would unroll. `accepts` is shown one traced step."""
    can_loop = tracer.recorder.keeps_loops and all(map(can_hold, operands.flat))
    if frozen(trips) == 1 or not can_loop:
        return None
    trained, count = (
        [x.requires_grad and torch.is_grad_enabled() for x in operands.flat],
        len(operands.carries),
    )
    while True:  # A carry that comes out of a step with a history goes into the next with one.
        with tracer.nested() as inner:
            inputs = _stand_ins(inner, operands, trained)
            with inner.recording():
                carries, outputs = step(*inputs)
            if more := [n for n, x in enumerate(carries) if x.requires_grad and not trained[n]]:
                trained = [is_trained or n in more for n, is_trained in enumerate(trained)]
                continue
            is_steady = [*map(_form, inputs.carries)] == [*map(_form, carries)]
            if not (is_steady and accepts(inputs, carries, outputs)):
                return None
            joint = _joint_body(inner, inputs, [*carries, *outputs], is_reversed)
        break
    if joint is None:
        return None
    loop = _Loop(tracer, joint, trips, operands, _in_these_modes(step))
    results = [x.clone() for x in _Differentiable.apply(loop, *operands.flat)]  # Some are saved.
    return results[:count], results[count:]


def _in_these_modes(step: Step) -> Step:
    states = [
        (d, torch.get_autocast_dtype(d), torch.is_autocast_enabled(d)) for d in autocast_devices()
    ]

    def again(*args: Any) -> Any:
        with contextlib.ExitStack() as modes:
            for state in states:
                modes.enter_context(torch.autocast(*state))
            return step(*args)

    return again


def _stand_ins(tracer: Tracer, operands: Operands, trained: Sequence[bool]) -> Operands:
    with tracer.recorder.fake_mode, private.enable_python_dispatcher():
        kinds = map(TensorType.of, operands.sequences)
        slices = [replace(x, shape=x.shape[1:], strides=x.strides[1:]).empty() for x in kinds]
    groups = zip(("carry", "slice", "fixed"), operands, strict=True)
    names = [name for name, group in groups for _ in group]
    examples = operands._replace(sequences=slices).flat
    return operands.holding([*map(tracer.stand_in, examples, names, trained)])


def _joint_body(
    tracer: Tracer, inputs: Operands, results: Tensors, is_reversed: bool
) -> JointBody | None:
    """Adds the derivative to the trace of a step. None if a loop cannot hold them."""
    recorder, env = tracer.recorder, tracer.recorder.fake_mode.shape_env
    is_written = any(recorder.storages.of(x).is_written for x in inputs.flat)
    if is_written or recorder.draws or recorder.lifted or not all(map(can_hold, results)):
        return None
    nodes: list[Any] = [*map(recorder.storages.read, results)]
    if differentiable := [n for n, x in enumerate(results) if x.requires_grad]:
        sources = [x for x in inputs.flat if x.requires_grad]
        found = iter(tracer.backward([results[n] for n in differentiable], sources)[1])
        gradients = (next(found) if x.requires_grad else None for x in inputs.flat)
        nodes += (None if x is None else recorder.storages.read(x) for x in gradients)
    graph = without_dead_nodes(tracer.finish(nodes, {x.name for x in env.backed_var_to_val}))
    if recorder.lifted or not _has_code(graph, Sizes(env)):
        return None
    carries, sequences, _ = map(len, inputs)
    joint = JointBody(
        graph, carries, sequences, len(results) - carries, differentiable, is_reversed
    )
    return replace(joint, saved=joint.worth_saving(Sizes(env)))


def _form(tensor: Tensor) -> Any:
    return [*map(frozen, tensor.shape)], tensor.dtype, tensor.device, tensor.requires_grad


def _has_code(graph: Graph, sizes: Sizes) -> bool:
    """A loop cannot call PyTorch, and only lowering knows for sure whether it would."""
    if any(must_run(node) for node in graph.nodes if node.op == "call_function"):
        return False
    graph = aten_graph.subgraph(aten_graph.placeholders(graph), graph.output_node().all_input_nodes)
    steps = lower(graph, sizes, 0, {}, Targets.local().machine).steps
    return not any(isinstance(step, Call) for step in steps)


class _Loop(NamedTuple):
    tracer: Tracer
    joint: JointBody
    trips: Any
    operands: Operands
    step: Step

    def record(self, body: Body, operands: Operands) -> list[Tensor]:
        recorder, count = self.tracer.recorder, len(operands.carries)
        tags = {key: value for key, value in recorder.tags().items() if key != "line"}
        for node in body.graph.nodes:
            node.meta.pop("backward", None)
            node.meta.update(tags)
        with (
            private.disable_dispatch_modes(),
            recorder.fake_mode,
            private.enable_python_dispatcher(),
        ):
            results = [*self._empty_results(body, count)]
            fakes = operands.holding([*map(recorder.fake_of, operands.flat)])
        nodes = [[*map(recorder.storages.read, group)] for group in fakes]
        kinds = tuple(map(TensorType.of, results))
        loop = recorder.emit(aten_graph.scan, (body, self.trips, *nodes), kinds)
        for result, node in zip(results, tensor_nodes(recorder.emit, loop), strict=True):
            recorder.storages.define(result, node)
        return results

    def _empty_results(self, body: Body, carries: int) -> Iterator[Tensor]:
        env = self.tracer.recorder.fake_mode.shape_env
        for n, node in enumerate(aten_graph.outputs(body.graph)):
            kind = node.meta["type"]
            shape = [
                env.create_symintnode(x, hint=Sizes(env).hint(x)) if not isinstance(x, int) else x
                for x in kind.shape
            ]
            trips = [self.trips] * (carries <= n < carries + body.stacked)
            yield torch.empty([*trips, *shape], dtype=kind.dtype, device=kind.device)


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loop: _Loop, *flat: Tensor) -> Any:
        joint, ctx.loop = loop.joint, loop
        results = loop.record(joint.forward(), loop.operands.holding(flat))
        own = results[: joint.carries + joint.stacks]
        ctx.save_for_backward(*flat, *results[len(own) :])
        ctx.mark_non_differentiable(
            *(x for n, x in enumerate(own) if n not in joint.differentiable)
        )
        ctx.set_materialize_grads(False)
        return tuple(own)

    @staticmethod
    def backward(ctx: Any, *tangents: Any) -> Any:
        loop, count = ctx.loop, len(ctx.needs_input_grad) - 1
        flat, saved = ctx.saved_tensors[:count], ctx.saved_tensors[count:]
        present = [n for n in loop.joint.differentiable if tangents[n] is not None]
        if not present:
            return (None,) * (count + 1)
        if torch.is_grad_enabled():
            return None, *_differentiable_gradients(loop, flat, tangents, present)
        operands, reverse = loop.operands.holding(flat), loop.joint.reverse(present)
        carries = [
            torch.zeros_like(flat[n]) if tangents[n] is None else tangents[n]
            for n in reverse.carried
        ]
        sequences = [*(tangents[n] for n in reverse.tangents), *saved, *operands.sequences]
        results = loop.record(reverse.body, Operands(carries, sequences, operands.invariants))
        gradients = dict(zip(reverse.gradients, results, strict=True))
        return None, *map(gradients.get, range(count))


def _differentiable_gradients(loop: _Loop, flat: Tensors, tangents: Any, present: list[int]) -> Any:
    """For a higher derivative the steps run again, unrolled."""
    flat = [x.view_as(x) for x in flat]  # One may come from another, or be given twice.
    carries, stacks = unrolled(
        loop.step, loop.trips, loop.operands.holding(flat), loop.joint.is_reversed
    )
    results, sources = [*carries, *stacks], [x for x in flat if x.requires_grad]
    ends, seeds = [results[n] for n in present], [tangents[n] for n in present]
    found = iter(torch.autograd.grad(ends, sources, seeds, create_graph=True, allow_unused=True))
    return [next(found) if x.requires_grad else None for x in flat]
