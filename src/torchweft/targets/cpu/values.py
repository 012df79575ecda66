"""Expressions as C. Every value is a vector, so it comes out the same in any loop of any kernel."""

from __future__ import annotations

import math
from collections import ChainMap

from torchweft.ir import expr as ex
from torchweft.ir import index as ix
from torchweft.ir.dtypes import DType
from torchweft.ir.index import Axis, Index
from torchweft.ir.loops import Nest
from torchweft.targets.cpu.signature import Signature, block, scalar_atom

Item = ex.Expr | ex.Indirect
FULL = "LANES"


def literal(value: float, dtype: DType) -> str:
    if not dtype.is_float:
        text = str(int(value)) if value > -(2**63) else "-9223372036854775807 - 1"
    elif math.isfinite(value):
        text = repr(float(value))
    else:
        text = '__builtin_nan("")' if math.isnan(value) else f"{'-' * (value < 0)}__builtin_inf()"
    return f"splat_{dtype.compute}({text})"


def converted(text: str, source: DType, target: DType) -> str:
    if source.compute is not target.compute:
        text = f"cast_{source.compute}_{target.compute}({text})"
    return text if target.compute is target else f"narrow_{target}({text})"


class ValueWriter:
    """Appends definitions to `lines`. `count` is the number of active lanes, in C."""

    def __init__(self, nest: Nest, signature: Signature) -> None:
        self.lines: list[str] = []
        self.count = FULL
        self.names: dict[Item, str] = {}
        self.known: ChainMap[str, str] = ChainMap()
        self._signature = signature
        self._axis = Axis(nest.vector, nest.extents[nest.vector])
        self._loops: dict[Item, int] = {}
        self._defined = 0

    def loops(self, item: Item) -> int:
        """A bit for each loop that the item depends on."""
        if item not in self._loops:
            if isinstance(item, ex.Indirect):
                self._loops[item] = self.loops(item.value)
            else:
                bits = 0
                for found in (*map(self.loops, item.args), *map(self.index_loops, item.indices)):
                    bits |= found
                self._loops[item] = bits
        return self._loops[item]

    def index_loops(self, index: Index) -> int:
        bits = 0
        for atom in ix.atoms(index):
            if isinstance(atom, Axis):
                bits |= 1 << atom.position
            elif isinstance(atom, ex.Indirect):
                bits |= self.loops(atom)
        return bits

    def varies(self, index: Index) -> bool:
        return bool(self.index_loops(index) >> self._axis.position & 1)

    def stride(self, index: Index) -> Index | None:
        """How far the index moves from lane to lane, if that is always the same."""
        plain = ix.unmasked(index)
        step = ix.coefficient(plain, self._axis)
        return None if self.varies(plain - step * self._axis.index) or self.varies(step) else step

    def index(self, index: Index, lane: str = "") -> str:
        """The index in the first lane, or in `lane`."""

        def show(atom: ix.Atom) -> str:
            if isinstance(atom, ix.Symbol):
                return self._signature.symbol(atom)
            if isinstance(atom, Axis):
                return f"({atom} + {lane})" if lane and atom == self._axis else str(atom)
            if isinstance(atom, ex.Indirect):
                return self.names[atom] + (f"[{lane}]" if self.varies(atom.index) else "")
            return scalar_atom(atom, self.index(atom.operands[0], lane), self.index(atom.extent))

        return ix.show(index, show)

    def let(self, kind: str, text: str) -> str:
        """A name for `text`, which is defined only if no enclosing scope has done so."""
        if text not in self.known:
            self.known[text] = self._fresh()
            self.lines.append(f"const {kind} {self.known[text]} = {text};")
        return self.known[text]

    def _fresh(self) -> str:
        self._defined += 1
        return f"v{self._defined}"

    def _by_lane(self, kind: str, text: str) -> str:
        """A vector of `text` in each active lane, and zero in the others."""
        if text not in self.known:
            name = self.known[text] = self._fresh()
            loop = f"for (int lane = 0; lane < {self.count}; lane++)"
            self.lines += [f"{kind} {name} = {{0}};", *block(loop, [f"{name}[lane] = {text};"])]
        return self.known[text]

    def index_vector(self, index: Index) -> str:
        step = self.stride(index)
        if step is None:
            return self._by_lane("i64v", self.index(index, "lane"))
        ramp = f" + iota_i64() * (i64)({self.index(step)})" if step != 0 else ""
        return f"splat_i64({self.index(index)}){ramp}"

    @property
    def active(self) -> str:
        return f"lanes_between(0, {self.count})"

    def define(self, item: Item) -> None:
        if isinstance(item, ex.Indirect):
            self.names[item] = self._indirect(item)
        elif isinstance(item, ex.Checked):
            self.names[item] = self.names[item.args[0]]
        elif isinstance(item, ex.Const):
            self.names[item] = literal(item.value, item.dtype)
        elif not isinstance(item, ex.Folded):
            self.names[item] = self.let(f"{item.dtype.compute}v", self._value(item))

    def _value(self, expr: ex.Expr) -> str:
        args = [self.names[arg] for arg in expr.args]
        match expr:
            case ex.Apply(op="cast"):
                return converted(args[0], expr.args[0].dtype, expr.dtype)
            case ex.Apply():
                return f"{expr.op}_{expr.args[-1].dtype.compute}({', '.join(args)})"
            case ex.Load():
                return self.load(expr)
            case ex.Position():
                return self.index_vector(expr.indices[0])
            case ex.Within():
                return self._within(expr.indices[0], expr.extent)
            case ex.Uniform():
                key, counter = self._scalar(expr.args[0]), expr.indices[0]
                if self.stride(counter) == 1:
                    return f"uniform_f32({key}, {self.index(counter)})"
                return f"uniform_at_f32({key}, {self.index_vector(counter)})"
            case ex.Nonzero():
                is_zero = f"eq_{expr.dtype}({args[0]}, {literal(0, expr.dtype)}) & {self.active}"
                fault = self._signature.fault(expr.fault)
                self.lines.append(f"if (any_b8({is_zero})) report(tile, {fault}, 0, 0);")
                return args[0]
        raise AssertionError(f"{type(expr).__name__} cannot be part of a nest")

    def _scalar(self, expr: ex.Expr) -> str:
        """An integer that is the same in every lane."""
        if isinstance(expr, ex.Load) and not _masks(expr.indices[0]):
            pointer, offset = self._signature.pointer(expr)
            if not ex.indirects([offset]):
                return f"{pointer}[{self.index(offset)}]"
        return f"{self.names[expr]}[0]"

    def _indirect(self, atom: ex.Indirect) -> str:
        rest = f"{self.index(atom.extent)}, {atom.wraps:d}, {self._signature.fault(atom.fault)}"
        if self.varies(atom.index):
            return self._by_lane(
                "i64v", f"checked_index(tile, {self.names[atom.value]}[lane], {rest})"
            )
        return self.let("i64", f"checked_index(tile, {self._scalar(atom.value)}, {rest})")

    def _lanes_inside(self, index: Index, extent: Index) -> tuple[str, str] | None:
        """The first and the last-but-one lane where `index` is in range, if they form one run."""
        step = self.stride(index)
        if step == 0:
            return "0", f"is_within({self.index(index)}, {self.index(extent)}) * LANES"
        if step not in (1, -1):
            return None
        start = -index if step == 1 else index - extent + 1
        return f"nearest_lane({self.index(start)})", f"nearest_lane({self.index(start + extent)})"

    def _within(self, index: Index, extent: Index) -> str:
        test = f"is_within({self.index(index, 'lane' * self.varies(index))}, {self.index(extent)})"
        if not self.varies(index):
            return f"splat_b8({test})"
        if run := self._lanes_inside(index, extent):
            return f"lanes_between({run[0]}, {run[1]})"
        return self._by_lane("b8v", f"-{test}")

    def load(self, load: ex.Load) -> str:
        (pointer, offset), dtype = self._signature.pointer(load), load.dtype
        masks, step = _masks(offset), self.stride(offset)
        runs = [self._lanes_inside(mask.inner, mask.extent) for mask in masks]
        if step is None or None in runs:
            active = " & ".join([self.active, *(self._within(m.inner, m.extent) for m in masks)])
            return f"gather_{dtype}({pointer}, {self.index_vector(offset)}, {active})"
        address = f"{pointer} + ({self.index(offset)})"
        if not self.varies(offset):
            tests = [f"is_within({self.index(m.inner)}, {self.index(m.extent)})" for m in masks]
            value = f"load_one_{dtype}({address})"
            return f"{' && '.join(tests)} ? {value} : {literal(0, dtype)}" if tests else value
        first, last = "0", self.count
        for start, stop in filter(None, runs):
            first = first if start == "0" else f"greatest({first}, {start})"
            last = f"least({last}, {stop})"
        if step != 1:
            return f"load_strided_{dtype}({address}, {self.index(step)}, {first}, {last})"
        if (first, last) == ("0", FULL):
            return f"load_{dtype}({address})"
        return f"load_part_{dtype}({address}, {first}, {last})"

    def fetch_for_next_trip(self, place: ex.Load) -> None:
        """Each trip starts on a new slice of a sequence, which the processor cannot foresee."""
        trips = [atom for atom in ix.atoms(place.indices[0]) if isinstance(atom, ix.Trip)]
        if trips and self.stride(place.indices[0]) == 1:
            pointer, offset = self._signature.pointer(place)
            ahead = offset + ix.coefficient(place.indices[0], trips[0])
            line = f"__builtin_prefetch({pointer} + ({self.index(ahead)}), 0, 2);"
            if line not in self.lines:
                self.lines.append(line)

    def store(
        self, target: ex.Load, value: str, is_single: bool, accumulates: bool = False
    ) -> None:
        """`is_single` says that only the first lane counts."""
        (pointer, offset), dtype = self._signature.pointer(target), target.dtype
        step = self.stride(offset)
        if (step is None or step == 0) and not is_single:
            places = self.index_vector(offset)
            name = f"scatter{'_add' * accumulates}_{dtype}"
            self.lines.append(f"{name}({pointer}, {places}, {value}, {self.active});")
            return
        if accumulates:
            total = f"add_{dtype.compute}({self.load(target)}, {value})"
            value = converted(total, dtype.compute, dtype)
        address = f"{pointer} + ({self.index(offset)})"
        if is_single:
            line = f"*({address}) = pack_{dtype}({value})[0];"
        elif step != 1:
            line = (
                f"store_strided_{dtype}({address}, {self.index(step or 0)}, {value}, {self.count});"
            )
        elif self.count == FULL:
            line = f"store_{dtype}({address}, {value});"
        else:
            line = f"store_part_{dtype}({address}, {value}, {self.count});"
        self.lines.append(line)


def _masks(offset: Index) -> list[ix.Masked]:
    return list(dict.fromkeys(atom for atom in ix.atoms(offset) if isinstance(atom, ix.Masked)))
