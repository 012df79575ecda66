"""What `torch.cuda` documents of streams, events, graphs, pools and generators, with no hardware.

- Nothing on a stream runs until the host waits for it, and then only as far as it waits.
- A capture runs nothing. It needs a stream of its own, and the host may not wait during it.
- A freed block is reused only by its own pool and stream. A graph keeps addresses, not tensors.
- Memory that is fresh or freed holds NaN, so a value that is read too early or too late is wrong.
"""

import contextlib
import itertools
from collections import defaultdict, deque
from types import SimpleNamespace

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import _disable_current_modes

from torchweft.core.drivers import Driver

GARBAGE = 255


class Stream:
    def __init__(self, cuda):
        self.cuda, self.cuda_stream, self.queue, self.done = cuda, id(self), deque(), 0

    def record_event(self):
        position = self.done + len(self.queue)

        def synchronize():
            self.cuda.log.append("stall" if position == self.done + len(self.queue) else "wait")
            self.run_until(position)

        return SimpleNamespace(synchronize=synchronize)

    def synchronize(self):
        self.run_until(self.done + len(self.queue))

    def run_until(self, position):
        self.cuda.require_no_capture("waiting")
        with _disable_current_modes(), Driver.current(None), torch.no_grad():
            while self.done < position:
                self.done += 1
                self.queue.popleft()()


class Graph:
    def __init__(self, cuda):
        self.cuda, self.work, self.draws, self.pool_id = cuda, [], [], None

    def pool(self):
        return self.pool_id

    def replay(self):
        self.cuda.require_no_capture("a replay")
        self.cuda.log.append("replay")
        for draw in self.draws:
            self.cuda.enqueue(draw())
        self.cuda.stream.queue += self.work


class PhiloxGenerator:
    def __init__(self, cuda):
        self.cuda = cuda
        self.manual_seed(0)

    def manual_seed(self, seed):
        self.seed, self.offset = seed, 0

    def initial_seed(self):
        return self.seed

    def get_offset(self):
        self.cuda.require_no_capture("reading a generator")
        return self.offset

    def set_offset(self, offset):
        assert offset % 4 == 0
        self.offset = offset

    def get_state(self):
        return torch.tensor([self.seed, self.get_offset()])

    def set_state(self, state):
        self.seed, self.offset = state.tolist()


class Cuda:
    """It stands in for the module. `log` has a "stall" for a wait that leaves the stream idle."""

    def __init__(self):
        self.log, self.streams, self.capture = [], [], None
        self.stream = self.default_stream = self.Stream()
        self.default_generators = (PhiloxGenerator(self),)
        self.reserved = defaultdict(int)
        """The bytes of each pool. The ordinary one is None."""
        self._pools, self._blocks, self._free = itertools.count(1), {}, defaultdict(list)

    def Stream(self, device=None):
        self.streams.append(Stream(self))
        return self.streams[-1]

    def CUDAGraph(self):
        return Graph(self)

    def is_initialized(self):
        return True

    def current_device(self):
        return 0

    def current_stream(self, device=None):
        return self.stream

    def is_current_stream_capturing(self):
        return self.capture is not None

    def require_no_capture(self, what):
        if self.capture:
            raise RuntimeError(f"{what} is not permitted when a stream is capturing")

    def synchronize(self):
        for stream in self.streams:
            stream.synchronize()

    @contextlib.contextmanager
    def graph(self, graph, pool, stream, mode):
        assert stream is not self.default_stream
        self.synchronize()
        self._collect()
        graph.pool_id, before = pool or next(self._pools), (self.stream, [*self.log, "record"])
        self.stream, self.capture = stream, graph
        try:
            yield
        finally:
            self.stream, self.log[:], self.capture = *before, None

    def enqueue(self, action):
        (self.capture.work if self.capture else self.stream.queue).append(action)

    def reserve_random_numbers(self):
        """A list that holds the seed when the kernel runs. Each replay gets a new one."""
        generator, seed = self.default_generators[0], []

        def draw():
            generator.offset += 4
            number = hash((generator.seed, generator.offset)) % 2**32
            return lambda: seed.append(number)

        self.capture.draws.append(draw) if self.capture else draw()()
        return seed

    def block_of(self, storage):
        """The bytes on the host that stand for a storage on the device."""
        if storage._cdata not in self._blocks:
            self._collect()
            kind = pool, _, size = self.capture and self.capture.pool_id, self.stream, len(storage)
            if not self._free[kind]:
                self._free[kind].append(torch.full((size,), GARBAGE, dtype=torch.uint8))
                self.reserved[pool] += size
            self._blocks[storage._cdata] = StorageWeakRef(storage), kind, self._free[kind].pop()
        return self._blocks[storage._cdata][2]

    def _collect(self):
        for key, (storage, kind, block) in [*self._blocks.items()]:
            if storage.expired():
                del self._blocks[key]
                self._free[kind].append(block)
                is_captured = self.capture and kind[1] is self.stream
                queue = self.capture.work if is_captured else kind[1].queue
                queue.append(lambda block=block: block.fill_(GARBAGE))
