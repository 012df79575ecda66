"""A tiny training job that tells one story twice, in PyTorch and compiled."""

import functools
import types

import torch
from against_eager import assert_same
from torch import nn, optim

import torchweft as weft


def update(job, loss):
    loss.backward()
    job.optimizer.step()
    job.optimizer.zero_grad()
    return loss.detach()


def plain_step(job, x):
    return update(job, job.net(x).square().mean())


def small_net():
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh())


class Job:
    def __init__(self, step=plain_step, net=small_net, optimizer=None, options=None, **state):
        """With `options` the step is compiled. `state` makes further attributes from the job."""
        torch.manual_seed(0)
        self.net = net()
        self.optimizer = optimizer(self.net) if optimizer else optim.SGD(self.net.parameters(), 0.1)
        for name, make in state.items():
            setattr(self, name, make(self))
        self.run = types.MethodType(step, self)
        if options is not None:
            self.run = weft.compile_step(self.run, self.net, self.optimizer, **options)

    def train(self, steps=4, size=5):
        return [self.run(torch.randn(size, 3)) for _ in range(steps)]

    def state(self):
        gradients = [p.grad for p in self.net.parameters()]
        return self.net.state_dict(), self.optimizer.state_dict()["state"], gradients


def like_eager(step=plain_step, story=Job.train, *, most=1, options=None, close=None, **parts):
    """Checks results, state, and that at most `most` compilations did it all. Gives the report."""
    make = functools.partial(Job, step, **parts)
    eager = make()
    expected = story(eager), eager.state()
    compiled = make(options=options or {})
    assert_same((story(compiled), compiled.state()), expected, **(close or {}))
    report = weft.explain(compiled.run)
    assert 1 <= report.compilations <= most, report.causes
    assert report.kernels
    assert not [entry for entry in report.fallbacks if "the whole program" in entry]
    assert not [cut for cut in report.cuts if "a path runs in PyTorch" in cut]
    return report
