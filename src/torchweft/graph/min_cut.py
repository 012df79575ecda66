"""The minimum cut of a flow network, by Dinic's algorithm.

Importing networkx for this would take longer than a small model's whole compilation.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Hashable


class Network:
    def __init__(self) -> None:
        self._room: dict[Hashable, dict[Hashable, float]] = defaultdict(dict)
        """How much more can flow along each edge, and back along it."""

    def connect(self, start: Hashable, end: Hashable, capacity: int | None = None) -> None:
        """An edge with no capacity is never cut."""
        self._room[start][end] = math.inf if capacity is None else capacity
        self._room[end].setdefault(start, 0)

    def sink_side(self, source: Hashable, sink: Hashable) -> Collection[Hashable]:
        """The vertices behind the cheapest cut. Of several such cuts, it is the last."""
        while source in (distances := self._distances_to(sink)):
            self._fill_shortest_paths(source, distances)
        return distances

    def _distances_to(self, sink: Hashable) -> dict[Hashable, int]:
        distances, reached = {sink: 0}, [sink]
        for end in reached:
            for start in self._room[end]:
                if start not in distances and self._room[start][end]:
                    distances[start] = distances[end] + 1
                    reached.append(start)
        return distances

    def _fill_shortest_paths(self, source: Hashable, distances: dict[Hashable, int]) -> None:
        room, path = self._room, [source]
        onward = {
            start: [end for end in room[start] if distances.get(end) == distance - 1]
            for start, distance in distances.items()
        }
        while path:
            if not distances[last := path[-1]]:
                edges = [*itertools.pairwise(path)]
                flow = min(room[start][end] for start, end in edges)
                assert flow < math.inf, "every cut has an edge that must not be cut"
                for start, end in edges:
                    room[start][end] -= flow
                    room[end][start] += flow
                path = [source]
            elif not onward[last]:
                path.pop()
                if path:
                    onward[path[-1]].pop()
            elif room[last][onward[last][-1]]:
                path.append(onward[last][-1])
            else:
                onward[last].pop()
