"""Makes the calls of a tape again, on real tensors or on a tracer's fakes."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from typing import Any

from torchweft.frontend.tape import modes
from torchweft.frontend.tape.entries import Entry, Numbers


def play(
    entries: Sequence[Entry],
    numbers: Sequence[Numbers],
    tensors: Any,
    kept: Collection[int],
    region: Callable[[int | None], AbstractContextManager[Any]],
    announce: Callable[[Entry], None] = lambda entry: None,
    is_done: Callable[[Entry], bool] = lambda entry: False,
) -> None:
    """Fills in `tensors`, which has the inputs. What is not `kept` goes after its last use.

    `region` gives the context for the checkpoint of that number, or for none. `is_done` may find
    an entry's results in another way.
    """
    last_use = {slot: entry for entry in entries for slot in (*entry.operands, *entry.results)}
    calls = zip(entries, numbers, strict=False)
    for settings, run in itertools.groupby(calls, lambda call: call[0].modes):
        with region(settings[modes.HOOKS]), modes.applied(settings):
            for entry, own in run:
                announce(entry)
                if not is_done(entry):
                    args, kwargs = entry.arguments(tensors, own)
                    entry.store(entry.func(*args, **kwargs), tensors)
                for slot in (*entry.operands, *entry.results):
                    if last_use[slot] is entry and slot not in kept:
                        tensors[slot] = None
