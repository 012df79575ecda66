"""What a compiled module can be put through, and the options."""

import copy
import functools
import io
import logging
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from against_eager import calls, compare, gradients, leaf
from torch import nn
from torch.testing import assert_close

import torchweft as weft


def reloaded(module):
    file = io.BytesIO()
    torch.save(module, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


@pytest.mark.parametrize("fullgraph", [False, True])
@pytest.mark.parametrize("duplicate", [copy.deepcopy, reloaded])
def test_a_copy_of_a_compiled_module_has_its_own_weights_and_report(duplicate, fullgraph):
    model, x = nn.Sequential(nn.Linear(3, 3), nn.Tanh()), leaf(2, 3)
    compiled = weft.compile(model, fullgraph=fullgraph)
    compiled(x)
    twin = duplicate(compiled)
    for parameter in twin.parameters():
        nn.init.zeros_(parameter)
    assert_close((twin(x), compiled(x)), (torch.zeros(2, 3), model(x)))
    assert weft.explain(twin).compilations == weft.explain(compiled).compilations == 1


def test_precision_is_autocast_round_the_whole_call():
    @torch.compiler.disable
    def outside(x):
        return x @ x

    def fn(x):
        y = x @ x
        with torch.autocast("cpu", enabled=False):
            exact = outside(x) @ x
        return y, outside(x), exact, x * (y.dtype is torch.bfloat16)

    x = torch.randint(3, (4, 4)).float()
    found = weft.compile(fn, precision="bf16")(x)
    assert not torch.is_autocast_enabled("cpu")
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(found, fn(x))


def test_eager_random_draws_eagers_numbers():
    def fn(x):
        dropped = [F.dropout(x.T, p) for p in (0.3, 1.0, 0.6)]
        return *dropped, F.dropout(x * 2, 0.3, inplace=True), torch.rand(3)

    compare(calls(fn, lambda: [leaf(4, 5)]), eager_random=True, tolerance=1e-6)


def test_a_seed_repeats_bit_for_bit():
    compiled, x = weft.compile(lambda x: F.dropout(x).softmax(0).square().sum(1)), leaf(300, 300)
    runs = []
    for _ in range(2):
        torch.manual_seed(1)
        runs.append([y := compiled(x), gradients(y, x)])
    assert_close(*runs, rtol=0, atol=0)


def test_several_threads():
    def scenario(wrap):
        call, inputs = wrap(lambda x: (x @ x).softmax(1).sin()), [leaf(40, 40) for _ in range(24)]
        with ThreadPoolExecutor(4) as pool:
            return list(pool.map(lambda x: gradients(call(x), x), inputs))

    compare(scenario)


class Deep(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(600, 600) for _ in range(3))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x).tanh()
        return x


@pytest.mark.parametrize("is_inside", [False, True])
def test_distributed_data_parallel(is_inside, monkeypatch):
    def scenario(wrap):
        model, parallel = (
            Deep(),
            functools.partial(nn.parallel.DistributedDataParallel, bucket_cap_mb=1),
        )
        call = parallel(wrap(model)) if is_inside else wrap(parallel(model))
        for batch in (2, 3):
            call(torch.randn(batch, 600)).sum().backward()
        return [parameter.grad for parameter in model.parameters()]

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        compare(scenario, fullgraph=False)
    finally:
        torch.distributed.destroy_process_group()


@torch.library.custom_op("api::triple", mutates_args=())
def triple(x: torch.Tensor) -> torch.Tensor:
    return x * 3


triple.register_fake(torch.empty_like)
triple.register_autograd(lambda ctx, grad: triple(grad))
weft.register_lowering(triple)(lambda x: x + x + x)


def test_a_registered_lowering_is_fused_both_ways():
    assert not compare(calls(lambda x: triple(x.sin()).cos(), lambda: [leaf(5)])).fallbacks


def test_the_logger_prints_each_stage(caplog):
    compiled = weft.compile(lambda x: x.sin())
    with caplog.at_level(logging.DEBUG, "torchweft"):
        compiled(torch.ones(2))
    assert all(f"after {trace.name}" in caplog.text for trace in weft.last_traces(compiled))
    assert "aten.sin" in caplog.text
