"""What `memory_budget` saves and costs: the arena and the time of a step, taking turns.

python memory_budget.py [WORKLOAD] [BUDGET ...]
"""

import statistics
import sys
import timeit

import torch
from race import build

import torchweft


def make_step(name, budget):
    workload, batches = build("workloads", name)
    optimizer = torch.optim.AdamW(workload.model.parameters(), 1e-4)

    def step(*batch):
        workload.model(*batch).backward()
        optimizer.step()
        optimizer.zero_grad()

    compiled = torchweft.compile_step(step, workload.model, optimizer, memory_budget=budget)
    for batch in batches:
        compiled(*batch)
    return compiled, batches[0]


def main(name="llama", *budgets):
    steps = {budget: make_step(name, budget) for budget in [1.0, *map(float, budgets or [0.5])]}
    seconds = {budget: [] for budget in steps}
    for _ in range(15):
        for budget, (step, batch) in steps.items():
            seconds[budget].append(timeit.timeit(lambda: step(*batch), number=1))  # noqa: B023
    print(f"{'budget':>8}{'arena MiB':>12}{'step ms':>10}")
    for budget, (step, _) in steps.items():
        arena = torchweft.explain(step).arena_bytes / 2**20
        print(f"{budget:8.2f}{arena:12.1f}{1e3 * statistics.median(seconds[budget]):10.1f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
