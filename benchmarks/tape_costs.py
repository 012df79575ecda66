"""What the tape costs where it cannot do its best: each figure is one time over another.

python tape_costs.py [WORKLOAD ...]
"""

import contextlib
import random
import statistics
import sys
import time
import warnings

import torch
from race import build
from torch import nn

import torchweft

ROUNDS = 9


def ratio(ours, theirs):
    """Each gives the seconds of a round. They take turns, since the machine's speed drifts."""
    return statistics.median(ours() / theirs() for _ in range(ROUNDS))


def timer(step, batches, calls, warm_up=6):
    def seconds(calls=calls):
        started = time.perf_counter()
        for call in range(calls):
            step(*batches[call % len(batches)])
        return time.perf_counter() - started

    seconds(warm_up)
    return seconds


def loop_body(name, skips_bad_batches=False, suite="workloads"):
    workload, batches = build(suite, name)
    model = workload.model
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)

    def step(*batch):
        loss = model(*batch)
        if skips_bad_batches and not loss.isfinite():
            return None
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return (step, model, optimizer), batches


def compiled(name, **choices):
    parts, batches = loop_body(name, **choices)
    return timer(torchweft.compile_step(*parts), batches, 5)


def a_cut(name):
    return ratio(compiled(name, skips_bad_batches=True), compiled(name))


def found_steps(name):
    """`training()` would also take the other step's calls, so each round has a session."""
    (step, *_), batches = loop_body(name)
    theirs, ratios = compiled(name), []
    for _ in range(3):
        before = [theirs() for _ in range(3)]
        with torchweft.training():
            ours = timer(step, batches, 5)
            during = [ours() for _ in range(6)]
        around = before + [theirs() for _ in range(3)]
        ratios.append(statistics.median(during) / statistics.median(around))
    return statistics.median(ratios)


def no_padding():
    """A step that was compiled to skip padding, on batches that have none."""

    def make(skip_rows):
        parts, batches = loop_body("embedder", suite="real_workloads")
        step = torchweft.compile_step(*parts, skip_rows=skip_rows)
        timer(step, batches, 0)
        return timer(step, [(ids, torch.ones_like(mask)) for ids, mask in batches], 3)

    return ratio(make(skip_rows=True), make(skip_rows=False))


def paths_that_never_repeat():
    def make(wrap):
        layers, choices = nn.ModuleList(nn.Linear(64, 64) for _ in range(4)), random.Random(0)
        optimizer = torch.optim.SGD(layers.parameters(), 1e-3)

        def step(x):
            for layer in choices.choices(layers, k=12):
                x = layer(x).tanh()
            x.square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

        with warnings.catch_warnings(action="ignore"):
            return timer(wrap(step, layers, optimizer), [(torch.randn(16, 64),)], 200, warm_up=64)

    return ratio(make(torchweft.compile_step), make(lambda step, *_: step))


def no_training():
    run = timer(nn.Sequential(nn.Linear(16, 16), nn.Tanh()), [(torch.randn(4, 16),)], 10_000)

    def within(context):
        with warnings.catch_warnings(action="ignore"), context():
            return run()

    return ratio(lambda: within(torchweft.training), lambda: within(contextlib.nullcontext))


def main(*names):
    for name in names or ["gpt2"]:
        print(f"{name} with a cut before its backward, against none: {a_cut(name):.2f}")
        print(f"{name} under training(), against compile_step: {found_steps(name):.2f}")
    print(f"no padding, against skip_rows=False: {no_padding():.2f}")
    print(f"paths that never repeat, against eager: {paths_that_never_repeat():.2f}")
    print(f"no training under training(), against eager: {no_training():.2f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
