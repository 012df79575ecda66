"""From stages to loop nests: what is stored gets a buffer, a layout and a nest."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

from torchweft.ir import expr as ex
from torchweft.ir import index as ix
from torchweft.ir import stages
from torchweft.ir.buffer import Buffer
from torchweft.ir.dtypes import DType
from torchweft.ir.expr import Expr, Load
from torchweft.ir.index import Axis, Index, Shape, Size
from torchweft.ir.loops import (
    Extern,
    Fold,
    Loop,
    Nest,
    Program,
    Running,
    Scatter,
    Step,
    Store,
    View,
)
from torchweft.ir.machine import Machine, Machines
from torchweft.ir.microkernels import PANEL, Attention, Blocking, GroupedMatmul, Matmul, Pack
from torchweft.ir.mixed_radix import mixed_radix_digits
from torchweft.ir.simplify import simplified
from torchweft.ir.stages import Origin, Stage, TensorProgram
from torchweft.schedule import loop_order
from torchweft.schedule.blocking import choose_blocking
from torchweft.schedule.demand import demands, should_inline
from torchweft.schedule.loop_order import Role


def bufferise(program: TensorProgram, machines: Machines) -> Program:
    bufferiser = _Bufferiser(program, machines)
    return bufferiser.program(program, tuple(map(bufferiser.in_memory, program.inputs)))


def _probes(program: TensorProgram, views: dict[Stage, View]) -> dict[Any, View]:
    found = {}
    for node, value in program.values.items():
        read = value.at(*ix.axes(value.shape))
        if isinstance(read, stages.Read) and read.stage in views:
            place = views[read.stage].at(*read.indices)
            if layout := _strides_of(place, value.shape, range(len(value.shape))):
                found[node] = View(place.buffer, value.shape, *layout)
    return found


def _strides_of(load: Expr, extents: Shape, positions: range | tuple[int, ...]) -> Any:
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


def _is_mixed_radix(load: Expr, extents: Shape, positions: tuple[int, ...]) -> bool:
    if not isinstance(load, Load):
        return False
    offset = load.indices[0]
    is_plain = not any(isinstance(atom, ix.Masked | ex.Indirect) for atom in ix.atoms(offset))
    return is_plain and all(mixed_radix_digits(offset, Axis(n, extents[n])) for n in positions)


class _Bufferiser:
    _machine: Machine
    """That of the stage at hand."""

    def __init__(self, program: TensorProgram, machines: Machines) -> None:
        self.steps: list[Step] = []
        self.last_steps: list[Step] = []
        self._makers: dict[Buffer, _Bufferiser] = {}
        """In a loop's body: for each invariant, the bufferiser outside the loop."""
        self.views: dict[Stage, View] = {}
        self._machines = machines
        self._demands = demands(program)
        self._inlined: dict[Stage, Expr] = {}
        self._packed: dict[tuple[Any, ...], Buffer] = {}

    def in_memory(self, stage: stages.InMemory) -> View:
        size = ix.span(stage.shape, stage.strides)
        buffer = Buffer(stage.name, stage.dtype or DType.U8, size, device=stage.device)
        self.views[stage] = View(buffer, stage.shape, stage.strides)
        return self.views[stage]

    def program(self, program: TensorProgram, inputs: tuple[View, ...]) -> Program:
        for step in program.steps:
            self._add(step)
        outputs = tuple(self.views[output] for output in program.outputs)
        probes = partial(_probes, program, self.views)
        return Program(inputs, (*self.steps, *self.last_steps), outputs, program.saved, probes)

    def _add(self, step: Stage | stages.Call) -> None:
        if isinstance(step, stages.Call):
            operands = tuple(self.views[operand] for operand in step.operands)
            self.steps.append(Extern(step, operands, tuple(map(self.in_memory, step.results))))
        elif step in self._demands:
            self._machine = self._machines(step.device)
            getattr(self, f"_{type(step).__name__.lower()}")(step)

    def _resolved(self, expr: Expr) -> Any:
        return ex.Rewriter(rule=self._resolve_read)(expr)

    def _resolve_read(self, expr: Expr) -> Expr:
        if not isinstance(expr, stages.Read):
            return simplified(expr)
        if expr.stage in self.views:
            return self.views[expr.stage].at(*expr.indices)
        body = self._inlined[expr.stage]
        if expr.indices == ix.axes(expr.stage.shape):
            return body
        return ex.Rewriter(dict(enumerate(expr.indices)), simplified)(body)

    def _allocate(self, stage: Stage, like: Expr | None, strides: Shape | None = None) -> View:
        """Unless a reader wants another layout, the stage follows the data that it is made from."""
        assert stage.dtype is not None
        overlaps = strides is not None and ix.may_overlap(stage.shape, strides)
        if strides is None:
            offset = 0 if like is None else loop_order.leading_offset(like)
            order = self._demands[stage].order
            order = order or loop_order.memory_order(offset, range(len(stage.shape)))
            strides = ix.dense_strides(stage.shape, order)
        size = ix.span(stage.shape, strides)
        buffer = Buffer(
            stage.name, stage.dtype, size, device=stage.device, has_overlapping_layout=overlaps
        )
        self.views[stage] = View(buffer, stage.shape, strides)
        return self.views[stage]

    def _fill(self, origin: Origin, view: View, body: Expr) -> list[Nest]:
        if 0 in view.shape:
            return []
        # Along a stride of zero every element is the first.
        extents = tuple(1 if s == 0 else n for n, s in zip(view.shape, view.strides, strict=True))
        if extents != view.shape:
            body = ex.Rewriter(dict(enumerate(ix.axes(extents))))(body)
        return [
            loop_order.elementwise_nest(origin, extents, Store(view.at(*ix.axes(extents)), body))
        ]

    def _hostscalar(self, stage: stages.HostScalar) -> None:
        assert stage.dtype is not None
        self.views[stage] = View(Buffer(stage.name, stage.dtype, 1, stage.source), (), ())

    def _map(self, stage: stages.Map) -> None:
        body = self._resolved(stage.body)
        if should_inline(stage, body, self._demands[stage], self._machine):
            self._inlined[stage] = body
        else:
            self.steps += self._fill(stage.origin, self._allocate(stage, body), body)

    def _materialised(self, stage: stages.Materialised) -> None:
        body = self._resolved(stage.body)
        found = stage.may_alias and _strides_of(body, stage.shape, range(len(stage.shape)))
        if found and stage.strides is not None and body.buffer.host_source is None:
            wanted = zip(stage.shape, found[0], stage.strides, strict=True)
            if all(n == 1 or actual == stride for n, actual, stride in wanted):
                self.views[stage] = View(body.buffer, stage.shape, stage.strides, found[1])
                return
        view = self._allocate(stage, body, stage.strides)
        self.steps += self._fill(stage.origin, view, body)
        if stage.into:
            copied = view.at(*ix.axes(stage.shape))
            self.last_steps += self._fill(stage.origin, self.views[stage.into], copied)

    def _unrolled(self, stage: stages.Unrolled) -> None:
        view = self._allocate(stage, None, ix.dense_strides(stage.shape))
        resolve, total = ex.Rewriter(rule=self._resolve_read), ex.Folded(view.buffer.dtype, (), ())
        store: Any = partial(Fold, op="add", finish=total) if stage.folded else Store
        vector = len(stage.extents) - stage.folded - 1
        self.steps.append(
            Nest(
                origins=(stage.origin,),
                extents=stage.extents,
                stores=tuple(store(view.at(*at), resolve(x)) for at, x in stage.elements.items()),
                tiled_loops=tuple(range(vector)),
                vector=vector,
                folded=stage.folded,
            )
        )

    def _scan(self, stage: stages.Scan) -> None:
        body = self._resolved(stage.body)
        store = Running(self._allocate(stage, body).at(*ix.axes(stage.shape)), body, stage.op)
        self.steps.append(self._folding(stage.origin, stage.shape, [stage.dim], store))

    def _reduce(self, stage: stages.Reduce) -> None:
        body, extents = self._resolved(stage.body), stage.shape + stage.folded
        target = self._allocate(stage, body).at(*ix.axes(stage.shape))
        store = Fold(target, body, stage.op, self._resolved(stage.finish))
        nest = self._folding(stage.origin, extents, range(len(stage.shape), len(extents)), store)
        if nest.tiled_loops and nest.tiled_loops[0] >= len(nest.extents) - nest.folded:
            is_long_sum = stage.op == "add" and body.dtype is DType.F32
            self._add_split(nest, DType.F64 if is_long_sum else body.dtype)
        else:
            self.steps.append(nest)

    def _folding(self, origin: Origin, extents: Shape, folded: Any, store: Store) -> Nest:
        lanes, should_split = self._machine.lanes, self._machine.should_split
        return loop_order.folding_nest(origin, extents, folded, store, lanes, should_split)

    def _add_split(self, nest: Nest, dtype: DType) -> None:
        """Each task folds its own rows; a second nest folds the tasks' results in their order."""
        (fold,), tasks = nest.stores, self._machine.threads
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
        store, lanes = Fold(fold.target, parts, fold.op, finish), self._machine.lanes
        self.steps.append(
            loop_order.folding_nest(
                nest.origins[0], (*shape, tasks), [len(shape)], store, lanes, lambda *_: False
            )
        )

    def _update(self, stage: stages.Update) -> None:
        base = None if stage.base is None else self._resolved(stage.base)
        first = stage.writes[0]
        follows_values = base is None or (
            isinstance(base, ex.Const) and len(first.extents) == len(stage.shape)
        )
        view = self._allocate(stage, self._resolved(first.value) if follows_values else base)
        if base is not None:
            self.steps += self._fill(stage.origin, view, base)
        for write in stage.writes:
            resolve = ex.Rewriter(rule=self._resolve_read)
            coordinates = [resolve.index(index) for index in write.coordinates]
            target, value = view.at(*coordinates), resolve(write.value)
            picked = ex.indirects(coordinates)
            if not picked and not write.accumulates:
                nest = loop_order.elementwise_nest(
                    stage.origin, write.extents, Store(target, value)
                )
            else:
                roles = [
                    Role.PARALLEL if a in coordinates else Role.SERIAL
                    for a in ix.axes(write.extents)
                ]
                owner = (picked[0].index, picked[0].extent) if picked else (0, 1)
                scatter = Scatter(target, value, write.accumulates)
                nest = loop_order.scatter_nest(stage.origin, write.extents, roles, scatter, owner)
            self.steps.append(nest)

    def _operand(
        self,
        origin: Origin,
        extents: Shape,
        expr: Expr,
        positions: tuple[int, ...],
        is_row_major: bool = False,
    ) -> Load:
        """The operand as a load that is strided along `positions`, which may take a copy."""
        value = self._resolved(expr)
        if (found := _strides_of(value, extents, positions)) and not (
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
        self.steps += self._fill(origin, view, value)
        return view.at(*ix.axes(shape))

    def _view(self, origin: Origin, shape: Shape, expr: Expr) -> View:
        everywhere = tuple(range(len(shape)))
        place = self._operand(origin, shape, expr, everywhere)
        return View(place.buffer, shape, *_strides_of(place, shape, everywhere))

    def _loop(self, stage: stages.Loop) -> None:
        trip, inner = ix.Trip(*stage.shape), _Bufferiser(stage.body, self._machines)
        place = trip.extent - 1 - trip.index if stage.is_reversed else trip.index
        inputs, windows = iter(stage.body.inputs), dict[Buffer, Load]()
        for view, initial in zip(map(self.in_memory, stage.carries), stage.initial, strict=True):
            self.steps += self._fill(stage.origin, view, self._resolved(initial))
            inner.views[next(inputs)] = view
        for sequence, part in zip(stage.sequences, inputs, strict=False):
            whole = self._view(stage.origin, stage.shape + part.shape, sequence)
            window = inner.in_memory(replace(part, strides=whole.strides[1:]))
            inner.views[part] = window
            windows[window.buffer] = whole.at(place, *[0] * len(part.shape))
        for invariant, part in zip(stage.invariants, inputs, strict=True):
            inner.views[part] = self._view(stage.origin, part.shape, invariant)
            inner._makers[inner.views[part].buffer] = self
        body = inner.program(stage.body, tuple(map(inner.views.__getitem__, stage.body.inputs)))
        for stack, window in zip(stage.stacks, body.outputs, strict=True):
            windows[window.buffer] = self.in_memory(stack).at(place, *[0] * len(window.shape))
        self.steps.append(Loop(trip, body, windows))

    def _attend(self, stage: stages.Attend) -> None:
        operands = tuple(
            self._operand(
                stage.origin,
                stage.shape,
                expr,
                stages.ATTENTION_AXES[role],
                role in ("bias", "statistics"),
            )
            for role, expr in stage.operands.items()
        )
        value = ex.Apply(DType.F32, operands, (), "attend")
        stores = tuple(
            Store(self.in_memory(result).at(*at), value) for result, at in stage.results.values()
        )
        self.steps.append(
            Attention(
                origins=(stage.origin,),
                extents=stage.shape,
                stores=stores,
                tiled_loops=(0, 1, 8) if "grad_k" in stage.results else (0, 1, 2, 8),
                vector=5,
                settings=stage.settings,
                roles=(*stage.results, *stage.operands),
            )
        )

    def _pack(self, origin: Origin, right: Load, extents: Shape) -> Load:
        _, _, columns, depth = extents
        key = right.buffer, right.indices, columns, depth
        if key not in self._packed:
            panels: Size = ix.floordiv(columns + PANEL - 1, PANEL)
            buffer = Buffer(f"{right.buffer.name}_packed", right.dtype, panels * PANEL * depth)
            panel, column, k = ix.axes((panels, PANEL, depth))
            moved: dict[int, Index] = {2: panel * PANEL + column, 3: k}
            target = ex.load(buffer, (panel * PANEL + column) * depth + k)
            self._packed[key] = buffer
            self.steps.append(
                Pack(
                    origins=(origin,),
                    extents=(panels, PANEL, depth),
                    stores=(Store(target, ex.Rewriter(moved)(right)),),
                    tiled_loops=(0,),
                    vector=1,
                    columns=columns,
                )
            )
        _, _, column, k = ix.axes(extents)
        return ex.load(self._packed[key], column * depth + k)

    def _groupedcontract(self, stage: stages.GroupedContract) -> None:
        extents = (*stage.shape, stage.depth, stage.groups)
        operands = tuple(
            self._operand(stage.origin, extents, expr, positions)
            for expr, positions in (
                (stage.left, (1, 3)),
                (stage.right, (4, 3, 2)),
                (stage.ends, (4,)),
            )
        )
        target = self._allocate(stage, None, ix.dense_strides(stage.shape)).at(
            *ix.axes(stage.shape)
        )
        value = ex.Apply(target.dtype, operands, (), "grouped_mul")
        self.steps.append(
            GroupedMatmul(
                origins=(stage.origin,),
                extents=extents,
                stores=(Fold(target, value, "add", ex.Folded(target.dtype, (), ())),),
                tiled_loops=(0, 1),
                vector=2,
                folded=2,
                cuts_depth=stage.cuts_depth,
            )
        )

    def _contract(self, stage: stages.Contract) -> None:
        extents = (*stage.shape, stage.depth)
        left = self._resolved(stage.left)
        if not _is_mixed_radix(left, extents, (1, 3)):
            left = self._operand(stage.origin, extents, stage.left, (1, 3))
        right = self._operand(stage.origin, extents, stage.right, (3, 2))
        outside = self._makers.get(right.buffer)
        blocking = choose_blocking(extents, left, right, self._machine, outside is not None)
        if blocking is Blocking.PACKED_ROWS:
            right = (outside or self)._pack(stage.origin, right, extents)
        view = self._allocate(stage, None, ix.dense_strides(stage.shape))
        result = ex.Folded(left.dtype, (), ())
        nest = Matmul(
            origins=(stage.origin,),
            extents=extents,
            stores=(Fold(view.at(*ix.axes(stage.shape)), left * right, "add", result),),
            tiled_loops=(3,) if blocking is Blocking.DEPTH else (0, 1),
            vector=2,
            folded=1,
            blocking=blocking,
        )
        if blocking is Blocking.DEPTH:
            self._add_split(nest, left.dtype)
        else:
            self.steps.append(nest)
