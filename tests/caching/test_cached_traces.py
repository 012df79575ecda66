"""Calls that were traced once are not traced again, unless something that tracing reads differs."""

import contextlib
import functools
import os
import subprocess
import sys
import warnings

import pytest
import torch
import torch.nn.functional as F
from against_eager import assert_same, gradients, leaf
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import torchweft
from torchweft.compat.private import declare_effect
from torchweft.core.errors import Untraceable
from torchweft.core.registry import registry
from torchweft.frontend.autograd import traced
from torchweft.frontend.tape import forecast
from torchweft.frontend.tracing import keys

aten = torch.ops.aten


@pytest.fixture
def traces(monkeypatch):
    """It grows by one for each trace."""
    made, trace = [], traced.trace_joint
    monkeypatch.setattr(traced, "trace_joint", lambda *args: made.append(1) or trace(*args))
    return made


def train(
    wrap=torchweft.compile_step,
    rows=(4,) * 4,
    slope=0.1,
    scale=2.0,
    dtype=torch.float32,
    function=torch.tanh,
    frozen=False,
    returns_output=False,
    optimizer=lambda weights: torch.optim.Adam(weights, 0.1),
):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(3, 2, bias=False), nn.LeakyReLU(slope)).to(dtype)
    gain = nn.Parameter(torch.ones(2, dtype=dtype), requires_grad=not frozen)
    optimizer = optimizer([*net.parameters(), gain])

    def step(x):
        y = function(net(x)) * gain
        (loss := (y * scale).sum()).backward()
        optimizer.step()
        optimizer.zero_grad()
        return (y if returns_output else loss).detach()

    run = wrap(step, net, optimizer)
    return [run(torch.randn(n, 3, dtype=dtype)) for n in rows], net[0].weight.detach()


def in_eager(step, *state):
    return step


def is_traced(monkeypatch, run):
    """Whether `run` needs a trace. It is refused one, which saves compiling it."""
    asked = []

    def refuse(*args):
        asked.append(1)
        raise Untraceable("of this test")

    with monkeypatch.context() as patch, warnings.catch_warnings(action="ignore"):
        patch.setattr(traced, "trace_joint", refuse)
        torch.compiler.reset()
        run()
    return bool(asked)


def test_a_warm_step_has_the_same_bits_for_any_learning_rate(traces):
    cold, count = train(), len(traces)
    assert_same(train(), cold, rtol=0, atol=0)
    slower = functools.partial(train, optimizer=lambda weights: torch.optim.Adam(weights, 0.03))
    assert_same(slower(), slower(in_eager))
    assert count == len(traces) == 1


@pytest.mark.long
def test_a_step_with_a_loop_is_cached_too(traces):
    def repeated(x):
        for _ in range(20):
            x = (x + x.flip(0)).tanh()
        return x

    cold, warm = train(function=repeated), train(function=repeated)
    assert_same(cold, train(in_eager, function=repeated))
    assert_same(warm, cold, rtol=0, atol=0)
    assert len(traces) == 1


def test_each_part_of_a_tape_is_in_the_key(monkeypatch):
    train()
    changes = [
        {},
        {"rows": (5,) * 4},
        {"slope": 0.2},
        {"scale": 3.0},
        {"scale": 2},
        {"dtype": torch.float64},
        {"function": torch.sigmoid},
        {"function": torch.Tensor.sigmoid},
        {"frozen": True},
        {"returns_output": True},
        {"optimizer": lambda weights: torch.optim.AdamW(weights, 0.1)},
        {"optimizer": lambda weights: torch.optim.Adam(weights, 0.1, maximize=True)},
        {"optimizer": lambda weights: torch.optim.Adam(weights, 0.1, weight_decay=0.1)},
        {"wrap": functools.partial(torchweft.compile_step, memory_budget=0.5)},
        {"wrap": functools.partial(torchweft.compile_step, precision="bf16")},
    ]
    hits = [x for x in changes if not is_traced(monkeypatch, functools.partial(train, **x))]
    assert hits == [{}]


@contextlib.contextmanager
def replaced(owner, name, value=None):
    """By default, with a wrapper that passes itself off as the function."""
    function = getattr(owner, name)
    wrapper = functools.wraps(function)(lambda *args, **kwargs: function(*args, **kwargs))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, name, wrapper if value is None else value)
        yield


@contextlib.contextmanager
def with_lowering():
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(registry().lowerings, aten.tanh.default, torch.sigmoid)
        yield


@contextlib.contextmanager
def with_library(register):
    with torch.library._scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings(action="ignore"):
            register(library)
        yield


@contextlib.contextmanager
def with_effect():
    effect = declare_effect(aten.tanh.default, torch.library.EffectType.ORDERED)
    try:
        yield
    finally:
        effect.destroy()


@contextlib.contextmanager
def other_threads():
    torch.set_num_threads(torch.get_num_threads() + 1)
    try:
        yield
    finally:
        torch.set_num_threads(torch.get_num_threads() - 1)


