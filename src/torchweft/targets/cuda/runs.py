"""Plans a run of steps on one GPU: which calls may join it, and where its buffers lie."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import sympy
import torch

from torchweft.compat.private import OpOverload
from torchweft.compat.pytree import tree_leaves
from torchweft.core import graph as aten_graph
from torchweft.ir import formulas, plan
from torchweft.ir.loops import Extern
from torchweft.lowering.calls import arguments_of
from torchweft.targets.buffers import BufferTable

_FEWEST_GRAPHED = 3
"""A replay and its copies take as long to start as this many launches."""
_UNSAFE_TAGS = (
    torch.Tag.cudagraph_unsafe,
    torch.Tag.data_dependent_output,
    torch.Tag.dynamic_output_shape,
)
# No tag says so, but operators with these words in their names may wait for the GPU.
_UNSAFE_WORDS = frozenset(
    """
    linalg cholesky lu solve geqrf ormqr index put take masked interleave segment isin embedding
    ctc histc histogram mode median nanmedian multinomial normal rnn pack nested sparse quantize
    fq amp assert grouped
    """.split()
)
_WITH_OUT = {
    f"aten.{name}.default": f"aten.{name}.out" for name in ("mm", "bmm", "addmm", "baddbmm")
}


def can_be_captured(step: Extern) -> bool:
    """Whether all that the call does is to queue work on one GPU, the same for the same sizes."""
    call, op = step.call, aten_graph.operator_of(step.call.origin.node)
    if aten_graph.is_view(call.origin.node):  # Its result would lie in the arena.
        return False
    if call.is_library:
        return True
    op = op.op if isinstance(op, aten_graph.OnCopies) else op
    if not isinstance(op, OpOverload) or op.namespace != "aten" or call.binds:
        return False
    return not (
        any(tag in op.tags for tag in _UNSAFE_TAGS)
        or not _UNSAFE_WORDS.isdisjoint(op.overloadpacket.__name__.split("_"))
        or len({buffer.device for buffer in step.buffers}) > 1
        or any(map(_differs_between_calls, tree_leaves(arguments_of(call.origin.node))))
    )


def _differs_between_calls(argument: Any) -> bool:
    is_rate = isinstance(argument, sympy.Expr) and not argument.is_integer
    return is_rate or isinstance(argument, torch.Generator)


def plan_run(
    device: str, steps: Sequence[plan.Step], table: BufferTable, records_graphs: bool
) -> plan.DeviceRun:
    """What the run both allocates and frees goes in the arena. The rest is allocated first."""
    steps = [each for step in steps for each in _with_given_result(step)]
    allocated = {n for step in steps if isinstance(step, plan.Allocate) for n in step.buffers}
    freed = {n for step in steps if isinstance(step, plan.Free) for n in step.buffers}
    events = (step.buffers for step in steps if isinstance(step, plan.Allocate | plan.Free))
    in_arena = (tuple(n for n in event if n in allocated and n in freed) for event in events)
    return plan.DeviceRun(
        device,
        tuple(step for step in steps if not isinstance(step, plan.Allocate)),
        tuple(filter(None, in_arena)),
        tuple(sorted(allocated - freed)),
        _boundary(steps, allocated, freed, table) if records_graphs else None,
    )


def _with_given_result(step: plan.Step) -> Iterator[plan.Step]:
    """A product can write where it is told to."""
    if isinstance(step, plan.Call) and step.operator in _WITH_OUT:
        view = step.results[0].view
        yield plan.Allocate((view.buffer,))
        keywords = plan.Keywords((*step.keywords.items, ("out", view)))
        step = replace(step, operator=_WITH_OUT[step.operator], keywords=keywords)
    yield step


def _boundary(
    steps: Sequence[plan.Step], allocated: set[int], freed: set[int], table: BufferTable
) -> plan.GraphBoundary | None:
    launches = [step for step in steps if isinstance(step, plan.Launch)]
    members = [member for launch in launches for member in launch.members]
    calls = [step for step in steps if isinstance(step, plan.Call)]
    if len(launches) + len(calls) < _FEWEST_GRAPHED:
        return None
    arguments = [*_leaves(tuple((call.arguments, call.keywords) for call in calls))]
    results = [result.view for call in calls for result in call.results]
    views = [*(x for x in arguments if isinstance(x, plan.View)), *results]
    used = {n for member in members for n in member.buffers} | {view.buffer for view in views}
    new = allocated.union(view.buffer for view in results)
    taken, made = used - new, new - freed
    views += (table.tensors[n] for n in used)
    sizes = [*((x.shape, x.strides, x.offset) for x in views), *(x.sizes for x in members)]
    key = {*formulas.symbols_in(tuple(sizes))}
    key.update(x.value for x in arguments if isinstance(x, plan.Number))
    written = taken.intersection(n for launch in launches for n in launch.written)
    parts: list[Any] = [tuple(sorted(x)) for x in (taken, written, made, taken & freed, key)]
    return plan.GraphBoundary(*parts)


def _leaves(argument: Any) -> Iterator[Any]:
    items = argument.items if isinstance(argument, plan.Keywords) else argument
    if isinstance(items, tuple):
        yield from (leaf for item in items for leaf in _leaves(item))
    else:
        yield argument
