"""Every stage between an ATen graph and something that runs, in order."""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from torch.fx import Graph

from torchweft.core.graph import show_graph
from torchweft.core.options import Options
from torchweft.core.records import GraphRecord
from torchweft.graph.failures import reports_failures
from torchweft.graph.products import merge_products
from torchweft.graph.simplify import simplify
from torchweft.ir.index import Shape
from torchweft.ir.loops import Kernel
from torchweft.ir.printer import show_program, show_tensor_program
from torchweft.ir.verifier import verify_program, verify_tensor_program
from torchweft.lowering.lower import lower
from torchweft.lowering.sizes import Sizes
from torchweft.runtime.executable import Executable
from torchweft.runtime.plan import Code
from torchweft.runtime.processor import host_processor
from torchweft.runtime.tuning import tune
from torchweft.schedule.bufferise import bufferise
from torchweft.schedule.copies import remove_copies
from torchweft.schedule.devices import assign_to_devices
from torchweft.schedule.fusion import fuse
from torchweft.schedule.merging import merge_nests
from torchweft.schedule.summary import summarise
from torchweft.schedule.tiles import tile
from torchweft.targets.cpu import generate as cpu
from torchweft.targets.cuda import generate as cuda
from torchweft.targets.machines import LocalMachines


@dataclass(frozen=True)
class Handover:
    """What passes from a forward to its backward, in whatever layout the forward finds best."""

    saved: int = 0
    """How many of a forward's last outputs are only for its backward."""
    strides: Mapping[int, Shape] = field(default_factory=dict)
    """Of a backward's inputs, by position."""
    packed: Sequence[int] = ()
    """The positions of a backward's inputs that lie in the forward's slab."""


@reports_failures
def compile_graph(
    graph: Graph,
    sizes: Sizes,
    handover: Handover,
    options: Options,
    record: GraphRecord,
    uses_libraries: bool = True,
    replays: bool = False,
) -> Executable:
    """`replays` asks for CUDA graphs, which copy out each result: right for a whole step."""
    processor = host_processor()
    machines = LocalMachines.of(options, uses_libraries)
    machine = machines.host

    record.trace("capture", partial(show_graph, graph))
    for rewrite in (simplify, merge_products):
        graph = rewrite(graph)
        record.trace(rewrite.__name__, partial(show_graph, graph))

    stages = lower(graph, sizes, handover.saved, handover.strides, machines)
    record.trace("lower", partial(show_tensor_program, stages))
    verify_tensor_program(stages)
    sizes.guard(stages.conditions)

    program = bufferise(stages, machines)
    record.trace("bufferise", partial(show_program, program))
    for name, stage in (
        ("remove_copies", remove_copies),
        ("assign_to_devices", partial(assign_to_devices, machines=machines)),
        ("fuse", partial(fuse, machines=machines)),
        ("merge_nests", merge_nests),
        ("tile", partial(tile, machines=machines)),
    ):
        program = stage(program)
        record.trace(name, partial(show_program, program))
    verify_program(program)

    functions, tile_functions = (
        cpu.write_functions(program, machine.lanes),
        cuda.write_functions(program),
    )
    record.finish("generate")
    library = cpu.build(functions, processor) if functions else None
    record.finish("build")
    code = Code(functions, library, {}, tile_functions)
    if options.search_space:
        program = tune(program, code, machine, machines, options.search_space, cuda.write_function)
        code = replace(code, tile_functions=cuda.write_functions(program))
        record.finish("tune")
    program = cuda.gather_alike(program, code.tile_functions)
    kernels = [step for step in program.steps if isinstance(step, Kernel)]
    record.trace("generate", partial(_source_of, kernels, code))
    sources = {kernel: _source_of([kernel], code) for kernel in kernels}
    code = replace(code, names=summarise(program, sources, record))
    executable = Executable(program, code, machine, handover.packed, graph, replays)
    record.executables.append(weakref.ref(executable))
    record.arena_bytes = executable.arena_bytes()
    return executable


def _source_of(kernels: Sequence[Kernel], code: Code) -> str:
    in_c = [code.functions[n] for kernel in kernels for n in kernel.nests if n in code.functions]
    in_triton = [code.tile_functions[k] for k in kernels if k in code.tile_functions]
    texts = [cpu.source_of(in_c)] if in_c or not in_triton else []
    return "\n".join(texts + ([cuda.source_of(in_triton)] if in_triton else []))
