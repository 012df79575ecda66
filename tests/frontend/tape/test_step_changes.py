"""A change to the Python state takes effect on the next call."""

import copy
import functools
import math
import sys
import types

import pytest
import torch
from step_jobs import Job, like_eager, plain_step, update
from torch import nn, optim
from torch.optim.optimizer import register_optimizer_step_post_hook

import torchweft as weft

SCALE = 1.0


class Settings:
    scale = 1.0


def halve(optimizer, *_):
    optimizer.param_groups[0]["params"][0].data.mul_(0.5)


def double_gradient(parameter):
    parameter.grad.mul_(2)


HOOKS = {
    "forward": lambda job: job.net[0].register_forward_hook(lambda m, x, out: out * 2),
    "backward": lambda job: job.net[1].register_full_backward_hook(lambda m, g, _: (g[0] * 2,)),
    "tensor": lambda job: job.net[0].weight.register_hook(lambda g: g * 2),
    "accumulated": lambda job: job.net[0].bias.register_post_accumulate_grad_hook(double_gradient),
    "optimizer": lambda job: job.optimizer.register_step_post_hook(halve),
    "all modules": lambda job: nn.modules.module.register_module_forward_hook(lambda *a: a[2] * 2),
    "all optimizers": lambda job: register_optimizer_step_post_hook(halve),
}


@pytest.mark.parametrize("hook", HOOKS)
def test_a_hook_comes_and_goes(hook):
    def story(job):
        before = job.train(2)
        with HOOKS[hook](job):
            during = job.train(3)
        return before, during, job.train(2)

    like_eager(story=story, most=4)


@pytest.mark.parametrize("place", ["cell", "global", "class", "config", "list", "tuple", "default"])
def test_a_number_that_keeps_changing_becomes_an_input(place, monkeypatch):
    cell = 1.0

    def step(job, x):
        scale = cell * SCALE * Settings.scale * job.config.scale * job.list[0] * job.tuple[1]
        return update(job, job.net(x).square().mean() * scale * getattr(job, "later", 1.0))

    def change(job, value):
        nonlocal cell
        if place == "cell":
            cell = value
        elif place == "list":
            job.list[0] = value
        else:
            monkeypatch.setattr(
                *{
                    "global": (sys.modules[__name__], "SCALE", value),
                    "class": (Settings, "scale", value),
                    "config": (job.config, "scale", value),
                    "tuple": (job, "tuple", (1, value)),
                    "default": (job, "later", value),
                }[place],
                raising=False,
            )

    def story(job):
        return [(change(job, n / 4), job.train(1)) for n in range(8)]

    like_eager(
        step,
        story,
        most=2,
        config=lambda job: types.SimpleNamespace(scale=1.0),
        list=lambda job: [1.0],
        tuple=lambda job: (1, 1.0),
    )


def test_a_slope_and_a_clipping_norm_that_keep_changing():
    def step(job, x, limit):
        job.net(x).square().mean().backward()
        nn.utils.clip_grad_norm_(job.net.parameters(), limit)
        job.optimizer.step()

    def story(job):
        for n in range(1, 24):
            job.net[1].negative_slope = n / 10
            job.run(torch.randn(5, 3), n / 20)

    like_eager(step, story, net=lambda: nn.Sequential(nn.Linear(3, 4), nn.LeakyReLU()), most=2)


def test_evaluation_eager_steps_and_checkpoints_in_between_cost_nothing():
    def story(job):
        found = job.train(2)
        for _ in range(3):
            saved = copy.deepcopy((job.net.state_dict(), job.optimizer.state_dict()))
            with torch.no_grad():
                found.append(job.net.eval()(torch.randn(2, 3)))
            found.append(plain_step(job, torch.randn(2, 3)))
            job.net.train().load_state_dict(saved[0])
            job.optimizer.load_state_dict(saved[1])
            found += job.train(2)
        return found

    like_eager(story=story, optimizer=lambda net: optim.Adam(net.parameters()), most=4)


def test_a_tensor_is_rebound_and_a_group_is_added():
    def step(job, x):
        return update(job, (job.net(x) * job.weights).sum())

    def story(job):
        found = []
        for _ in range(4):
            job.weights = torch.randn(4)
            found += job.train(1)
        job.weights = nn.Parameter(torch.randn(4))
        job.optimizer.add_param_group({"params": [job.weights], "momentum": 0.9})
        return found, job.train(), job.weights

    like_eager(step, story, most=2)


@pytest.mark.parametrize("thawed_outside", [False, True])
def test_a_step_thaws_and_freezes_its_weights(thawed_outside):
    def step(job, x):
        job.net.requires_grad_(True).zero_grad()
        job.net(x).square().mean().backward()
        job.optimizer.step()
        job.net.requires_grad_(False)

    def story(job):
        for _ in range(5):
            job.net.requires_grad_(thawed_outside)
            job.train(1)
        return [p.requires_grad for p in job.net.parameters()]

    like_eager(step, story)


def test_a_new_tensor_is_made_to_need_a_gradient():
    def step(job, x):
        return plain_step(job, x * job.scale.requires_grad_())

    def story(job):
        job.train(2)
        job.scale = torch.ones(3)
        return job.train(3), job.scale.grad

    like_eager(step, story, most=2, scale=lambda job: torch.ones(3))


def test_autocast_comes_and_goes_outside_the_step():
    def step(job, x):
        return job.net(x).detach()

    def story(job):
        before = job.train(2)
        with torch.autocast("cpu"):
            during = job.train(1)
        return [out.dtype == torch.bfloat16 for out in before + during + job.train(1)]

    like_eager(step, story, most=2)


