"""All that Weft asks of a device that runs Triton kernels. No other file calls into CUDA."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import timeit
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, cuda

from torchweft.core.collector import collecting_nothing
from torchweft.core.errors import WeftError

_TIMED_LAUNCHES = 20
_SEED_BITS = 62
_PHILOX_STEP = 4
"""The offset of a CUDA generator must be a multiple of this."""


def compiler_options(is_rocm: bool) -> dict[str, bool]:
    """A value that two kernels compute must come out the same, and denormals count as in eager.

    Triton raises for an option that only another vendor's compiler has.
    """
    flushes_denormals = "allow_flush_denorm" if is_rocm else "enable_reflect_ftz"
    return {"enable_fp_fusion": False, flushes_denormals: False}


class Driver:
    """For the host, which is the device of Triton's interpreter and does everything at once."""

    def __init__(self, device: str) -> None:
        self.device = device

    @property
    def is_asynchronous(self) -> bool:
        """Whether an error may come from a later line than the one that causes it."""
        return False

    def name(self) -> str:
        return "interpreter"

    def current(self) -> contextlib.AbstractContextManager[Any]:
        import numpy  # The interpreter's own dependency.

        return numpy.errstate(all="ignore")

    def launch(self, kernel: Any, programs: int, warps: int, arguments: Sequence[Any]) -> None:
        options = compiler_options(torch.version.hip is not None)
        kernel[(programs,)](*arguments, num_warps=warps, **options)

    def draw_seed(self) -> int:
        """For a program's random numbers, from the device's default generator."""
        return int(torch.randint(1 << _SEED_BITS, (), device="cpu"))

    def upload(self, vector: Tensor) -> Tensor:
        """The source may change as soon as this returns."""
        return vector.to(self.device, copy=True)

    def start_download(self, vector: Tensor) -> tuple[Tensor, Callable[[], None]]:
        """A tensor on the host, and a function that waits until it holds the values."""
        return vector.to("cpu", copy=True), lambda: None

    def stream(self) -> Hashable | None:
        """Names the current stream, if work on it can be recorded."""
        return None

    def record(self, work: Callable[[], None], after: Any) -> Any:
        """Notes what `work` asks of the device, to be done by `replay()` of the result.

        It shares its memory with the earlier recording `after`, so they must not run at once.
        """
        raise NotImplementedError("it has no stream")

    def seconds(self, work: Callable[[], object]) -> float:
        return timeit.timeit(work, number=1)


class CudaDriver(Driver):
    @property
    def is_asynchronous(self) -> bool:
        return os.environ.get("CUDA_LAUNCH_BLOCKING") != "1"

    def name(self) -> str:
        return cuda.get_device_name(self.device)

    def current(self) -> contextlib.AbstractContextManager[Any]:
        return cuda.device(self.device)

    def draw_seed(self) -> int:
        """The generator's state is on the host, so the GPU is not asked."""
        _require_no_capture()
        index = torch.device(self.device).index
        generator = cuda.default_generators[cuda.current_device() if index is None else index]
        seed, offset = generator.initial_seed(), generator.get_offset()
        generator.set_offset(offset + _PHILOX_STEP)
        digest = hashlib.blake2b(f"{seed} {offset}".encode(), digest_size=8).digest()
        return int.from_bytes(digest) % (1 << _SEED_BITS)

    def upload(self, vector: Tensor) -> Tensor:
        if vector.is_cpu:  # PyTorch keeps the pinned block until the copy is done.
            _require_no_capture()
            vector = self._pinned_like(vector).copy_(vector)
        return vector.to(self.device, non_blocking=True)

    def start_download(self, vector: Tensor) -> tuple[Tensor, Callable[[], None]]:
        _require_no_capture()
        pinned = self._pinned_like(vector).copy_(vector, non_blocking=True)
        return pinned, cuda.current_stream(self.device).record_event().synchronize

    def _pinned_like(self, vector: Tensor) -> Tensor:
        return torch.empty(vector.shape, dtype=vector.dtype, device="cpu", pin_memory=True)

    def stream(self) -> Hashable | None:
        if cuda.is_current_stream_capturing():
            return None
        return cuda.current_stream(self.device).cuda_stream

    @functools.cached_property
    def _capture_stream(self) -> cuda.Stream:
        """Always the same, because the allocator reuses a block only on the stream that had it."""
        return cuda.Stream(self.device)

    def record(self, work: Callable[[], None], after: Any) -> Any:
        graph, pool = cuda.CUDAGraph(), after and after.pool()
        # Other threads, such as a data loader's, go on using CUDA meanwhile.
        # To destroy an old graph would ruin the one that is being recorded.
        with collecting_nothing(), cuda.graph(graph, pool, self._capture_stream, "thread_local"):
            work()
        return graph

    def seconds(self, work: Callable[[], object]) -> float:
        """From a graph, because a launch from Python takes longer than most kernels do."""

        def repeat() -> None:
            for _ in range(_TIMED_LAUNCHES):
                work()

        graph, stream = self.record(repeat, None), cuda.current_stream(self.device)
        start, end = (cuda.Event(enable_timing=True) for _ in range(2))
        graph.replay()
        start.record(stream)
        graph.replay()
        end.record(stream)
        end.synchronize()
        return start.elapsed_time(end) * 1e-3 / _TIMED_LAUNCHES


def _require_no_capture() -> None:
    if cuda.is_current_stream_capturing():
        raise WeftError(
            "This compiled code exchanges numbers with the host, which `torch.cuda.graph` cannot "
            "capture. Call it outside the capture: Weft makes CUDA graphs by itself."
        )


@functools.cache
def for_device(device: str) -> Driver:
    return CudaDriver(device) if device.startswith("cuda") else Driver(device)


def default_generators() -> tuple[torch.Generator, ...]:
    """The host's, and each GPU's unless a capture forbids reading them."""
    has_gpus = cuda.is_initialized() and not cuda.is_current_stream_capturing()
    return torch.default_generator, *(cuda.default_generators if has_gpus else ())
