"""Traces one step of a recurrence and its derivative, to be the body of a `scan`.

A step that cannot be the body of a loop is unrolled, which is always right.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.fx import Graph

from torchweft.compat import private
from torchweft.core import graph as aten_graph
from torchweft.core.graph import TensorType
from torchweft.core.symbolic import frozen
from torchweft.frontend.tracing.aliasing import geometry
from torchweft.frontend.tracing.scans import record_scan
from torchweft.frontend.tracing.steps import Operands, Recurrence, Tensors, unrolled
from torchweft.graph.loop_partition import JointBody
from torchweft.graph.simplify import must_run, without_dead_nodes
from torchweft.ir.stages import Call
from torchweft.lowering.lower import lower
from torchweft.lowering.sizes import Sizes
from torchweft.lowering.values import element_type
from torchweft.targets.registry import Targets

if TYPE_CHECKING:
    from torchweft.frontend.tracing.tracer import Tracer

Judge = Callable[[Operands, Tensors, Tensors], bool]
"""Is shown the operands, the next carries and the outputs of one traced step."""


def can_hold(tensor: Tensor) -> bool:
    """Whether a loop can have it as an operand."""
    return (
        type(tensor) in (Tensor, torch.nn.Parameter, private.FakeTensor)
        and element_type(TensorType.of(tensor)) is not None
        and Targets.local().machine(str(tensor.device)).runs_loops
        and 0 not in map(frozen, tensor.shape)
        and not private.are_transforms_active()
        and forward_ad.unpack_dual(tensor).tangent is None
    )


def scan(tracer: Tracer, recurrence: Recurrence) -> tuple[Tensors, Tensors]:
    return as_loop(tracer, recurrence) or unrolled(recurrence)


def as_loop(
    tracer: Tracer, recurrence: Recurrence, accepts: Judge = lambda *_: True
) -> tuple[Tensors, Tensors] | None:
    """What `scan` returns, or None if it would unroll."""
    recorder, flat, draws = tracer.recorder, recurrence.operands.flat, 0
    if frozen(recurrence.trips) == 1 or not (recorder.keeps_loops and all(map(can_hold, flat))):
        return None
    trained = [x.requires_grad and torch.is_grad_enabled() for x in recurrence.operands.carries]
    while True:  # The step is traced again whenever it shows something new about the next trip.
        with tracer.nested() as inner:
            inputs = _stand_ins(inner, recurrence.operands, trained)
            if draws:
                inner.recorder.trip = inner.recorder.storages.read(inputs.sequences[-1]), draws
            before = [(geometry(x), x.requires_grad) for x in inputs.flat]
            with inner.recording():
                carries, outputs = recurrence.step(*inputs)
            if before != [(geometry(x), x.requires_grad) for x in inputs.flat]:
                return None
            now = [was or x.requires_grad for was, x in zip(trained, carries, strict=True)]
            drawn = int(inner.recorder.draws - recorder.draws)
            if (now, drawn) == (trained, draws):
                is_steady = [*map(_form, inputs.carries)] == [*map(_form, carries)]
                if not (is_steady and accepts(inputs, carries, outputs)):
                    return None
                joint = _joint_body(inner, inputs, [*carries, *outputs], recurrence.is_reversed)
                break
        recurrence = _counting_trips(recurrence) if drawn and not draws else recurrence
        trained, draws = now, drawn
    return record_scan(recorder, joint, recurrence, draws) if joint else None


def _counting_trips(recurrence: Recurrence) -> Recurrence:
    """Each trip takes the streams of random numbers that it would have if it were unrolled."""
    step, trips, operands, is_reversed = recurrence
    counts = torch.arange(trips, device=operands.carries[0].device)
    sequences = [*operands.sequences, counts.flip(0) if is_reversed else counts]
    return recurrence._replace(
        step=lambda carries, slices, invariants: step(carries, slices[:-1], invariants),
        operands=operands._replace(sequences=sequences),
    )


def _stand_ins(tracer: Tracer, operands: Operands, trained_carries: Sequence[bool]) -> Operands:
    def stand_in(like: Tensor, name: str, of: Tensor) -> Tensor:
        return tracer.stand_in(like, name, of.requires_grad and torch.is_grad_enabled())

    def first_slice(sequence: Tensor) -> Tensor:
        kind = TensorType.of(sequence)
        with tracer.recorder.fake_mode, private.enable_python_dispatcher():
            return replace(kind, shape=kind.shape[1:], strides=kind.strides[1:]).empty()

    carries = zip(operands.carries, trained_carries, strict=True)
    return Operands(
        [tracer.stand_in(x, "carry", is_trained) for x, is_trained in carries],
        [stand_in(first_slice(x), "slice", x) for x in operands.sequences],
        [stand_in(x, "fixed", x) for x in operands.invariants],
    )


def _joint_body(
    tracer: Tracer, inputs: Operands, results: Tensors, is_reversed: bool
) -> JointBody | None:
    """Adds the derivative to the trace of a step. None if a loop cannot hold them."""
    recorder, env = tracer.recorder, tracer.recorder.fake_mode.shape_env
    is_written = any(recorder.storages.of(x).is_written for x in inputs.flat)
    if is_written or recorder.lifted or not all(map(can_hold, results)):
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
    stacks = len(results) - carries
    joint = JointBody(graph, carries, sequences, stacks, differentiable, is_reversed)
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
