"""Two gloo ranks on loopback, each with half of every batch, against one eager process."""

import contextlib
import copy
import datetime
import functools
import multiprocessing
import os
import re
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from idle_work import skip_idle_work
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.algorithms.join import Join
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torchweft as weft

LOOPBACK = "lo" if sys.platform == "linux" else "lo0"
TINY_BUCKETS = {"bucket_cap_mb": 100 / 2**20}


def join(rank, store):
    os.environ["GLOO_SOCKET_IFNAME"] = LOOPBACK
    torch.set_num_threads(1)
    skip_idle_work()
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", f"file://{store}", timeout, world_size=2, rank=rank)


class Ranks:
    def __init__(self, store):
        context = multiprocessing.get_context("spawn")
        self.pools = [ProcessPoolExecutor(1, context, join, (rank, store)) for rank in range(2)]

    def submit(self, function, *args, **kwargs):
        return [pool.submit(function, *args, **kwargs) for pool in self.pools]

    def __call__(self, function, *args, **kwargs):
        return [future.result() for future in self.submit(function, *args, **kwargs)]


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    ranks = Ranks(tmp_path_factory.mktemp("ranks") / "store")
    yield ranks
    for pool in ranks.pools:
        pool.shutdown()


class Net(nn.Module):
    def __init__(self, spare=False, shares=False, norm=nn.LayerNorm):
        super().__init__()
        torch.compiler.reset()
        torch.manual_seed(0)
        self.first, self.norm, self.last = nn.Linear(4, 8), norm(8), nn.Linear(8, 8)
        self.spare, self.shares = nn.Linear(8, 8) if spare else None, shares

    def forward(self, x, uses_spare=False):
        x = self.norm(self.first(x)).tanh()
        for _ in range(2 * self.shares):
            x = checkpoint(self.last, x, use_reentrant=True)
        return self.spare(self.last(x)) if uses_spare else self.last(x)


def batches(count=5):
    generator = torch.Generator().manual_seed(1)
    return [torch.randn(8, 4, generator=generator) for _ in range(count)]


def share(batch):
    return batch.chunk(2)[dist.get_rank()].clone()


def stepper(model, is_sharded=False):
    kind = torch.optim.SGD
    if is_sharded:
        kind = functools.partial(ZeroRedundancyOptimizer, optimizer_class=kind)
    optimizer = kind(model.parameters(), lr=0.1, momentum=0.9, weight_decay=0.1)

    def step(x, *args):
        loss = model(x, *args).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step, model, optimizer


def alone(net):
    step, *_ = stepper(net)
    for batch in batches():
        step(batch)
    return net.state_dict()


@contextlib.contextmanager
def through(door, step, *state):
    """Gives the step to call. If it has a door, Weft must have compiled some of it by the end."""
    with weft.training() if door == "training" else contextlib.nullcontext() as run:
        if door == "step":
            run = step = weft.compile_step(step, *state)
        yield step
    assert not door or weft.explain(run).kernels, weft.explain(run)


every_door = pytest.mark.parametrize("door", ["step", "training"])


class Wide(nn.Module):
    """Dynamo cuts its graph where DDP's buckets end, and those hold at least a megabyte."""

    def __init__(self):
        super().__init__()
        self.body, self.widen, self.last = Net(), nn.Linear(8, 520), nn.Linear(520, 520)

    def forward(self, x):
        return self.last(self.widen(self.body(x)).tanh())


def backend_under(wrapper):
    net, before = Wide(), weft.explain()
    if wrapper == "fsdp":
        mesh = init_device_mesh("cpu", (2,))
        for module in (net.body, net):
            module.compile(backend="weft")
            fully_shard(module, mesh=mesh)
        model = net
    elif wrapper == "ddp outside":
        model = DDP(weft.compile(net), bucket_cap_mb=1)
    elif wrapper == "ddp inside":
        model = weft.compile(DDP(net, bucket_cap_mb=1), dynamic=True)
    else:
        model = torch.compile(DDP(net, bucket_cap_mb=1), backend="weft")
    state = alone_on_shares(model, net)
    after = weft.explain()
    assert after.compilations - before.compilations >= 2
    assert after.fallbacks == before.fallbacks
    return {name: x.full_tensor() if wrapper == "fsdp" else x for name, x in state.items()}


