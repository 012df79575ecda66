"""Expressions as Triton. A value is a block, of size one along any loop that it ignores."""

from __future__ import annotations

import ctypes
import math
import struct
from collections import ChainMap, Counter
from collections.abc import Iterable
from typing import Any

from torchweft.ir import expr as ex
from torchweft.ir import index as ix
from torchweft.ir.buffer import Buffer
from torchweft.ir.dtypes import DType
from torchweft.ir.index import Axis, Index, Size
from torchweft.targets.signature import Arguments, split_offset

TYPES = {
    DType.BOOL: "tl.int1",
    DType.U8: "tl.uint8",
    DType.I8: "tl.int8",
    DType.I16: "tl.int16",
    DType.I32: "tl.int32",
    DType.I64: "tl.int64",
    DType.F16: "tl.float16",
    DType.BF16: "tl.bfloat16",
    DType.F32: "tl.float32",
    DType.F64: "tl.float64",
}

_ANY_TYPE = {
    **{"add": "{} + {}", "sub": "{} - {}", "mul": "{} * {}", "select": "tl.where({}, {}, {})"},
    **{"eq": "{} == {}", "ne": "{} != {}", "lt": "{} < {}", "le": "{} <= {}", "abs": "tl.abs({})"},
    **{"and": "{} & {}", "or": "{} | {}", "xor": "{} ^ {}"},
}
_BOOLEANS = {
    **_ANY_TYPE,
    **{"add": "{} | {}", "max": "{} | {}", "mul": "{} & {}", "min": "{} & {}"},
    **{"not": "{} == 0", "lt": "({} == 0) & {}", "le": "({} == 0) | {}"},
}
_INTEGERS = {
    **_ANY_TYPE,
    **{"neg": "-{}", "not": "{} ^ -1", "max": "tl.maximum({}, {})", "min": "tl.minimum({}, {})"},
}
_FLOATS = {
    **_ANY_TYPE,
    "neg": "{} * -1.0",  # Triton's own subtracts from zero, which loses the sign of a zero.
    "fma": "tl.fma({}, {}, {})",
    "round": "libdevice.rint({})",
    **{op: f"tl.{op}({{}})" for op in ("floor", "ceil")},
}
_OWN_FLOAT_FUNCTIONS = ("div", "sqrt", "max", "min", "floordiv", "remainder", "signbit")


def operation(op: str, dtype: DType, *operands: str) -> str:
    table = _FLOATS if dtype.is_float else _BOOLEANS if dtype is DType.BOOL else _INTEGERS
    if op in table:
        return table[op].format(*operands)
    if not dtype.is_float:
        function = f"weft.integer_{op}"
    else:
        function = f"weft.float_{op}" if op in _OWN_FLOAT_FUNCTIONS else f"libdevice.{op}"
    return f"{function}({', '.join(operands)})"


def literal(value: float, dtype: DType, shape: str = "()") -> str:
    dtype = dtype.compute
    if not dtype.is_float:
        return f"tl.full({shape}, {int(value)}, {TYPES[dtype]})"
    value = ctypes.c_float(value).value if dtype is DType.F32 else float(value)
    if math.isfinite(value) and (value or math.copysign(1, value) > 0):
        return f"tl.full({shape}, {value!r}, {TYPES[dtype]})"
    formats, bits = ("fi", DType.I32) if dtype is DType.F32 else ("dq", DType.I64)
    (pattern,) = struct.unpack(formats[1], struct.pack(formats[0], value))
    return f"{literal(pattern, bits, shape)}.to({TYPES[dtype]}, bitcast=True)"


def _packed(text: str, dtype: DType) -> str:
    """From the compute type to the one in memory."""
    if dtype is DType.BF16:
        return f"to_bfloat16({text})"
    return text if dtype.compute is dtype else f"{text}.to({TYPES[dtype]})"


def _widened(text: str, dtype: DType) -> str:
    if dtype is DType.BF16:
        return f"weft.from_bfloat16({text})"
    return text if dtype.compute is dtype else f"{text}.to({TYPES[dtype.compute]})"


def _converted(text: str, source: DType, target: DType) -> str:
    if target is DType.BOOL:
        return f"{text} != 0"
    if source.compute is not target.compute:
        text = f"{text}.to({TYPES[target.compute]})"
    return _widened(_packed(text, target), target)


