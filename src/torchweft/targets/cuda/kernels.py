"""The body of a Triton function that runs one tile of a kernel.

A tile's threads see each other's stores only after a barrier, so one goes wherever two nests meet
in memory, and between the loads and the stores of a nest that works in place.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from functools import partial

from torchweft.ir import expr as ex
from torchweft.ir import index as ix
from torchweft.ir.buffer import Buffer
from torchweft.ir.dtypes import DType
from torchweft.ir.loops import Fold, Kernel, Running, Scatter, Store, identity
from torchweft.targets.cuda.blocks import Layout, Walk, Walks
from torchweft.targets.cuda.machine import GPU
from torchweft.targets.cuda.values import TYPES, ValueWriter, literal, operation

_BARRIER = "tl.debug_barrier()"
_X, _R = 0, 1
_ALIGNED_ROWS = 16


def write_body(kernel: Kernel, layout: Layout) -> ValueWriter:
    """Written twice: the first time shows which scratch never has to leave the registers."""
    trial = _KernelWriter(kernel, layout, ())
    return _KernelWriter(kernel, layout, set(kernel.scratch) - trial.values.loaded).values


class _KernelWriter:
    def __init__(self, kernel: Kernel, layout: Layout, unstored: Collection[Buffer]) -> None:
        self._is_flat = all(walk.block[_R] == 1 for walk in layout.walks)
        self.values = values = ValueWriter(self._shape(1, 1))
        self._kernel, self._tile_rows, self._unstored = kernel, layout.tile_rows, unstored
        self._height = str(layout.tile_rows) if layout.tile_rows else values.let(self._share())
        self._begin = values.let(f"tile * {self._height}")
        self._in_order(layout.loops, self._walk_together)

    def _in_order(self, parts: Sequence[Walks], write: Callable[[Walks], None]) -> None:
        """With a barrier before each part that meets an earlier one in memory."""
        values, loaded = self.values, set[Buffer]()
        read: set[Buffer] = set()
        written: set[Buffer] = set()
        for walks in parts:
            start, values.loaded, values.names = len(values.lines), set(), {}
            write(walks)
            stored = {b for walk in walks for b in walk.nest.written}.difference(self._unstored)
            if values.loaded & written or stored & (read | written):
                values.lines.insert(start, _BARRIER)
                read, written = set(), set()
            read, written = read | values.loaded, written | stored
            loaded |= values.loaded
        values.loaded = loaded

    def _walk_together(self, walks: Walks) -> None:
        each = [(walk,) for walk in walks]
        self._loop(walks[0], _X, lambda: self._in_order(each, lambda one: self._across_rows(*one)))

    def _share(self) -> str:
        """The rows of one program of a split kernel."""
        unit = _ALIGNED_ROWS if ix.hint(self._kernel.rows) >= 64 * GPU.threads else 1
        return f"tl.cdiv(rows, {GPU.threads * unit}) * {unit}"

    def _shape(self, height: int, width: int) -> str:
        return f"({height},)" if self._is_flat else f"({height}, {width})"

    def _loop(self, walk: Walk, axis: int, body: Callable[[], None]) -> None:
        """Runs `body` on each block along the axis: with no loop, where one block is enough."""
        values, extent, block = self.values, walk.nest.extents[axis], walk.block[axis]
        if extent == 1:
            values.counters[axis] = values.masks[axis] = ""
            return body()
        if axis == (_X if self._tile_rows else _R):
            per_row = ix.floordiv(extent, self._kernel.rows)
            scale = "" if per_row == 1 else f" * ({values.index(per_row)})"
            first, last = self._begin + scale, f"({self._begin} + {self._height}){scale}"
            length = per_row * self._tile_rows if self._tile_rows else None
            ends, stop = [f"rows{scale}"], f"tl.minimum({last}, rows{scale})"
        else:
            first, last = "0", values.index(extent)
            length, ends, stop = extent, [], last
        ends += [] if isinstance(length, int) and length % block == 0 else [last]

        def on_block(start: str) -> None:
            dims = "" if self._is_flat else ("[:, None]", "[None, :]")[axis]
            counter = values.let(f"{start} + tl.arange(0, {block}){dims}.to(INDEX)", "xr"[axis])
            inside = " & ".join(f"({counter} < {end})" for end in ends)
            values.counters[axis], values.masks[axis] = counter, inside and values.let(inside, "m")
            body()

        if isinstance(length, int) and 0 < length <= block:
            return on_block(first)
        start, outer = values.fresh("start"), (values.lines, values.known, values.names)
        values.lines, values.known, values.names = [], values.known.new_child(), {}
        on_block(start)
        inner = values.lines
        values.lines, values.known, values.names = outer
        if inner:
            values.lines.append(f"for {start} in range({first}, {stop}, {block}):")
            values.lines += (f"    {line}" for line in inner)

    def _across_rows(self, walk: Walk) -> None:
        values, (height, width) = self.values, walk.block
        totals: dict[Store, str] = {}
        for store in walk.nest.stores:
            if isinstance(store, Fold | Running):
                shape = self._shape(height, width if isinstance(store, Fold) else 1)
                totals[store], dtype = values.fresh("total"), store.value.dtype
                values.lines.append(
                    f"{totals[store]} = {literal(identity(store.op, dtype), dtype, shape)}"
                )
        self._loop(walk, _R, partial(self._step, walk, totals))
        results: list[tuple[Store, str]] = []
        for fold in (store for store in totals if isinstance(store, Fold)):
            folded = self._across(fold.op, totals[fold], fold.value.dtype, width)
            values.names = {e: folded for e in ex.walk(fold.finish) if isinstance(e, ex.Folded)}
            values.define(fold.finish)
            results.append((fold, values.names[fold.finish]))
        self._store(walk, results, [_X])

    def _across(self, op: str, block: str, dtype: DType, width: int) -> str:
        """Folds each row of the block. Triton widens narrow integers for that."""
        if dtype is DType.BOOL:
            op = {"add": "max", "mul": "min"}.get(op, op)
        name = self.values.fresh("v")
        folded = block if width == 1 else f"weft.fold_{op}({block}).to({TYPES[dtype.compute]})"
        self.values.lines.append(f"{name} = {folded}")
        return name

    def _step(self, walk: Walk, totals: dict[Store, str]) -> None:
        values, results = self.values, list[tuple[Store, str]]()
        for store in walk.nest.stores:
            values.define_indirects(store.target)
            values.define(store.value)
            value, dtype = values.names[store.value], store.value.dtype
            if isinstance(store, Fold | Running):
                total = totals[store]
                if values.masks[_R]:
                    nothing = literal(identity(store.op, dtype), dtype)
                    value = values.let(f"tl.where({values.masks[_R]}, {value}, {nothing})")
                if isinstance(store, Running):
                    value, so_far = self._scanned(walk, store, value, total)
                    results.append((store, so_far))
                values.lines.append(f"{total} = {operation(store.op, dtype, total, value)}")
            else:
                results.append((store, value))
        self._store(walk, results, [_X, _R])

    def _scanned(self, walk: Walk, store: Running, value: str, before: str) -> tuple[str, str]:
        """The fold of each row of the block, and the running fold at each of its elements."""
        values, dtype = self.values, store.value.dtype
        block = values.let(f"tl.broadcast_to({value}, {self._shape(*walk.block)})")
        scan = {"add": "tl.cumsum", "mul": "tl.cumprod"}[store.op]
        running = block if walk.block[_R] == 1 else f"{scan}({block}, 1).to({block}.dtype)"
        so_far = values.let(operation(store.op, dtype, before, running))
        return self._across(store.op, block, dtype, walk.block[_R]), so_far

    def _store(self, walk: Walk, results: list[tuple[Store, str]], axes: list[int]) -> None:
        values, (height, width) = self.values, walk.block
        kept = [(s, value) for s, value in results if s.target.buffer not in self._unstored]
        if any(store.target.buffer in values.loaded for store, _ in kept):
            values.lines.append(_BARRIER)
        for store, value in kept:
            spread = values.let(
                f"tl.full({self._shape(height, width if _R in axes else 1)}, 0, INDEX)"
            )
            if store.target.buffer.is_partial:
                spread += f" + tile * ({values.index(walk.nest.extents[_X])})"
            adds = isinstance(store, Scatter) and store.accumulates
            values.store(store.target, value, spread, values.mask(axes), adds)
        for store, value in results:
            values.overwrite(store.target, None if isinstance(store, Scatter) else value)