def alone_on_shares(model, net):
    step, *_ = stepper(model)
    for batch in batches():
        step(share(batch))
    return net.state_dict()


@pytest.mark.parametrize("wrapper", ["ddp outside", "ddp inside", "torch.compile of ddp", "fsdp"])
def test_the_backend_matches_one_process(ranks, wrapper):
    assert_close(ranks(backend_under, wrapper), [alone(Wide())] * 2)


def step_under_ddp(door, net_options, ddp_options):
    net = Net(**net_options)
    with through(door, *stepper(DDP(net, **ddp_options))) as step:
        for batch in batches():
            step(share(batch))
    return net.state_dict()


@every_door
@pytest.mark.parametrize(
    ("net_options", "ddp_options"),
    [
        ({}, {"gradient_as_bucket_view": True}),
        ({"spare": True}, {"find_unused_parameters": True, **TINY_BUCKETS}),
        ({"shares": True}, {"static_graph": True, **TINY_BUCKETS}),
    ],
    ids=["one bucket", "unused parameters", "static graph"],
)
def test_a_step_matches_one_process(ranks, door, net_options, ddp_options):
    for state in ranks(step_under_ddp, door, net_options, ddp_options):
        assert_close(state, alone(Net(**net_options)))


def order_of_all_reduces():
    """For each all-reduce of the last step, whether the first layer had its gradient by then."""
    net, order = Net(), []
    model = DDP(net, **TINY_BUCKETS)

    def note(state, bucket):
        order.append(net.first.weight.grad is not None)
        return default_hooks.allreduce_hook(state, bucket)

    model.register_comm_hook(None, note)
    step = weft.compile_step(*stepper(model))
    for batch in batches():
        order.clear()
        step(share(batch))
    report = weft.explain(step)
    return net.state_dict(), order, report.cuts, report.compilations, report.fallbacks


def test_all_reduces_start_during_the_backward(ranks):
    for state, order, cuts, compilations, fallbacks in ranks(order_of_all_reduces):
        assert_close(state, alone(Net()))
        assert (order[0], order[-1]) == (False, True)
        assert any("a bucket of DistributedDataParallel is full" in cut for cut in cuts)
        assert compilations == 3 and not fallbacks  # Two parts of the model, and the update.


class Twins(nn.Module):
    """Two parameters with one and the same gradient."""

    def __init__(self):
        super().__init__()
        self.a, self.b = (nn.Parameter(torch.full((1 << 14, 1, 4), n)) for n in (0.5, 0.25))

    def forward(self, x):
        return ((self.a + self.b) * x).sin() * 100


def train_twins():
    net = Twins()
    step = weft.compile_step(*stepper(DDP(net, **TINY_BUCKETS)))
    for batch in batches():
        step(share(batch))
    return net.state_dict()


def test_equal_buckets_are_each_reduced_once(ranks):
    assert_close(ranks(train_twins), [alone(Twins())] * 2)


def checked_by_one_rank(net_options, ddp_options):
    """A message that the other rank does not expect would spoil the training, or hang it."""
    net, eager = (Net(norm=nn.BatchNorm1d, **net_options) for _ in range(2))
    step = weft.compile_step(*stepper(DDP(net, **ddp_options)))
    group = dist.group.WORLD
    for n, batch in enumerate(batches()):
        if (n, dist.get_rank()) in ((0, 0), (1, 0), (3, 1)):
            sent = group._get_sequence_number_for_group()
            verdict = weft.check(step, share(batch), "spare" in net_options)
            assert verdict and "as close to float64" in str(verdict), verdict
            assert group._get_sequence_number_for_group() == sent
        step(share(batch))
    assert weft.explain(step).kernels
    assert_close(net.state_dict(), alone_on_shares(DDP(eager, **ddp_options), eager))


@pytest.mark.long
@pytest.mark.parametrize(
    ("net_options", "ddp_options"),
    [
        ({}, TINY_BUCKETS),
        ({}, {"static_graph": True}),
        ({"spare": True}, {"find_unused_parameters": True}),
    ],
    ids=["tiny buckets", "static graph", "unused parameters"],
)
def test_one_rank_can_check_a_step_alone(ranks, net_options, ddp_options):
    ranks(checked_by_one_rank, net_options, ddp_options)


