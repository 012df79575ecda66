"""Loop nests over flat buffers, and the kernels that run them tile by tile.

A kernel cuts its work into `rows`. For each tile of rows it runs its nests in order, each over
the same fraction of its own outermost loop. Tiles touch disjoint parts of whatever is written, so
they may run in any order on any thread, and a buffer that never leaves the kernel is tile-local.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar

from torchweft.ir import index as ix
from torchweft.ir.buffer import Buffer
from torchweft.ir.dtypes import DType
from torchweft.ir.expr import Expr, Load, Rewriter, can_fault, indirects, load, walk
from torchweft.ir.index import Index, Shape, Size
from torchweft.ir.stages import Call, Origin


@dataclass(frozen=True)
class View:
    """A buffer as a tensor."""

    buffer: Buffer
    shape: Shape
    strides: Shape
    offset: Size = 0

    def at(self, *coordinates: Index) -> Load:
        return load(self.buffer, self.offset + ix.flat_offset(coordinates, self.strides))


@dataclass(frozen=True, eq=False)
class Store:
    """Puts `value` at `target` on every step."""

    target: Load
    value: Expr

    @property
    def exprs(self) -> tuple[Expr, ...]:
        return (self.value,)

    def rewritten(self, rewrite: Callable[[Any], Any]) -> Store:
        return replace(self, target=rewrite(self.target), value=rewrite(self.value))


@dataclass(frozen=True, eq=False)
class Scatter(Store):
    """Puts `value` at `target`, or adds it. Steps may meet at one place, so their order counts."""

    accumulates: bool
    is_atomic: bool = False
    """If set, steps of different tiles may meet too, in any order."""


@dataclass(frozen=True, eq=False)
class Running(Store):
    """Puts the fold so far at `target` on every step."""

    op: str


@dataclass(frozen=True, eq=False)
class Fold(Store):
    """Folds `value` over the nest's folded loops, then puts `finish` at `target`."""

    op: str
    finish: Expr

    @property
    def exprs(self) -> tuple[Expr, ...]:
        return self.value, self.finish

    def rewritten(self, rewrite: Callable[[Any], Any]) -> Store:
        target, value, finish = map(rewrite, (self.target, self.value, self.finish))
        return Fold(target, value, self.op, finish)


@dataclass(frozen=True, eq=False, kw_only=True)
class Nest:
    """Loops of `extents` around `stores`. In one step, every load comes before every store."""

    origins: tuple[Origin, ...]
    extents: Shape
    stores: tuple[Store, ...]
    tiled_loops: tuple[int, ...]
    """The loops that tiles may cut, outermost first."""
    vector: int
    """The loop whose steps share a vector."""
    folded: int = 0
    """How many of the innermost loops are reduced."""
    owner: tuple[Index, Size] | None = None
    """Set for a scatter cut by destination: a tile keeps the steps whose index is in its rows."""

    has_mixed_radix_loops: ClassVar[bool] = False
    """Whether a loop may walk several dimensions of an operand as one."""
    only_packs: ClassVar[bool] = False
    """Whether it just lays an operand out for another nest, which does the operator's work."""

    @property
    def title(self) -> str:
        return type(self).__name__.lower()

    @property
    def multiply_adds(self) -> Size:
        """Those of products, which are what a profile counts."""
        return 0

    @property
    def masks(self) -> tuple[ix.Masked, ...]:
        """It skips the steps where one of these is out of its range."""
        return ()

    @property
    def tiled_columns(self) -> Size | None:
        """The extent of its vector loop, where tiles must cut that as well."""
        return None

    @property
    def exprs(self) -> list[Expr]:
        """The values that it computes, those that its stores' offsets need included."""
        offsets = indirects(store.target.indices[0] for store in self.stores)
        return [atom.value for atom in offsets] + [e for s in self.stores for e in s.exprs]

    @cached_property
    def nodes(self) -> list[Expr]:
        return list(walk(*self.exprs))

    @cached_property
    def loads(self) -> list[Load]:
        return [expr for expr in self.nodes if isinstance(expr, Load)]

    @property
    def device(self) -> str:
        return self.stores[0].target.buffer.device

    @property
    def is_split(self) -> bool:
        """Whether tiles cut a reduced loop, each task leaving a partial result."""
        return any(store.target.buffer.is_partial for store in self.stores)

    @property
    def is_map(self) -> bool:
        """Whether its steps are independent, and each stores to a place of its own."""
        return not self.folded and all(type(store) is Store for store in self.stores)

    @cached_property
    def can_fault(self) -> bool:
        return any(map(can_fault, [*self.nodes, *(store.target for store in self.stores)]))

    @property
    def tiled_extent(self) -> Size:
        """The length of the range that tiles share out."""
        return (
            self.owner[1] if self.owner else ix.product(self.extents[n] for n in self.tiled_loops)
        )

    @cached_property
    def read(self) -> set[Buffer]:
        return {place.buffer for place in self.loads}

    @cached_property
    def written(self) -> set[Buffer]:
        return {store.target.buffer for store in self.stores}

    @cached_property
    def buffers(self) -> list[Buffer]:
        return list(dict.fromkeys(at.buffer for at, _ in self.accesses()))

    def accesses(self) -> Iterator[tuple[Load, bool]]:
        """Each place that it touches, and whether it writes there."""
        yield from ((read, False) for read in self.loads)
        yield from ((store.target, True) for store in self.stores)

    def rewritten(self, rewrite: Rewriter, **changes: Any) -> Nest:
        owner = self.owner and (rewrite.index(self.owner[0]), self.owner[1])
        stores = tuple(store.rewritten(rewrite) for store in self.stores)
        return replace(self, stores=stores, owner=owner, **changes)


