"""A compiled program at fixed sizes, as the stages of an assembly."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import sympy
from torch.fx import Node
from torch.fx.node import map_aggregate
from torch.utils._pytree import tree_leaves

from torchweft.core import graph as aten_graph
from torchweft.core.errors import Unsavable
from torchweft.core.symbolic import evaluator
from torchweft.ir import index as ix
from torchweft.ir.buffer import Buffer
from torchweft.ir.index import Size
from torchweft.ir.loops import Extern, Kernel, View
from torchweft.lowering.values import TORCH_TYPES
from torchweft.runtime import plan
from torchweft.runtime.executable import Executable
from torchweft.saving import codec, operators
from torchweft.saving.assembly import Assembly
from torchweft.saving.codec import Reference
from torchweft.saving.entries import Entry, Role, Window

_STEP_FIELDS, _ARGUMENT_FIELDS = 4, 6
_FAILURES = {IndexError: "INDEX_ERROR", RuntimeError: "RUNTIME_ERROR"}


@dataclass(frozen=True)
class Segment:
    """The initialisers of a `Plan` of launch.c, and the faults of each of its steps."""

    head: Sequence[int]
    tables: dict[str, list[list[Any]]]
    faults: list[list[tuple[str, str]]]


class ProgramWriter:
    """`inputs` has the entry of each input of the program."""

    def __init__(self, assembly: Assembly, executable: Executable, inputs: Sequence[int]) -> None:
        self._assembly, self._executable, program = assembly, executable, executable.program
        self._entries = {view.buffer: n for view, n in zip(program.inputs, inputs, strict=True)}
        self._whole = set(program.inputs)
        """The views that their entries are, as tensors."""
        self._known: dict[Any, int] = {}

        runs = _runs(program.steps)
        used = [list(dict.fromkeys(b for step in run for b in step.buffers)) for run in runs]
        users = Counter(buffer for buffers in used for buffer in buffers)
        users.update(view.buffer for view in (*program.inputs, *program.outputs))
        for run, buffers in zip(runs, used, strict=True):
            if isinstance(run[0], Extern):
                self._call(run[0])
            else:
                self._segment(run, buffers, [b for b in buffers if users[b] > 1])
            users.subtract(buffers)
            finished = [self._entries[b] for b in buffers if not users[b] and b in self._entries]
            assembly.stages[-2 if isinstance(run[0], Extern) else -1].frees += finished
        self.outputs = [*map(self._window, program.outputs)]

    def _evaluate(self, expr: Any) -> Any:
        if any(s.name not in self._assembly.values for s in getattr(expr, "free_symbols", ())):
            raise Unsavable(
                "the shape of a tensor depends on the values of another, as after `nonzero` or a "
                "boolean index. Multiply by the mask or use `torch.where` instead"
            )
        return evaluator(expr)(self._assembly.values)

    def _size(self, size: Size) -> int:
        for atom in ix.atoms(size):
            if isinstance(atom, ix.Symbol) and atom not in self._known:
                self._known[atom] = self._evaluate(atom.source)
        return ix.value_at(size, self._known)

    def _entry(self, buffer: Buffer) -> int:
        if buffer not in self._entries:
            flat = Entry.dense(Role.TEMPORARY, TORCH_TYPES[buffer.dtype], [self._size(buffer.size)])
            self._entries[buffer] = self._assembly.allocate(flat)
            self._assembly.computed.add(self._entries[buffer])
        return self._entries[buffer]

    def _window(self, view: View) -> Window:
        shape, strides = (tuple(map(self._size, sizes)) for sizes in (view.shape, view.strides))
        return Window(self._entry(view.buffer), shape, strides, self._size(view.offset))

    def _segment(self, kernels: list[Kernel], used: list[Buffer], shared: list[Buffer]) -> None:
        assembly, code = self._assembly, self._executable.code
        entries = {b: self._entry(b) for b in used if b in self._entries}
        entries |= {b: self._entry(b) for b in shared if b.host_source is None}
        for buffer in used:
            if buffer.host_source is not None:
                cell = assembly.cell(float if buffer.dtype.is_float else int)
                entries[buffer] = assembly.store(assembly.number(buffer.host_source), cell)
        places = {buffer: (plan.ARENA + entry, 0) for buffer, entry in entries.items()}
        planner = plan.Planner(kernels, code, set(places), self._executable.machine)
        planned = planner(self._size, places)
        head, kernel_table, step_table, argument_table = planned.tables
        functions = [code.functions[nest] for kernel in kernels for nest in kernel.nests]
        steps = zip(functions, _rows(step_table, _STEP_FIELDS), strict=True)
        tables = {
            "Kernel": _rows(kernel_table, len(kernel_table) // len(kernels)),
            "Step": [[function.name, *row[1:]] for function, row in steps],
            "Argument": _rows(argument_table, _ARGUMENT_FIELDS),
        }
        faults = [[(_FAILURES[x.exception], x.message) for x in f.faults] for f in functions]
        assembly.reserve_arena(planned.arena_bytes)
        assembly.run(f"RUN(segment{len(assembly.segments)})")
        assembly.segments.append(Segment(head[2 : -len(tables)], tables, faults))

    def _call(self, step: Extern) -> None:
        assembly, node, operands = self._assembly, step.call.origin.node, iter(step.operands)

        def referenced(value: Any) -> Any:
            if isinstance(value, sympy.Basic):
                return Reference("number", assembly.store(assembly.number(value)))
            if not isinstance(value, Node):
                return value
            view = next(operands)
            assembly.computed.discard(self._entry(view.buffer))
            if view in self._whole:
                return Reference("tensor", self._entry(view.buffer))
            return Reference("window", vars(self._window(view)))

        is_ordered = node.target is aten_graph.ordered
        passed = node.args[2:] if is_ordered else node.args, node.kwargs
        try:
            call = operators.describe(aten_graph.operator_of(node))
            call["arguments"] = codec.encode(map_aggregate(passed, referenced))
        except Unsavable as cause:
            origin = step.call.origin
            raise Unsavable(f"{origin.line} calls {origin.operator}, and {cause}") from None
        call["results"] = self._results(
            step, node.meta["type"][1] if is_ordered else node.meta["type"]
        )
        assembly.call(call)

    def _results(self, step: Extern, kinds: Any) -> list[Any]:
        """What becomes of each leaf of the operator's result."""
        assembly, views = self._assembly, iter(step.results)
        results: list[Any] = []
        for n, kind in enumerate(tree_leaves(kinds)):
            symbol = kind.lhs if isinstance(kind, sympy.Eq) else kind
            if isinstance(kind, aten_graph.TensorType):
                if kind.device.type != "cpu":
                    raise Unsavable(f"{step.call.origin.line} makes a tensor on {kind.device}")
                view, is_opaque = next(views), n in step.call.invoke.workspaces  # type: ignore[attr-defined]
                layout = ((), ()) if is_opaque else (kind.shape, kind.strides)
                shape, strides = (tuple(map(self._evaluate, sizes)) for sizes in layout)
                entry = assembly.entries.add(Entry(Role.TEMPORARY, kind.dtype, shape, strides))
                self._entries[view.buffer] = entry
                self._whole.add(view)
                results.append({"opaque" if is_opaque else "tensor": entry})
            elif isinstance(symbol, sympy.Symbol) and symbol.name in step.call.binds:
                cell = assembly.cell(int if symbol.is_integer else float)
                assembly.symbols[symbol.name] = assembly.read(cell)
                results.append({"number": cell})
            else:
                results.append(None)
        return results


def _runs(steps: Sequence[Kernel | Extern]) -> list[list[Any]]:
    groups = itertools.groupby(steps, lambda step: step if isinstance(step, Extern) else None)
    return [list(run) for _, run in groups]


def _rows(table: Sequence[int], width: int) -> list[list[Any]]:
    return [list(table[at : at + width]) for at in range(0, len(table), width)]
