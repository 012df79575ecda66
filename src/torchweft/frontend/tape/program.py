"""One tape, compiled. It serves every later tape with the same entries and fitting numbers."""

from __future__ import annotations

import contextlib
import functools
import itertools
import operator
import warnings
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor
from torch.fx import Node

from torchweft.core import graph as aten_graph
from torchweft.core.devices import HOST
from torchweft.core.errors import Untraceable, WeftError
from torchweft.core.options import Options
from torchweft.core.records import Compilation
from torchweft.core.symbolic import Values, all_of, evaluator, first_spelling, frozen
from torchweft.frontend.autograd.joint import Argument
from torchweft.frontend.compiled import CompiledFunction
from torchweft.frontend.tape import gradients
from torchweft.frontend.tape.entries import Entry, Numbers
from torchweft.frontend.tape.operands import History
from torchweft.frontend.tape.pending import with_freed_graph
from torchweft.frontend.tape.playing import play
from torchweft.frontend.tape.scalars import C_TYPES, Scalars
from torchweft.frontend.tape.symbols import Pattern, Symbols
from torchweft.frontend.tracing.fake_mode import new_fake_mode
from torchweft.frontend.tracing.recorder import Recorder
from torchweft.frontend.tracing.tracer import Tracer, reach_of

_OVERLAP = "the whole program, because a tensor that it writes shares memory with another"
_LEAF = "a tensor that needs a gradient is made here, and a cut comes before its backward"
_INTERIOR = "this result outlives the step, and so does one that is computed from it. Detach one"
_MOST_INTERIOR = 16
_FLOPS, _BYTES, _CALL = 5e10, 5e9, 6e-5
"""Per second, per second, and the seconds of a small call with its backward: a typical core's."""

_value_of = operator.attrgetter("value")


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


class EntryFails(Untraceable):
    def __init__(self, entry: Entry, cause: object) -> None:
        super().__init__(cause)
        self.entry = entry


class NeedsCut(Untraceable):
    """The results of the entries must be inputs of what follows, to get their own gradients."""

    def __init__(self, entries: Sequence[Entry], cause: str) -> None:
        super().__init__(cause)
        self.entries = entries


class _ItemRecorder(Recorder):
    """Gives an optimizer a symbol for `item()` of its count, which the host can read beforehand."""

    item: Callable[[Node], Any]

    def _dispatch(self, op: Any, args: Any, kwargs: Any) -> Any:
        is_item = op is torch.ops.aten._local_scalar_dense.default
        if is_item and (value := self.item(self.storages.read(args[0]))) is not None:
            return value
        return super()._dispatch(op, args, kwargs)


