"""From the loop IR's buffers and sizes to a plan's numbers and formulas."""

from __future__ import annotations

from collections.abc import Iterable

from torchweft.core.symbolic import python_source
from torchweft.ir import formulas, plan
from torchweft.ir import index as ix
from torchweft.ir.buffer import Buffer
from torchweft.ir.expr import Fault
from torchweft.ir.loops import View
from torchweft.lowering.values import TORCH_TYPES


class BufferTable:
    """Numbers the tensors, then the `packed` activations, then other buffers as they come."""

    def __init__(self, tensors: Iterable[View], packed: Iterable[Buffer] = ()) -> None:
        self.buffers: list[plan.Buffer] = []
        self._numbers: dict[Buffer, int] = {}
        self._formulas: dict[ix.Size, plan.Size] = {}
        self._examples: dict[plan.Size, int] = {}
        self.tensors = tuple(map(self.view, tensors))
        self.packed = frozenset(self.numbers(packed))

    def number(self, buffer: Buffer) -> int:
        if buffer not in self._numbers:
            self._numbers[buffer] = len(self.buffers)
            dtype, size = type_name(TORCH_TYPES[buffer.dtype]), self.size(buffer.size)
            value = None if buffer.host_source is None else python_source(buffer.host_source)
            self.buffers.append(
                plan.Buffer(buffer.name, dtype, buffer.dtype.bytes, size, buffer.device, value)
            )
        return self._numbers[buffer]

    def numbers(self, buffers: Iterable[Buffer]) -> tuple[int, ...]:
        return tuple(map(self.number, buffers))

    def view(self, view: View) -> plan.View:
        shape, strides = self.sizes(view.shape), self.sizes(view.strides)
        return plan.View(self.number(view.buffer), shape, strides, self.size(view.offset))

    def size(self, size: ix.Size) -> plan.Size:
        if isinstance(size, int):
            return size
        if size not in self._formulas:
            terms = (formulas.product([n, *map(self._atom, atoms)]) for atoms, n in ix.terms(size))
            self._formulas[size] = formula = formulas.total(terms)
            self._examples[formula] = ix.hint(size)
        return self._formulas[size]

    def sizes(self, sizes: Iterable[ix.Size]) -> tuple[plan.Size, ...]:
        return tuple(map(self.size, sizes))

    def example(self, size: plan.Size) -> int:
        """What a size from this table is in the example call."""
        return size if isinstance(size, int) else self._examples[size]

    def _atom(self, atom: ix.Atom) -> formulas.Formula:
        if isinstance(atom, ix.Symbol):
            return python_source(atom.source)
        assert isinstance(atom, ix.Quotient)
        return f"({self.size(atom.inner)}) // ({self.size(atom.extent)})"


def type_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def planned_faults(faults: Iterable[Fault]) -> tuple[plan.Fault, ...]:
    return tuple(plan.Fault(x.exception.__name__, x.message) for x in faults)  # type: ignore[arg-type]
