"""Records a GPU's run of actions as a CUDA graph, and replays it on later calls.

A graph holds addresses. Tensors that stay where they are, such as weights, are used in place. Those
that move are copied to fixed places first, and what the run makes is copied out of the graph's own
memory, so a later call never overwrites it.
"""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchweft.compat import private
from torchweft.core.drivers import Driver
from torchweft.core.symbolic import Values
from torchweft.ir import index as ix
from torchweft.runtime.registers import Action, Registers

_MOST_RECORDINGS = 12
_REMEMBERED_SIZES = 64


@dataclass(frozen=True)
class Edge:
    """The registers that cross the edge of a run."""

    taken: Sequence[int]
    written: Sequence[int]
    """Those of `taken` that it changes."""
    made: Sequence[int]
    dropped: Sequence[int]


@dataclass(frozen=True)
class _Recording:
    graph: Any
    addresses: dict[int, int]
    staged: dict[int, Tensor]
    made: dict[int, Tensor]


def _whole(tensor: Tensor) -> Tensor:
    """From its first element to its last, which serves for any strides."""
    return tensor.data.as_strided((ix.hint(ix.span(tensor.shape, tensor.stride())),), (1,))


def _copy_of(tensor: Tensor) -> Tensor:
    return _whole(tensor).clone().as_strided(tensor.shape, tensor.stride())


class Replay:
    """`key` gives all that `run` takes from the host's numbers. Each value of it has a graph."""

    def __init__(
        self,
        run: Action,
        edge: Edge,
        moving: set[int],
        key: Callable[[Values], Hashable],
        driver: Driver,
    ) -> None:
        self._run, self._edge, self._moving, self._key = run, edge, moving, key
        self._driver, self._lock = driver, threading.Lock()
        self._stream: Hashable | None = None
        self._seen: OrderedDict[Hashable, dict[int, int]] = OrderedDict()
        self._recordings: dict[Hashable, _Recording] = {}
        self._last_graph: Any = None
        self._recorded = 0

    def __call__(self, registers: Registers, values: Values) -> None:
        stream = self._driver.stream()
        with self._lock:
            # The fixed places are safe only where each replay follows the one before.
            self._stream = stream if self._stream is None else self._stream
            can_replay = stream is not None and stream == self._stream
            if can_replay and not private.is_profiling():
                with torch.inference_mode(False), torch.no_grad():
                    if recording := self._recording(registers, values):
                        return self._replay(recording, registers)
        self._run(registers, values)

    def _recording(self, registers: Registers, values: Values) -> _Recording | None:
        """None on the first call with these sizes, which compiles the kernels."""
        key = self._key(values)
        addresses = {n: registers[n].data_ptr() for n in self._edge.taken}
        recording = self._recordings.get(key)
        if recording and recording.addresses.items() <= addresses.items():
            return recording
        before = recording.addresses if recording else self._seen.get(key)
        self._seen[key] = addresses
        if len(self._seen) > _REMEMBERED_SIZES:
            self._seen.popitem(last=False)
        if before is None or self._recorded == _MOST_RECORDINGS:
            return None
        self._moving.update(n for n, address in before.items() if addresses[n] != address)
        self._recorded += 1
        staged = {n: _copy_of(registers[n]) for n in self._moving}
        own = registers.copy()
        for n, place in staged.items():
            own[n] = place
        graph = self._driver.record(lambda: self._run(own, values), self._last_graph)
        self._last_graph = graph
        fixed = {n: address for n, address in addresses.items() if n not in staged}
        made = {n: own[n] for n in self._edge.made}
        self._recordings[key] = _Recording(graph, fixed, staged, made)
        return self._recordings[key]

    def _replay(self, recording: _Recording, registers: Registers) -> None:
        for n, place in recording.staged.items():
            _whole(place).copy_(_whole(registers[n]))
        recording.graph.replay()
        for n in filter(recording.staged.__contains__, self._edge.written):
            registers[n].data.copy_(recording.staged[n])
        for n, tensor in recording.made.items():
            registers[n] = _copy_of(tensor)
        for n in self._edge.dropped:
            registers[n] = None
