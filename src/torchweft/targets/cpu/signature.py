"""The arguments of a nest's C function. What varies between layers is an argument, not text."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable

from torchweft.ir import index as ix
from torchweft.ir.expr import Fault, Load
from torchweft.ir.index import Index, Size
from torchweft.ir.loops import Buffer
from torchweft.runtime.plan import NestFunction


class Signature:
    def __init__(self) -> None:
        self._pointers: dict[tuple[Buffer, Size], str] = {}
        self._symbols: dict[ix.Symbol, str] = {}
        self._faults: list[Fault] = []

    def pointer(self, place: Load) -> tuple[str, Index]:
        """A pointer that takes up the constant part of the offset, and the rest of the offset."""
        offset = place.indices[0]
        constant = ix.replace(offset, lambda a: a.index if isinstance(a, ix.Symbol) else 0)
        name = self._pointers.setdefault((place.buffer, constant), f"p{len(self._pointers)}")
        return name, offset - constant

    def symbol(self, symbol: ix.Symbol) -> str:
        return self._symbols.setdefault(symbol, f"s{len(self._symbols)}")

    def fault(self, fault: Fault | None) -> str:
        if fault is None:
            return "UNREPORTED"
        if fault not in self._faults:
            self._faults.append(fault)
        return str(self._faults.index(fault))

    def function(self, body: Iterable[str]) -> NestFunction:
        """Named by its text, so that equal nests are compiled once."""
        lines = list(body)
        types = [f"{buffer.dtype} *" for buffer, _ in self._pointers] + ["i64 "] * len(
            self._symbols
        )
        names = [*self._pointers.values(), *self._symbols.values()]
        declarations = [
            f"{kind}const {name} = ({kind.strip()})args[{n}];"
            for n, (kind, name) in enumerate(zip(types, names, strict=True))
        ]
        text = "".join(f"    {line}\n" for line in declarations + lines)
        name = f"nest_{hashlib.sha256(text.encode()).hexdigest()[:16]}"
        source = f"void {name}(const i64 *args, const Tile *tile) {{\n{text}}}\n"
        sizes = tuple(symbol.index for symbol in self._symbols)
        return NestFunction(name, source, tuple(self._pointers), sizes, tuple(self._faults))


def block(head: str, body: Iterable[str], end: str = "") -> list[str]:
    return [f"{head} {{", *(f"    {line}" for line in body), "}" + end]


def scalar_atom(atom: ix.Atom, operand: str, extent: str) -> str:
    """A quotient, a remainder or a masked index in C, given its parts in C."""
    if isinstance(atom, ix.Masked):
        return f"({operand})"
    known = ix.bounds(atom.operands[0])
    if isinstance(atom.extent, int) and known and ix.is_nonnegative(known[0]):
        return f"(i64)((u64)({operand}) {'/' if isinstance(atom, ix.Quotient) else '%'} {extent})"
    return f"floor_{'divide' if isinstance(atom, ix.Quotient) else 'modulo'}({operand}, {extent})"
