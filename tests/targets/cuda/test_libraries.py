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


def test_the_backward_takes_the_forwards_16_bit_copy_of_a_weight():
    def fn(x, w):
        with torch.autocast(x.device.type, torch.bfloat16):
            return F.linear(x, w)

    x, w = (torch.randint(-2, 3, shape).float() for shape in ((2, 8), (64, 8)))
    args, compiled = [x.requires_grad_(), w.requires_grad_()], weft.compile(fn)
    assert_close(with_gradients(compiled, args), with_gradients(fn, args), rtol=0, atol=0)
    assert w.nbytes // 2 <= weft.explain(compiled).saved_bytes < w.nbytes
