"""Stock optimizers are traced whole, and a schedule costs no compilation."""

import pytest
import torch
from step_jobs import like_eager
from torch import nn, optim

import torchweft as weft

CASES = [
    (optim.SGD, {"momentum": 0.9, "foreach": True, "maximize": True}),
    (optim.SGD, {"momentum": 0.9, "dampening": 0.1, "fused": True}),
    (optim.SGD, {"lr": "tensor", "weight_decay": 0.1}),
    (optim.Adam, {"fused": True, "amsgrad": True, "maximize": True}),
    (optim.Adam, {"lr": "tensor"}),
    (optim.AdamW, {"foreach": True}),
    (optim.RMSprop, {"centered": True, "foreach": True}),
    (optim.Adagrad, {"lr_decay": 0.1}),
    (optim.Adagrad, {"fused": True}),
    (optim.NAdam, {"decoupled_weight_decay": True}),
    (optim.RAdam, {}),
    (optim.Adamax, {}),
    (optim.Adadelta, {}),
    (optim.ASGD, {}),
    (optim.Rprop, {}),
]


@pytest.mark.parametrize(("kind", "settings"), CASES, ids=lambda x: getattr(x, "__name__", str(x)))
def test_an_optimizer_with_groups_and_a_warm_up_from_zero(kind, settings):
    def make(net):
        rate = torch.tensor(0.01) if "lr" in settings else 0.01
        groups = [{"params": [net[0].weight]}, {"params": [net[0].bias], "weight_decay": 0.1}]
        return kind(groups, **settings | {"lr": rate})

    def story(job):
        schedule = optim.lr_scheduler.LambdaLR(job.optimizer, lambda n: abs(n - 1) % 5 / 2)
        return [(job.train(1), schedule.step()) for _ in range(9)]

    # RAdam takes another branch once its variance can be trusted.
    report = like_eager(story=story, optimizer=make, most=2 if kind is optim.RAdam else 1)
    assert report.fallbacks == []


def test_a_scheduler_made_late_sees_that_the_optimizer_has_stepped(recwarn):
    def story(job):
        job.train()
        schedule = optim.lr_scheduler.StepLR(job.optimizer, 1, 0.5)
        return [(job.train(1), schedule.step()) for _ in range(4)]

    like_eager(story=story, most=2)
    assert not [w for w in recwarn if "lr_scheduler" in str(w.message)]


def test_an_optimizers_own_method_may_be_the_step():
    weight = torch.ones(3)
    weight.grad, optimizer = torch.ones(3), optim.SGD([weight], 0.25)
    step = weft.compile_step(optimizer.step, optimizer)
    step(), step(), step()
    assert weight.tolist() == [0.25] * 3 and weft.explain(step).kernels


def test_a_setting_that_counts_stays_an_integer():
    class Repeated(optim.Optimizer):
        @torch.no_grad()
        def step(self):
            for group in self.param_groups:
                for parameter in group["params"]:
                    for _ in range(group["times"]):
                        parameter.lerp_(parameter.grad, group["lr"])

    def story(job):
        first = job.train()
        job.optimizer.param_groups[0]["times"] = 2
        return first, job.train()

    settings = {"lr": 0.1, "times": 3}
    like_eager(story=story, optimizer=lambda net: Repeated(net.parameters(), settings), most=2)


def test_adafactor_scales_its_update_by_norms_that_it_reads():
    report = like_eager(
        optimizer=lambda net: optim.Adafactor(net.parameters(), 0.05, weight_decay=0.1), most=2
    )
    assert "`item` needs the value of a tensor" in report.cuts[0]


def test_an_optimizer_that_reads_a_norm_of_each_weight_is_soon_left_to_pytorch():
    class Normalising(optim.Optimizer):
        @torch.no_grad()
        def step(self):
            for weight in self.param_groups[0]["params"]:
                change = weight.grad.sign()
                is_deferred.append(type(change) is not torch.Tensor)
                weight -= change * (0.01 / change.norm().item())

    is_deferred = []
    like_eager(
        net=lambda: nn.Sequential(*(nn.Linear(3, 3) for _ in range(3))),
        optimizer=lambda net: Normalising([*net.parameters()], {}),
        most=3,
    )
    assert is_deferred[-6:] == [True] * 3 + [False] * 3


@pytest.mark.parametrize("nesterov", [True, pytest.param(False, marks=pytest.mark.long)])
def test_muon_is_compiled_with_the_step(nesterov):
    def story(job):
        schedule = optim.lr_scheduler.StepLR(job.optimizer, 1, 0.9)
        return [(job.train(1), schedule.step()) for _ in range(6)]

    def make(net):
        return optim.Muon([net[0].weight], 0.01, nesterov=nesterov, ns_steps=2)

    # It orthogonalises in bfloat16.
    report = like_eager(story=story, optimizer=make, most=2, close={"rtol": 0, "atol": 1e-3})
    assert (report.cuts, report.fallbacks) == ([], [])
