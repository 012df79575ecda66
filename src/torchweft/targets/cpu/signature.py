"""The arguments of a nest's C function, and the pieces of C that every writer needs."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass

from torchweft.ir import index as ix
from torchweft.ir.buffer import Buffer
from torchweft.ir.expr import Fault
from torchweft.targets.signature import Arguments


@dataclass(frozen=True)
class NestFunction:
    """A nest in C. It takes an address for each buffer and offset in `pointers`, then `sizes`."""

    name: str
    source: str
    pointers: tuple[tuple[Buffer, ix.Size], ...]
    sizes: tuple[ix.Size, ...]
    faults: tuple[Fault, ...]


class Signature(Arguments):
    def fault(self, fault: Fault | None) -> str:
        return "UNREPORTED" if fault is None else str(self.fault_number(fault))

    def function(self, body: Iterable[str]) -> NestFunction:
        """Named by its text, so that equal nests are compiled once."""
        lines = list(body)
        types = [f"{buffer.dtype} *" for buffer, _ in self.pointers] + ["i64 "] * len(self.symbols)
        names = [*self.pointers.values(), *self.symbols.values()]
        declarations = [
            f"{kind}const {name} = ({kind.strip()})args[{n}];"
            for n, (kind, name) in enumerate(zip(types, names, strict=True))
        ]
        text = "".join(f"    {line}\n" for line in declarations + lines)
        name = f"nest_{hashlib.sha256(text.encode()).hexdigest()[:16]}"
        source = f"void {name}(const i64 *args, const Tile *tile) {{\n{text}}}\n"
        sizes = tuple(symbol.index for symbol in self.symbols)
        return NestFunction(name, source, tuple(self.pointers), sizes, tuple(self.faults))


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
