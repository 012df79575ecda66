"""Train a classifier on several ranks, with DistributedDataParallel in a compiled step.

torchrun --standalone --nproc-per-node=2 examples/distributed.py
"""

import argparse

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import torchweft


def spirals(count):
    """Points on three arms of a spiral, and the arm of each."""
    arm, radius = torch.randint(3, (count,)), torch.rand(count)
    angle = 2 * torch.pi * arm / 3 + 4 * radius + 0.2 * torch.randn(count)
    return radius[:, None] * torch.stack([angle.cos(), angle.sin()], 1), arm


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    steps = parser.parse_args().steps

    dist.init_process_group("gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(rank)  # Each rank draws its own data. DDP hands out rank 0's weights.
    net = nn.Sequential(nn.Linear(2, 64), nn.GELU(), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 3))
    model = DistributedDataParallel(net)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)

    def step(points, arms):
        loss = F.cross_entropy(model(points), arms)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        mean_loss = loss.detach() / ranks
        dist.all_reduce(mean_loss)
        return mean_loss

    step = torchweft.compile_step(step, model, optimizer)
    for n in range(steps):
        loss = step(*spirals(128))
        if rank == 0 and (n % 50 == 0 or n == steps - 1):
            print(f"step {n}: loss {loss.item():.4f}")

    own = nn.utils.parameters_to_vector(net.parameters()).detach()
    dist.all_gather(everyones := [torch.empty_like(own) for _ in range(ranks)], own)
    if rank == 0:
        print("Every rank has the same weights:", all(map(own.equal, everyones)))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
