"""Finds the stretches of a sequence that repeat themselves, as layers and time steps do."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Hashable, Iterable
from typing import NamedTuple

import numpy as np

_MOST_PERIODS = 512
"""Only the commonest distances between equal items are tried, which keeps the search linear."""


class Stretch(NamedTuple):
    """From `start` up to `stop`, each item equals the one that is `period` further on."""

    start: int
    stop: int
    period: int

    def turns(self, skipped: int = 0) -> list[range]:
        """The whole periods that follow the first `skipped` items."""
        starts = range(self.start + skipped, self.stop - self.period + 1, self.period)
        return [range(start, start + self.period) for start in starts]

    def cheapest_cut(self, lives: Iterable[tuple[int, int, int]]) -> tuple[int, int]:
        """How many items to skip so that the least passes from turn to turn, and how much does.

        A value's life is where it is made and last used, counting from `start`, and its weight.
        """
        changes = [0] * (2 * self.period + 1)
        for made, used, weight in lives:
            if made < min(used, self.period):
                changes[made + 1] += weight
                changes[min(used, made + self.period) + 1] -= weight
        alive = [*itertools.accumulate(changes)]
        costs = [alive[n] + alive[n + self.period] for n in range(self.period)]
        return costs.index(least := min(costs)), least


def periodic_stretches(items: Iterable[Hashable], fewest_turns: int) -> list[Stretch]:
    """The longest come first, and of those the one with the shortest period. They may overlap."""
    numbers: dict[Hashable, int] = {}
    tokens = [numbers.setdefault(item, len(numbers)) for item in items]
    last_seen, distances = dict[int, int](), Counter[int]()
    for at, token in enumerate(tokens):
        distances[at - last_seen.get(token, at)] += 1
        last_seen[token] = at
    del distances[0]
    array, found = np.array(tokens), list[Stretch]()
    for period, _ in distances.most_common(_MOST_PERIODS):
        repeats = array[:-period] == array[period:]
        edges = np.flatnonzero(np.diff(repeats, prepend=False, append=False)).reshape(-1, 2)
        long = edges[edges[:, 1] - edges[:, 0] >= (fewest_turns - 1) * period]
        found += (Stretch(start, stop + period, period) for start, stop in long.tolist())
    return sorted(found, key=lambda x: (x.start - x.stop, x.period, x.start))
