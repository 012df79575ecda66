"""The arguments of generated code. What varies between layers is an argument, not text."""

from __future__ import annotations

from torchweft.ir import index as ix
from torchweft.ir.buffer import Buffer
from torchweft.ir.expr import Fault, Load
from torchweft.ir.index import Index, Size


def split_offset(place: Load) -> tuple[Size, Index]:
    """The part of the offset that no loop of the nest changes, and the rest."""
    offset = place.indices[0]
    constant = ix.replace(offset, lambda a: a.index if isinstance(a, ix.Symbol | ix.Trip) else 0)
    return constant, offset - constant


class Arguments:
    def __init__(self) -> None:
        self.pointers: dict[tuple[Buffer, Size], str] = {}
        self.symbols: dict[ix.Symbol, str] = {}
        self.faults: list[Fault] = []

    def pointer(self, place: Load) -> tuple[str, Index]:
        """A pointer that takes up the constant part of the offset, and the rest of the offset."""
        constant, rest = split_offset(place)
        return self.pointers.setdefault((place.buffer, constant), f"p{len(self.pointers)}"), rest

    def symbol(self, symbol: ix.Symbol) -> str:
        return self.symbols.setdefault(symbol, f"s{len(self.symbols)}")

    def fault_number(self, fault: Fault) -> int:
        if fault not in self.faults:
            self.faults.append(fault)
        return self.faults.index(fault)
