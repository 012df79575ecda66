"""A loop nest as a C function over one tile, with each value as far out as it can be."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from torchweft.ir import expr as ex
from torchweft.ir import index as ix
from torchweft.ir.dtypes import DType
from torchweft.ir.loops import Fold, Nest, Running, Scatter, identity
from torchweft.targets.cpu.signature import NestFunction, Signature, block
from torchweft.targets.cpu.tiling import FEWEST_SORTING_THREADS
from torchweft.targets.cpu.values import FULL, Item, ValueWriter, literal

# A float32 sum moves into a float64 total after this many terms in each lane.
_SHORT_SUM = 128


def is_sortable(nest: Nest, threads: int) -> bool:
    """Whether it is a scatter whose outer loop picks the destination, and that sorting may help."""
    picking = ex.loops_of(ex.position(nest.owner[0])) if nest.owner else ()
    return threads >= FEWEST_SORTING_THREADS and set(picking) == {0}


def write_nest(nest: Nest, cuts_columns: bool, widths: Sequence[int], threads: int) -> NestFunction:
    """It may be built with any of `widths` as `LANES`, and is meant for the largest."""
    signature = Signature()
    writer = _NestWriter(
        nest, cuts_columns, widths, is_sortable(nest, threads), ValueWriter(nest, signature)
    )
    return signature.function(writer.scope(lambda: writer.level(0)))


def _items(roots: Iterable[ex.Expr]) -> list[Item]:
    """Expressions and the indirect indices in them, each after what it needs."""
    nodes = ex.walk(*roots)
    groups: list[list[Item]] = [[*ex.indirects(node.indices), node] for node in nodes]
    return list(dict.fromkeys(item for group in groups for item in group))


class _NestWriter:
    def __init__(
        self,
        nest: Nest,
        cuts_columns: bool,
        widths: Sequence[int],
        is_sortable: bool,
        values: ValueWriter,
    ) -> None:
        self._nest, self._cuts_columns, self._values = nest, cuts_columns, values
        self._widths, self._lanes, self._is_sortable = widths, max(widths), is_sortable
        self._outer = len(nest.extents) - nest.folded
        self._folds = [store for store in nest.stores if isinstance(store, Fold | Running)]
        targets = [store.target for store in nest.stores]
        items = _items([*targets, *(store.value for store in nest.stores)])
        self._items = [item for item in items if item not in targets or item in nest.nodes]
        terms = ix.product(nest.extents[self._outer :])
        per_lane = _SHORT_SUM * (self._lanes if nest.vector >= self._outer else 1)
        is_long = not isinstance(terms, int) or terms > per_lane
        long_sums = {
            n: fold.value.dtype
            for n, fold in enumerate(self._folds)
            if is_long and fold.op == "add" and isinstance(fold, Fold)
        }
        self._long_sums = [n for n, dtype in long_sums.items() if dtype is DType.F32]
        # A float64 has nothing wider to move into, so it keeps what rounding loses.
        self._exact_sums = [n for n, dtype in long_sums.items() if dtype is DType.F64]

    def scope(self, write: Callable[[], None]) -> list[str]:
        values = self._values
        outer = values.lines, values.known, values.count
        values.lines, values.known = [], values.known.new_child()
        write()
        lines = values.lines
        values.lines, values.known, values.count = outer
        return lines

    def level(self, depth: int) -> None:
        """The code inside the first `depth` loops."""
        nest, values = self._nest, self._values
        here = [item for item in self._items if values.loops(item).bit_length() == depth]
        if nest.owner and values.index_loops(nest.owner[0]).bit_length() == depth:
            self._skip_what_others_own(here, depth)
        for item in here:
            values.define(item)
        if depth == self._outer:
            self._start_folds()
        if depth < len(nest.extents):
            self._loop(depth)
        else:
            self._step()
        if depth == self._outer:
            self._finish_folds()

    def _skip_what_others_own(self, here: list[Item], depth: int) -> None:
        assert self._nest.owner is not None
        owner, values = self._nest.owner[0], self._values
        for item in _items([ex.position(owner)])[:-1]:
            if item in here:
                values.define(item)
        if self._is_sortable:
            noted = f"tile->selection.owners[i0] = {values.index(owner)};"
            values.lines += block("if (tile->selection.owners)", [noted, "continue;"])
        is_ours = f"is_within({values.index(owner)} - tile->begin, tile->end - tile->begin)"
        values.lines.append(f"if (!{is_ours}) {'continue' if depth else 'return'};")

    def _loop(self, depth: int) -> None:
        nest, values = self._nest, self._values
        extent = nest.extents[depth]
        begin, end, length = "0", values.index(extent), extent if isinstance(extent, int) else None
        if nest.tiled_loops == (depth,):
            begin, end, length = "tile->begin", "tile->end", None
        elif depth == nest.vector and self._cuts_columns:
            begin, end, length = "tile->column_begin", "tile->column_end", None
        if length is None:
            end = values.let("i64", end)
        if not self._long_sums or depth < len(nest.extents) - 1:
            values.lines += self._counted(depth, begin, end, length)
            return
        size = _SHORT_SUM * (self._lanes if depth == nest.vector else 1)
        flush = [
            f"total{n} += cast_f32_f64(fold{n}), fold{n} = splat_f32(0);" for n in self._long_sums
        ]
        if length is not None and length <= size:
            values.lines += self._counted(depth, begin, end, length) + flush
            return
        head = f"for (i64 start = {begin}; start < {end}; start += {size})"
        stop = f"const i64 stop = least(start + {size}, {end});"
        values.lines += block(head, [stop, *self._counted(depth, "start", "stop", length), *flush])

    def _counted(self, depth: int, begin: str, end: str, length: int | None) -> list[str]:
        """`length` is that of the whole loop, where it is known."""
        counter = f"i{depth}"

        def body(count: str) -> list[str]:
            def write() -> None:
                self._values.count = count
                self.level(depth + 1)

            return self.scope(write)

        if depth == 0 and self._is_sortable:
            head = "for (i64 at = tile->selection.first; at < tile->selection.last; at++)"
            picked = "const i64 i0 = tile->selection.order ? tile->selection.order[at] : at;"
            return block(head, [picked, *body(self._values.count)])
        if depth != self._nest.vector:
            head = f"for (i64 {counter} = {begin}; {counter} < {end}; {counter}++)"
            return block(head, body(self._values.count))
        lines = [f"i64 {counter} = {begin};"]
        if length is None or length >= min(self._widths):
            lines += block(f"for (; {counter} + LANES <= {end}; {counter} += LANES)", body(FULL))
        if length is None:
            lines += block(
                f"if ({counter} < {end})", [f"const int left = {end} - {counter};", *body("left")]
            )
        elif any(tails := {length % lanes for lanes in self._widths}):
            left = str(*tails) if len(tails) == 1 else f"({length} % LANES)"
            lines += block(f"if ({counter} < {end})", body(left))
        return lines

    def _start_folds(self) -> None:
        for n, fold in enumerate(self._folds):
            dtype = fold.value.dtype
            self._values.lines.append(
                f"{dtype}v fold{n} = {literal(identity(fold.op, dtype), dtype)};"
            )
        self._values.lines += (f"f64v total{n} = splat_f64(0);" for n in self._long_sums)
        self._values.lines += (f"f64v lost{n} = splat_f64(0);" for n in self._exact_sums)

    def _step(self) -> None:
        nest, values = self._nest, self._values
        is_single = nest.extents[nest.vector] == 1
        if values.count == FULL and nest.vector == len(nest.extents) - 1:
            for place, _ in nest.accesses():
                values.fetch_for_next_trip(place)
        for store in nest.stores:
            value, dtype = values.names[store.value], store.value.dtype
            if isinstance(store, Fold | Running):
                if nest.vector >= self._outer and values.count != FULL:
                    nothing = literal(identity(store.op, dtype), dtype)
                    value = f"select_{dtype}({values.active}, {value}, {nothing})"
                name = f"fold{(n := self._folds.index(store))}"
                if n in self._exact_sums:
                    values.lines.append(f"lost{n} += lost_in_sum_f64({name}, {value});")
                values.lines.append(f"{name} = {store.op}_{dtype}({name}, {value});")
                value = name
            if not isinstance(store, Fold):
                adds = isinstance(store, Scatter) and store.accumulates
                values.store(store.target, value, is_single, adds)

    def _finish_folds(self) -> None:
        nest, values = self._nest, self._values
        is_along_lanes = nest.vector >= self._outer
        for n, fold in enumerate(self._folds):
            if not isinstance(fold, Fold):
                continue
            dtype, result = fold.value.dtype, f"fold{n}"
            if n in self._long_sums:
                result = f"cast_f64_f32(total{n})"
            elif n in self._exact_sums:
                result = f"with_lost_f64(fold{n}, lost{n})"
            if is_along_lanes:
                result = f"fold_{fold.op}_{dtype}({result})"
            for item in _items([fold.finish]):
                if isinstance(item, ex.Folded):
                    values.names[item] = values.let(f"{dtype}v", result)
                values.define(item)
            value = values.names[fold.finish]
            if fold.target.buffer.is_partial:
                so_far = f"{fold.op}_{fold.target.dtype}({values.load(fold.target)}, {value})"
                value = f"tile->is_first ? {value} : {so_far}"
            values.store(fold.target, value, is_along_lanes or nest.extents[nest.vector] == 1)
