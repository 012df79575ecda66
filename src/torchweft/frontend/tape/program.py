"""One tape, compiled. It serves every later tape with the same entries and fitting numbers."""

from __future__ import annotations

import contextlib
import copy
import itertools
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchweft.core import graph as aten_graph
from torchweft.core.devices import HOST
from torchweft.core.options import Options
from torchweft.core.records import Compilation
from torchweft.core.symbolic import Values, all_of, evaluator
from torchweft.frontend.autograd.traced import Traced
from torchweft.frontend.compiled import CompiledFunction, InputsOverlap
from torchweft.frontend.tape.entries import Entry, Numbers
from torchweft.frontend.tape.folding import Folding
from torchweft.frontend.tape.observation import address_of
from torchweft.frontend.tape.pending import with_freed_graph
from torchweft.frontend.tape.postponed import MOST_READS
from torchweft.frontend.tape.scalars import C_TYPES
from torchweft.frontend.tape.symbols import Pattern
from torchweft.frontend.tape.trace import Call, Findings, TapeFunction
from torchweft.frontend.tracing.keys import trace_key
from torchweft.lowering.sizes import Sizes

_OVERLAP = "the whole program, because a tensor that it writes shares memory with another"
_FLOPS, _BYTES, _CALL = 5e10, 5e9, 6e-5
"""Per second, per second, and the seconds of a small call with its backward: a typical core's."""

_value_of = operator.attrgetter("value")


