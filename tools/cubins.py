"""Compile every Triton kernel of the race's training steps to machine code, with no GPU.

Each step is compiled as it would be for a GPU. Where it would launch a kernel, Triton is instead
given the same arguments to compile it for each architecture.
"""

import argparse
import importlib
import os
import sys
from pathlib import Path
from typing import Any
from unittest import mock

os.environ["TORCHWEFT_TRITON_DEVICE"] = "cpu"
os.environ.pop("TRITON_INTERPRET", None)
sys.path.insert(0, str(Path(__file__).parents[1] / "benchmarks"))

import race
import triton
from triton.backends.compiler import GPUTarget

from torchweft.core import drivers


class AbsentGpu:
    """As much of Triton's driver as compiling needs. Each architecture counts as a device."""

    def __init__(self, architecture: str) -> None:
        is_amd = architecture.startswith("gfx")
        vendor = ("hip", architecture, 64) if is_amd else ("cuda", int(architecture), 32)
        self.get_current_device = lambda: architecture
        self.get_current_stream = lambda device: 0
        self.get_current_target = lambda: GPUTarget(*vendor)


class Compiler(drivers.Driver):
    def __init__(self, architectures: list[str]) -> None:
        super().__init__("cpu")
        self.cubins: dict[str, dict[str, bytes]] = {name: {} for name in architectures}

    def launch(self, kernel: Any, programs: int, warps: int, arguments: Any) -> None:
        for architecture, cubins in self.cubins.items():
            triton.runtime.driver.set_active(AbsentGpu(architecture))
            options = drivers.compiler_options(is_rocm=architecture.startswith("gfx"))
            compiled = kernel.warmup(*arguments, num_warps=warps, grid=(programs,), **options)
            cubins[compiled.hash] = compiled.kernel


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help="default: all")
    parser.add_argument("--suite", default="workloads", help="a module that defines WORKLOADS")
    parser.add_argument("--architectures", nargs="+", default=["80", "90"], help="or gfx942")
    arguments = parser.parse_args()
    for name in arguments.workloads or importlib.import_module(arguments.suite).WORKLOADS:
        compiler = Compiler(arguments.architectures)
        workload, batches = race.build(arguments.suite, name)
        step = race.make_step("weft-step", workload)
        with mock.patch.object(drivers, "for_device", return_value=compiler):
            for batch in batches[:2]:
                step(*batch)
        for architecture, cubins in compiler.cubins.items():
            processor = f"sm_{architecture}" if architecture.isdigit() else architecture
            if not cubins or not all(cubin.startswith(b"\x7fELF") for cubin in cubins.values()):
                raise RuntimeError(f"{name} gave no machine code for {processor}")
            print(f"{name}: {len(cubins)} cubins for {processor}", flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(main())
