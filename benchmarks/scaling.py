"""How start time grows with depth, and what symbolic sizes cost against static ones."""

import os
import statistics
import tempfile
import time
import timeit

import torch
import torch.nn.functional as F
from torch import nn

import torchweft


def start_seconds(layers):
    """The first three steps of a stack of transformer layers, with an empty cache."""
    model = nn.Sequential(
        *(nn.TransformerEncoderLayer(64, 4, 128, batch_first=True) for _ in range(layers))
    )
    optimizer, x = torch.optim.AdamW(model.parameters()), torch.randn(8, 32, 64)

    def step(x):
        model(x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    with tempfile.TemporaryDirectory() as os.environ["TORCHWEFT_CACHE_DIR"]:
        started, compiled = time.perf_counter(), torchweft.compile_step(step, model, optimizer)
        for _ in range(3):
            compiled(x)
        return time.perf_counter() - started


FUNCTIONS = {
    "pointwise": (lambda a, b: (a * b + a).tanh().sum(), [(2000, 1000), (2000, 1000)]),
    "softmax": (lambda a, b: (a.softmax(-1) * b).sum(), [(8000, 250), (8000, 250)]),
    "layer norm": (lambda a, w: F.layer_norm(a, w.shape, w).square().sum(), [(4000, 500), (500,)]),
    "linear": (lambda a, w: F.gelu(a @ w).mean(), [(2000, 250), (250, 500)]),
}


def symbolic_over_static(function, shapes):
    """The ratio of the times of a forward and backward."""
    torch.compiler.reset()
    args = [torch.randn(shape, requires_grad=True) for shape in shapes]
    versions = [torchweft.compile(function, dynamic=dynamic) for dynamic in (False, True)]

    def seconds(compiled):
        return timeit.timeit(lambda: torch.autograd.grad(compiled(*args), args), number=3)

    rounds = [[seconds(compiled) for compiled in versions] for _ in range(30)]
    return statistics.median(symbolic / static for static, symbolic in rounds[2:])


def main():
    for name, case in FUNCTIONS.items():
        print(f"{name}: symbolic sizes take {symbolic_over_static(*case):.2f} times as long")
    few, many = start_seconds(4), start_seconds(40)
    print(f"start: {few:.1f} s for 4 layers, {many:.1f} s for 40: {many / few:.1f} times as long")


if __name__ == "__main__":
    main()