class ValueWriter:
    """Appends definitions to `lines`, given the `counters` of the two loops and their `masks`."""

    def __init__(self, unit: str) -> None:
        self._unit = unit
        self.arguments = Arguments()
        self.scalars: dict[Buffer, str] = {}
        self.lines: list[str] = []
        self.known: ChainMap[Any, str] = ChainMap()
        self.names: dict[ex.Expr | ex.Indirect, str] = {}
        self.counters, self.masks = ["", ""], ["", ""]
        self.loaded: set[Buffer] = set()
        """From memory, since it was last emptied."""
        self._versions: Counter[Buffer] = Counter()
        self._defined = 0

    def fresh(self, letter: str) -> str:
        self._defined += 1
        return f"{letter}{self._defined}"

    def let(self, text: str, letter: str = "v", key: Any = None) -> str:
        """A name for `text`, which is defined only if no enclosing scope has done so."""
        key = key or text
        if key not in self.known:
            self.known[key] = self.fresh(letter)
            self.lines.append(f"{self.known[key]} = {text}")
        return self.known[key]

    def index(self, index: Index) -> str:
        return ix.show(index, self._atom)

    def _atom(self, atom: ix.Atom) -> str:
        if isinstance(atom, ix.Symbol):
            return self.arguments.symbol(atom)
        if isinstance(atom, Axis):
            return self.counters[atom.position]
        if isinstance(atom, ex.Indirect):
            return self.names[atom]
        inner, extent = self._tensor(atom.operands[0]), self.index(atom.extent)
        if isinstance(atom, ix.Masked):
            return inner
        bounds = ix.bounds(atom.operands[0])
        if bounds and ix.is_nonnegative(bounds[0]) and ix.is_nonnegative(atom.extent - 1):
            return self.let(f"{inner} {'//' if isinstance(atom, ix.Quotient) else '%'} ({extent})")
        op = "floordiv" if isinstance(atom, ix.Quotient) else "remainder"
        return self.let(operation(op, DType.I64, inner, self._tensor(atom.extent)))

    def _tensor(self, index: Index) -> str:
        text = f"tl.full((), {index}, INDEX)" if isinstance(index, int) else self.index(index)
        return text if text.isidentifier() else self.let(text)

    def mask(self, loops: Iterable[int], *more: str) -> str:
        terms = [*filter(None, (self.masks[loop] for loop in sorted(loops))), *more]
        return self.let(" & ".join(terms), "m") if len(terms) > 1 else "".join(terms)

    def define(self, *roots: ex.Expr) -> None:
        for expr in ex.walk(*roots):
            if expr not in self.names:
                self.define_indirects(expr)
                self.names[expr] = self._value(expr)

    def define_indirects(self, expr: ex.Expr) -> None:
        for atom in ex.indirects(expr.indices):
            self.define(atom.value)
            value, extent = self.names[atom.value], self._tensor(atom.extent)
            index = self.let(f"weft.wrapped({value}, {extent})") if atom.wraps else value
            is_good = self.let(f"({index} >= 0) & ({index} < {extent})")
            self._report(atom.fault, f"{is_good} == 0", atom.value, extent)
            active = self.mask(ex.loops_of(atom.value), is_good)
            self.names[atom] = self.let(f"tl.where({active}, {index}, 0).to(INDEX)")

    def _report(self, fault: ex.Fault | None, is_bad: str, value: ex.Expr, extent: str) -> None:
        if fault is not None:
            slot = f"faults + {2 * self.arguments.fault_number(fault)}"
            active = self.mask(ex.loops_of(value), f"({is_bad})")
            line = f"weft.report(table, {slot}, {active}, {self.names[value]}, {extent})"
            self.lines += [] if line in self.known else [line]
            self.known[line] = line

    def _value(self, expr: ex.Expr) -> str:
        args = [self.names[arg] for arg in expr.args]
        match expr:
            case ex.Const():
                return self.let(literal(expr.value, expr.dtype, self._unit), "c")
            case ex.Apply(op="cast"):
                return self.let(_converted(args[0], expr.args[0].dtype, expr.dtype))
            case ex.Apply():
                return self.let(operation(expr.op, expr.args[-1].dtype.compute, *args))
            case ex.Load():
                return self._load(expr)
            case ex.Position():
                return self.let(f"{self._tensor(expr.indices[0])}.to(tl.int64)")
            case ex.Within():
                return self._within(expr.indices[0], expr.extent)
            case ex.Uniform():
                return self.let(f"weft.uniform({args[0]}, {self._tensor(expr.indices[0])})")
            case ex.Nonzero():
                self._report(expr.fault, f"{args[0]} == 0", expr.args[0], self._tensor(0))
                return args[0]
            case ex.Checked():
                return args[0]
        raise AssertionError(f"{type(expr).__name__} cannot be part of a nest")

    def _within(self, index: Index, extent: Size) -> str:
        name = self._tensor(index)
        return self.let(f"({name} >= 0) & ({name} < {self.index(extent)})")

    def _place(self, place: ex.Load) -> tuple[Any, ...]:
        """Equal for two accesses only if they are to the same elements, with no store between."""
        constant, rest = split_offset(place)
        return place.buffer, self._versions[place.buffer], constant, self.index(rest)

    def _load(self, load: ex.Load) -> str:
        if load.buffer.host_source is not None:
            slot = self.scalars.setdefault(load.buffer, f"h{len(self.scalars)}")
            word = f"tl.load(table + {slot}).to({TYPES[load.dtype]}, bitcast=True)"
            return self.let(f"tl.broadcast_to({word}, {self._unit})")
        atoms = dict.fromkeys(ix.atoms(load.indices[0]))
        inside = [self._within(a.inner, a.extent) for a in atoms if isinstance(a, ix.Masked)]
        key = (*self._place(load), *inside)
        if key in self.known:
            return self.known[key]
        self.loaded.add(load.buffer)
        pointer, offset = self.arguments.pointer(load)
        address = f"{pointer} + ({self.index(offset)})"
        if not (loops := ex.loops_of(load)):
            address = f"tl.broadcast_to({address}, {self._unit})"
        if mask := self.mask(loops, *inside):
            address += f", {mask}, other={0.0 if load.dtype.is_float else 0}"
        return self.let(_widened(f"tl.load({address})", load.dtype), key=key)

    def store(self, target: ex.Load, value: str, spread: str, mask: str, adds: bool) -> None:
        """`spread` is added to the offset, and gives it the shape of the block."""
        pointer, offset = self.arguments.pointer(target)
        address = f"{pointer} + ({self.index(offset)} + {spread})"
        if adds:
            self.lines.append(f'tl.atomic_add({address}, {value}, {mask or None}, sem="relaxed")')
        else:
            self.lines.append(
                f"tl.store({address}, {_packed(value, target.dtype)}, {mask or None})"
            )

    def overwrite(self, target: ex.Load, value: str | None) -> None:
        """What was loaded from the buffer is stale. With a `value`, the next load is spared."""
        self._versions[target.buffer] += 1
        if value:
            self.known[self._place(target)] = value
