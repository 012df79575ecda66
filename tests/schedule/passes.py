"""Runs the passes on a small function, for a machine that is the same everywhere."""

import textwrap

import torch

from torchweft.compat import private
from torchweft.core.graph import show_graph
from torchweft.core.options import Options
from torchweft.frontend.tracing.tracer import Tracer
from torchweft.graph.hoisting import hoist_from_loops
from torchweft.graph.products import merge_products
from torchweft.graph.simplify import simplify
from torchweft.ir.printer import show_program, show_tensor_program
from torchweft.lowering.lower import lower
from torchweft.lowering.sizes import Sizes
from torchweft.schedule.bufferise import bufferise
from torchweft.schedule.copies import remove_copies
from torchweft.schedule.fusion import fuse
from torchweft.schedule.loop_bodies import schedule_loops
from torchweft.schedule.merging import merge_nests
from torchweft.schedule.tiles import tile
from torchweft.targets.cpu.machine import Cpu

CPU = Cpu(threads=2, lanes=8, l1_bytes=32 << 10, l2_bytes=512 << 10, saves_memory=False)


def captured(function, shapes, takes_scan):
    env = private.ShapeEnv()
    tracer = Tracer(private.FakeTensorMode(shape_env=env), Options())
    inputs = [tracer.stand_in(torch.empty(shape), "x") for shape in shapes]
    with tracer.recording():
        result = function(*[tracer.scan] * takes_scan, *inputs)
    return tracer.finish([tracer.recorder.storages.read(result)], set()), Sizes(env)


def texts(function, *shapes, takes_scan=False):
    """What each pass returns, by its name."""
    value, sizes = captured(function, shapes, takes_scan)
    found = {"capture": show_graph(value)}
    for run, arguments, show in [
        (simplify, (), show_graph),
        (hoist_from_loops, (), show_graph),
        (merge_products, (), show_graph),
        (lower, (sizes, 0, {}, lambda _: CPU), show_tensor_program),
        (bufferise, (lambda _: CPU,), show_program),
        (remove_copies, (), show_program),
        (fuse, (lambda _: CPU,), show_program),
        (merge_nests, (), show_program),
        (tile, (lambda _: CPU,), show_program),
        (schedule_loops, (lambda _: CPU,), show_program),
    ]:
        value = run(value, *arguments)
        found[run.__name__] = show(value)
    return found


def assert_text(found, expected):
    """`expected` is the body of the printed function, without the comments that name lines."""
    lines = [line for line in found.splitlines()[1:] if not line.lstrip().startswith("#")]
    assert textwrap.dedent("\n".join(lines)) == textwrap.dedent(expected).strip()
