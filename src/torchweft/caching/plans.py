"""`pipeline.compile`, which runs only if no process has yet compiled the same graph alike."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from torch.fx import Graph

from torchweft import pipeline
from torchweft.caching.store import Key, key_of
from torchweft.core.errors import UnserialisablePlan
from torchweft.core.options import Options
from torchweft.core.records import GraphRecord
from torchweft.ir.index import Shape
from torchweft.ir.plan import Plan
from torchweft.ir.plan_formats import from_bytes, to_bytes
from torchweft.lowering.sizes import Sizes
from torchweft.pipeline import Activations
from torchweft.targets.registry import Targets


class Compiled(NamedTuple):
    plan: Plan
    strides: list[Shape]
    """Of each output of the graph, for a backward that takes some of them."""


class _Stored(NamedTuple):
    plan: bytes
    strides: list[Shape]
    conditions: list[tuple[Any, bool]]
    """What lowering asked about the sizes, with the answers."""
    lines: list[str]
    kernels: list[tuple[str, str]]
    """The name of each, in two parts: its numbers in the process that compiled it, and the rest."""


def compile_or_recall(
    graph: Graph,
    targets: Targets,
    options: Options,
    sizes: Sizes,
    record: GraphRecord,
    activations: Activations,
) -> Compiled:
    key = key_of(lambda: (graph, targets, options, activations), sizes)
    compile = partial(pipeline.compile, graph, targets, options, activations=activations)
    if key and (stored := key.read(partial(_fits, sizes))):
        sizes.guard(condition for condition, _ in stored.conditions)
        plan = from_bytes(stored.plan, _new_names(stored, key, record))
        _compile_for_reports(plan, lambda own: compile(Sizes.knowing(key.facts), own), record)
        record.finish("cache")
        return Compiled(plan, stored.strides)
    plan = compile(sizes, record)
    scheduled = record.scheduled[plan]
    compiled = Compiled(plan, [view.strides for view in scheduled.program.outputs])
    if key:
        _store(compiled, [(x, sizes.holds(x)) for x in scheduled.conditions], key, record)
        record.finish("cache")
    return compiled


def _fits(sizes: Sizes, stored: _Stored) -> bool:
    return all(sizes.holds(condition) == answer for condition, answer in stored.conditions)


def _store(compiled: Compiled, conditions: list[Any], key: Key, record: GraphRecord) -> None:
    kernels = [
        (prefix := record.kernel_prefix(n), kernel.name.removeprefix(prefix))
        for n, kernel in enumerate(compiled.plan.summary.kernels)
    ]
    try:
        key.write(
            _Stored(to_bytes(compiled.plan), compiled.strides, conditions, key.lines, kernels)
        )
    except UnserialisablePlan:
        return


def _new_names(stored: _Stored, key: Key, record: GraphRecord) -> dict[str, str]:
    return dict(zip(stored.lines, key.lines, strict=True)) | {
        prefix + rest: record.kernel_prefix(n) + rest
        for n, (prefix, rest) in enumerate(stored.kernels)
    }


def _compile_for_reports(
    plan: Plan, compile: Callable[[GraphRecord], Plan], record: GraphRecord
) -> None:
    """Traces, profiles and `check` show what the passes made, so the first of them runs those."""
    own, alive = GraphRecord(record.number, kernels=[*record.kernels]), weakref.ref(plan)

    def run_passes(record: GraphRecord) -> None:
        again = compile(own)
        record.traces.extend(own.traces)
        if (loaded := alive()) is not None:
            record.scheduled[loaded] = own.scheduled[again]

    record.postponed.append(run_passes)
