"""Complex arithmetic against eager. Only transforms may be left to PyTorch."""

import math

import pytest
import torch
import torch.nn.functional as F
from against_eager import assert_raises_like_eager, calls, compare, leaf

import torchweft


def z(*shape, dtype=torch.complex64):
    return leaf(*shape, dtype=dtype)


def real_results(fn):
    def run(*args):
        return [torch.view_as_real(y).sin() if y.is_complex() else y for y in fn(*args)]

    return run


def arithmetic(a, b, x):
    sums = a + b, torch.sub(a, b, alpha=2 - 1j), 1j - a, a + x, -a
    products = a * b, a * (2 + 3j), x * a.conj(), a / b, a / x, 1 / a, a / 3
    return *sums, *products, a.abs(), a.angle(), a.sgn(), a.exp(), torch.polar(x.abs(), x)


def movement(a, b, x):
    written = a * 1
    written[1:, ::2] *= b[::2]
    picked = a[torch.tensor([2, 0, 2])], a.where(x > 0, b), a.masked_fill(x > 0, 1 - 2j)
    joined = torch.cat([a, x]), F.pad(a, (2, -1, 1, 0), value=3), torch.complex(x, b.imag)
    return written, *picked, *joined, a.T.flip(0).reshape(-1), a.sum(0), a.mean(), a.real * 2


def products(a, b, x):
    wide = a.to(torch.complex128) * x
    return a @ a.mH, a @ b, torch.einsum("ij,kj->jik", a, a), wide, x.cfloat() @ b


@pytest.mark.parametrize(
    "fn", [arithmetic, *(pytest.param(f, marks=pytest.mark.long) for f in (movement, products))]
)
def test_complex_tensors_become_pairs_of_real_ones(fn):
    report = compare(calls(real_results(fn), lambda: (z(3, 19), z(19), leaf(3, 19))))
    assert not report.fallbacks


@pytest.mark.long
def test_a_spectral_layer_of_any_size_leaves_only_its_transforms_to_pytorch():
    def layer(x, w):
        low = torch.fft.rfft2(x)[..., :3, :3]
        mixed = torch.einsum("bixy,ioxy->boxy", low, torch.view_as_complex(w))
        return torch.fft.irfft2(mixed, x.shape[-2:]).tanh()

    sizes = [(2, 5, 9, 12), (4, 5, 11, 14)]
    makers = [lambda size=size: (leaf(*size), leaf(5, 7, 3, 3, 2)) for size in sizes]
    report = compare(calls(layer, *makers), dynamic=True)
    assert not report.fallbacks and any("fft" in name for name in report.library_calls)


def test_quotients_neither_overflow_nor_lose_infinities():
    a = torch.tensor([1e30 + 2e30j, 1e-30j, 1 + 1j, 2 - 1j, 0])
    b = torch.tensor([3e30 - 1e30j, 2e-30 + 1e-30j, 0, complex(math.inf, 1), 1j])
    found = torchweft.compile(lambda a, b: (a / b, a.sgn()), fullgraph=True)(a, b)
    expected = [0.1 + 0.7j, 0.2 + 0.4j, complex(math.inf, math.inf), 0, 0]
    torch.testing.assert_close(found, (torch.tensor(expected), a.sgn()))


@pytest.mark.long
def test_complex_inputs_outputs_and_gradients_behave_as_in_eager():
    def fn(a, state):
        before = state * 2
        state.mul_(a.detach())
        return (a * a).T, before

    def scenario(wrap):
        a, state = z(3, 5), z(3, 5).detach()
        square, before = wrap(fn)(a, state)
        square.backward(torch.randn_like(square).conj())
        return square, square.stride(), before.add_(1), state, a.grad

    compare(scenario)
    pick = torchweft.compile(lambda a, i: a[i] * 1j, fullgraph=True)
    assert_raises_like_eager(pick, lambda a, i: a[i], z(3), torch.tensor([3]))
