"""Every pass between a traced graph and a plan, in order.

A traced graph first takes one of three routes, by what it holds. Each graph that comes out of that
goes through `compile`, and `load` makes its plan callable.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch.fx import Graph

from torchweft.core.devices import HOST
from torchweft.core.graph import show_graph
from torchweft.core.options import Options
from torchweft.core.records import GraphRecord, Trace, log
from torchweft.graph.absent import without_absent_tangents
from torchweft.graph.attention import fuse_attention
from torchweft.graph.complex import split_complex
from torchweft.graph.failures import reports_failures
from torchweft.graph.hoisting import hoist_from_loops
from torchweft.graph.libraries import fit_libraries
from torchweft.graph.partition import Partition, partition
from torchweft.graph.products import merge_products
from torchweft.graph.rematerialise import rematerialise
from torchweft.graph.rows import skip_rows
from torchweft.graph.simplify import simplify, without_dead_nodes
from torchweft.ir.index import Shape
from torchweft.ir.loops import Kernel, Nest, Program, Step
from torchweft.ir.plan import Plan
from torchweft.ir.plan_formats import show_plan
from torchweft.ir.printer import show_program, show_tensor_program
from torchweft.ir.verifier import verify_program, verify_tensor_program
from torchweft.lowering.lower import lower
from torchweft.lowering.sizes import Sizes
from torchweft.runtime.executable import Executable
from torchweft.schedule.bufferise import bufferise
from torchweft.schedule.copies import remove_copies
from torchweft.schedule.devices import assign_to_devices
from torchweft.schedule.fusion import fuse
from torchweft.schedule.loop_bodies import schedule_loops
from torchweft.schedule.merging import merge_nests
from torchweft.schedule.summary import summarise
from torchweft.schedule.tiles import tile
from torchweft.targets import registry
from torchweft.targets.planner import Scheduled, make_plan
from torchweft.targets.registry import Targets
from torchweft.targets.target import Code
from torchweft.targets.tuning import tune

Pass = Callable[[Any], Any]


@dataclass(frozen=True)
class Activations:
    """What passes from a forward to its backward, in whatever layout the forward finds best."""

    saved: int = 0
    """How many of a forward's last outputs are only for its backward."""
    strides: Mapping[int, Shape] = field(default_factory=dict)
    """Of a backward's inputs, by position."""
    packed: Sequence[int] = ()
    """The positions of a backward's inputs that lie in the saved-activation buffer."""


def start_building(targets: Targets, record: GraphRecord, steps: Sequence[Step] = ()) -> None:
    """Puts idle cores to work on what these steps will call, or on what most programs do."""
    if record.jobs:
        nests = (step for step in steps if isinstance(step, Nest) and step.device == HOST)
        targets.on(HOST).prepare(record.jobs, nests)


@reports_failures
def prepare_inference(graph: Graph, targets: Targets, options: Options, sizes: Sizes) -> Graph:
    """For a graph that has no backward."""
    passes: list[Pass] = [
        partial(fuse_attention, machines=targets.machine),
        partial(skip_rows, options=options, sizes=sizes, machines=targets.machine),
    ]
    return _through(passes, graph)


@reports_failures
def prepare_step(graph: Graph, targets: Targets, options: Options, sizes: Sizes) -> Graph:
    """For a graph that holds its own backward and runs whole."""
    passes: list[Pass] = [
        simplify,
        partial(fuse_attention, machines=targets.machine),
        partial(skip_rows, options=options, sizes=sizes, machines=targets.machine),
        partial(
            rematerialise,
            sizes=sizes,
            memory_budget=options.memory_budget,
            machines=targets.machine,
        ),
    ]
    return _through(passes, graph)


@reports_failures
def prepare_joint(
    graph: Graph, targets: Targets, options: Options, sizes: Sizes, output_count: int
) -> Partition:
    """For a graph that returns `output_count` outputs and then gradients, which run later."""
    budget = options.memory_budget
    passes: list[Pass] = [
        without_dead_nodes,
        partial(fuse_attention, machines=targets.machine),
        partial(skip_rows, options=options, sizes=sizes, machines=targets.machine),
        partial(
            partition,
            output_count=output_count,
            sizes=sizes,
            memory_budget=budget,
            machines=targets.machine,
        ),
    ]
    return _through(passes, graph)


