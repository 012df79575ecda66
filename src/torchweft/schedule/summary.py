"""A scheduled program, in the terms that `explain` uses."""

from __future__ import annotations

from collections.abc import Mapping

from torchweft.core.records import GraphRecord, KernelSummary
from torchweft.ir import index as ix
from torchweft.ir.loops import Attention, Extern, Kernel, Matmul, Nest, Program

_OPERATORS_IN_A_NAME = 5


def summarise(
    program: Program, sources: Mapping[Kernel, str], record: GraphRecord
) -> dict[Kernel, str]:
    """Fills in the record, and gives the name of each kernel."""
    names = {}
    for step in program.steps:
        if isinstance(step, Extern):
            listed = record.library_calls if step.call.is_library else record.fallbacks
            listed.append(step.call.origin.operator)
        else:
            record.kernels.append(_summary(step, f"weft_{record.number}_{len(record.kernels)}"))
            names[step] = record.kernels[-1].name
    return names


def _multiplications(nest: Nest) -> int:
    if isinstance(nest, Attention):
        scores, depths = ix.product(nest.extents[:5]), nest.extents[5] + nest.extents[6]
        return ix.hint(scores * depths) * (2 if "grad_q" in nest.roles else 1)
    return ix.hint(ix.product(nest.extents)) if isinstance(nest, Matmul) else 0


def _summary(kernel: Kernel, label: str) -> KernelSummary:
    operators = tuple(dict.fromkeys(origin.operator for origin in kernel.origins))
    words = dict.fromkeys(
        name.removeprefix("aten.").partition(".")[0].strip("_") for name in operators
    )
    sides = {(at.buffer, writes) for nest in kernel.nests for at, writes in nest.accesses()}
    return KernelSummary(
        name="_".join([label, *list(words)[:_OPERATORS_IN_A_NAME]]),
        operators=operators,
        lines=tuple(dict.fromkeys(origin.line for origin in kernel.origins)),
        flops=2 * sum(map(_multiplications, kernel.nests)),
        bytes=sum(ix.hint(buffer.bytes) for buffer, _ in sides if buffer not in kernel.scratch),
    )
