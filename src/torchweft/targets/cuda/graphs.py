"""Records a GPU's run of actions as a CUDA graph, and replays it on later calls.

A graph holds addresses. Tensors that stay where they are, such as weights, are used in place, and
those that move are copied to fixed blocks first. Results are handed out in fixed blocks too. One
that its user still holds at the next call keeps its block, and from then on is copied out.
"""

from __future__ import annotations

import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchweft.core.drivers import Driver
from torchweft.core.symbolic import Values
from torchweft.ir import formulas
from torchweft.ir.plan import Call, DeviceRun, GraphBoundary, Launch
from torchweft.runtime.frame import TARGET_SLOT, Action, Frame
from torchweft.targets.cuda.memory import Block, GraphMemory, Layout

_MOST_RECORDINGS = 12
_REMEMBERED_SIZES = 64
_BYTES_A_LAUNCH = 4 << 20
"""To copy more than this takes longer than a launch, and to compute it hides one."""


class _Sight(NamedTuple):
    """Of the last call with some sizes."""

    addresses: dict[int, int]
    made: dict[int, Layout]


class _Recording(NamedTuple):
    graph: Any
    arena: weakref.ref[Block]
    addresses: dict[int, int]
    """Of the tensors that it uses in place."""
    staged: dict[int, Tensor]
    made: dict[int, Layout]


def _whole(tensor: Tensor) -> Tensor:
    """From its first element to its last, which serves for any strides."""
    return tensor.data.as_strided((Layout.of(tensor).span,), (1,))


class GraphReplay:
    """`steps` takes the arena. It needs the results in the frame, as `allocate` puts them."""

    def __init__(
        self,
        run: DeviceRun,
        boundary: GraphBoundary,
        allocate: Action,
        steps: Callable[[Frame, Values, Block], None],
        memory: GraphMemory,
        driver: Driver,
    ) -> None:
        self._boundary, self._key = boundary, formulas.evaluator(boundary.key)
        self._allocate, self._steps, self.memory, self._driver = allocate, steps, memory, driver
        self._device, self._taken = torch.device(run.device), (*boundary.taken, TARGET_SLOT)
        self._budget = _BYTES_A_LAUNCH * sum(isinstance(x, Launch | Call) for x in run.steps)
        self._moving, self._copied = {TARGET_SLOT}, set[int]()
        self._blocks: dict[tuple[int, int], Block] = {}
        """By slot and size, so that recordings for other batch sizes share their gradients."""
        self._sights: OrderedDict[Hashable, _Sight] = OrderedDict()
        self._recordings: dict[Hashable, _Recording] = {}
        self._outdated = 0

    def __call__(self, frame: Frame, values: Values) -> None:
        """A thread's first call with some sizes compiles kernels and starts libraries."""
        key = self._key(values), threading.get_ident()
        taken = {n: frame[n] for n in self._taken if frame[n] is not None}
        addresses = {n: tensor.data_ptr() for n, tensor in taken.items()}
        if sight := self._sights.get(key):
            self._drop_outdated(key, addresses)
            if key not in self._recordings:
                self._record(key, sight, taken, frame, values)
        if recording := self._recordings.get(key):
            return self._replay(recording, frame)
        self._allocate(frame, values)
        self._steps(frame, values, self.memory.arena)
        made = {n: frame[n] for n in self._boundary.made if frame[n] is not None}
        # Memory-efficient attention returns its seed on the host, unless it is being captured.
        if all(x.device == self._device for x in (*taken.values(), *made.values())):
            self._sights[key] = _Sight(addresses, {n: Layout.of(x) for n, x in made.items()})
            if len(self._sights) > _REMEMBERED_SIZES:
                del self._sights[next(x for x in self._sights if x not in self._recordings)]

    def _drop_outdated(self, key: Hashable, addresses: Mapping[int, int]) -> None:
        recording = self._recordings.get(key)
        if recording and recording.arena() is not self.memory.arena:
            del self._recordings[key]
        elif recording and not recording.addresses.items() <= addresses.items():
            self._moving.update(n for n, at in recording.addresses.items() if addresses[n] != at)
            del self._recordings[key]
            self._outdated += 1
        places = ((n, layout.bytes) for n, layout in self._sights[key].made.items())
        if held := [x for x in places if x in self._blocks and not self._blocks[x].is_idle()]:
            for place in held:
                self._copied.add(place[0])
                del self._blocks[place]
            self._recordings.clear()
            self._outdated += 1

    def _record(
        self, key: Hashable, sight: _Sight, taken: dict[int, Tensor], frame: Frame, values: Values
    ) -> None:
        if len(self._recordings) + self._outdated >= _MOST_RECORDINGS:
            return
        # Another graph's result has moved once, into its block, and will stay there.
        moving = self._moving.union(
            n
            for n, tensor in taken.items()
            if tensor.data_ptr() != sight.addresses.get(n)
            and id(tensor.untyped_storage()) not in self.memory.results
        )
        layouts = {n: Layout.of(taken[n]) for n in moving if n in taken} | sight.made
        new = {(n, layout.bytes) for n, layout in layouts.items()} - self._blocks.keys()
        if sum(size for _, size in (*self._blocks, *new)) > self._budget:
            return
        self._moving = moving
        self._blocks.update({place: Block(place[1], str(self._device)) for place in new})
        with torch.inference_mode(False):
            places = {n: self._tensor(n, layout) for n, layout in layouts.items()}
        graph = self._captured(frame.copy(), values, places)
        for n, layout in sight.made.items():
            block = self._blocks[n, layout.bytes]
            self.memory.results[block.identity] = block
            if layout.span == 1:  # A loss is often kept.
                self._copied.add(n)
        self._recordings[key] = _Recording(
            graph,
            weakref.ref(self.memory.arena),
            {n: tensor.data_ptr() for n, tensor in taken.items() if n not in moving},
            {n: place for n, place in places.items() if n in moving},
            sight.made,
        )

    def _captured(self, frame: Frame, values: Values, places: Mapping[int, Tensor]) -> Any:
        def work() -> None:
            self._steps(frame, values, self.memory.arena)
            for n, place in places.items():  # Most operators allocate their own results.
                if frame[n] is not None and frame[n].data_ptr() != place.data_ptr():
                    _whole(place).copy_(_whole(frame[n]))

        for n, place in places.items():
            frame[n] = place
        try:
            self.memory.last_graph = self._driver.record(work, self.memory.last_graph)
        except RuntimeError as error:
            error.add_note("Weft was capturing a CUDA graph. `cuda_graphs=False` turns that off.")
            raise
        return self.memory.last_graph

    def _tensor(self, slot: int, layout: Layout) -> Tensor:
        return self._blocks[slot, layout.bytes].tensor(layout)

    def _replay(self, recording: _Recording, frame: Frame) -> None:
        for n, place in recording.staged.items():
            _whole(place).copy_(_whole(frame[n]))
        recording.graph.replay()
        for n in filter(recording.staged.__contains__, self._boundary.written):
            frame[n].data.copy_(recording.staged[n])
        for n, layout in recording.made.items():
            frame[n] = self._tensor(n, layout)
            if n in self._copied:
                frame[n] = _whole(frame[n]).clone().as_strided(layout.shape, layout.strides).data
        frame[TARGET_SLOT] = recording.staged.get(TARGET_SLOT)
        for n in self._boundary.freed:
            frame[n] = None