def prepare_backward(parts: Partition, present: int) -> Graph:
    """For the outputs that get a gradient, each of which has a bit in `present`."""
    return without_absent_tangents(parts.backward, present)


@reports_failures
def compile(
    graph: Graph,
    targets: Targets,
    options: Options,
    sizes: Sizes,
    record: GraphRecord,
    activations: Activations = Activations(),
) -> Plan:
    """`record` gets a trace of each pass, and the loop program that the plan was made from."""
    machines = targets.machine
    graph_passes: list[Pass] = [
        simplify,
        hoist_from_loops,
        split_complex,
        merge_products,
        partial(fit_libraries, machines=machines),
    ]
    lowering = partial(
        lower,
        sizes=sizes,
        saved=activations.saved,
        input_strides=activations.strides,
        machines=machines,
    )
    loop_passes: list[Pass] = [
        remove_copies,
        partial(assign_to_devices, machines=machines),
        partial(fuse, machines=machines),
        merge_nests,
        partial(tile, machines=machines),
        partial(schedule_loops, machines=machines),
    ]

    record.trace("capture", partial(show_graph, graph))
    graph = _through(graph_passes, graph, record, show_graph)
    tensor_program = _through([lowering], graph, record, show_tensor_program)
    verify_tensor_program(tensor_program)
    sizes.guard(tensor_program.conditions)
    program = _through(
        [partial(bufferise, machines=machines)], tensor_program, record, show_program
    )
    start_building(targets, record, program.steps)
    program = _through(loop_passes, program, record, show_program)
    verify_program(program)

    code = _generate(program, targets, record)
    if options.search_space:
        program = tune(program, code, machines, options.search_space)
        record.finish("tune")
        code = _generate(program, targets, record)
    for each in dict.fromkeys(code.values()):
        program = each.reordered(program)
    record.trace("generate", partial(_source_of, program, code))

    sources = {kernel: code[kernel].source([kernel]) for kernel in code}
    summary, labels = summarise(program, sources, record)
    packed, conditions = activations.packed, tensor_program.conditions
    scheduled = Scheduled(graph, program, targets, code, labels, packed, conditions)
    plan = make_plan(scheduled, summary)
    record.scheduled[plan] = scheduled
    return plan


def load(plan: Plan, record: GraphRecord) -> Executable:
    """Makes a plan callable, and tells `explain` of it."""
    log.debug("%s", Trace("planning", partial(show_plan, plan)))
    executable = registry.load(plan)
    record.add(plan.summary)
    record.executables.append(weakref.ref(executable))
    return executable


def _through(
    passes: Sequence[Pass],
    value: Any,
    record: GraphRecord | None = None,
    show: Callable[[Any], str] = str,
) -> Any:
    for run in passes:
        value = run(value)
        if record:
            record.trace(getattr(run, "func", run).__name__, partial(show, value))
    return value


def _kernels_by(program: Program, key: Callable[[Kernel], Any]) -> dict[Any, list[Kernel]]:
    groups: dict[Any, list[Kernel]] = {}
    for kernel in (step for step in program.steps if isinstance(step, Kernel)):
        groups.setdefault(key(kernel), []).append(kernel)
    return groups


def _generate(program: Program, targets: Targets, record: GraphRecord) -> dict[Kernel, Code]:
    """The code that each kernel is part of: one for each target that the program uses."""
    code: dict[Kernel, Code] = {}
    for target, kernels in _kernels_by(program, lambda kernel: targets.on(kernel.device)).items():
        code |= dict.fromkeys(kernels, target.generate(kernels, program))
        record.finish("generate")
        code[kernels[0]].build(record.jobs)
        record.finish("build")
    return code


def _source_of(program: Program, code: Mapping[Kernel, Code]) -> str:
    groups = _kernels_by(program, code.__getitem__)
    return "\n".join(each.source(kernels) for each, kernels in groups.items())
