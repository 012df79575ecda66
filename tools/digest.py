"""Print a digest of the source that Weft generates for each workload's training step.

A change that only moves code must leave every digest as it was. Only public functions are used, so
PYTHONPATH may name another checkout's `src`. Digests depend on the processor: compare them on one.
"""

import argparse
import hashlib
import importlib
import os
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "benchmarks"))

import race
import torch

import torchweft

THREADS = 2
# The first call makes the optimizer's state, and a path is compiled when it is seen again.
MOST_CALLS = 4


def generated_source(suite: str, name: str) -> str:
    workload, batches = race.build(suite, name)
    step = race.make_step("weft-step", workload)
    for batch in batches[:MOST_CALLS]:
        step(*batch)
    sources = [str(trace) for trace in torchweft.last_traces(step) if trace.name == "generate"]
    if not sources:
        raise RuntimeError(f"{name} was not compiled within {MOST_CALLS} calls")
    return "\n".join(sources)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help="default: all")
    parser.add_argument("--suite", default="workloads", help="a module that defines WORKLOADS")
    parser.add_argument("--target", choices=["c", "triton"], default="c")
    parser.add_argument("--keep", type=Path, help="a folder for the sources, to compare with diff")
    arguments = parser.parse_args()
    if arguments.target == "triton":
        from torchweft.core.drivers import Driver

        os.environ["TORCHWEFT_TRITON_DEVICE"] = "cpu"
        Driver.launch = lambda *_: None  # type: ignore[method-assign]  # The text is all we want.
    torch.set_num_threads(THREADS)
    for name in arguments.workloads or importlib.import_module(arguments.suite).WORKLOADS:
        source = generated_source(arguments.suite, name)
        if arguments.keep:
            arguments.keep.mkdir(parents=True, exist_ok=True)
            (arguments.keep / f"{name}.{arguments.target}.txt").write_text(source)
        digest = hashlib.sha256(source.encode()).hexdigest()[:16]
        print(
            f"{name:<10} {arguments.target:<6} {digest} {source.count(chr(10))} lines", flush=True
        )


if __name__ == "__main__":
    main()