@dataclass(frozen=True, eq=False, kw_only=True)
class Microkernel(Nest):
    """A nest that a target runs with a routine of its own. `ir/microkernels.py` declares them.

    Its loads and stores say what it reads and writes, so it fuses like any nest, but no pass
    changes its loops or merges it with another.
    """

    @property
    def is_map(self) -> bool:
        return False


@dataclass(frozen=True, eq=False)
class Kernel:
    nests: tuple[Nest, ...]
    rows: Size
    columns: Size | None
    """Set where tiles also cut each nest's vector loop, which then has this extent."""
    scratch: tuple[Buffer, ...]
    stretch: tuple[float, float] = 1, 1
    """Tuning's factors on the height and the width that the cost model gives its tiles."""
    trip: ix.Trip | None = None
    """Neighbours with the same counter are a loop's body. If the body is one kernel, each tile
    makes all the trips by itself."""
    tactics: int = 0
    """Flags with which tuning overrules the choices of the target's routines."""

    @property
    def trips(self) -> Size:
        return self.trip.extent if self.trip else 1

    @property
    def device(self) -> str:
        return self.nests[0].device

    @property
    def can_fault(self) -> bool:
        return any(nest.can_fault for nest in self.nests)

    @cached_property
    def read(self) -> set[Buffer]:
        return {buffer for nest in self.nests for buffer in nest.read}

    @cached_property
    def written(self) -> set[Buffer]:
        return {buffer for nest in self.nests for buffer in nest.written}

    @property
    def origins(self) -> list[Origin]:
        return list(dict.fromkeys(origin for nest in self.nests for origin in nest.origins))

    @cached_property
    def buffers(self) -> list[Buffer]:
        return list(dict.fromkeys(buffer for nest in self.nests for buffer in nest.buffers))


@dataclass(frozen=True, eq=False)
class Extern:
    """A call, with its tensors in memory."""

    call: Call
    operands: tuple[View, ...]
    results: tuple[View, ...]

    @property
    def can_fault(self) -> bool:
        return not self.call.transfer

    @property
    def read(self) -> set[Buffer]:
        return {view.buffer for view in self.operands}

    @property
    def written(self) -> set[Buffer]:
        return {view.buffer for view in self.results}

    @property
    def buffers(self) -> list[Buffer]:
        return [view.buffer for view in self.operands + self.results]


@dataclass(frozen=True, eq=False)
class Loop:
    """A region that is scheduled on its own, and whose kernels then take its place.

    The body overwrites those of its inputs that are carries. A window is a buffer of the body that
    stands for another part of an outer buffer on each trip, so the body's nests are analysed as if
    they ran once.
    """

    trip: ix.Trip
    body: Program
    windows: Mapping[Buffer, Load]
    """Where each starts."""

    @property
    def device(self) -> str:
        return self.body.steps[0].device

    @property
    def can_fault(self) -> bool:
        return any(step.can_fault for step in self.body.steps)

    @cached_property
    def read(self) -> set[Buffer]:
        return {self._outer(buffer) for step in self.body.steps for buffer in step.read}

    @cached_property
    def written(self) -> set[Buffer]:
        return {self._outer(buffer) for step in self.body.steps for buffer in step.written}

    @cached_property
    def buffers(self) -> list[Buffer]:
        return [*dict.fromkeys(self._outer(b) for step in self.body.steps for b in step.buffers)]

    def _outer(self, buffer: Buffer) -> Buffer:
        return self.windows[buffer].buffer if buffer in self.windows else buffer

    def rewritten(self, rewrite: Rewriter) -> Loop:
        def moved(place: Load) -> Any:
            return rewrite(place)

        inputs = (
            replace(view, buffer=moved(load(view.buffer, 0)).buffer) for view in self.body.inputs
        )
        steps = (nest.rewritten(rewrite) for nest in self.body.steps)
        body = replace(self.body, inputs=tuple(inputs), steps=tuple(steps))
        return Loop(self.trip, body, {name: moved(at) for name, at in self.windows.items()})


Step = Nest | Kernel | Extern | Loop


@dataclass(frozen=True, eq=False)
class Program:
    """Steps are nests before fusion and kernels after. See `TensorProgram` for `saved`."""

    inputs: tuple[View, ...]
    steps: tuple[Any, ...]
    outputs: tuple[View, ...]
    saved: int
    probes: Callable[[], Mapping[Any, View]] = dict
    """Where nodes of the ATen graph have their values, once all writes to that buffer have run."""


def identity(op: str, dtype: DType) -> float:
    """Where a fold by `op` starts."""
    least, greatest = dtype.limits
    return {"add": 0, "mul": 1, "max": least, "min": greatest}[op]
