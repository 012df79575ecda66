"""A scheduled program, in the terms that `explain` uses."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Mapping, Sequence

from torch.fx import Node

from torchweft.core import graph as aten_graph
from torchweft.core.records import CallSummary, GraphRecord, KernelSummary, Summary
from torchweft.ir import index as ix
from torchweft.ir.dependences import live_ranges
from torchweft.ir.loops import Extern, Kernel, Program

_OPERATORS_IN_A_NAME = 5


def summarise(
    program: Program, sources: Mapping[Kernel, str], record: GraphRecord
) -> tuple[Summary, dict[Kernel, str]]:
    """With the name of each kernel, which is numbered after those that the record has."""
    kernels, calls, memory, nodes = dict[Kernel, KernelSummary](), [], [], fused_nodes(program)
    for step, live in zip(program.steps, _live_bytes(program), strict=True):
        if isinstance(step, Extern):
            call, name = step.call, step.call.origin.operator
            reason = None if call.is_library else call.reason
            if call.origin.node.target is not aten_graph.list_rows:
                calls.append(CallSummary(name, call.origin.line, reason))
        else:
            label = record.kernel_prefix(len(kernels))
            kernels[step] = _summary(step, nodes[step], label, sources[step])
            name = kernels[step].name
        memory.append((name, live))
    saved = {view.buffer for view in program.outputs[len(program.outputs) - program.saved :]}
    saved_bytes = sum(ix.hint(buffer.bytes) for buffer in saved)
    remarks = (node.meta.get("obstacle") for fused in nodes.values() for node in fused)
    obstacles = tuple(dict.fromkeys(filter(None, remarks)))
    summary = Summary(
        tuple(kernels.values()), tuple(calls), tuple(memory), saved_bytes, 0, obstacles
    )
    return summary, {kernel: each.name for kernel, each in kernels.items()}


def fused_nodes(program: Program) -> dict[Kernel, list[Node]]:
    """In the graph's order: those whose stages a kernel stores, and those inlined into them."""
    kernels = [step for step in program.steps if isinstance(step, Kernel)]
    stored = {origin.node for k in kernels for nest in k.nests for origin in nest.origins}
    stored.update(step.call.origin.node for step in program.steps if isinstance(step, Extern))

    def fused(kernel: Kernel) -> list[Node]:
        own = {origin.node for nest in kernel.nests for origin in nest.origins}
        pending = [x.node for nest in kernel.nests for x in nest.origins if not nest.only_packs]
        inlined: set[Node] = set()
        while pending:
            operands = set(pending.pop().all_input_nodes) - stored - inlined
            inlined |= operands
            pending += operands
        return sorted(own.union(filter(_computes, inlined)))

    return {kernel: fused(kernel) for kernel in kernels}


def _computes(node: Node) -> bool:
    is_call = node.op == "call_function" and node.target is not operator.getitem
    return is_call and not aten_graph.is_view(node)


def _live_bytes(program: Program) -> list[int]:
    """During each step: the buffers that it or an earlier one made, and that are still needed."""
    lives = live_ranges(
        set(step.buffers).difference(step.scratch if isinstance(step, Kernel) else ())
        for step in program.steps
    )
    inputs, outputs = ({view.buffer for view in x} for x in (program.inputs, program.outputs))
    changes = [0] * (len(program.steps) + 1)
    for buffer in lives.keys() - inputs:
        (first, last), size = lives[buffer], ix.hint(buffer.bytes)
        changes[first] += size
        changes[-1 if buffer in outputs else last + 1] -= size
    return list(itertools.accumulate(changes[:-1]))


def _summary(kernel: Kernel, nodes: Sequence[Node], label: str, source: str) -> KernelSummary:
    stored = (origin.operator for origin in kernel.origins)
    words = dict.fromkeys(
        name.removeprefix("aten.").partition(".")[0].strip("_") for name in stored
    )
    sides = {(at.buffer, writes) for nest in kernel.nests for at, writes in nest.accesses()}
    return KernelSummary(
        name="_".join([label, *list(words)[:_OPERATORS_IN_A_NAME]]),
        operators=tuple(dict.fromkeys(map(aten_graph.operator_name, nodes))),
        lines=tuple(dict.fromkeys(node.meta.get("line", "?") for node in nodes)),
        flops=2 * sum(ix.hint(nest.multiply_adds * kernel.trips) for nest in kernel.nests),
        bytes=sum(ix.hint(buffer.bytes) for buffer, _ in sides if buffer not in kernel.scratch),
        source=source,
    )
