"""Traces the repeated layers of a tape once, and likewise the update of weights of one shape."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Collection, Hashable, Sequence
from contextlib import nullcontext
from typing import Any

from torch import Tensor

from torchweft.core.periods import Stretch, periodic_stretches
from torchweft.core.symbolic import first_spelling
from torchweft.frontend import recurrent
from torchweft.frontend.tape import gradients
from torchweft.frontend.tape.entries import Entry
from torchweft.frontend.tape.modes import HOOKS
from torchweft.frontend.tape.observation import HEAVY
from torchweft.frontend.tape.operands import with_slots
from torchweft.frontend.tape.playing import play
from torchweft.frontend.tape.repetitions import signature
from torchweft.frontend.tape.rolling import Rolling
from torchweft.frontend.tracing.templates import FEWEST_CALLS, Templates


class Layers:
    """Called with each entry in turn, it says whether it has seen to that entry's results."""

    def __init__(self, tape: Rolling, entries: Sequence[Entry], alone: Collection[Entry]) -> None:
        """The entries that are `alone` must be played in their place."""
        self._tape, self._templates, self._done = tape, Templates(tape.tracer), set[Entry]()
        self._layers: dict[Entry, Sequence[Entry]] = {}
        # Such a gradient may be of a tensor inside a layer, or have a gradient of its own.
        if any(entry.func is gradients.of_inputs for entry in tape.backwards):
            return
        tokens = (x if x in alone or x.func in recurrent.CELLS else _token(x) for x in entries)
        taken = set[Entry]()
        for stretch in periodic_stretches(tokens, FEWEST_CALLS):
            own = entries[stretch.start : stretch.stop]
            is_large = sum(entry.outcome.work for entry in own[: stretch.period]) >= HEAVY
            if is_large and taken.isdisjoint(own):
                taken.update(own)
                for turn in self._turns(entries, stretch):
                    self._layers[entries[turn.start]] = entries[turn.start : turn.stop]

    def _turns(self, entries: Sequence[Entry], stretch: Stretch) -> list[range]:
        """Cut outside checkpoints, where the fewest tensors pass from one layer to the next."""
        places = {x: at for at, x in enumerate(entries[stretch.start :][: 2 * stretch.period])}
        lives = (
            (at, max((places.get(user, at) for user in self._tape.users[slot]), default=at), 1)
            for entry, at in places.items()
            for slot in entry.results
        )
        pairs = enumerate(itertools.pairwise(entry.modes[HOOKS] for entry in places))
        inside = ((at, at + 1, len(entries)) for at, (x, y) in pairs if x is not None and x == y)
        return stretch.turns(stretch.cheapest_cut([*lives, *inside])[0])

    def __call__(self, entry: Entry) -> bool:
        if entry.is_update:
            args, _ = self._tape.arguments(entry)
            entry.func(*args, copied=self._templates.call)
            return True
        if entry in self._layers and not any(map(self._tape.is_in_a_loop, self._layers[entry][1:])):
            self._trace(self._layers[entry])
        return entry in self._done

    def _trace(self, layer: Sequence[Entry]) -> None:
        tape, own = self._tape, set(layer)
        made = [slot for entry in layer for slot in entry.results]
        used = dict.fromkeys(slot for entry in layer for slot in entry.operands)
        operands = [*itertools.filterfalse({*made}.__contains__, used)]
        results = [
            x
            for x in made
            if x in tape.kept or x in tape.needed or not own.issuperset(tape.users[x])
        ]
        places = {slot: n for n, slot in enumerate((*operands, *made))}
        checkpoints = (len([*run]) for _, run in itertools.groupby(x.modes[HOOKS] for x in layer))
        calls = (self._described(entry, places) for entry in layer)
        key = tuple(calls), tuple(checkpoints), *map(places.get, results)
        # With the backward in another program, any of several results might get no gradient.
        may_fork = any(
            x.end >= layer[-1].end and not tape.arguments(x)[0][3] for x in tape.backwards
        )
        function = functools.partial(self._play, layer, operands, results)
        found = self._templates.call(key, function, [tape.tensors[x] for x in operands], may_fork)
        if found is not None:
            self._done |= own
            for slot, tensor in zip(results, found, strict=True):
                tape.tensors[slot] = tensor

    def _described(self, entry: Entry, places: dict[int, int]) -> Hashable:
        numbers = self._tape.numbers[entry][: entry.argument_count]
        slots = with_slots((entry.key[2], entry.outcome.returns), places.__getitem__)
        return _token(entry), slots, *map(first_spelling, numbers)

    def _play(
        self, layer: Sequence[Entry], operands: list[int], results: list[int], given: Any
    ) -> list[Tensor]:
        tape, tensors = self._tape, dict(zip(operands, given, strict=True))
        # A layer that is all in one checkpoint may share that with its neighbours.
        is_mixed = len({entry.modes[HOOKS] for entry in layer}) > 1
        play(
            layer,
            [*map(tape.numbers.__getitem__, layer)],
            tensors,
            results,
            lambda n: tape.tracer.checkpoint() if is_mixed and n is not None else nullcontext(),
            lambda entry: tape.tracer.move_to(entry.line),
        )
        return [*map(tensors.__getitem__, results)]


def _token(entry: Entry) -> Hashable:
    """Each layer may be a checkpoint of its own."""
    return signature(entry, (*entry.modes[:HOOKS], entry.modes[HOOKS] is None))
