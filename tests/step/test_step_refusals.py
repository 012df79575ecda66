"""What a graph cannot repeat is refused at the user's line, and the state is left as it was."""

import copy
import itertools
import logging
import random
import time

import numpy as np
import pytest
import torch
from step_jobs import Job, like_eager, plain_step
from torch import optim
from torch.testing import assert_close

import torchweft as weft

LOG = logging.getLogger(__name__)
EFFECTS = {
    "append": lambda job, loss: job.seen.append(loss),
    "append item": lambda job, loss: job.seen.append(loss.item()),
    "new key": lambda job, loss: job.table.update({len(job.table): loss}),
    "print": lambda job, loss: print(loss),
    "format": lambda job, loss: print(f"{loss.item():.3f}"),
    "log": lambda job, loss: LOG.warning("step"),
    "random": lambda job, loss: random.random(),
    "time": lambda job, loss: time.perf_counter(),
    "numpy random": lambda job, loss: np.random.rand(),
    "numpy generator": lambda job, loss: np.random.default_rng().random(),
    "numpy": lambda job, loss: loss.numpy(),
    "iterator": lambda job, loss: next(job.count),
    "branch": lambda job, loss: 1 if loss > 0.1 else 2,
    "branch on item": lambda job, loss: 1 if loss.item() > 0.1 else 2,
    "counter as a key": lambda job, loss: vars(job).update(n=job.n + 1 + job.table.get(job.n, 0)),
    "seed": lambda job, loss: torch.manual_seed(0),
    "setting": lambda job, loss: torch.set_grad_enabled(not job.is_warm),
}


@pytest.mark.parametrize("effect", EFFECTS)
def test_a_side_effect_is_refused_and_leaves_no_trace(effect):
    def step(job, x):
        job.optimizer.zero_grad()
        loss = job.net(x).square().mean()
        loss.backward()
        job.optimizer.step()
        EFFECTS[effect](job, loss.detach())

    job = Job(
        step,
        optimizer=lambda net: optim.Adam(net.parameters()),
        options={},
        n=lambda job: 0,
        seen=lambda job: [],
        table=lambda job: {},
        count=lambda job: itertools.count(),
        is_warm=lambda job: False,
    )
    with pytest.raises(weft.CaptureError, match=r"test_step_refusals.py:\d+: .*\. \w+") as caught:
        for _ in range(4):
            before = copy.deepcopy((job.state(), job.seen, job.table))
            settings = job.optimizer.state_dict()["param_groups"]
            job.train(1)
            job.is_warm = True
    if effect not in ("setting", "numpy random"):
        assert f":{EFFECTS[effect].__code__.co_firstlineno}:" in str(caught.value)
    assert_close((job.state(), job.seen, job.table), before, rtol=0, atol=0)
    assert repr(job.optimizer.state_dict()["param_groups"]) == repr(settings)
    assert torch.is_grad_enabled()


def test_an_error_of_the_users_own_comes_through():
    def step(job, x):
        loss = plain_step(job, x)
        job.last = loss
        if job.fails:
            raise KeyError("mine")

    job = Job(step, options={}, fails=lambda job: False)
    job.train(3)
    job.fails, before = True, copy.deepcopy((job.state(), job.last))
    with pytest.raises(KeyError, match="mine"):
        job.train(1)
    assert_close((job.state(), job.last), before, rtol=0, atol=0)


def test_a_batch_of_the_wrong_shape_raises_as_in_pytorch():
    job = Job(options={})
    job.train(3)
    before = copy.deepcopy(job.state())
    with pytest.raises(RuntimeError):
        job.run(torch.randn(5, 2))
    assert_close(job.state(), before, rtol=0, atol=0)
    job.train(2)
    assert weft.explain(job.run).compilations == 1


@pytest.mark.parametrize(
    "schedule",
    [
        lambda job: optim.lr_scheduler.StepLR(job.optimizer, 2, 0.5),
        lambda job: optim.lr_scheduler.CosineAnnealingLR(job.optimizer, 30),
        lambda job: optim.lr_scheduler.LambdaLR(job.optimizer, lambda n: min(1.0, (n + 1) / 5)),
        lambda job: optim.lr_scheduler.OneCycleLR(job.optimizer, 0.1, total_steps=20),
    ],
    ids=["step", "cosine", "lambda", "one cycle"],
)
def test_a_scheduler_inside_the_step(schedule):
    def step(job, x):
        loss = plain_step(job, x)
        job.schedule.step()
        return loss

    def story(job):
        return job.train(12), job.schedule.get_last_lr(), job.schedule.last_epoch

    like_eager(step, story, most=4, schedule=schedule)


def test_an_ordered_effect_runs_once_for_each_call():
    seen = []

    @torch.library.custom_op("step_tests::note", mutates_args=())
    def note(x: torch.Tensor) -> None:
        seen.append(x.item())

    note.register_fake(lambda x: None)
    weft.register_effect(note)

    def step(job, x):
        note(x.sum())
        note(plain_step(job, x))

    def story(job):
        seen.clear()
        job.train()
        return torch.tensor(seen)

    like_eager(step, story)
