"""From stages to loop nests: what is stored gets a buffer, a layout and a nest."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from types import MappingProxyType
from typing import Any

from torchweft.ir import expr as ex
from torchweft.ir import index as ix
from torchweft.ir import stages
from torchweft.ir.buffer import Buffer
from torchweft.ir.dtypes import DType
from torchweft.ir.expr import Load
from torchweft.ir.index import Shape
from torchweft.ir.loops import (
    Extern,
    Fold,
    Loop,
    Nest,
    Program,
    Running,
    Scatter,
    Store,
    View,
)
from torchweft.ir.machine import Machines
from torchweft.ir.stages import Origin, Stage, TensorProgram
from torchweft.schedule import loop_order, microkernels, regions
from torchweft.schedule.demand import should_inline
from torchweft.schedule.emitter import Emitter, strides_of
from torchweft.schedule.loop_order import Role


def bufferise(program: TensorProgram, machines: Machines) -> Program:
    out = Emitter(program, machines)
    return _program(out, program, tuple(map(out.in_memory, program.inputs)))


def _program(out: Emitter, program: TensorProgram, inputs: tuple[View, ...]) -> Program:
    out.inputs.update(view.buffer for view in inputs)
    for step in program.steps:
        if isinstance(step, stages.Region):
            _region(out, step)
        elif isinstance(step, stages.Call):
            operands = tuple(out.views[operand] for operand in step.operands)
            out.steps.append(Extern(step, operands, tuple(map(out.in_memory, step.results))))
        elif step in out.demands:
            out.machine = out.machines(step.device)
            _RULES[type(step)](out, step)
    outputs = tuple(out.views[output] for output in program.outputs)
    probes = partial(_probes, program, out.views, out.probes)
    return Program(inputs, (*out.steps, *out.last_steps), outputs, program.saved, probes)


def _probes(
    program: TensorProgram, views: dict[Stage, View], of_regions: list[Callable[[], Any]]
) -> dict[Any, View]:
    found = {node: view for probes in of_regions for node, view in probes().items()}
    for node, value in program.values.items():
        read = value.at(*ix.axes(value.shape))
        if isinstance(read, stages.Read) and read.stage in views:
            place = views[read.stage].at(*read.indices)
            if layout := strides_of(place, value.shape, range(len(value.shape))):
                found[node] = View(place.buffer, value.shape, *layout)
    return found


def _host_scalar(out: Emitter, stage: stages.HostScalar) -> None:
    assert stage.dtype is not None
    out.views[stage] = View(out.shared(Buffer(stage.name, stage.dtype, 1, stage.source)), (), ())


def _map(out: Emitter, stage: stages.Map) -> None:
    body = out.resolved(stage.body)
    if should_inline(stage, body, out.demands[stage], out.machine):
        out.inlined[stage] = body
    else:
        out.steps += out.fill(stage.origin, out.allocate(stage, body), body)


def _materialised(out: Emitter, stage: stages.Materialised) -> None:
    body = out.resolved(stage.body)
    if view := stage.may_alias and _alias(out, stage, body):
        out.views[stage] = view
    else:
        view = out.allocate(stage, body, stage.strides)
        out.steps += out.fill(stage.origin, view, body)
    if stage.into:
        copied = view.at(*ix.axes(stage.shape))
        out.last_steps += out.fill(stage.origin, out.views[stage.into], copied)


def _alias(out: Emitter, stage: stages.Materialised, body: Any) -> View | None:
    """What is to overwrite an input cannot stay in one, which may be overwritten first."""
    found = strides_of(body, stage.shape, range(len(stage.shape)))
    if (
        not found
        or body.buffer.host_source is not None
        or (stage.into and body.buffer in out.inputs)
    ):
        return None
    strides = found[0] if stage.strides is None else stage.strides
    wanted = zip(stage.shape, found[0], strides, strict=True)
    is_laid_out = all(n == 1 or actual == stride for n, actual, stride in wanted)
    return View(body.buffer, stage.shape, strides, found[1]) if is_laid_out else None


def _region(out: Emitter, region: stages.Region) -> None:
    operands = tuple(map(out.views.__getitem__, region.operands))
    if (key := (region.body, regions.layouts_of(operands))) not in out.models:
        inner = Emitter(region.body, out.machines)
        inner.views.update(zip(region.body.inputs, operands, strict=True))
        out.models[key] = _program(inner, region.body, operands)
    regions.instantiate(out, region, out.models[key], operands)


def _unrolled(out: Emitter, stage: stages.Unrolled) -> None:
    view = out.allocate(stage, None, ix.dense_strides(stage.shape))
    resolve, total = ex.Rewriter(rule=out.resolve_read), ex.Folded(view.buffer.dtype, (), ())
    store: Any = partial(Fold, op="add", finish=total) if stage.folded else Store
    vector = len(stage.extents) - stage.folded - 1
    out.steps.append(
        Nest(
            origins=(stage.origin,),
            extents=stage.extents,
            stores=tuple(store(view.at(*at), resolve(x)) for at, x in stage.elements.items()),
            tiled_loops=tuple(range(vector)),
            vector=vector,
            folded=stage.folded,
        )
    )


def _cumulative(out: Emitter, stage: stages.Cumulative) -> None:
    body = out.resolved(stage.body)
    store = Running(out.allocate(stage, body).at(*ix.axes(stage.shape)), body, stage.op)
    out.steps.append(_folding(out, stage.origin, stage.shape, [stage.dim], store))


def _reduce(out: Emitter, stage: stages.Reduce) -> None:
    body, extents = out.resolved(stage.body), stage.shape + stage.folded
    target = out.allocate(stage, body).at(*ix.axes(stage.shape))
    store = Fold(target, body, stage.op, out.resolved(stage.finish))
    nest = _folding(out, stage.origin, extents, range(len(stage.shape), len(extents)), store)
    if nest.tiled_loops and nest.tiled_loops[0] >= len(nest.extents) - nest.folded:
        is_long_sum = stage.op == "add" and body.dtype is DType.F32
        out.add_split(nest, DType.F64 if is_long_sum else body.dtype)
    else:
        out.steps.append(nest)


def _folding(out: Emitter, origin: Origin, extents: Shape, folded: Any, store: Store) -> Nest:
    lanes, should_split = out.machine.lanes, out.machine.should_split
    return loop_order.folding_nest(origin, extents, folded, store, lanes, should_split)


def _update(out: Emitter, stage: stages.Update) -> None:
    base = None if stage.base is None else out.resolved(stage.base)
    first = stage.writes[0]
    follows_values = base is None or (
        isinstance(base, ex.Const) and len(first.extents) == len(stage.shape)
    )
    view = out.allocate(stage, out.resolved(first.value) if follows_values else base)
    if base is not None:
        out.steps += out.fill(stage.origin, view, base)
    for write in stage.writes:
        resolve = ex.Rewriter(rule=out.resolve_read)
        coordinates = [resolve.index(index) for index in write.coordinates]
        target, value = view.at(*coordinates), resolve(write.value)
        picked = ex.indirects(coordinates)
        if not picked and not write.accumulates:
            nest = loop_order.elementwise_nest(stage.origin, write.extents, Store(target, value))
        else:
            roles = [
                Role.PARALLEL if a in coordinates else Role.SERIAL for a in ix.axes(write.extents)
            ]
            owner = (picked[0].index, picked[0].extent) if picked else (0, 1)
            scatter = Scatter(target, value, write.accumulates)
            nest = loop_order.scatter_nest(stage.origin, write.extents, roles, scatter, owner)
        out.steps.append(nest)


def _loop(out: Emitter, stage: stages.Loop) -> None:
    trip, inner = ix.Trip(*stage.shape), Emitter(stage.body, out.machines)
    place = trip.extent - 1 - trip.index if stage.is_reversed else trip.index
    inputs, windows = iter(stage.body.inputs), dict[Buffer, Load]()
    for view, initial in zip(map(out.in_memory, stage.carries), stage.initial, strict=True):
        out.steps += out.fill(stage.origin, view, out.resolved(initial))
        inner.views[next(inputs)] = view
    for sequence, part in zip(stage.sequences, inputs, strict=False):
        whole = out.view(stage.origin, stage.shape + part.shape, sequence)
        window = inner.in_memory(replace(part, strides=whole.strides[1:]))
        inner.views[part] = window
        windows[window.buffer] = whole.at(place, *[0] * len(part.shape))
    for invariant, part in zip(stage.invariants, inputs, strict=True):
        inner.views[part] = out.view(stage.origin, part.shape, invariant)
        inner.makers[inner.views[part].buffer] = out
    body = _program(inner, stage.body, tuple(map(inner.views.__getitem__, stage.body.inputs)))
    for stack, window in zip(stage.stacks, body.outputs, strict=True):
        windows[window.buffer] = out.in_memory(stack).at(place, *[0] * len(window.shape))
    out.steps.append(Loop(trip, body, windows))


_RULES: Mapping[type[Stage], Callable[[Emitter, Any], None]] = MappingProxyType(
    {
        stages.HostScalar: _host_scalar,
        stages.Map: _map,
        stages.Materialised: _materialised,
        stages.Unrolled: _unrolled,
        stages.Cumulative: _cumulative,
        stages.Reduce: _reduce,
        stages.Update: _update,
        stages.Loop: _loop,
        stages.Contract: microkernels.matmul,
        stages.GroupedContract: microkernels.grouped_matmul,
        stages.Attend: microkernels.attention,
    }
)
