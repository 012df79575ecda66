"""The operands that cuBLAS and cuDNN get. Without a GPU, the CPU's libraries take their place."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import torchweft as weft
from torchweft.graph import libraries
from torchweft.runtime import operators

pytestmark = pytest.mark.usefixtures("device")


@pytest.fixture
def operands(monkeypatch):
    """Every tensor of two or more dimensions that a plan gives to PyTorch."""
    seen, find = [], operators.find

    def listening(step):
        def call(*args, **kwargs):
            seen.extend(x for x in (*args, *kwargs.values()) if torch.is_tensor(x) and x.dim() > 1)
            return find(step.operator)(*args, **kwargs)

        return call

    monkeypatch.setattr("torchweft.runtime.calls._operator", listening)
    return seen


def with_gradients(fn, args):
    out = fn(*args)
    return out, torch.autograd.grad(out, args, out.detach().sign())


@pytest.mark.parametrize(
    ("m", "k", "n"), [(16, 16, 19), pytest.param(17, 21, 19, marks=pytest.mark.long)]
)
def test_the_rows_of_a_product_are_padded_to_16_bytes(m, k, n, operands, monkeypatch):
    monkeypatch.setattr(libraries, "_SHORTEST_PADDED", 16)
    shapes = (m, k), (n, k), (n,)
    args = [torch.randint(-2, 3, shape).bfloat16().requires_grad_() for shape in shapes]
    found, expected = (with_gradients(f, args) for f in (weft.compile(F.linear), F.linear))
    assert_close(found, expected, rtol=0, atol=0, check_stride=True)
    assert len(operands) == 9 and all(max(x.stride()) % 8 == 0 for x in operands)


def test_convolutions_get_channels_last_operands(operands):
    def fn(x, first, second, bias):
        return F.conv2d(F.conv2d(x, first, padding=1).relu(), second, bias, stride=2)

    shapes = (2, 3, 5, 6), (4, 3, 3, 3), (2, 4, 2, 2), (2,)
    args = [torch.randn(shape, requires_grad=True) for shape in shapes]
    found, expected = (with_gradients(f, args) for f in (weft.compile(fn), fn))
    assert_close(found, expected, rtol=1e-4, atol=1e-4, check_stride=True)
    assert len(operands) == 10
    assert all(x.is_contiguous(memory_format=torch.channels_last) for x in operands)


def test_a_step_casts_and_pads_a_weight_once(monkeypatch):
    def train(wrap):
        torch.manual_seed(0)
        layer, x = torch.nn.Linear(16, 19, bias=False), torch.randn(16, 16, requires_grad=True)
        optimizer = torch.optim.SGD(layer.parameters(), 0.125)

        def step():
            with torch.autocast(x.device.type, torch.bfloat16):
                y = layer(x)
            y.float().sum().backward()
            optimizer.step()
            optimizer.zero_grad()

        run = wrap(step, layer, optimizer)
        for _ in range(3):
            run()
        return run, (layer.weight, x.grad)

    monkeypatch.setattr(libraries, "_SHORTEST_PADDED", 16)
    compiled, found = train(weft.compile_step)
    assert_close(found, train(lambda step, *_: step)[1])
    *_, loops = (str(trace) for trace in weft.last_traces(compiled) if trace.name == "tile")
    assert loops.count("bf16 = cast(input") == 2  # The weight, and x.
