"""Records a GPU's run of actions as a CUDA graph, and replays it on later calls.

A graph holds addresses. Tensors that stay where they are, such as weights, are used in place. Those
that move are copied to fixed places first, and what the run makes is copied out of the graph's own
memory, so a later call never overwrites it.
"""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchweft.compat import private
from torchweft.core.drivers import Driver
from torchweft.core.symbolic import Values
from torchweft.ir import formulas, plan
from torchweft.ir import index as ix
from torchweft.runtime.frame import Action, Frame
from torchweft.targets.buffers import BufferTable

_MOST_RECORDINGS = 12
_REMEMBERED_SIZES = 64


def boundary_of(
    device: str, steps: Sequence[plan.Step], table: BufferTable
) -> plan.GraphBoundary | None:
    """None where something would cross it that cannot be copied."""
    launches = [step for step in steps if isinstance(step, plan.Launch)]
    members = [member for launch in launches for member in launch.members]
    calls = [step for step in steps if isinstance(step, plan.Call)]
    arguments = [*_leaves(tuple((call.arguments, call.keywords) for call in calls))]
    results = [result.view for call in calls for result in call.results]
    views = [*(x for x in arguments if isinstance(x, plan.View)), *results]
    used = {n for member in members for n in member.buffers} | {view.buffer for view in views}
    new = {n for step in steps if isinstance(step, plan.Allocate) for n in step.buffers}
    new.update(view.buffer for view in results)
    freed = {n for step in steps if isinstance(step, plan.Free) for n in step.buffers}
    taken, made = used - new, new - freed
    if any(n in table.opaque or table.buffers[n].device != device for n in taken | made):
        return None
    views += (table.tensors[n] for n in used)
    sizes = [*((x.shape, x.strides, x.offset) for x in views), *(x.sizes for x in members)]
    key = {*formulas.symbols_in(tuple(sizes))}
    key.update(x.value for x in arguments if isinstance(x, plan.Number))
    written = taken.intersection(n for launch in launches for n in launch.written)
    parts: list[Any] = [tuple(sorted(x)) for x in (taken, written, made, taken & freed, key)]
    return plan.GraphBoundary(*parts)


def _leaves(argument: Any) -> Iterator[Any]:
    items = argument.items if isinstance(argument, plan.Keywords) else argument
    if isinstance(items, tuple):
        yield from (leaf for item in items for leaf in _leaves(item))
    else:
        yield argument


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


class GraphReplay:
    """`shared` are further slots that `run` reads and writes. The first `inputs` may stay put."""

    def __init__(
        self,
        run: Action,
        boundary: plan.GraphBoundary,
        shared: Sequence[int],
        inputs: int,
        driver: Driver,
    ) -> None:
        self._run, self._boundary, self._key = run, boundary, formulas.evaluator(boundary.key)
        self._taken, self._written = [*boundary.taken, *shared], [*boundary.written, *shared]
        self._moving = {slot for slot in self._taken if slot not in range(inputs)}
        self._driver, self._lock = driver, threading.Lock()
        self._stream: Hashable | None = None
        self._seen: OrderedDict[Hashable, dict[int, int]] = OrderedDict()
        self._recordings: dict[Hashable, _Recording] = {}
        self._last_graph: Any = None
        self._recorded = 0

    def __call__(self, frame: Frame, values: Values) -> None:
        stream = self._driver.stream()
        with self._lock:
            # The fixed places are safe only where each replay follows the one before.
            self._stream = stream if self._stream is None else self._stream
            can_replay = stream is not None and stream == self._stream
            if can_replay and not private.is_profiling():
                with torch.inference_mode(False), torch.no_grad():
                    if recording := self._recording(frame, values):
                        return self._replay(recording, frame)
        self._run(frame, values)

    def _recording(self, frame: Frame, values: Values) -> _Recording | None:
        """None on the first call with these sizes, which compiles the kernels."""
        key = self._key(values)
        addresses = {n: frame[n].data_ptr() for n in self._taken}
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
        staged = {n: _copy_of(frame[n]) for n in self._moving}
        own = frame.copy()
        for n, place in staged.items():
            own[n] = place
        graph = self._driver.record(lambda: self._run(own, values), self._last_graph)
        self._last_graph = graph
        fixed = {n: address for n, address in addresses.items() if n not in staged}
        made = {n: own[n] for n in self._boundary.made}
        self._recordings[key] = _Recording(graph, fixed, staged, made)
        return self._recordings[key]

    def _replay(self, recording: _Recording, frame: Frame) -> None:
        for n, place in recording.staged.items():
            _whole(place).copy_(_whole(frame[n]))
        recording.graph.replay()
        for n in filter(recording.staged.__contains__, self._written):
            frame[n].data.copy_(recording.staged[n])
        for n, tensor in recording.made.items():
            frame[n] = _copy_of(tensor)
        for n in self._boundary.freed:
            frame[n] = None
