"""All that Weft asks of a device that runs Triton kernels. No other file calls into CUDA."""

from __future__ import annotations

import contextlib
import timeit
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchweft.core.collector import collecting_nothing
from torchweft.core.errors import WeftError

# A value that two kernels compute must come out the same, and denormals count as in eager.
COMPILER_OPTIONS = (("enable_fp_fusion", False), ("enable_reflect_ftz", False))
_TIMED_LAUNCHES = 20


class Driver:
    """For Triton's interpreter, whose device is the host and does everything at once."""

    def __init__(self, device: str) -> None:
        self.device = device

    def name(self) -> str:
        return "interpreter"

    def current(self) -> contextlib.AbstractContextManager[Any]:
        import numpy  # The interpreter's own dependency.

        return numpy.errstate(all="ignore")

    def launch(self, kernel: Any, programs: int, warps: int, arguments: Sequence[Any]) -> None:
        kernel[(programs,)](*arguments, num_warps=warps, **dict(COMPILER_OPTIONS))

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
    def name(self) -> str:
        return torch.cuda.get_device_name(self.device)

    def current(self) -> contextlib.AbstractContextManager[Any]:
        return torch.cuda.device(self.device)

    def upload(self, vector: Tensor) -> Tensor:
        if vector.is_cpu:  # PyTorch keeps the pinned block until the copy is done.
            vector = _pinned_like(vector).copy_(vector)
        return vector.to(self.device, non_blocking=True)

    def start_download(self, vector: Tensor) -> tuple[Tensor, Callable[[], None]]:
        pinned = _pinned_like(vector).copy_(vector, non_blocking=True)
        return pinned, torch.cuda.current_stream(self.device).record_event().synchronize

    def stream(self) -> Hashable | None:
        if torch.cuda.is_current_stream_capturing():
            return None
        return torch.cuda.current_stream(self.device).cuda_stream

    def record(self, work: Callable[[], None], after: Any) -> Any:
        graph, pool = torch.cuda.CUDAGraph(), after and after.pool()
        stream = torch.cuda.Stream(self.device)
        # Other threads, such as a data loader's, go on using CUDA meanwhile.
        # To destroy an old graph would ruin the one that is being recorded.
        with collecting_nothing(), torch.cuda.graph(graph, pool, stream, "thread_local"):
            work()
        return graph

    def seconds(self, work: Callable[[], object]) -> float:
        """From a graph, because a launch from Python takes longer than most kernels do."""

        def repeat() -> None:
            for _ in range(_TIMED_LAUNCHES):
                work()

        graph, stream = self.record(repeat, None), torch.cuda.current_stream(self.device)
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        graph.replay()
        start.record(stream)
        graph.replay()
        end.record(stream)
        end.synchronize()
        return start.elapsed_time(end) * 1e-3 / _TIMED_LAUNCHES


def _pinned_like(vector: Tensor) -> Tensor:
    if torch.cuda.is_current_stream_capturing():
        raise WeftError(
            "This compiled code exchanges numbers with the host, which `torch.cuda.graph` cannot "
            "capture. Call it outside the capture: `compile_step` makes CUDA graphs by itself."
        )
    return torch.empty(vector.shape, dtype=vector.dtype, device="cpu", pin_memory=True)


def for_device(device: str) -> Driver:
    return CudaDriver(device) if device.startswith("cuda") else Driver(device)
