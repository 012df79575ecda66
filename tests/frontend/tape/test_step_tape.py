"""What could tell a deferred call from one that has run. Each case does as in eager."""

import functools
import gc
import itertools
import threading
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from step_jobs import Job, like_eager, plain_step, update
from torch import nn, optim
from torch.nn.utils import prune
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torchweft as weft
from torchweft.frontend.tape import paths

CALLS, LATE = 7, 4
CASES = {}


def case(step):
    """`step(job, x, is_late)`, where `is_late` holds on one call, after the path is compiled."""
    CASES[step.__name__] = step
    return step


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


@case
def function_appears_late(job, x, is_late):
    y = job.net(x)
    return update(job, ((Reverse.apply(y) if is_late else y) + y).square().mean())


@case
def function_counts_its_backwards(job, x, is_late):
    y = Reverse.apply(job.net(x))
    y.register_hook(lambda gradient: job.log.append(gradient.sum()))
    return update(job, y.square().mean())


@case
def hook_on_an_unused_result(job, x, is_late):
    y = job.net(x)
    loss, unused = y.square().mean(), y.sin()
    unused.register_hook(lambda gradient: job.log.append(gradient * 2))
    return update(job, loss)


@case
def hook_after_the_backward(job, x, is_late):
    job.net(x).square().mean().backward()
    if is_late:
        job.net[0].weight.register_hook(lambda gradient: gradient * 0)
    job.optimizer.step()


@case
def hook_on_a_node(job, x, is_late):
    y = job.net(x)
    loss = y.square().mean()
    y.grad_fn.register_prehook(lambda gradients: (gradients[0] * 2,))
    update(job, loss)
    return plain_step(job, x)


@case
def gradient_of_an_intermediate_after_a_cut(job, x, is_late):
    y = job.net(x)
    loss = y.square().mean()
    loss.item()
    y.retain_grad()
    return update(job, loss), y.grad


@case
def two_losses_across_a_cut(job, x, is_late):
    first, second = job.net(x).sum(), (job.gain * x).sin().sum()
    first.item()
    update(job, first)
    second.backward()
    return job.gain.grad.clone()


@case
def graph_carried_past_an_update(job, x, is_late):
    loss = (job.net(x * job.gain) * job.kept).mean()
    job.kept = job.net[0].bias + 1
    loss.item()
    return update(job, loss)


@case
def second_backward_raises(job, x, is_late):
    loss = job.net(x).square().mean()
    update(job, loss)
    loss.item()
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward()
    return loss.requires_grad, loss.is_leaf


@case
def numpy_overwrites_the_batch(job, x, is_late):
    array = x.numpy().copy()
    loss = job.net(torch.from_numpy(array)).sum().detach()
    array[:] = 0
    return loss


@case
def numpy_watches_a_weight(job, x, is_late):
    job.kept = job.kept if isinstance(job.kept, np.ndarray) else job.net[0].weight.detach().numpy()
    plain_step(job, x)
    return job.kept.copy()


@case
def batch_is_overwritten(job, x, is_late):
    mask = (x > 0).long()
    y = (job.net(x)[:, :3] * mask).sum()
    mask[0].zero_()
    return y.detach(), mask


@case
def view_of_a_buffer_gets_a_history(job, x, is_late):
    whole = torch.zeros(5, 4)
    y = job.net(x)
    whole[0].add_(y[0])
    return whole.requires_grad, update(job, (whole * y).sum())


@case
def thread_reads_a_result(job, x, is_late):
    y = job.net(x)
    thread = threading.Thread(target=lambda: job.log.append(y.detach().sum()))
    thread.start(), thread.join()
    return update(job, y.square().mean())


@case
def thread_reads_the_updated_weights(job, x, is_late):
    plain_step(job, x)
    thread = threading.Thread(target=lambda: job.log.append(job.net[0].weight.detach().clone()))
    thread.start(), thread.join()


@case
def checkpoint_runs_its_python_again(job, x, is_late):
    def block(x):
        job.log.append(len(job.log))
        return job.net(x).sin()

    checkpoint(block, x, use_reentrant=False)
    y = checkpoint(block, x, use_reentrant=False)
    return update(job, (y.cos() if is_late else y).sum())


@case
def generator_is_wound_back(job, x, is_late):
    y, state = job.net(x), torch.get_rng_state()
    first = F.dropout(y, 0.5)
    torch.set_rng_state(state)
    return update(job, (first + F.dropout(y, 0.5)).square().mean())


@case
def transform_runs_on_a_result(job, x, is_late):
    return update(job, torch.vmap(torch.dot)(y := job.net(x), y).mean())


@case
def model_is_traced_late(job, x, is_late):
    loss = plain_step(job, x)
    return loss, torch.jit.trace(job.net, x)(x).detach() if is_late else None