def out_of_step():
    """Rank 1 starts afresh and then recompiles. Both also use the module outside the step."""
    net = Net()
    eager, model, optimizer = stepper(DDP(net, **TINY_BUCKETS))
    step = weft.compile_step(eager, model, optimizer)
    for n, batch in enumerate(batches(9)):
        x = share(batch)
        if dist.get_rank() == 1 and n == 2:
            step = weft.compile_step(eager, model, optimizer)
        if dist.get_rank() == 1 and n == 6:
            x = x.repeat(2, 1)
        if n in (0, 6):
            model(x)  # DDP now waits for a backward that never comes.
        (eager if n in (4, 5, 8) else step)(x)
    assert weft.explain(step).kernels
    return net.state_dict()


@pytest.mark.long
def test_ranks_need_not_compile_at_the_same_time(ranks):
    step, net, _ = stepper(Net())
    for batch in batches(9):
        step(batch)
    assert_close(ranks(out_of_step), [net.state_dict()] * 2)


def as_in_eager(ranks, scenario, door, *args, **tolerances):
    assert_close(ranks(scenario, door, *args), ranks(scenario, None, *args), **tolerances)


def accumulating_with_buffers(door):
    """Batch norm differs between ranks, so this one is compared with eager DDP."""
    net = Net(norm=nn.BatchNorm1d)
    model = DDP(net)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def step(x, updates):
        with contextlib.nullcontext() if updates else model.no_sync():
            loss = (model(x) * model(x.flip(1))).mean()
            loss.backward()
        if updates:
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            optimizer.zero_grad()
        return loss.detach()

    story = []
    with through(door, step, model, optimizer) as run:
        for n, batch in enumerate(batches(9)):
            story.append((run(share(batch), n % 2 == 1), copy.deepcopy(net.state_dict())))
    return story, [parameter.grad for parameter in net.parameters()]


@pytest.mark.long
@every_door
def test_no_sync_and_buffers_behave_as_in_eager_ddp(ranks, door):
    as_in_eager(ranks, accumulating_with_buffers, door)


def gradients_through(door, hook):
    """Whole multiples of a number that no half-precision type holds."""
    model = DDP(nn.Linear(4, 1, bias=False))
    model.register_comm_hook(None, hook)

    def step(x):
        model.zero_grad()
        model(x).sum().backward()

    with through(door, step, model) as run:
        for _ in range(3):
            run(torch.arange(4.0) * 1.2345 * (1 + dist.get_rank()))
    return model.module.weight.grad


@pytest.mark.parametrize("name", ["allreduce_hook", "fp16_compress_hook"])
def test_the_stock_communication_hooks_are_honoured(ranks, name):
    as_in_eager(ranks, gradients_through, "step", getattr(default_hooks, name), rtol=0, atol=0)


def with_own_collectives(door):
    """Only rank 0 compiles, so a trace that communicated would put the two out of step."""
    eager, model, optimizer = stepper(Net())

    def step(x):
        loss = eager(x)
        losses, worst, first = loss.new_empty(2), loss.clone(), loss.clone()
        dist.all_gather(list(losses), loss)
        work = dist.all_reduce(worst, dist.ReduceOp.MAX, async_op=True)
        dist.broadcast(first, 0)
        dist.barrier()
        work.wait()
        dist.all_reduce(loss)
        return loss / dist.get_world_size(), losses, worst, first

    with through(None if dist.get_rank() else door, step, model, optimizer) as run:
        return [run(share(batch)) for batch in batches()]


@every_door
def test_a_step_may_call_collectives_itself(ranks, door):
    as_in_eager(ranks, with_own_collectives, door)


def reduced_in_a_graph():
    def total(x):
        x = x * 2
        dist.all_reduce(x)
        return x + 1

    total = weft.compile(total, fullgraph=True)
    result = total(share(batches()[0]))
    return result, weft.explain(total).fallbacks


def test_the_backend_keeps_a_collective_in_its_graph(ranks):
    for result, fallbacks in ranks(reduced_in_a_graph):
        assert_close(result, sum(batches()[0].chunk(2)) * 2 + 1)
        assert "_c10d_functional.all_reduce.default" in fallbacks


