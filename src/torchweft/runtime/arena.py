"""Places buffers in an arena, so that those whose lives do not overlap share memory."""

from __future__ import annotations

from bisect import insort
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
            sizes.update((buffer, max(aligned(bytes_of(buffer)), ALIGNMENT)) for buffer in born)
            for buffer in sorted(born, key=lambda buffer: -sizes[buffer]):
                offsets[buffer] = gaps.take(sizes[buffer])
            for buffer in dead:
                gaps.release(offsets[buffer], sizes[buffer])
        return offsets, gaps.end


class _Gaps:
    def __init__(self) -> None:
        self.end = 0
        self._free: list[tuple[int, int]] = []

    def take(self, size: int) -> int:
        fitting = [gap for gap in self._free if gap[1] - gap[0] >= size]
        if not fitting:
            start = (
                self._free.pop()[0] if self._free and self._free[-1][1] == self.end else self.end
            )
            self.end = start + size
            return start
        start, stop = min(fitting, key=lambda gap: gap[1] - gap[0])
        self._free.remove((start, stop))
        if start + size < stop:
            insort(self._free, (start + size, stop))
        return start

    def release(self, start: int, size: int) -> None:
        stop = start + size
        for gap in [gap for gap in self._free if gap[1] == start or gap[0] == stop]:
            self._free.remove(gap)
            start, stop = min(start, gap[0]), max(stop, gap[1])
        insort(self._free, (start, stop))