@case
def container_has_tensors_of_its_own(job, x, is_late):
    if not hasattr(job.net, "shift"):
        job.net.register_buffer("shift", torch.randn(4, 3))
        job.net.scale = nn.Parameter(torch.ones(4))
    return update(job, (job.net(x) @ job.net.shift).square().mean())


@pytest.mark.parametrize("name", CASES)
def test_it_does_as_eager_does(name):
    def story(job):
        return [job.run(torch.randn(5, 3), n == LATE) for n in range(CALLS)], job.log

    like_eager(
        CASES[name],
        story,
        most=4,
        log=lambda job: [],
        kept=lambda job: torch.ones(4),
        gain=lambda job: nn.Parameter(torch.ones(3)),
        close={"rtol": 1e-5, "atol": 1e-5},
    )


def reorder_tensors(net, monkeypatch):
    prune.l1_unstructured(net[1], "weight", 0.25)
    prune.remove(net[1], "weight")


def reorder_children(net, monkeypatch):
    net._modules["1"] = net._modules.pop("1")


def replace_a_function(net, monkeypatch, linear=F.linear):
    monkeypatch.setattr(F, "linear", functools.wraps(linear)(lambda *args: linear(*args) + 1))


@pytest.mark.parametrize("change", [reorder_tensors, reorder_children, replace_a_function])
def test_a_stock_module_is_changed_between_steps(change):
    def story(job):
        before = job.train()
        with pytest.MonkeyPatch.context() as monkeypatch:
            change(job.net, monkeypatch)
            return before, job.train()

    like_eager(
        story=story,
        most=2,
        net=lambda: nn.Sequential(nn.Linear(3, 4), nn.LayerNorm(4), nn.Tanh()),
        close={"rtol": 1e-5, "atol": 1e-5},
    )


def test_garbage_from_a_compilation_does_not_cause_another():
    gc.disable()
    try:
        like_eager(story=lambda job: job.train(6))
    finally:
        gc.enable()


def test_results_that_outlive_the_step_depend_on_each_other():
    def step(job, x):
        return (y := job.net(x)), y.square().sum()

    def story(job):
        return [torch.autograd.grad(loss, y) for y, loss in job.train(6)]

    like_eager(step, story, most=2)


def test_a_bad_label_raises_though_nothing_uses_its_loss_and_a_later_read_names_it():
    def step(job, x, y):
        logits = job.net(x)
        F.cross_entropy(logits, y)
        job.last = update(job, logits.square().mean())

    job = Job(step, options={})
    for _ in range(3):
        job.run(torch.randn(5, 3), torch.zeros(5).long())
    before = [p.detach().clone() for p in job.net.parameters()]
    with pytest.raises(IndexError):
        job.run(torch.randn(5, 3), torch.full((5,), 4))
    assert_close(list(job.net.parameters()), before, rtol=0, atol=0)
    with pytest.raises(weft.WeftError, match=r"never computed.*IndexError"):
        job.last.item()


def test_a_c_function_gets_an_error_and_no_memory():
    job = Job(lambda job, x: torch.utils.dlpack.to_dlpack(job.net(x).detach()), options={})
    job.train(1)
    with pytest.raises(RuntimeError) as caught:
        job.train(1)
    assert "from_dlpack" in caught.value.__notes__[0]


def test_a_path_that_never_repeats_is_given_up_with_one_warning():
    def step(job, x):
        y = job.net(x)
        for bit in f"{next(job.count):08b}":
            y = y.sin() if bit == "1" else y.cos()
        return update(job, y.mean())

    eager, job = (Job(step, options=o, count=lambda job: itertools.count()) for o in (None, {}))
    batches = torch.randn(40, 5, 3)
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert_close([*map(job.run, batches)], [*map(eager.run, batches)])
    assert [w.filename for w in caught if "later step runs in PyTorch" in str(w.message)] == [
        __file__
    ]
    assert not job.run._session.paths.root.children


def test_compilations_are_bounded(monkeypatch):
    monkeypatch.setattr(paths, "MOST_WHOLE_PROGRAMS", 2)

    def story(job):
        kinds = nn.Tanh, nn.ReLU, nn.Sigmoid, nn.SiLU
        return [(job.net.__setitem__(1, kind()), job.train(3)) for kind in kinds]

    assert "there are 2 programs" in like_eager(story=story, most=2).cuts[0]


def test_fused_adam_updates_half_precision_weights_in_float32():
    def make(net):
        return optim.Adam(net.half().parameters(), 0.01, fused=True)

    close = {"rtol": 4e-3, "atol": 1e-4}
    like_eager(lambda job, x: plain_step(job, x.half()), optimizer=make, close=close)