def my_hook(state, bucket):
    bucket.buffer().clamp_(-0.05, 0.05)
    return default_hooks.allreduce_hook(state, bucket)


def unusual(door, case):
    net = Net(spare=case == "disputed")
    model = DDP(net, find_unused_parameters=case == "disputed", **TINY_BUCKETS)
    step, _, optimizer = stepper(model, case == "zero")
    if case == "power sgd":
        state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2)
        model = DDP(net := Net())  # With several buckets, gloo's messages may cross.
        model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
        step, _, optimizer = stepper(model)
    given, rank, losses = net if case == "not given" else model, dist.get_rank(), []
    with through(door, step, given, optimizer) as run, Join([model], enable=case == "join"):
        for n, batch in enumerate(batches(6 - 2 * (case == "join" and rank))):
            if case == "late hook" and n == 4:
                model.register_comm_hook(None, my_hook)
            losses.append(run(share(batch), case == "disputed" and rank == 1 and n > 2))
    return losses, net.state_dict()


@every_door
@pytest.mark.parametrize(
    "case", ["late hook", "power sgd", "disputed", "not given", "join", "zero"]
)
def test_the_rest_of_ddp_behaves_as_in_eager(ranks, door, case):
    as_in_eager(ranks, unusual, door, case)


def misused(door, case):
    """Gives DDP's complaint, and the weights at that moment."""
    net = Net(spare=case == "unused", shares=case == "twice")
    step, model, optimizer = stepper(DDP(net, **TINY_BUCKETS))
    step = weft.compile_step(step, model, optimizer) if door else step
    with pytest.raises(RuntimeError) as error:
        for batch in batches():
            step(share(batch))
    return str(error.value).partition(".")[0], net.state_dict()


@pytest.mark.parametrize("case", ["unused", "twice"])
def test_what_ddp_refuses_raises_as_in_eager(ranks, case):
    for found, expected in zip(*(ranks(misused, x, case) for x in ("step", None)), strict=True):
        assert found[0] == expected[0] and found[0].startswith("Expected to")
        assert_close(found[1], expected[1])


def sharded(door):
    net, mesh = Net(), init_device_mesh("cpu", (2,))
    for module in (net.first, net):
        fully_shard(module, mesh=mesh)
    with through(door, *stepper(net)) as step:
        for batch in batches():
            step(share(batch))
    return {name: x.full_tensor() for name, x in net.state_dict().items()}


@every_door
def test_a_step_under_fsdp_matches_one_process(ranks, door):
    assert_close(ranks(sharded, door), [alone(Net())] * 2)


def evaluating():
    model = DDP(Net())
    step = weft.compile_step(model.__call__, model)
    with torch.inference_mode():
        return [step(batch) for batch in batches(2)]


def test_a_step_may_only_evaluate(ranks):
    assert_close(ranks(evaluating), [[*map(Net(), batches(2))]] * 2)


@pytest.mark.long
def test_the_example_trains_under_torchrun():
    example = Path(__file__).parents[2] / "examples" / "distributed.py"
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    output = subprocess.check_output(
        [*launcher, *meeting, example, "--steps=60"],
        env=os.environ | {"GLOO_SOCKET_IFNAME": LOOPBACK},
        text=True,
    )
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", output)]
    assert losses[-1] < losses[0] / 2
    assert "Every rank has the same weights: True" in output


def until_one_dies():
    net = Net()
    step = weft.compile_step(*stepper(DDP(net, **TINY_BUCKETS)))
    x = share(batches()[0])
    for _ in range(3):
        step(x)
    dist.barrier()
    if dist.get_rank() == 1:
        os._exit(1)
    before, started = copy.deepcopy(net.state_dict()), time.monotonic()
    with pytest.raises(RuntimeError, match="by peer"):
        step(x)
    assert_close(net.state_dict(), before, rtol=0, atol=0)
    return time.monotonic() - started


def test_when_a_rank_dies_the_other_raises_and_keeps_its_weights(ranks):
    """It comes last, since it ends the group."""
    survivor, victim = ranks.submit(until_one_dies)
    assert survivor.result() < 120 and victim.exception()
