"""Count what a warm training step asks of a GPU, with no GPU and with no kernel run.

The step is compiled as it would be for a GPU, and its plan is run by a driver that only counts.
`launches` are kernels and calls to PyTorch; `by host` are those that Python starts itself, where a
replayed CUDA graph is one. A `stall` is a wait for the last work that the host has queued, after
which the GPU is idle. `MiB` adds up the tensors of every launch, and `copied` those of mere copies.
"""

import argparse
import contextlib
import os
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

os.environ["TORCHWEFT_TRITON_DEVICE"] = "cpu"
os.environ["TRANSFORMERS_VERBOSITY"] = "error"
sys.path.insert(0, str(Path(__file__).parents[1] / "benchmarks"))

import race
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

import torchweft
from torchweft.core import drivers

COLUMNS = ("launches", "by host", "stalls", "MiB", "copied")
WARM_UP_CALLS = 7


class CountingDriver(drivers.Driver):
    is_asynchronous = True

    def __init__(self) -> None:
        super().__init__("cpu")
        self.counts, self._launched = Counter[str](), 0

    def count(self, operands: Any, is_copy: bool = False) -> None:
        tensors = {x.data_ptr(): x for x in tree_leaves(operands) if isinstance(x, Tensor)}
        size = sum(x.nbytes for x in tensors.values())
        self.counts.update({"launches": 1, "by host": 1, "MiB": size, "copied": size * is_copy})
        self._launched += 1

    def current(self) -> contextlib.AbstractContextManager[Any]:
        return CountedOperators(self)

    def launch(self, kernel: Any, programs: int, warps: int, arguments: Any) -> None:
        self.count(arguments)

    def upload(self, vector: Tensor) -> Tensor:
        return vector

    def start_download(self, vector: Tensor) -> tuple[Tensor, Callable[[], None]]:
        with _disable_current_modes():
            no_faults, launched = torch.zeros_like(vector), self._launched
        return no_faults, lambda: self.counts.update(stalls=int(self._launched == launched))

    def stream(self) -> int:
        return 0

    def record(self, work: Callable[[], None], after: Any) -> Any:
        outer, self.counts = self.counts, Counter()
        work()
        recorded, self.counts = self.counts, outer

        def replay() -> None:
            self.counts.update({**recorded, "by host": 1})
            self._launched += 1

        return SimpleNamespace(replay=replay)


class CountedOperators(TorchDispatchMode):
    """Results get their shapes, and no values."""

    def __init__(self, driver: CountingDriver) -> None:
        super().__init__()
        self._driver = driver

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def empty(device: str) -> Callable[[Tensor], Tensor]:
            return lambda x: torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=device)

        kwargs = kwargs or {}
        if op.is_view or "empty" in op.__name__ or torch.Tag.inplace_view in op.tags:
            return op(*args, **kwargs)
        if op._schema.is_mutable:
            result = kwargs.get("out", args[0]) if op._schema.returns else None
        else:
            shapes, named = tree_map_only(Tensor, empty("meta"), (args, kwargs))
            result = tree_map_only(Tensor, empty("cpu"), op(*shapes, **named))
        self._driver.count((args, kwargs, result), "copy" in op.__name__ or "clone" in op.__name__)
        return result


def loops(
    model: torch.nn.Module, precision: str | None
) -> Iterator[tuple[str, Callable[..., Any]]]:
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)

    def step(clears_first: bool, *batch: Tensor) -> Tensor:
        if clears_first:
            optimizer.zero_grad()
        loss = model(*batch)
        loss.backward()
        optimizer.step()
        if not clears_first:
            optimizer.zero_grad()
        return loss.detach()

    def forward_and_backward(*batch: Tensor) -> Tensor:
        model.zero_grad()
        (loss := forward(*batch)).backward()
        return loss

    compiled = torchweft.compile_step(step, model, optimizer, precision=precision)
    forward = torchweft.compile(model, precision=precision)
    yield "compile_step, zero_grad last", lambda *batch: compiled(False, *batch)
    yield "compile_step, zero_grad first", lambda *batch: compiled(True, *batch)
    yield "compile, forward and backward", forward_and_backward


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", nargs="?", default="gpt2_124m")
    parser.add_argument("--suite", default="workloads", help="a module that defines WORKLOADS")
    parser.add_argument("--precision", choices=("bf16", "fp16"), help="slow without 16-bit units")
    arguments = parser.parse_args()
    workload, batches = race.build(arguments.suite, arguments.workload)
    driver, losses = CountingDriver(), []
    print(f"{'':30}", *(f"{name:>9}" for name in COLUMNS))
    with mock.patch.object(drivers, "for_device", return_value=driver):
        for name, step in loops(workload.model, arguments.precision):
            for call in range(WARM_UP_CALLS + 1):
                driver.counts.clear()
                losses.append(step(*batches[call % len(batches)]))
            units = (2**20 if column in ("MiB", "copied") else 1 for column in COLUMNS)
            row = (driver.counts[x] / unit for x, unit in zip(COLUMNS, units, strict=True))
            print(f"{name:30}", *(f"{number:9.0f}" for number in row), flush=True)


if __name__ == "__main__":
    main()
