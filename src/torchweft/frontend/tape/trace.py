"""A tape as a function for the recorder, and what tracing it shows beside the graph."""

from __future__ import annotations

import contextlib
import functools
import itertools
import warnings
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor
from torch.fx import Node

from torchweft.caching.encoding import Line
from torchweft.core import graph as aten_graph
from torchweft.core.errors import Untraceable, WeftError
from torchweft.core.options import Options
from torchweft.core.records import GraphRecord
from torchweft.core.symbolic import first_spelling, frozen
from torchweft.frontend.autograd.joint import Argument
from torchweft.frontend.autograd.traced import Traced, trace
from torchweft.frontend.tape import gradients
from torchweft.frontend.tape.entries import Entry, Numbers
from torchweft.frontend.tape.layers import Layers
from torchweft.frontend.tape.lengths import Member
from torchweft.frontend.tape.operands import History
from torchweft.frontend.tape.playing import play
from torchweft.frontend.tape.postponed import head_of
from torchweft.frontend.tape.rolling import Rolling
from torchweft.frontend.tape.scalars import Formula, Scalars
from torchweft.frontend.tape.symbols import Symbols
from torchweft.frontend.tracing.fake_mode import new_fake_mode
from torchweft.frontend.tracing.tracer import Tracer, reach_of
from torchweft.frontend.tracing.watches import Overwritten
from torchweft.ir.index import dense_strides

_LEAF = "a tensor that needs a gradient is made here, and a cut comes before its backward"
_INTERIOR = "this result outlives the step, and so does one that is computed from it. Detach one"
_MOST_INTERIOR = 16


class Call(NamedTuple):
    """A tape that is about to run."""

    entries: Sequence[Entry]
    numbers: Sequence[Numbers]
    tensors: Sequence[Any]
    """By slot. Only the inputs are real."""
    live: Collection[int]
    """The results that Python still holds."""
    is_last: bool = False
    """Whether they leave the session, which then cannot see whose gradient is asked for."""
    finds_loops: bool = True
    """And repeated layers."""
    member: Member | None = None
    """Set if the program is to serve the tape's whole family."""


class EntryFails(Untraceable):
    def __init__(self, entry: Entry, cause: object) -> None:
        super().__init__(cause)
        self.entry = entry


class NeedsCut(Untraceable):
    """The results of the entries must be inputs of what follows, to get their own gradients."""

    def __init__(self, entries: Sequence[Entry], cause: str) -> None:
        super().__init__(cause)
        self.entries = entries


class _Head:
    """Watches the entry whose result may be postponed."""

    def __init__(self, entry: Entry, tracer: Tracer, tensors: list[Any]) -> None:
        self.slot, self.operands = entry.results[0], list[Tensor]()
        self._entry, self._storages, self._tensors = entry, tracer.recorder.storages, tensors
        self._value: Node | None = None

    def before(self, entry: Entry) -> None:
        """Inside a loop, a step's operands and its result may be missing."""
        operands, result = [self._tensors[n] for n in entry.operands], self._tensors[self.slot]
        if entry is self._entry and all(x is not None for x in operands):
            self.operands = [x.detach().clone() for x in operands]
        elif entry.parent is self._entry and self.operands and result is not None:
            self._value = self._storages.of(result).root

    def is_untouched(self, outputs: Sequence[int]) -> bool:
        """Whether nothing has written to the result, and no other output is a view of it."""
        own = self._storages.of(self._tensors[self.slot])
        sharing = [slot for slot in outputs if self._storages.of(self._tensors[slot]) is own]
        return own.root is self._value and sharing == [self.slot]


class Findings(NamedTuple):
    """Plain data, which the cache of programs holds with the graph."""

    leaves: list[int]
    freed: list[int]
    """The slots, of outputs or of written inputs, whose graph a backward has used up."""
    interior: list[int]
    """The outputs from which others are computed."""
    head: int | None
    """The position of the entry whose result is postponed. Its operands follow the outputs."""
    items: list[tuple[str, aten_graph.TensorType, list[int]]]
    """The symbol of each count of an optimizer, its type, and the slots that must all hold it."""
    derived: list[Formula]
    facts: list[Any]
    origins: dict[str, set[str]]
    """Of the symbols that the trace made."""
    specialised: list[int]
    """The places among the numbers that the trace has compiled in, although they vary."""