SURROUNDINGS = {
    "a module's helper": lambda: replaced(nn.Linear, "reset_parameters"),
    "an optimizer's helper": lambda: replaced(
        sys.modules["torch.optim.adam"], "_single_tensor_adam"
    ),
    "an optimizer's method": lambda: replaced(torch.optim.Adam, "_init_group"),
    "a function": lambda: replaced(F, "gelu"),
    "a function, by another of PyTorch's": lambda: replaced(F, "gelu", F.silu),
    "a native one, by another": lambda: replaced(torch, "cos", torch.sin),
    "a method": lambda: replaced(torch.Tensor, "norm"),
    "PyTorch's source": lambda: replaced(keys, "_digest_of", str),
    "threads": other_threads,
    "attention": lambda: sdpa_kernel(SDPBackend.FLASH_ATTENTION),
    "oneDNN": lambda: torch.backends.mkldnn.flags(False, allow_tf32=None, fp32_precision=None),
    "a lowering": with_lowering,
    "an effect": with_effect,
    "a formula": lambda: with_library(lambda x: x.impl("sinh", torch.sin, "AutogradCPU")),
}


def test_all_that_tracing_reads_of_the_process_is_in_the_key(monkeypatch):
    train()
    for name, surroundings in SURROUNDINGS.items():
        with surroundings():
            assert is_traced(monkeypatch, train), name
        assert not is_traced(monkeypatch, train), name
    with replaced(torch, "compile"):
        assert not is_traced(monkeypatch, train)


@torch.library.custom_op("cached_traces::halved", mutates_args=())
def halved(x: torch.Tensor) -> torch.Tensor:
    return x / 2


halved.register_fake(torch.empty_like)
halved.register_autograd(lambda ctx, gradient: gradient / 2)
torchweft.register_lowering(halved)(lambda x: x / 2)


@torch.compiler.allow_in_graph
def opaque(x):
    return x / 2


def test_calls_of_the_users_own_code_are_always_traced(monkeypatch):
    def through_the_backend(function):
        torchweft.compile(lambda x: function(x))(torch.ones(2))

    runs = [functools.partial(through_the_backend, function) for function in (halved, opaque)]
    for run in [*runs, functools.partial(train, function=halved)]:
        run()
        assert is_traced(monkeypatch, run)


@pytest.mark.long
def test_a_warm_step_serves_the_same_sizes(traces, monkeypatch):
    rows = (4, 4, 5, 6, 7, 8, 30, 2)
    cold, count = train(rows=rows), len(traces)
    monkeypatch.setattr(forecast, "_traced_rules", traces.append)
    assert_same(train(rows=rows), cold, rtol=0, atol=0)
    assert_same(cold, train(in_eager, rows))
    assert count == len(traces) > 0
    train(rows=(4, 4, 9, 10))
    assert len(traces) > count


def test_a_warm_graph_has_the_guards_and_every_backward_of_a_cold_one(traces):
    def views(x):
        y = checkpoint(torch.sin, x, use_reentrant=False) * torch.tensor([1.0, 2.0, 3.0])
        return y[:5].cos(), y.t(), y.shape[0] + 1

    def start(wrap, rows, which):
        torch.manual_seed(0)
        torch.compiler.reset()
        run, seen = wrap(views), []
        for x in (leaf(n, 3) for n in rows):
            outputs = run(x)
            seen += outputs, gradients(outputs[which], x)
        return seen

    compile = functools.partial(torchweft.compile, dynamic=True, fullgraph=True)
    cold = start(compile, [6, 9], slice(2))
    assert_same(start(compile, [6, 9], slice(2)), cold, rtol=0, atol=0)
    assert_same(start(compile, [6, 7], 1), start(lambda f: f, [6, 7], 1))
    assert len(traces) == 1
    assert_same(start(compile, [6, 4], 0), start(lambda f: f, [6, 4], 0))


SCRIPT = """
import torch, torchweft
torch.manual_seed(0)
net = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Dropout(), torch.nn.Linear(8, 3))
optimizer = torch.optim.RAdam(net.parameters())
with torchweft.training() as run:
    for rows in range(4, 16):
        loss = torch.nn.functional.cross_entropy(net(torch.randn(rows, 8)), torch.arange(rows) % 3)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(net.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
compiled = torchweft.compile(net)
compiled(torch.ones(2, 8)).sum().backward()
graphs = [x for c in torchweft.core.registry.registry().compilations for x in c.graphs]
print([x.tolist() for x in net.parameters()], net[0].weight.grad.tolist())
print(len(graphs), sum("capture" in x.seconds for x in graphs))
print(sorted({line for x in graphs for kernel in x.kernels for line in kernel.lines}))
"""


@pytest.mark.long
def test_another_process_compiles_nothing_even_if_the_script_has_moved(tmp_path):
    def run(name, text, seed):
        (script := tmp_path / name).write_text(text)
        environment = os.environ | {"PYTHONHASHSEED": seed}
        output = subprocess.check_output([sys.executable, script], env=environment, text=True)
        return output.splitlines()

    cold, warm = run("first.py", SCRIPT, "1"), run("second.py", "\n" + SCRIPT, "2")
    count = cold[1].split()[0]
    assert warm[0] == cold[0] and (cold[1], warm[1]) == (f"{count} {count}", f"{count} 0")
    assert int(count) > 2 and "second.py:9" in warm[2] and "first.py" not in warm[2]
