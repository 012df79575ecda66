"""Python in a step does what it does in eager, and errors leave what eager leaves."""

import copy
import itertools
import logging
import random
import time
import warnings

import numpy as np
import pytest
import torch
from step_jobs import Job, like_eager, plain_step, update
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
    "setting": lambda job, loss: torch.set_grad_enabled(False),
}


@pytest.mark.parametrize("effect", EFFECTS)
def test_a_side_effect_happens_as_in_eager(effect, capsys, caplog):
    def step(job, x):
        with torch.enable_grad():
            loss = plain_step(job, x)
        result = EFFECTS[effect](job, loss)
        return None if effect in ("time", "numpy generator", "seed", "setting") else result

    def story(job):
        random.seed(0), np.random.seed(0), caplog.clear()
        with torch.enable_grad():
            results = job.train(5)
            is_enabled = torch.is_grad_enabled()
        texts.append((capsys.readouterr().out, caplog.messages.count("step")))
        return results, job.seen, job.table, job.n, next(job.count), is_enabled, torch.rand(1)

    texts = []
    like_eager(
        step,
        story,
        n=lambda job: 0,
        seen=lambda job: [],
        table=lambda job: {},
        count=lambda job: itertools.count(),
        close={"rtol": 1e-5, "atol": 1e-6},
    )
    assert texts[0] == texts[1]


@pytest.mark.parametrize("effect", ["append item", "print", "format", "numpy", "branch"])
def test_fullgraph_names_the_line_that_reads_a_value_too_soon(effect):
    def step(job, x):
        loss = job.net(x).square().mean()
        EFFECTS[effect](job, loss.detach())
        return update(job, loss)

    line = f"test_step_effects.py:{EFFECTS[effect].__code__.co_firstlineno}: "
    with pytest.raises(weft.CaptureError, match=line + r".*\. \w+"):
        Job(step, options={"fullgraph": True}, seen=lambda job: []).train()
    (cut,) = like_eager(step, most=2, seen=lambda job: []).cuts
    assert line in cut


def test_an_error_of_the_users_own_leaves_what_eager_leaves():
    def step(job, x):
        job.last = plain_step(job, x)
        if job.fails:
            raise KeyError("mine")

    def story(job):
        job.train(3)
        job.fails = True
        with pytest.raises(KeyError, match="mine"):
            job.train(1)
        return job.last, torch._C._len_torch_function_stack()

    like_eager(step, story, fails=lambda job: False)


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


@pytest.mark.long
def test_a_step_that_warns_does_so_on_every_call_and_is_one_program(tmp_path):
    """Python 3.14 keeps the state of its warnings in another way."""
    layer, x = torch.nn.Linear(4, 4), torch.randn(3, 4)
    optimizer = optim.SGD(layer.parameters(), 0.1)

    def step(x):
        warnings.warn("mind the step", stacklevel=1)
        layer(x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    compiled = weft.compile_step(step, layer, optimizer, fullgraph=True)
    with pytest.warns(UserWarning, match="mind the step") as shown:
        for _ in range(4):
            compiled(x)
        assert len(shown) == 4 and weft.explain(compiled).kernels
        assert weft.check(compiled, x)
        compiled.save(tmp_path)
