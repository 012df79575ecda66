"""The `torchweft` command."""

from __future__ import annotations

import argparse
import copy
import functools
import importlib.metadata
import os
import platform
import shlex
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any
from unittest import mock

import torch

from torchweft import _script as script
from torchweft._api import compile_step, explain
from torchweft.core.errors import WeftError
from torchweft.runtime.cache import Entry, open_cache
from torchweft.runtime.processor import host_processor
from torchweft.runtime.toolchain import find_compiler


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("torchweft", description="A training compiler for PyTorch.")
    commands = parser.add_subparsers(required=True)
    run = commands.add_parser("run", help="run a script with its training loop compiled")
    script.add_arguments(run)
    run.set_defaults(run=script.run)
    doctor = commands.add_parser("doctor", help="check that Weft can compile on this machine")
    doctor.set_defaults(run=_doctor)
    actions = commands.add_parser("cache", help="the cache of compiled kernels").add_subparsers(
        required=True
    )
    actions.add_parser("info", help="say where it is and how large").set_defaults(run=_cache_info)
    actions.add_parser("clear", help="remove Weft's entries").set_defaults(run=_cache_clear)
    parsed = parser.parse_args(arguments)
    return parsed.run(parsed)


def _cache_info(_: argparse.Namespace) -> int:
    return _show({"cache": _cache})


def _cache_clear(_: argparse.Namespace) -> int:
    def clear() -> str:
        with open_cache() as cache:
            return f"removed {_amount(cache.clear())} from {cache.folder}"

    return _show({"cache": clear})


def _doctor(_: argparse.Namespace) -> int:
    checks = {
        "versions": _versions,
        "compiler": _compiler,
        "processor": _processor,
        "threads": _threads,
        "GPU": _gpus,
        "cache": _cache,
    }
    devices = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
    return _show(checks | {f"trial on {d}": functools.partial(_trial, d) for d in devices})


def _show(checks: dict[str, Callable[[], str]]) -> int:
    """One failure does not hide the other lines. Returns the exit status."""
    status = 0
    for name, check in checks.items():
        try:
            print(f"{name}: {check()}", flush=True)
        except Exception as error:
            print(f"{name}: FAILED. {error}", file=sys.stderr)
            status = 1
    return status


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _versions() -> str:
    python = platform.python_version()
    return f"torchweft {_version('torchweft')}, torch {torch.__version__}, Python {python}"


def _compiler() -> str:
    command = find_compiler()
    banner = subprocess.check_output([*command, "--version"], text=True, errors="replace")
    first_line, _, _ = banner.partition("\n")
    return f"{shlex.join(command)} ({first_line})"


def _processor() -> str:
    found = host_processor()
    return (
        f"{platform.machine()}, {found.vector_bits}-bit vectors, tiles for "
        f"{found.l1_bytes >> 10} KiB of L1 and {found.l2_bytes >> 10} KiB of L2"
    )


def _threads() -> str:
    if not torch.backends.openmp.is_available():
        return "1, because this PyTorch has no OpenMP threads to share"
    return f"{torch.get_num_threads()}, PyTorch's own (OMP_NUM_THREADS, torch.set_num_threads)"


def _gpus() -> str:
    if not torch.cuda.is_available():
        return "none that this PyTorch can use"
    names = map(torch.cuda.get_device_name, range(torch.cuda.device_count()))
    return f"{', '.join(names)}; Triton {_version('triton')}"


def _cache() -> str:
    with open_cache() as cache:
        limit = cache.limit_bytes >> 20
        return f"{_amount(cache.entries())} in {cache.folder}; the limit is {limit} MiB"


def _amount(entries: Sequence[Entry]) -> str:
    size = sum(entry.bytes for entry in entries) / 2**20
    return f"{len(entries)} {'entry' if len(entries) == 1 else 'entries'} ({size:.1f} MiB)"


def _trial(device: str) -> str:
    """Trains beside eager. An empty cache inside the real one makes the compiler run there."""
    layers = torch.nn.Linear(16, 32), torch.nn.GELU(), torch.nn.Linear(32, 4)
    ours = torch.nn.Sequential(*layers).to(device)
    eager, started = copy.deepcopy(ours), time.perf_counter()
    step, eager_step = compile_step(*_training(ours)), _training(eager)[0]
    with (
        open_cache() as cache,
        cache.scratch() as scratch,
        mock.patch.dict(os.environ, TORCHWEFT_CACHE_DIR=str(scratch)),
    ):
        for batch in torch.randn(3, 8, 16, device=device):
            torch.testing.assert_close(step(batch), eager_step(batch))
    torch.testing.assert_close(ours.state_dict(), eager.state_dict())
    if not explain(step).kernels:
        raise WeftError("The step ran in PyTorch.")
    return f"a step compiled and matched eager in {time.perf_counter() - started:.1f} s"


def _training(model: torch.nn.Module) -> tuple[Any, ...]:
    """A step, and what it trains."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def step(batch: torch.Tensor) -> torch.Tensor:
        loss = model(batch).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step, model, optimizer


if __name__ == "__main__":
    sys.exit(main())
