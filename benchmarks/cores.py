"""How a training step's time falls as it gets more cores, under `compile_step` and in eager.

The two take turns in one process. This checks no result: `race.py` does.
"""

import argparse
import os
import statistics
import sys
import time
import traceback

import race
import torch

WARM_UP_CALLS = 4


def thread_counts(most: int) -> list[int]:
    return sorted({*(1 << n for n in range(most.bit_length())), most})


def milliseconds(name: str, rounds: int) -> list[float]:
    """Of a step in eager and in Weft."""
    steps = []
    for contestant in ("eager", "weft-step"):
        workload, batches = race.build("workloads", name)
        steps.append(race.make_step(contestant, workload))
        for call in range(WARM_UP_CALLS):
            steps[-1](*batches[call % len(batches)])

    def timed(step: race.Step) -> float:
        step(*batches[0])  # The other has just filled the caches.
        started = time.perf_counter()
        step(*batches[1])
        return (time.perf_counter() - started) * 1e3

    times = [[*map(timed, steps)] for _ in range(rounds)]
    return [*map(statistics.median, zip(*times, strict=True))]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["mlp", "gnn", "resnet", "gpt2"])
    parser.add_argument("--threads", type=int, nargs="+", help="default: from one to all")
    parser.add_argument("--rounds", type=int, default=9)
    arguments, status = parser.parse_args(), 0
    os.environ["TRANSFORMERS_VERBOSITY"] = "error"
    counts = arguments.threads or thread_counts(torch.get_num_threads())
    print(f"{'':12}{'threads':>8}{'eager ms':>10}{'Weft ms':>10}{'vs eager':>10}{'scaling':>10}")
    for name in arguments.workloads:
        first = None
        try:
            for threads in counts:
                torch.set_num_threads(threads)
                eager, ours = milliseconds(name, arguments.rounds)
                first = first or ours
                ratios = f"{eager / ours:9.2f}x{first / ours:9.2f}x"
                print(f"{name:12}{threads:8}{eager:10.2f}{ours:10.2f}{ratios}", flush=True)
        except Exception:
            traceback.print_exc()
            status = 1
    return status


if __name__ == "__main__":
    sys.exit(main())
