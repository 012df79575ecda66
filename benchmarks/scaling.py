"""How start time grows with depth and with time steps, and what symbolic sizes cost."""

import importlib
import multiprocessing
import os
import statistics
import tempfile
import time
import timeit

import torch
import torch.nn.functional as F
from torch import nn


class Stepped(nn.GRUCell):
    def forward(self, x):
        h = None
        for reading in x.unbind(1):
            h = super().forward(reading, h)
        return h


class Layered(nn.GRU):
    def forward(self, x):
        return super().forward(x)[0]


def transformer(layers):
    stack = (nn.TransformerEncoderLayer(64, 4, 128, batch_first=True) for _ in range(layers))
    return nn.Sequential(*stack), torch.randn(8, 32, 64)


GROWING = {
    "transformer layers": (transformer, 4),
    "time steps of nn.GRU": (lambda n: (Layered(64, 64), torch.randn(n, 8, 64)), 20),
    "time steps of a Python loop": (lambda n: (Stepped(64, 64), torch.randn(8, n, 64)), 20),
}


def start_seconds(name, count):
    """As in the race: importing Weft and four steps, in a new process with an empty cache."""
    model, x = GROWING[name][0](count)
    optimizer = torch.optim.AdamW(model.parameters())

    def step(x):
        model(x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    with tempfile.TemporaryDirectory() as os.environ["TORCHWEFT_CACHE_DIR"]:
        started = time.perf_counter()
        compiled = importlib.import_module("torchweft").compile_step(step, model, optimizer)
        for _ in range(4):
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
    compile = importlib.import_module("torchweft").compile
    args = [torch.randn(shape, requires_grad=True) for shape in shapes]
    versions = [compile(function, dynamic=dynamic) for dynamic in (False, True)]

    def seconds(compiled):
        return timeit.timeit(lambda: torch.autograd.grad(compiled(*args), args), number=3)

    rounds = [[seconds(compiled) for compiled in versions] for _ in range(30)]
    return statistics.median(symbolic / static for static, symbolic in rounds[2:])


def in_a_new_process(function, *args):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(function, args)


def main():
    for name, case in FUNCTIONS.items():
        print(f"{name}: symbolic sizes take {symbolic_over_static(*case):.2f} times as long")
    for name, (_, count) in GROWING.items():
        few, many = (in_a_new_process(start_seconds, name, n) for n in (count, 10 * count))
        print(f"start with {count} {name}: {few:.1f} s; with ten times as many: {many:.1f} s")


if __name__ == "__main__":
    main()
