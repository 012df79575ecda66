"""Schedules each loop's body as a program of its own, and puts its kernels in the loop's place."""

from __future__ import annotations

from dataclasses import replace

from torchweft.ir import expr as ex
from torchweft.ir.loops import Kernel, Loop, Program, Step
from torchweft.ir.machine import Machines
from torchweft.schedule.copies import remove_copies
from torchweft.schedule.fusion import fuse
from torchweft.schedule.merging import merge_nests
from torchweft.schedule.tiles import tile


def schedule_loops(program: Program, machines: Machines) -> Program:
    steps: list[Step] = []
    for step in program.steps:
        steps += _kernels(step, machines) if isinstance(step, Loop) else [step]
    return replace(program, steps=tuple(steps))


def _kernels(loop: Loop, machines: Machines) -> list[Kernel]:
    body, windows = remove_copies(loop.body), dict(loop.windows)
    for old, new in zip(loop.body.outputs, body.outputs, strict=True):
        windows[new.buffer] = loop.windows[old.buffer]

    def through_window(expr: ex.Expr) -> ex.Expr:
        if isinstance(expr, ex.Load) and expr.buffer in windows:
            start = windows[expr.buffer]
            return ex.load(start.buffer, start.indices[0] + expr.indices[0])
        return expr

    body = tile(merge_nests(fuse(body, machines, is_loop_body=True)), machines)
    rewrite = ex.Rewriter(rule=through_window)
    return [
        replace(
            kernel, nests=tuple(nest.rewritten(rewrite) for nest in kernel.nests), trip=loop.trip
        )
        for kernel in body.steps
    ]