class TapeFunction:
    """It takes the tape's inputs, and then a number for each of `names`.

    With `fixed`, the numbers that have varied are compiled in as they are now.
    """

    def __init__(self, call: Call, fixed: bool, may_postpone: bool) -> None:
        self.entries, self.outputs = tuple(call.entries), sorted(call.live)
        self.folding = folding = call.member.folding if call.member else None
        self._takers = folding.entries if folding else self.entries
        self.inputs = [slot for entry in self._takers for slot in entry.inputs]
        self._is_last, self._checked = call.is_last, _only_checked(self.entries, call.live)
        self.scalars, self._finds_loops = Scalars(), call.finds_loops
        may_postpone &= not call.is_last
        self._head = head_of(self.entries, call.tensors, call.live) if may_postpone else None
        symbols, pairs = Symbols(self.scalars), zip(self.entries, call.numbers, strict=False)
        if call.member and folding:
            *self.taken, self.trips = call.member.family.symbolic(folding, symbols)
            self.numbers = folding.unfolded(self.taken)
            inside = {x for loop in folding.loops for trip in loop.trips for x in trip}
            if self._head is not None and self.entries[self._head] in inside:
                self._head = None
        else:
            self.taken = self.numbers = [symbols.of(entry, own, fixed) for entry, own in pairs]
            self.trips = []
        self._symbols, self.names = symbols.made, [first_spelling(x).name for x in symbols.made]

    def description(self) -> Any:
        """All that a trace reads of the tape."""
        entries = [(entry.key, entry.outcome, Line(entry.line)) for entry in self.entries]
        loops = self.folding.loops if self.folding else ()
        folded = [(self.entries.index(x.body[0]), len(x.body), len(x.trips)) for x in loops]
        choices = self._is_last, self._finds_loops, self._head, folded, self.trips
        return entries, self.numbers, self._symbols, self.outputs, choices

    def trace(self, tensors: Sequence[Any], options: Options, record: GraphRecord) -> Traced:
        env = self.scalars.shape_env
        tracer = Tracer(fake_mode := new_fake_mode(env), options)
        tracer.recorder.read_count = functools.partial(self._item, tensors)
        tracer.given_symbols = lambda: {symbol.name for symbol in env.backed_var_to_val}
        arguments = [*self._examples(fake_mode), *map(Argument, self._symbols)]
        with warnings.catch_warnings(action="ignore"):  # The first sight has shown them.
            return trace(
                functools.partial(self, copies=self._finds_loops),
                arguments,
                tracer,
                record,
                is_step=True,
            )

    def findings(self) -> Findings:
        """Only after lowering, which may add conditions."""
        scalars, numbers = self.scalars, itertools.chain.from_iterable(self.numbers)
        return Findings(
            self._leaves,
            self._freed,
            [*self._interior],
            self._head,
            [
                (s, nodes[0].meta["type"], [*map(self._slot_of, nodes)])
                for s, nodes in scalars.items
            ],
            scalars.derived,
            scalars.facts(),
            {name: own for name, own in scalars.origins.items() if name not in self.names},
            specialised=[
                place
                for place, number in enumerate(numbers)
                if isinstance(first_spelling(number), sympy.Symbol)
                and not isinstance(frozen(number), sympy.Basic)
            ],
        )

    def _examples(self, fake_mode: Any) -> list[Argument]:
        examples, likes = [], dict[Any, Tensor]()
        loops = zip(self.folding.loops if self.folding else (), self.trips, strict=True)
        trips = {column[0]: count for loop, count in loops for column in loop.sequences}
        for entry, numbers in zip(self._takers, self.taken, strict=True):
            for slot, kind, layout in zip(
                entry.inputs, entry.kinds, entry.layouts(numbers), strict=True
            ):
                if slot in trips:
                    layout = (shape := (trips[slot], *layout[0])), dense_strides(shape)
                key = kind.dtype, kind.device, *map(first_spelling, itertools.chain(*layout))
                if (like := likes.get(key)) is None:
                    with fake_mode:
                        like = torch.empty_strided(*layout, dtype=kind.dtype, device=kind.device)
                    likes[key] = like
                examples.append(Argument(like, kind.requires_grad, kind.history is History.NONE))
        return examples

    def _slot_of(self, placeholder: Node) -> int:
        return self.inputs[int(placeholder.name.removeprefix("input"))]

    def _item(self, tensors: Sequence[Any], node: Node) -> Any:
        def real(placeholder: Node) -> tuple[Tensor, Any]:
            """An optimizer's counts go in step, so those of one name are one number to the host."""
            slot = self._slot_of(placeholder)
            return tensors[slot], self._roles.get(slot)

        return self.scalars.item(node, real)

    @functools.cached_property
    def _roles(self) -> dict[int, Any]:
        return {
            slot: (position, role)
            for position, entry in enumerate(self.entries)
            if entry.is_update
            for slot, role in entry.func.state([*entry.operands])
        }

    def __call__(self, tracer: Tracer, args: Sequence[Any], copies: bool = False) -> list[Tensor]:
        """A higher derivative traces this again, with plain numbers, and `copies` no layer."""
        count, current = len(self.inputs), self.entries[0]
        tensors: list[Any] = [None] * self.entries[-1].end
        for slot, tensor in zip(self.inputs, args[:count], strict=True):
            tensors[slot] = tensor
        given = dict(zip(self.names, args[count:], strict=True))
        *numbers, trips = [
            [given.get(getattr(first_spelling(x), "name", ""), x) for x in own]
            for own in (*self.numbers, self.trips)
        ]
        before = {slot: tensors[slot].grad_fn for slot in self.inputs}
        head = None if self._head is None else _Head(self.entries[self._head], tracer, tensors)

        def announce(entry: Entry) -> None:
            nonlocal current
            current = entry
            tracer.move_to(entry.line)
            if head:
                head.before(entry)

        def region(number: int | None) -> Any:
            return contextlib.nullcontext() if number is None else tracer.checkpoint()

        try:
            kept = {*self.inputs, *self.outputs, *self._checked}
            alone = [] if self._head is None else [self.entries[self._head]]
            rolling = Rolling(tracer, self.entries, numbers, tensors, kept)
            if self.folding:
                rolling.fold(self.folding, trips)
            if self._finds_loops:
                rolling.find_loops(alone)
            layers = Layers(rolling, self.entries, alone) if copies else lambda entry: False
            play(
                self.entries,
                numbers,
                tensors,
                kept | rolling.needed,
                region,
                announce,
                lambda entry: rolling(entry) or layers(entry),
            )
        except (WeftError, Overwritten):
            raise
        except Exception as error:
            raise EntryFails(current, str(error).partition("\n")[0].rstrip(".")) from error
        return self._results(tensors, before, head)

    def _results(
        self, tensors: list[Any], before: dict[int, Any], head: _Head | None
    ) -> list[Tensor]:
        """Only a tensor whose graph is still open is differentiable through the program."""
        kinds = [kind for entry in self._takers for kind in entry.kinds]
        pairs = zip(self.inputs, kinds, strict=True)
        freed = {before[slot] for slot, kind in pairs if kind.history is History.FREED}
        rewired = [slot for slot, node in before.items() if tensors[slot].grad_fn is not node]
        trained = [slot for slot in (*self.outputs, *rewired) if tensors[slot].requires_grad]
        self._leaves = [slot for slot in trained if tensors[slot].is_leaf]
        self._freed = [slot for slot in trained if gradients.is_freed(tensors[slot], freed)]
        closed = {*self._leaves, *self._freed}
        still_open = [slot for slot in trained if slot not in closed]
        reach = reach_of([tensors[slot] for slot in still_open])
        reached = {id(getattr(node, "variable", None)) for node in reach}
        for slot in (slot for slot in self._leaves if id(tensors[slot]) in reached):
            maker = (entry for entry in self.entries if slot in entry.outcome.leaves)
            raise NeedsCut([next(maker, self.entries[-1])], _LEAF)
        self._interior = {
            slot: next(x for x in self.entries if slot in x.results)
            for n, slot in enumerate(still_open)
            if slot not in rewired and reach[tensors[slot].grad_fn] != 1 << n
        }
        makers = sorted({*self._interior.values()} - {self.entries[-1]}, key=lambda x: x.end)
        if self._is_last and 0 < len(makers) <= _MOST_INTERIOR:
            raise NeedsCut(makers, _INTERIOR)
        for slot in closed.intersection(rewired):
            tensors[slot].detach_()
        checks = [tensors[n].detach().sum() for n in self._checked]
        results = {n: tensors[n].detach() if n in closed else tensors[n] for n in self.outputs}
        if head and head.slot in self._freed and not still_open and head.is_untouched(self.outputs):
            del results[head.slot]
            self._freed.remove(head.slot)
            return [*results.values(), *head.operands, *checks]
        self._head = None
        return [*results.values(), *checks]


def _only_checked(entries: Sequence[Entry], live: Collection[int]) -> list[int]:
    """Results that nothing may need, but that are computed so that a bad label still raises."""
    needed, checked = set(live), []
    for entry in reversed(entries):
        returned = [slot for slot in entry.outcome.returns if slot is not None]
        is_needed = bool(entry.outcome.writes) or not needed.isdisjoint(returned)
        if entry.outcome.checks and not is_needed and entry.results:
            checked.append(entry.results[0])
        elif not is_needed or gradients.is_backward(entry):
            continue
        needed.update(entry.operands)
    return checked
