"""What a step's Python may do and still be saved. The loaded step goes on as the live one does."""

import functools
import math
import types
from math import cos

import pytest
import torch
from torch import nn, optim
from torch.nn import functional as F
from torch.optim import lr_scheduler
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torchweft as weft

pytestmark = pytest.mark.filterwarnings("ignore:The step branches", "ignore:Full backward hook")
EXACTLY = {"rtol": 0, "atol": 0}
AS_FLOAT32 = {"rtol": 1.3e-6, "atol": 1e-5}  # The default, which Python's floats would not get.
calls = 0


def update(job, loss):
    job.optimizer.zero_grad()
    loss.backward()
    job.optimizer.step()
    return loss.detach()


def plain(job, x):
    return update(job, (job.net(x) ** 2).sum())


def trained(body=plain, net=None, optimizer=optim.SGD, prepare=lambda job: None):
    job = types.SimpleNamespace(net=net or nn.PReLU())
    job.optimizer = optimizer(job.net.parameters(), 0.01)
    job.more = prepare(job)
    job.step = weft.compile_step(types.MethodType(body, job), job.net, job.optimizer)
    for _ in range(2):
        job.step(torch.randn(5, 3))
    return job


def goes_on_alike(job, folder, **tolerance):
    batches = [torch.randn(5, 3) for _ in range(6)]
    job.step.save(folder)
    loaded = weft.load_step(folder)
    assert_close([*map(loaded, batches)], [*map(job.step, batches)], **tolerance)
    assert_close(loaded.state_dict(), job.net.state_dict(), **tolerance)
    return loaded


def warms_up(count):
    return min(1.0, float(count + 1) / 5) * 0.5 * (1 + cos(math.pi * count / 40))


SCHEDULES = {
    "lambda": lambda x: lr_scheduler.LambdaLR(x, lambda n: warms_up(n)),
    "partial": lambda x: lr_scheduler.LambdaLR(x, functools.partial(warms_up)),
    "one_cycle": lambda x: lr_scheduler.OneCycleLR(x, 0.05, 100),
    "restarts": lambda x: lr_scheduler.CosineAnnealingWarmRestarts(x, 30),
}


def long_but_for(quick, names):
    return [pytest.param(x, marks=() if x in quick else pytest.mark.long) for x in names]


@pytest.mark.parametrize("name", long_but_for(["lambda"], SCHEDULES))
def test_a_schedule_that_converts_its_count(name, tmp_path):
    def body(job, x):
        loss = plain(job, x)
        job.more.step()
        return loss

    job = trained(body, prepare=lambda job: SCHEDULES[name](job.optimizer))
    attributes = [*vars(job.more)]
    loaded = goes_on_alike(job, tmp_path, **EXACTLY)
    assert loaded.param_groups[0]["lr"] == job.optimizer.param_groups[0]["lr"]
    assert [*vars(job.more)] == attributes and cos is math.cos


def test_a_function_that_assigns_a_global_and_converts_it(tmp_path):
    def seen():
        return calls

    def body(job, x):
        global calls
        calls += 1
        job.optimizer.param_groups[0]["lr"] = 0.01 * warms_up(seen())
        return plain(job, x * int(calls / 2) * torch.tensor(calls)), isinstance(calls / 2, float)

    loaded = goes_on_alike(trained(body), tmp_path, **EXACTLY)
    assert loaded.named_state()["calls"] == calls


def test_a_number_that_has_changed_outside_the_step_can_be_set(tmp_path):
    job = trained(lambda job, x: plain(job, x * job.more), prepare=lambda job: 0.5)
    job.more = 0.7
    job.step(x := torch.randn(5, 3))
    loaded = goes_on_alike(job, tmp_path, **EXACTLY)
    job.more = 0.9
    loaded.named_state()["self.more"].fill_(0.9)
    assert loaded(x) == job.step(x)