class Program:
    """With `fixed`, the numbers that have varied are compiled in as they are now."""

    def __init__(
        self, call: Call, options: Options, compilation: Compilation, fixed: bool = False
    ) -> None:
        self.entries, self.outputs = tuple(call.entries), sorted(call.live)
        self.inputs = [slot for entry in self.entries for slot in entry.inputs]
        self._is_last = call.is_last
        self._checked = _only_checked(self.entries, call.live)
        self.compilation, self.scalars = compilation, Scalars()
        symbols = self._new_symbols()
        pairs = zip(self.entries, call.numbers, strict=False)
        self._numbers = [symbols.of(entry, numbers, fixed) for entry, numbers in pairs]
        self._names = [first_spelling(symbol).name for symbol in symbols.made]
        flat = [*itertools.chain.from_iterable(self._numbers)]
        self._pattern = Pattern(flat, set())
        self.leaves: list[int] = []
        self.freed: list[int] = []
        """The slots, of outputs or of written inputs, whose graph a backward has used up."""
        self.interior: dict[int, Entry] = {}
        """The outputs from which others are computed, each with the entry that makes it."""

        fake_mode = new_fake_mode(self.scalars.shape_env)
        tracer = Tracer(fake_mode, options, _ItemRecorder)
        tracer.recorder.item = functools.partial(self._item, call.tensors, tracer)  # type: ignore[attr-defined]
        env = self.scalars.shape_env
        tracer.given_symbols = lambda: {symbol.name for symbol in env.backed_var_to_val}
        arguments = [*self._examples(fake_mode), *map(Argument, symbols.made)]
        with warnings.catch_warnings(action="ignore"):  # The first sight has shown them.
            self.function = CompiledFunction(
                self._trace, arguments, tracer, compilation, compilation.forward, is_step=True
            )
        self._prepare_host(flat)
        kernels = compilation.forward.kernels
        floor = sum(kernel.flops / _FLOPS + kernel.bytes / _BYTES for kernel in kernels)
        is_update = [entry.is_update for entry in self.entries]
        self.updates = any(is_update)
        self.seconds_saved = 0.0 if all(is_update) else floor + is_update.count(False) * _CALL
        """Roughly, by each run, beside what compiling an optimizer alone would save."""
        self._held = frozenset(self.outputs)
        self.freed_inputs = [slot for slot in self.freed if slot not in self._held]

    def _new_symbols(self) -> Symbols:
        return Symbols(self.scalars)

    def _examples(self, fake_mode: Any) -> list[Argument]:
        examples = []
        for entry, numbers in zip(self.entries, self._numbers, strict=True):
            for kind, layout in zip(entry.kinds, entry.layouts(numbers), strict=True):
                with fake_mode:
                    like = torch.empty_strided(*layout, dtype=kind.dtype, device=kind.device)
                examples.append(Argument(like, kind.requires_grad, kind.history is History.NONE))
        return examples

    def _item(self, tensors: Sequence[Any], tracer: Tracer, node: Node) -> Any:
        def real(placeholder: Node) -> tuple[Tensor, Any]:
            """An optimizer's counts go in step, so those of one name are one number to the host."""
            slot = self.inputs[int(placeholder.name.removeprefix("input"))]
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

    def _trace(self, tracer: Tracer, args: Sequence[Any]) -> list[Tensor]:
        """A higher derivative traces this again, with plain numbers for the symbols."""
        count, current = len(self.inputs), self.entries[0]
        tensors: list[Any] = [None] * self.entries[-1].end
        for slot, tensor in zip(self.inputs, args[:count], strict=True):
            tensors[slot] = tensor
        given = dict(zip(self._names, args[count:], strict=True))
        numbers = [
            [given.get(getattr(first_spelling(x), "name", ""), x) for x in own]
            for own in self._numbers
        ]
        before = {slot: tensors[slot].grad_fn for slot in self.inputs}

        def announce(entry: Entry) -> None:
            nonlocal current
            current = entry
            tracer.move_to(entry.line)

        def region(number: int | None) -> Any:
            return contextlib.nullcontext() if number is None else tracer.checkpoint()

        try:
            kept = {*self.inputs, *self.outputs, *self._checked}
            play(self.entries, numbers, tensors, kept, region, announce)
        except WeftError:
            raise
        except Exception as error:
            raise EntryFails(current, str(error).partition("\n")[0].rstrip(".")) from error
        return self._results(tensors, before)

    def _results(self, tensors: list[Any], before: dict[int, Any]) -> list[Tensor]:
        """Only a tensor whose graph is still open is differentiable through the program."""
        kinds = [kind for entry in self.entries for kind in entry.kinds]
        pairs = zip(self.inputs, kinds, strict=True)
        freed = {before[slot] for slot, kind in pairs if kind.history is History.FREED}
        rewired = [slot for slot, node in before.items() if tensors[slot].grad_fn is not node]
        trained = [slot for slot in (*self.outputs, *rewired) if tensors[slot].requires_grad]
        self.leaves = [slot for slot in trained if tensors[slot].is_leaf]
        self.freed = [slot for slot in trained if gradients.is_freed(tensors[slot], freed)]
        closed = {*self.leaves, *self.freed}
        still_open = [slot for slot in trained if slot not in closed]
        reach = reach_of([tensors[slot] for slot in still_open])
        reached = {id(getattr(node, "variable", None)) for node in reach}
        for slot in (slot for slot in self.leaves if id(tensors[slot]) in reached):
            maker = (entry for entry in self.entries if slot in entry.outcome.leaves)
            raise NeedsCut([next(maker, self.entries[-1])], _LEAF)
        self.interior = {
            slot: next(x for x in self.entries if slot in x.results)
            for n, slot in enumerate(still_open)
            if slot not in rewired and reach[tensors[slot].grad_fn] != 1 << n
        }
        makers = sorted({*self.interior.values()} - {self.entries[-1]}, key=lambda x: x.end)
        if self._is_last and 0 < len(makers) <= _MOST_INTERIOR:
            raise NeedsCut(makers, _INTERIOR)
        for slot in closed.intersection(rewired):
            tensors[slot].detach_()
        checks = [tensors[n].detach().sum() for n in self._checked]
        return [tensors[n].detach() if n in closed else tensors[n] for n in self.outputs] + checks

    def _prepare_host(self, numbers: Numbers) -> None:
        """Only after lowering, which may add conditions."""
        graph, scalars = self.function.joint.graph, self.scalars
        slots = dict(zip(aten_graph.placeholders(graph), self.inputs, strict=False))
        self._items = [
            (name, nodes[0].meta["type"], [slots[node] for node in nodes])
            for name, nodes in scalars.items
        ]
        self._derived = [(name, f, evaluator(exprs)) for name, f, exprs in scalars.derived]
        self._conditions = all_of(scalars.facts())
        has_effects = graph.find_nodes(op="call_function", target=aten_graph.ordered)
        on_host = all(x.device.type == HOST for entry in self.entries for x in entry.kinds)
        self.can_be_repeated = on_host and not has_effects
        """In PyTorch, after it has raised. On a GPU a bad index would ruin the context there."""
        self.pinned = [
            place
            for place, number in enumerate(numbers)
            if isinstance(first_spelling(number), sympy.Symbol)
            and not isinstance(frozen(number), sympy.Basic)
        ]
        """The places among the numbers that the trace has compiled in, although they vary."""

    def bind(self, call: Call, numbers: Numbers) -> Values | None:
        """The values of the symbols, if the program serves the call. `numbers` are all of its."""
        values: Values = {}
        try:
            if not (self._held.issuperset(call.live) and self._pattern.fits(numbers, values)):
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

    def symbols_for(self, numbers: Numbers) -> dict[Entry, set[int]] | None:
        """If it fits these, the places among each entry's numbers that it takes as inputs."""
        if not self._pattern.fits(numbers, {}):
            return None
        return {
            entry: {n for n, x in enumerate(own) if isinstance(first_spelling(x), sympy.Basic)}
            for entry, own in zip(self.entries, self._numbers, strict=True)
        }

    def why_not(self, call: Call, numbers: Numbers) -> str:
        """For a call that `bind` refuses."""
        if not self._held.issuperset(call.live):
            return "Python holds on to more of the results"
        values: Values = {}
        if not self._pattern.fits(numbers, values):
            return "a size or a number changed"
        for fact, subject in self.scalars.conditions():
            with contextlib.suppress(NameError, KeyError, ArithmeticError, ValueError):
                if not all_of([fact])(values):
                    return f"{subject} left the range that was compiled"
        return "an optimizer's count left the range that was compiled"

    def list_overlap(self) -> None:
        fallbacks = self.compilation.forward.fallbacks
        fallbacks += [] if _OVERLAP in fallbacks else [_OVERLAP]

    def __call__(self, call: Call, values: Values, seed: int | None) -> dict[int, Tensor]:
        """The value of each live result. A written input is among them if its history changes."""
        args = [*map(call.tensors.__getitem__, self.inputs), *map(values.__getitem__, self._names)]
        results = dict(
            zip(self.outputs, self.function(*args, seed=seed, known=values), strict=False)
        )
        for slot in self.leaves:
            results[slot].requires_grad_()
        for slot in self.freed:
            value = results[slot] if slot in results else call.tensors[slot].detach()
            results[slot] = with_freed_graph(value)
        return results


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


def _read(kind: aten_graph.TensorType, tensors: Iterable[Tensor]) -> list[Any]:
    if kind.device.type == HOST:
        at = C_TYPES[kind.dtype].from_address  # `item` would take five times as long.
        return [*map(_value_of, map(at, map(Tensor.data_ptr, tensors)))]
    return torch.stack([x.reshape(()) for x in tensors]).tolist()  # One wait for the GPU.
