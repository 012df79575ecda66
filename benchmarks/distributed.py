"""Two single-threaded gloo ranks on loopback: `compile_step` beside eager DDP, in one run."""

import argparse
import copy
import os
import statistics
import sys
import tempfile
import time

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from workloads import WORKLOADS

import torchweft

RANKS = 2
WARM_UP_STEPS = 4
STEPS_PER_ROUND = 3


def training(workload, compiles):
    model = DistributedDataParallel(copy.deepcopy(workload.model))
    kind = torch.optim.AdamW if workload.optimizer == "adamw" else torch.optim.SGD
    optimizer = kind(model.parameters(), lr=1e-3)

    def step(*batch):
        loss = model(*batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return torchweft.compile_step(step, model, optimizer) if compiles else step


def seconds_per_step(step, batches):
    """Until the slower rank has finished."""
    dist.barrier()
    started = time.perf_counter()
    for batch in batches:
        step(*batch)
    dist.barrier()
    return (time.perf_counter() - started) / len(batches)


def run_rank(rank, store, arguments):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", world_size=RANKS, rank=rank)
    for name in arguments.workloads:
        torch.manual_seed(rank)
        workload = WORKLOADS[name]()
        steps = [training(workload, compiles) for compiles in (False, True)]
        for step in steps:
            seconds_per_step(step, [workload.draw_batch() for _ in range(WARM_UP_STEPS)])
        rounds = []
        for _ in range(arguments.rounds):  # They take turns, so that both meet the same noise.
            batches = [workload.draw_batch() for _ in range(STEPS_PER_ROUND)]
            rounds.append([seconds_per_step(step, batches) for step in steps])
        eager, weft = (statistics.median(times) for times in zip(*rounds, strict=True))
        if rank == 0:
            print(
                f"{name}: eager DDP {eager * 1e3:.1f} ms, compile_step {weft * 1e3:.1f} ms, "
                f"{eager / weft:.2f} times as fast"
            )
    dist.destroy_process_group()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["gpt2"], help=", ".join(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=10)
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads) - set(WORKLOADS):
        parser.error(f"no such workload: {', '.join(sorted(unknown))}")
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run_rank, (f"{folder}/store", arguments), RANKS)


if __name__ == "__main__":
    main()
