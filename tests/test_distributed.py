"""Two gloo ranks on loopback, each with half of every batch, against one eager process."""

import contextlib
import copy
import datetime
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
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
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


def stepper(model):
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=0.1)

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


def compiled_whole(step, most=1):
    report = weft.explain(step)
    assert 1 <= report.compilations <= most, report.causes
    assert not [name for name in report.fallbacks if "whole step" in name]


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


def step_under_ddp(net_options, ddp_options):
    net = Net(**net_options)
    step = weft.compile_step(*stepper(DDP(net, **ddp_options)))
    for batch in batches():
        step(share(batch))
    compiled_whole(step)
    graph = str(weft.last_traces(step)[0])
    return net.state_dict(), graph


@pytest.mark.parametrize(
    ("net_options", "ddp_options"),
    [
        ({}, {"gradient_as_bucket_view": True}),
        ({"spare": True}, {"find_unused_parameters": True, **TINY_BUCKETS}),
        ({"shares": True}, {"static_graph": True, **TINY_BUCKETS}),
    ],
    ids=["one bucket", "unused parameters", "static graph"],
)
def test_a_step_matches_one_process(ranks, net_options, ddp_options):
    for state, _ in ranks(step_under_ddp, net_options, ddp_options):
        assert_close(state, alone(Net(**net_options)))


def test_all_reduces_start_during_the_backward_and_end_before_the_update(ranks):
    for state, graph in ranks(step_under_ddp, {}, TINY_BUCKETS):
        assert_close(state, alone(Net()))
        assert graph.count(", start_all_reduce,") == graph.count(", wait_for_all_reduce") == 2
        order = [
            graph.index(", start_all_reduce,"),
            graph.index("tanh_backward"),
            graph.rindex(", start_all_reduce,"),
            graph.index(", wait_for_all_reduce"),
        ]
        assert order == sorted(order)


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


def checked_by_one_rank():
    net = Net(norm=nn.BatchNorm1d)
    step = weft.compile_step(*stepper(DDP(net, **TINY_BUCKETS)))
    for n, batch in enumerate(batches()):
        if (n, dist.get_rank()) in ((0, 0), (3, 1)):
            verdict = weft.check(step, share(batch))
            assert verdict and "as close to float64" in str(verdict), verdict
        step(share(batch))
    compiled_whole(step)
    eager = Net(norm=nn.BatchNorm1d)
    assert_close(net.state_dict(), alone_on_shares(DDP(eager), eager))


@pytest.mark.long
def test_one_rank_can_check_a_step_alone(ranks):
    ranks(checked_by_one_rank)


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
    compiled_whole(step, most=2)
    return net.state_dict()


@pytest.mark.long
def test_ranks_need_not_compile_at_the_same_time(ranks):
    step, net, _ = stepper(Net())
    for batch in batches(9):
        step(batch)
    assert_close(ranks(out_of_step), [net.state_dict()] * 2)


def accumulating_with_buffers(compiles, hook):
    """Batch norm differs between ranks, so this one is compared with eager DDP."""
    net = Net(norm=nn.BatchNorm1d)
    model = DDP(net)
    if hook:
        model.register_comm_hook(None, hook)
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

    run = weft.compile_step(step, model, optimizer) if compiles else step
    story = []
    for n, batch in enumerate(batches(7)):
        story.append((run(share(batch), n % 2 == 1), copy.deepcopy(net.state_dict())))
    if compiles:
        compiled_whole(run, most=2)
    return story, [parameter.grad for parameter in net.parameters()]


@pytest.mark.long
def test_no_sync_and_buffers_behave_as_in_eager_ddp(ranks):
    assert_close(*(ranks(accumulating_with_buffers, compiles, None) for compiles in (True, False)))


def gradients_through(hook, compiles):
    """Whole multiples of a number that no half-precision type holds."""
    model = DDP(nn.Linear(4, 1, bias=False))
    model.register_comm_hook(None, hook)

    def step(x):
        model.zero_grad()
        model(x).sum().backward()

    run = weft.compile_step(step, model) if compiles else step
    for _ in range(2):
        run(torch.arange(4.0) * 1.2345 * (1 + dist.get_rank()))
    return model.module.weight.grad


@pytest.mark.parametrize("name", ["allreduce_hook", "fp16_compress_hook"])
def test_the_stock_communication_hooks_are_honoured(ranks, name):
    hook = getattr(default_hooks, name)
    found, expected = (ranks(gradients_through, hook, compiles) for compiles in (True, False))
    assert_close(found, expected, rtol=0, atol=0)


def with_own_collectives(compiles):
    """Only rank 0 compiles, so a trace that communicated would put the two out of step."""
    compiles = compiles and dist.get_rank() == 0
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

    run = weft.compile_step(step, model, optimizer) if compiles else step
    results = [run(share(batch)) for batch in batches(3)]
    if compiles:
        compiled_whole(run)
    return results


def test_a_step_may_call_collectives_itself(ranks):
    assert_close(ranks(with_own_collectives, True), ranks(with_own_collectives, False))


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
    return default_hooks.allreduce_hook(state, bucket)


def refused(case):
    net = Net(spare=case in ("unused", "disputed"), shares=case == "twice")
    model = DDP(net, find_unused_parameters=case == "disputed", **TINY_BUCKETS)
    step, _, optimizer = stepper(model)
    step = weft.compile_step(step, net if case == "not given" else model, optimizer)
    x = share(batches()[0])
    if case in ("disputed", "not given", "hook"):
        step(x)
    if case == "hook":
        model.register_comm_hook(None, my_hook)
    before = copy.deepcopy(net.state_dict())
    with pytest.raises(weft.WeftError) as refusal:
        step(x, case == "disputed" and dist.get_rank() == 1)
    assert_close(net.state_dict(), before, rtol=0, atol=0)
    return str(refusal.value)


@pytest.mark.parametrize(
    ("case", "words"),
    [
        ("hook", "communication hook `my_hook`"),
        ("unused", "`spare.bias` got no gradient"),
        ("disputed", "`spare.bias` has a gradient on some ranks only"),
        ("twice", "`last.(weight|bias)` got more gradient"),
        ("not given", "List the wrapped model"),
    ],
)
def test_what_a_step_cannot_honour_is_refused_by_name(ranks, case, words):
    for message in ranks(refused, case):
        assert re.search(words, message)


def sharded_step():
    net = fully_shard(Net(), mesh=init_device_mesh("cpu", (2,)))
    weft.compile_step(*stepper(net))(batches()[0])


def test_a_step_under_fsdp_is_refused(ranks):
    for future in ranks.submit(sharded_step):
        with pytest.raises(weft.CaptureError, match="under FSDP"):
            future.result()


def evaluating():
    model = DDP(Net())
    step = weft.compile_step(model.__call__, model)
    with torch.inference_mode():
        return [step(batch) for batch in batches(2)]


def test_a_step_may_only_evaluate(ranks):
    assert_close(ranks(evaluating), [[*map(Net(), batches(2))]] * 2)


@pytest.mark.long
def test_the_example_trains_under_torchrun():
    example = Path(__file__).parents[1] / "examples" / "distributed.py"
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