def test_a_number_that_the_next_call_leaves_alone_may_change_later(tmp_path):
    def body(job, x):
        job.more.calls += 1
        job.more.level = job.more.calls // 5
        signs = (job.more.calls > 4) * x + x * (job.more.calls > 6) * +max([job.more.calls, 6])
        return plain(job, x * job.more.level + signs / 9 * (type(job.more.calls) is int))

    job = trained(body, prepare=lambda job: types.SimpleNamespace(calls=0, level=0))
    loaded = goes_on_alike(job, tmp_path, **AS_FLOAT32)
    assert loaded.named_state()["self.more.level"] == job.more.level == 1


class Counting(optim.Optimizer):
    """As libraries write them: with a count in Python, under a decorator."""

    def __init__(self, weights, lr):
        super().__init__(weights, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for weight in (group := self.param_groups[0])["params"]:
            count = self.state[weight]["count"] = self.state[weight].get("count", 0) + 1
            weight.add_(weight.grad.tanh(), alpha=-group["lr"] / math.sqrt(1 - 0.9**count))


class Twice(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 3)
    backward = staticmethod(lambda ctx, gradient: gradient * 2)


def hooked(job, x):
    y = job.net(x)
    y.register_hook(lambda gradient: gradient.clamp(-1, 1))
    return update(job, (y**2).sum())


def with_hooks(job):
    job.net.weight.register_hook(torch.tanh)
    job.net.register_forward_hook(lambda module, args, result: result + 1)
    job.net.register_full_backward_pre_hook(lambda module, given: (given[0] * 0.5,))


def assigns_data(job, x):
    loss = plain(job, x)
    job.net.weight.data = job.net.weight.data * 0.9
    job.net.weight.data *= 0.8
    return loss


def reads(job, x):
    loss = plain(job, x * x.max().item() / max(x.std().item(), 1.0))
    print(f"{loss.item():.2f}", loss)
    return max(float(loss), -1.0) / 2, int(loss), job.net.weight.tolist()


def scales(job, x):
    job.optimizer.zero_grad()
    job.more.scale(loss := (job.net(x) ** 2).sum()).backward()
    job.more.step(job.optimizer)
    job.more.update()
    return loss.detach(), job.more.scale(torch.ones(()))


def recomputes(job, x):
    y = checkpoint(lambda x: F.dropout(job.net(x)) ** 2, x, use_reentrant=False)
    return update(job, y.sum())


def with_a_closure(job, x):
    def closure():
        job.optimizer.zero_grad()
        (loss := job.net(x).sum()).backward()
        return loss.item()

    return job.optimizer.step(closure)


def overflowing(job):
    return torch.amp.GradScaler("cpu", 2.0**123, growth_factor=4.0, growth_interval=1)


CASES = {
    "function": lambda: trained(lambda job, x: update(job, Twice.apply(job.net(x)).sum())),
    "tensor_hook": lambda: trained(hooked),
    "other_hooks": lambda: trained(prepare=with_hooks),
    "data": lambda: trained(assigns_data),
    "reads": lambda: trained(reads),
    "literal": lambda: trained(lambda job, x: plain(job, x + torch.Tensor([1, 2, 3]))),
    "adafactor": lambda: trained(net=nn.Linear(3, 2), optimizer=optim.Adafactor),
    "own_optimizer": lambda: trained(optimizer=Counting),
    "average": lambda: trained(net=nn.BatchNorm1d(3, momentum=None)),
    "scaler": lambda: trained(scales, prepare=overflowing),
    "checkpoint": lambda: trained(recomputes),
    "closure": lambda: trained(with_a_closure),
}


@pytest.mark.parametrize(
    "name", long_but_for(["function", "data", "reads", "own_optimizer"], CASES)
)
def test_python_that_the_live_step_may_be_cut_for(name, tmp_path):
    goes_on_alike(CASES[name](), tmp_path, **AS_FLOAT32)
