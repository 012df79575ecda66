"""Places buffers in an arena, so that those whose lives do not overlap share memory."""

from __future__ import annotations

from bisect import bisect_left, insort
from collections.abc import Callable, Sequence

from torchweft.ir.dependences import live_ranges

ALIGNMENT = 64


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


class Lifetimes:
    """When each buffer is first and last used, given the buffers that each step uses."""

    def __init__(self, steps: Sequence[Sequence[int]]) -> None:
        self._born: list[list[int]] = [[] for _ in steps]
        self._dead: list[list[int]] = [[] for _ in steps]
        for buffer, (first, last) in live_ranges(steps).items():
            self._born[first].append(buffer)
            self._dead[last].append(buffer)

    def place(self, bytes_of: Callable[[int], int]) -> tuple[dict[int, int], int]:
        """The offset of each buffer, and the size of the arena. Each takes the tightest gap."""
        offsets: dict[int, int] = {}
        sizes: dict[int, int] = {}
        gaps = _Gaps()
        for born, dead in zip(self._born, self._dead, strict=True):
            for buffer in born:
                sizes[buffer] = aligned(bytes_of(buffer)) or ALIGNMENT
            for buffer in sorted(born, key=sizes.__getitem__, reverse=True):
                offsets[buffer] = gaps.take(sizes[buffer])
            for buffer in dead:
                gaps.release(offsets[buffer], sizes[buffer])
        return offsets, gaps.end


class _Gaps:
    def __init__(self) -> None:
        self.end = 0
        self._by_size: list[tuple[int, int]] = []
        """The length and the start of each, in order."""
        self._stops: dict[int, int] = {}
        self._starts: dict[int, int] = {}

    def take(self, size: int) -> int:
        place = bisect_left(self._by_size, (size,))
        if place == len(self._by_size):
            start = self._starts.get(self.end, self.end)
            if start < self.end:
                self._remove(start)
            self.end = start + size
            return start
        start = self._by_size[place][1]
        if start + size < (stop := self._remove(start)):
            self._add(start + size, stop)
        return start

    def release(self, start: int, size: int) -> None:
        stop = start + size
        if stop in self._stops:
            stop = self._remove(stop)
        if start in self._starts:
            self._remove(start := self._starts[start])
        self._add(start, stop)

    def _add(self, start: int, stop: int) -> None:
        self._stops[start], self._starts[stop] = stop, start
        insort(self._by_size, (stop - start, start))

    def _remove(self, start: int) -> int:
        stop = self._stops.pop(start)
        del self._starts[stop], self._by_size[bisect_left(self._by_size, (stop - start, start))]
        return stop
