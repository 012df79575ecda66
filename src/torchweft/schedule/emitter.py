"""The buffers and the nests of a program, while its stages are taken in order."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from typing import Any

from torchweft.ir import expr as ex
from torchweft.ir import index as ix
from torchweft.ir import stages
from torchweft.ir.buffer import Buffer
from torchweft.ir.dtypes import DType
from torchweft.ir.expr import Expr, Load
from torchweft.ir.index import Axis, Shape
from torchweft.ir.loops import (
    Fold,
    Nest,
    Program,
    Step,
    Store,
    View,
)
from torchweft.ir.machine import Machine, Machines
from torchweft.ir.simplify import simplified
from torchweft.ir.stages import Origin, Stage, TensorProgram
from torchweft.schedule import loop_order
from torchweft.schedule.demand import demands


def strides_of(load: Expr, extents: Shape, positions: range | tuple[int, ...]) -> Any:
    """The strides of a load along some loops and the rest of its offset, if it is that simple."""
    if not isinstance(load, Load):
        return None
    offset = load.indices[0]
    strides = tuple(ix.coefficient(offset, Axis(n, extents[n])) for n in positions)
    rest = offset - ix.flat_offset([ix.axes(extents)[n] for n in positions], strides)
    for atom in ix.atoms(rest):
        is_strided = isinstance(atom, Axis) and atom.position in positions
        if is_strided or isinstance(atom, ix.Masked | ex.Indirect):
            return None
    return (strides, rest) if all(map(ix.is_size, strides)) else None


class Emitter:
    machine: Machine
    """That of the stage at hand."""

    def __init__(self, program: TensorProgram, machines: Machines) -> None:
        self.machines, self.demands = machines, demands(program)
        self.steps: list[Step] = []
        self.last_steps: list[Step] = []
        """They overwrite inputs."""
        self.views: dict[Stage, View] = {}
        self.inlined: dict[Stage, Expr] = {}
        self.packed: dict[tuple[Any, ...], Buffer] = {}
        self.makers: dict[Buffer, Emitter] = {}
        """In a loop's body: for each invariant, the emitter outside the loop."""
        self.inputs: set[Buffer] = set()
        self.models: dict[Hashable, Program] = {}
        """For the body of each region, and the layouts of its operands."""
        self.probes: list[Callable[[], Mapping[Any, View]]] = []
        self._host_scalars: dict[Any, Buffer] = {}

    def shared(self, scalar: Buffer) -> Buffer:
        """The host works out each number once."""
        return self._host_scalars.setdefault(scalar.host_source, scalar)

    def in_memory(self, stage: stages.InMemory) -> View:
        size = ix.span(stage.shape, stage.strides)
        buffer = Buffer(stage.name, stage.dtype or DType.U8, size, device=stage.device)
        self.views[stage] = View(buffer, stage.shape, stage.strides)
        return self.views[stage]

    def resolved(self, expr: Expr) -> Any:
        return ex.Rewriter(rule=self.resolve_read)(expr)

    def resolve_read(self, expr: Expr) -> Expr:
        if not isinstance(expr, stages.Read):
            return simplified(expr)
        if expr.stage in self.views:
            return self.views[expr.stage].at(*expr.indices)
        body = self.inlined[expr.stage]
        if expr.indices == ix.axes(expr.stage.shape):
            return body
        return ex.Rewriter(dict(enumerate(expr.indices)), simplified)(body)

    def allocate(self, stage: Stage, like: Expr | None, strides: Shape | None = None) -> View:
        """Unless a reader wants another layout, the stage follows the data that it is made from."""
        assert stage.dtype is not None
        overlaps = strides is not None and ix.may_overlap(stage.shape, strides)
        if strides is None:
            offset = 0 if like is None else loop_order.leading_offset(like)
            order = self.demands[stage].order
            order = order or loop_order.memory_order(offset, range(len(stage.shape)))
            strides = ix.dense_strides(stage.shape, order)
        size = ix.span(stage.shape, strides)
        buffer = Buffer(
            stage.name, stage.dtype, size, device=stage.device, has_overlapping_layout=overlaps
        )
        self.views[stage] = View(buffer, stage.shape, strides)
        return self.views[stage]

    def fill(self, origin: Origin, view: View, body: Expr) -> list[Nest]:
        if 0 in view.shape:
            return []
        # Along a stride of zero every element is the first.
        extents = tuple(1 if s == 0 else n for n, s in zip(view.shape, view.strides, strict=True))
        if extents != view.shape:
            body = ex.Rewriter(dict(enumerate(ix.axes(extents))))(body)
        return [
            loop_order.elementwise_nest(origin, extents, Store(view.at(*ix.axes(extents)), body))
        ]

    def add_split(self, nest: Nest, dtype: DType) -> None:
        """Each task folds its own rows; a second nest folds the tasks' results in their order."""
        (fold,), tasks = nest.stores, self.machine.threads
        assert isinstance(fold, Fold)
        shape = nest.extents[: -nest.folded]
        count, place = ix.product(shape), ix.flat_offset(ix.axes(shape), ix.dense_strides(shape))
        name = f"{fold.target.buffer.name}_parts"
        partials = Buffer(name, dtype, count * tasks, is_partial=True, device=nest.device)
        so_far = ex.Folded(fold.value.dtype, (), ()).to(dtype)
        part = Fold(ex.load(partials, place), fold.value, fold.op, so_far)
        self.steps.append(replace(nest, stores=(part,)))

        whole = ex.Folded(dtype, (), ()).to(fold.value.dtype)
        finish = ex.Rewriter(rule=lambda e: whole if isinstance(e, ex.Folded) else e)(fold.finish)
        parts = ex.load(partials, ix.axes((*shape, tasks))[-1] * count + place)
        store, lanes = Fold(fold.target, parts, fold.op, finish), self.machine.lanes
        self.steps.append(
            loop_order.folding_nest(
                nest.origins[0], (*shape, tasks), [len(shape)], store, lanes, lambda *_: False
            )
        )

    def operand(
        self,
        origin: Origin,
        extents: Shape,
        expr: Expr,
        positions: tuple[int, ...],
        is_row_major: bool = False,
    ) -> Load:
        """The operand as a load that is strided along `positions`, which may take a copy."""
        value = self.resolved(expr)
        if (found := strides_of(value, extents, positions)) and not (
            is_row_major and found[0][-1] not in (0, 1)
        ):
            return value
        shape = tuple(extent if n in ex.loops_of(value) else 1 for n, extent in enumerate(extents))
        order = loop_order.memory_order(
            0 if is_row_major else loop_order.leading_offset(value), positions
        )
        strides = ix.dense_strides(
            shape, [*(n for n in range(len(shape)) if n not in positions), *order]
        )
        view = View(
            Buffer(f"operand{len(self.steps)}", value.dtype, ix.product(shape)), shape, strides
        )
        self.steps += self.fill(origin, view, value)
        return view.at(*ix.axes(shape))

    def view(self, origin: Origin, shape: Shape, expr: Expr) -> View:
        everywhere = tuple(range(len(shape)))
        place = self.operand(origin, shape, expr, everywhere)
        return View(place.buffer, shape, *strides_of(place, shape, everywhere))
