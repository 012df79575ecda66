"""A program's kernels alone, on made-up data, so that they can be timed without calling it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from torchweft.core.symbolic import Values
from torchweft.ir import index as ix
from torchweft.ir.buffer import Buffer
from torchweft.ir.loops import Extern, Kernel, View
from torchweft.lowering.values import TORCH_TYPES
from torchweft.targets.planner import Scheduled, make_plan
from torchweft.targets.registry import load


def dry_run(scheduled: Scheduled) -> Callable[[], Any] | None:
    """None where the kernels cannot run at their compiled sizes, or refuse the data."""
    program = scheduled.program
    kernels = [step for step in program.steps if isinstance(step, Kernel)]
    if not kernels or (values := _values(kernels)) is None:
        return None
    used = {buffer for kernel in kernels for buffer in kernel.buffers}
    results = (view for step in program.steps if isinstance(step, Extern) for view in step.results)
    given = [view.buffer for view in (*program.inputs, *results) if view.buffer in used]
    alone = replace(
        program,
        inputs=tuple(View(buffer, (buffer.size,), (1,)) for buffer in given),
        steps=tuple(kernels),
        outputs=tuple(view for view in program.outputs if view.buffer in used),
        saved=0,
    )
    run = load(make_plan(replace(scheduled, program=alone, packed_inputs=()))).run
    inputs = [*map(_made_up, given)]
    try:
        run(inputs, values)
    except (ArithmeticError, LookupError, RuntimeError):
        return None
    return lambda: run(inputs, values)


def _made_up(buffer: Buffer) -> torch.Tensor:
    """Zero is an index into anything."""
    fill, dtype = 0.5 if buffer.dtype.is_float else 0, TORCH_TYPES[buffer.dtype]
    return torch.full((ix.hint(buffer.size),), fill, dtype=dtype, device=buffer.device)


def _values(kernels: Sequence[Kernel]) -> Values | None:
    """Each size as it was compiled with, and 1 for any other number."""
    nests = [nest for kernel in kernels for nest in kernel.nests]
    accesses = [at for nest in nests for at, _ in nest.accesses()]
    sizes = [*(n for nest in nests for n in nest.extents), *(at.buffer.size for at in accesses)]
    sizes += (at.indices[0] for at in accesses)
    symbols = {atom for size in sizes for atom in ix.atoms(size) if isinstance(atom, ix.Symbol)}
    hints = {symbol.source: symbol.hint for symbol in symbols}
    plain = {source: hint for source, hint in hints.items() if source.is_Symbol}
    if any(source.xreplace(plain) != hint for source, hint in hints.items()):
        return None
    scalars = (getattr(at.buffer.host_source, "free_symbols", ()) for at in accesses)
    ones = {symbol.name: 1 for free in scalars for symbol in free}
    return ones | {source.name: hint for source, hint in plain.items()}
