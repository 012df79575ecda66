"""The program of a dry run's tape. Each stand-in that a call took is one of its inputs."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Collection, Mapping
from typing import Any

import sympy
import torch
from torch import Tensor

from torchweft import pipeline
from torchweft.core.errors import Unsavable
from torchweft.core.records import Compilation, GraphRecord
from torchweft.core.symbolic import first_spelling
from torchweft.frontend.recorder import tensors_in
from torchweft.frontend.standalone.numbers import StandIn
from torchweft.frontend.standalone.session import DrySession
from torchweft.frontend.tape.entries import Entry, Numbers
from torchweft.frontend.tape.modes import clean_slate
from torchweft.frontend.tape.program import Call, Program
from torchweft.frontend.tape.scalars import Scalars
from torchweft.frontend.tape.symbols import Symbols
from torchweft.lowering.sizes import Sizes
from torchweft.targets.registry import Targets
from torchweft.targets.target import Use


class SavedProgram(Program):
    """`numbers` are those of each entry, and `live` the results that are needed."""

    def __init__(self, session: DrySession, numbers: list[Numbers], live: Collection[int]) -> None:
        tape, options = session.tape, session.paths.options
        self._stand_ins, call = (
            session.stand_ins,
            Call(tape.entries, numbers, tape.slots.tensors, live),
        )
        self._literals = {*map(tape.slots.by_id.get, session.literals)}
        self.sizes: set[str] = set()
        """The symbols that a shape follows. The step's Python has seen it as a constant."""
        for entry, place in self._stand_ins:
            entry.varying.add(place)
        for entry in {entry for entry, place in self._stand_ins if not entry.is_update}:
            entry.func = functools.partial(self._noting_sizes, entry.key[0])
        with clean_slate(), torch.enable_grad():
            super().__init__(call, options, Compilation("it is saved", line=tape.last.line))
            self.executable = self.function.executable
            if any(x.reason is None for x in self.executable.plan.summary.calls):  # A library's.
                sizes, record = Sizes(self.scalars.shape_env), GraphRecord()
                targets = Targets.local(options, Use(is_standalone=True))
                graph = pipeline.prepare_step(self.function.joint.graph, targets, options, sizes)
                plan = pipeline.compile(graph, targets, options, sizes, record)
                self.executable = pipeline.load(plan, record)
        if (values := self.bind(call, [*itertools.chain(*numbers)])) is None:
            raise Unsavable("its program does not serve the state that it was made for")
        self.values = values
        self.symbols: dict[str, StandIn | None] = {
            expr.name: self._stand_ins.get((entry, place))
            for entry, own in zip(self.entries, self._numbers, strict=True)
            for place, expr in enumerate(map(first_spelling, own))
            if isinstance(expr, sympy.Symbol)
        }
        """Those that it takes. One with no stand-in keeps its value."""

    @property
    def compiled_in(self) -> list[tuple[Entry, StandIn]]:
        """The stand-ins for which the trace serves only the present value."""
        places = [
            (x, n)
            for x, own in zip(self.entries, self._numbers, strict=True)
            for n in range(len(own))
        ]
        pinned = (places[n] for n in self.pinned)
        return [(x[0], self._stand_ins[x]) for x in pinned if x in self._stand_ins]

    @property
    def items(self) -> list[tuple[str, list[int]]]:
        """The symbol of each count of an optimizer, and the slots that must all hold it."""
        return [(name, slots) for name, _, slots in self._items]

    def _new_symbols(self) -> Symbols:
        return _Symbols(self.scalars, self._stand_ins)

    def _noting_sizes(self, func: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = func(*args, **kwargs)
        for size in (
            first_spelling(n) for x in tensors_in(result) for n in (*x.shape, *x.stride())
        ):
            self.sizes.update(symbol.name for symbol in getattr(size, "free_symbols", ()))
        return result

    def _results(self, tensors: list[Any], before: dict[int, Any]) -> list[Tensor]:
        for slot in (slot for slot, node in before.items() if tensors[slot].grad_fn is not node):
            if slot not in self._literals:
                raise Unsavable("it writes a value that needs a gradient into its state. Detach it")
            tensors[slot].detach_()
            before[slot] = None
        for slot in self.outputs:
            tensors[slot] = tensors[slot].detach()
        return super()._results(tensors, before)


class _Symbols(Symbols):
    def __init__(self, scalars: Scalars, stand_ins: Mapping[tuple[Entry, int], StandIn]) -> None:
        super().__init__(scalars)
        self._stand_ins, self._own = stand_ins, dict[str, Any]()

    def of(self, entry: Entry, numbers: Numbers, fixed: bool = False) -> Numbers:
        if not entry.is_update:
            return super().of(entry, numbers)
        return [self._symbol(entry, n, number, False) for n, number in enumerate(numbers)]

    def _symbol(self, entry: Entry, place: int, number: Any, is_size: bool) -> Any:
        if (stand_in := self._stand_ins.get((entry, place))) is None:
            return super()._symbol(entry, place, number, is_size)
        if stand_in.name not in self._own or entry.is_update:
            symbol = self._scalars.symbol(number, stand_in.arithmetic.subject(stand_in))
            if entry.is_update:
                return self._new(symbol)
            self._own[stand_in.name] = self._new(symbol)
        return self._own[stand_in.name]