def test_layers_thaw_one_after_another():
    def story(job):
        job.net.requires_grad_(False)
        return [(p.requires_grad_().shape, job.train(2)) for p in job.net.parameters()]

    like_eager(story=story, optimizer=lambda net: optim.Adam(net.parameters()), most=2)


def test_function_defaults_are_state_too():
    def weigh(loss, scale=1.0):
        return loss * scale

    def step(job, x):
        return update(job, weigh(job.net(x).mean()))

    def story(job):
        weigh.__defaults__ = (1.0,)
        before = job.train(2)
        weigh.__defaults__ = (3.0,)
        return before, job.train(2)

    like_eager(step, story, most=2)


def test_a_rate_is_computed_inside_the_step():
    def step(job, x, n):
        job.optimizer.param_groups[0]["lr"] = 0.1 * (1 + math.cos(math.pi * n / 20))
        return plain_step(job, x * torch.tensor(1 / math.sqrt(n)))

    like_eager(step, lambda job: [job.run(torch.randn(5, 3), n) for n in range(1, 8)], most=2)
    assert "float" not in globals() and math is sys.modules["math"]


def test_a_dropout_rate_that_keeps_changing():
    def step(job, x):
        return job.net[1](x)

    job = Job(step, lambda: nn.ModuleList([nn.Linear(1, 1), nn.Dropout()]), options={})
    for rate in (0.1, 0.2, 0.3, 0.5, 0.7, 0.9):
        job.net[1].p = rate
        out = job.run(torch.ones(4000))
        torch.testing.assert_close(out.unique(), torch.tensor([0, 1 / (1 - rate)]))
        assert abs((out == 0).float().mean() - rate) < 0.04
    assert weft.explain(job.run).compilations == 1


def test_a_log_kept_on_the_model_costs_no_compilation():
    def story(job):
        job.net.past_losses = []
        for _ in range(5):
            job.net.past_losses += job.train(1)
        return job.net.past_losses

    like_eager(story=story)


def test_a_changing_number_or_size_that_is_a_key_stays_a_constant():
    @functools.cache
    def ramp(size):
        return torch.arange(size)[:, None]

    def step(job, x):
        return plain_step(job, x * ramp(x.shape[0]) * {0: 1.0, 1: 0.5}[job.stage])

    def story(job):
        ramp.cache_clear()
        found = job.train(2)
        job.stage = 1
        return found, job.train(2), job.train(2, size=7), ramp(7)

    like_eager(step, story, most=3, stage=lambda job: 0)


def test_an_attribute_whose_name_is_computed():
    def step(job, x):
        return plain_step(job, x * getattr(job.config, f"weight{len(x)}"))

    def story(job):
        before = job.train(2)
        job.config.weight5 = 3.0
        return before, job.train(1)

    like_eager(step, story, most=2, config=lambda job: types.SimpleNamespace(weight5=1.0))


def test_a_branch_on_a_counter_that_is_a_tensor():
    def step(job, x):
        job.calls += 1
        return plain_step(job, x * 2 if job.calls % 2 == 0 else x)

    like_eager(step, lambda job: job.train(6), most=2, calls=lambda job: torch.tensor(0))


def test_one_new_tensor_in_two_places():
    def step(job, x):
        return plain_step(job, x * job.mask + job.net.mask)

    def story(job):
        found = []
        for _ in range(6):
            job.mask = job.net.mask = torch.randn(3)
            found += job.train(1)
        job.mask = torch.randn(3)
        return found, job.train(1)

    like_eager(step, story, most=3)


def test_optimizers_start_one_after_another():
    def step(job, x, turn):
        job.net.zero_grad()
        job.net(x).square().mean().backward()
        job.optimizers[turn].step()

    def story(job):
        return [job.run(torch.randn(5, 3), turn) for turn in "abcabc"]

    like_eager(
        step,
        story,
        most=3,
        optimizers=lambda job: {turn: optim.Adam(job.net.parameters()) for turn in "abc"},
    )


def test_causes_name_what_changed():
    def step(job, x, doubles):
        return plain_step(job, x * 2 if doubles else x + 1)

    def story(job):
        calls = [(5, False)] * 2 + [(6, False)] * 2 + [(6, True)] * 2
        return [job.run(torch.randn(rows, 3), doubles) for rows, doubles in calls]

    causes = like_eager(step, story, most=3).causes
    assert causes[:2] == ["the second sight of its calls", "a size or a number changed"]
    assert len(causes) == 3


def test_a_size_that_lowering_took_to_be_in_bounds_is_guarded():
    step = weft.compile_step(lambda base, rows: base.slice_scatter(rows, 0, 0, 6))
    for size in (4, 4, 5, 3):
        assert step(torch.zeros(size), torch.ones(size)).sum() == size
    with pytest.raises(RuntimeError):
        step(torch.zeros(3), torch.ones(5))


def test_one_tensor_may_be_several_arguments_and_part_of_the_state():
    def step(job, x, target):
        return update(job, (job.net(x)[:, :3] - target + job.prior).square().mean())

    def story(job):
        x, y = torch.randn(2, 5, 3)
        return [job.run(*pair) for pair in [(x, x)] * 3 + [(x, y), (job.prior, y), (y, y)]]

    like_eager(step, story, prior=lambda job: torch.randn(5, 3))


def test_an_argument_that_is_passed_twice_sees_its_own_writes_and_gradients():
    def writes(a, b):
        return a.add_(1) * b

    def differentiates(a, b):
        (a * b.exp()).sum().backward()
        return a.grad.clone()

    for step in (writes, differentiates):
        compiled, found, expected = weft.compile_step(step), [], []
        for function, results in ((compiled, found), (step, expected)):
            for _ in range(3):
                x = torch.ones(3, requires_grad=step is differentiates)
                results += function(x, x), x
        torch.testing.assert_close(found, expected)