class Program:
    """With `fixed`, the numbers that have varied are compiled in as they are now."""

    def __init__(
        self, call: Call, options: Options, compilation: Compilation, fixed: bool = False
    ) -> None:
        tape = TapeFunction(call, fixed, options.skip_rows)
        self.compilation, self._scalars, self._names = compilation, tape.scalars, tape.names
        self._taken, self._trips = tape.taken, tape.trips
        self._follow(tape.entries, tape.folding, tape.inputs, tape.outputs)
        self.function = self._compile(tape, call, options)
        graph = self.function.joint.graph
        has_effects = graph.find_nodes(op="call_function", target=aten_graph.ordered)
        self.has_loops = bool(graph.find_nodes(op="call_function", target=aten_graph.scan))
        on_host = all(x.device.type == HOST for entry in self.entries for x in entry.kinds)
        self.can_be_repeated = on_host and not has_effects
        """In PyTorch, after it has raised. On a GPU a bad index would ruin the context there."""
        kernels = compilation.forward.kernels
        floor = sum(kernel.flops / _FLOPS + kernel.bytes / _BYTES for kernel in kernels)
        is_update = [entry.is_update for entry in self.entries]
        self.updates = any(is_update)
        self.seconds_saved = 0.0 if all(is_update) else floor + is_update.count(False) * _CALL
        """Roughly, by each run, beside what compiling an optimizer alone would save."""

    def _follow(
        self,
        entries: Sequence[Entry],
        folding: Folding | None,
        inputs: list[int],
        outputs: list[int],
    ) -> None:
        self.entries, self.folding, self.inputs, self.outputs = entries, folding, inputs, outputs
        self._held = frozenset(outputs)
        numbers = folding.unfolded(self._taken) if folding else self._taken
        self._pattern = Pattern([*itertools.chain(*numbers), *self._trips], set())

    def for_length(self, entries: Sequence[Entry], folding: Folding) -> Program | None:
        """The same code, for a tape of its family."""
        assert self.folding
        slot = dict(zip(self.folding.slots, folding.slots, strict=True))
        if not slot.keys() >= self._held:
            return None

        def moved(slots: Iterable[int]) -> list[int]:
            return [*map(slot.__getitem__, slots)]

        twin, found = copy.copy(self), self._findings
        twin._follow(entries, folding, moved(self.inputs), moved(self.outputs))
        head = self.head and folding.entries[self.folding.entries.index(self.head)]
        twin._adopt(
            found._replace(
                leaves=moved(found.leaves),
                freed=moved(found.freed),
                interior=moved(found.interior),
                head=entries.index(head) if head else None,
                items=[(name, kind, moved(slots)) for name, kind, slots in found.items],
            )
        )
        return twin

    def _compile(self, tape: TapeFunction, call: Call, options: Options) -> CompiledFunction:
        def serves(stored: tuple[Traced, Findings]) -> bool:
            self._adopt(stored[1])
            return self.bind(call, [*itertools.chain.from_iterable(call.numbers)]) is not None

        sizes, compilation = Sizes(tape.scalars.shape_env), self.compilation
        key = trace_key(tape.description, options, sizes)
        if key and (stored := key.read(serves)):
            traced, findings = stored
            tape.scalars.origins |= findings.origins
            return CompiledFunction(tape, traced, options, Sizes.knowing(traced.facts), compilation)
        traced = tape.trace(call.tensors, options, compilation.forward)
        function = CompiledFunction(tape, traced, options, sizes, compilation)
        self._adopt(findings := tape.findings())
        if key and traced.is_on_host:
            key.write((traced, findings))
            compilation.forward.finish("cache")
        return function

    def _adopt(self, findings: Findings) -> None:
        self._findings, self.leaves, self.freed = findings, findings.leaves, findings.freed
        self.specialised = findings.specialised
        self.head = None if findings.head is None else self.entries[findings.head]
        """The entry whose result is postponed."""
        self._given = [n for n in self.outputs if not (self.head and n in self.head.results)]
        self.freed_inputs = [slot for slot in self.freed if slot not in self._held]
        self.interior = {
            slot: next(x for x in self.entries if slot in x.results) for slot in findings.interior
        }
        """The outputs from which others are computed, each with the entry that makes it."""
        self._items, self._facts = findings.items, findings.facts
        self._derived = [(name, f, evaluator(exprs)) for name, f, exprs in findings.derived]
        self._conditions = all_of(findings.facts)

    def bind(self, call: Call, numbers: Numbers) -> Values | None:
        """The values of the symbols, if the program serves the call. `numbers` are all of its."""
        values: Values = {}
        if self.head and (call.is_last or self.head.reads >= MOST_READS):
            return None
        try:
            if not (self._held.issuperset(call.live) and self._fits(numbers, values)):
                return None
            for name, kind, slots in self._items:
                values[name], *others = _read(kind, map(call.tensors.__getitem__, slots))
                if others.count(values[name]) < len(others):
                    return None
            for name, function, arguments in self._derived:
                values[name] = function(*arguments(values))
            return values if self._conditions(values) else None
        except (ArithmeticError, ValueError):
            return None  # A formula on a branch that this call does not take.

    def _fits(self, numbers: Numbers, values: Values) -> bool:
        return self._pattern.fits(numbers + self.folding.trips if self.folding else numbers, values)

    def why_not(self, call: Call, numbers: Numbers) -> str:
        """For a call that `bind` refuses."""
        if not self._held.issuperset(call.live):
            return "Python holds on to more of the results"
        if self.head and (call.is_last or self.head.reads >= MOST_READS):
            return f"Python reads the result of {self.head.line} after the step"
        values: Values = {}
        if not self._fits(numbers, values):
            return "a size or a number changed"
        for fact in self._facts:
            with contextlib.suppress(NameError, KeyError, ArithmeticError, ValueError):
                if not all_of([fact])(values):
                    return f"{self._scalars.subject_of(fact)} left the range that was compiled"
        return "an optimizer's count left the range that was compiled"

    def list_overlap(self) -> None:
        fallbacks = self.compilation.forward.fallbacks
        fallbacks += [] if _OVERLAP in fallbacks else [_OVERLAP]

    def __call__(
        self, call: Call, values: Values, seed: int | None
    ) -> tuple[dict[int, Tensor], Sequence[Tensor]]:
        """The value of each live result, and the operands of one that is postponed.

        A written input is among the results if its history changes.
        """
        tensors = _with_stacks(call, self.folding) if self.folding else call.tensors
        args = [*map(tensors.__getitem__, self.inputs), *map(values.__getitem__, self._names)]
        outputs = self.function(*args, seed=seed, known=values)
        results = dict(zip(self._given, outputs, strict=False))
        for slot in self.leaves:
            results[slot].requires_grad_()
        for slot in self.freed:
            value = results[slot] if slot in results else call.tensors[slot].detach()
            results[slot] = with_freed_graph(value)
        return results, outputs[len(self._given) :]


def _with_stacks(call: Call, folding: Folding) -> Sequence[Any]:
    """A copy would not show what the tape writes to the original."""
    if not folding.stacked:
        return call.tensors
    tensors = [*call.tensors]
    written = {address_of(tensors[slot]) for slot in call.entries[-1].written}
    for slot, column in folding.stacked.items():
        if not written.isdisjoint(map(address_of, pieces := [tensors[n] for n in column])):
            raise InputsOverlap
        tensors[slot] = torch.stack(pieces).contiguous()
    return tensors


def _read(kind: aten_graph.TensorType, tensors: Iterable[Tensor]) -> list[Any]:
    if kind.device.type == HOST:
        at = C_TYPES[kind.dtype].from_address  # `item` would take five times as long.
        return [*map(_value_of, map(at, map(Tensor.data_ptr, tensors)))]
    return torch.stack([x.reshape(()) for x in tensors]).tolist()  # One wait for the GPU.
