"""Whole training steps in Triton: the race's kinds of model, shrunken, and `GradScaler`."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import torchweft as weft


def mlp():
    net = nn.Sequential(nn.Linear(8, 24), nn.LayerNorm(24), nn.SiLU(), nn.Linear(24, 5))
    batch = torch.randn(12, 8), torch.randint(5, (12,))
    return net, lambda net, x, y: F.cross_entropy(net(x), y), batch


def gnn():
    def loss(layers, x, source, target, weight, y):
        for layer in layers:
            x = torch.zeros_like(x).index_add(0, target, layer(x)[source] * weight[:, None]).relu()
        return F.cross_entropy(x, y)

    edges = *torch.randint(30, (2, 100)), torch.rand(100)
    batch = torch.randn(30, 6), *edges, torch.randint(6, (30,))
    return nn.ModuleList(nn.Linear(6, 6) for _ in range(2)), loss, batch


def gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"vocab_size": 40, "n_positions": 8, "n_embd": 16, "n_layer": 1, "n_head": 2}
    net = GPT2LMHeadModel(GPT2Config(**sizes, use_cache=False)).eval()
    return net, lambda net, ids: net(input_ids=ids, labels=ids).loss, (torch.randint(40, (2, 8)),)


def resnet():
    def loss(net, x, y):
        x = net[0](x).relu()
        return F.cross_entropy(net[2]((net[1](x) + x).relu().mean((2, 3))), y)

    blocks = (
        nn.Sequential(nn.Conv2d(n, 4, 3, 1, 1, bias=False), nn.BatchNorm2d(4)) for n in (3, 4)
    )
    batch = torch.randn(3, 3, 6, 6), torch.randint(5, (3,))
    return nn.ModuleList([*blocks, nn.Linear(4, 5)]), loss, batch


@pytest.mark.parametrize("build", [mlp, gnn, pytest.param(gpt2, marks=pytest.mark.long), resnet])
def test_a_step_agrees_with_eager(device, build):
    def trainer(net):
        optimizer = torch.optim.SGD(net.parameters(), 0.1, momentum=0.9)

        def step(*batch):
            value = loss(net, *batch)
            value.backward()
            nn.utils.clip_grad_norm_(net.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            return value.detach()

        return step, net, optimizer

    ours, loss, batch = build()
    theirs = copy.deepcopy(ours)
    compiled, eager = weft.compile_step(*trainer(ours)), trainer(theirs)[0]
    calls = range(5 if device == "cpu" else 8)
    losses = [[step(*batch) for _ in calls] for step in (compiled, eager)]
    assert_close(
        (losses[0], ours.state_dict()), (losses[1], theirs.state_dict()), rtol=1e-4, atol=1e-5
    )
    report = weft.explain(compiled)
    assert report.fallbacks == [] and report.library_calls


def train_with_scaler(device, is_compiled, updates_inside=True, **settings):
    torch.manual_seed(0)
    net = nn.Linear(3, 2).to(device)
    optimizer = torch.optim.Adam(net.parameters(), 0.1, **settings)
    scaler = torch.amp.GradScaler(device, init_scale=64, growth_interval=2)

    def step(x):
        loss = net(x).square().mean()
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(net.parameters(), 0.5)
        scaler.step(optimizer)
        if updates_inside:
            scaler.update()
        optimizer.zero_grad()

    run, scales = weft.compile_step(step, net, optimizer) if is_compiled else step, []
    for size in (math.inf, 1, 1, 1, math.nan, 1e38, 1, 1):
        run(torch.randn(4, 3, device=device) * size)
        if not updates_inside:
            scaler.update()
        scales.append(scaler.get_scale())
    if is_compiled:  # The scaler reads whether to update, unless it leaves that to a fused step.
        assert weft.explain(run).compilations == (1 if settings.get("fused") else 2)
    return scales, net.state_dict(), optimizer.state_dict()["state"]


@pytest.mark.parametrize("fused", [False, True])
def test_grad_scaler_skips_an_overflowed_update_and_follows_its_schedule(device, fused):
    assert_close(*(train_with_scaler(device, compiled, fused=fused) for compiled in (True, False)))


def test_saving_a_step_of_gpu_kernels_is_refused(device, tmp_path):
    net = nn.Linear(3, 2)
    optimizer = torch.optim.SGD(net.parameters(), 0.1)

    def step(x):
        net(x).tanh().sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    compiled = weft.compile_step(step, net, optimizer)
    compiled(torch.randn(4, 3))
    with pytest.raises(weft.SavedStepError, match="state_dict"):
        compiled.save(tmp_path / "step")


def test_grad_scaler_on_the_cpu_target():
    assert_close(train_with_scaler("cpu", True), train_with_scaler("cpu", False))


def test_a_scaler_may_be_updated_outside_the_step():
    assert_close(*(train_with_scaler("cpu", x, updates_inside=False) for x in (True, False)))
