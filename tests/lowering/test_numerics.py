"""Special values, wrapping integers and long sums behave as in eager."""

import math
from functools import partial

import torch
from against_eager import Together, check
from torch.nn import functional as F

import torchweft

MAGNITUDES = [0.0, 1e-20, 0.5, 1, 3, 20, 21, 104, 1e20, math.inf]
SPECIAL = torch.tensor([*MAGNITUDES, *(-x for x in MAGNITUDES), math.nan])


def one_at_a_time(function, x):
    """Eager's scalar and vector loops disagree at NaN and -0, and the processor's width decides
    which an element meets. A lone element meets the scalar loop everywhere."""
    return torch.stack([function(element) for element in x])


def test_activations_at_special_values():
    functions = [
        *(F.elu, F.selu, F.hardsigmoid, F.hardswish, F.leaky_relu, F.logsigmoid, F.mish),
        *(F.softplus, F.silu, F.relu, torch.sigmoid, torch.sinc, torch.logit, torch.nan_to_num),
        partial(F.celu, alpha=0.7),
        partial(torch.logit, eps=0.1),
        lambda x: x**-0.5,
    ]
    cases = [(f, SPECIAL.clone().requires_grad_()) for f in functions]
    together = Together(cases)
    together.eager = lambda args: [
        one_at_a_time(f, x) for f, (x,) in zip(functions, args, strict=True)
    ]
    together.check(cases)


def test_gelu_is_as_exact_as_float32_allows():
    x = torch.cat([torch.linspace(-12, 12, 4001), SPECIAL]).requires_grad_()
    wide = x.detach().double().requires_grad_()
    found, exact = torchweft.compile(F.gelu)(x), wide * torch.special.ndtr(wide)
    torch.autograd.backward([found.sum(), exact.sum()])
    close = {"rtol": 3e-7, "atol": 3e-7, "equal_nan": True, "check_dtype": False}
    torch.testing.assert_close((found, x.grad), (exact, wide.grad), **close)


def test_pairs_of_special_values():
    functions = [
        *(torch.logaddexp, torch.xlogy, torch.fmax, torch.maximum, torch.pow),
        partial(F.huber_loss, reduction="none"),
        partial(F.smooth_l1_loss, reduction="none", beta=0.7),
        lambda a, b: torch.stack([a, b]).logsumexp(0),
        lambda a, b: torch.stack([a, b]).softmax(0),
    ]
    pair = [x.clone().requires_grad_() for x in torch.cartesian_prod(SPECIAL, SPECIAL).t()]
    check([(f, *pair) for f in functions])


def test_the_sign_of_zero():
    def fn(x):
        return torch.stack([-x, x + 0.0, x - 0.0, x * 0.0, x.abs(), x.ceil(), x.round(), x.sqrt()])

    x = torch.tensor([0.0, -0.0, 0.25])
    assert torch.equal(torchweft.compile(fn)(x).signbit(), fn(x).signbit())


def test_narrow_integers_and_booleans():
    def integers(x):
        compared = x < 300, x == -129, x == 511, x > -1
        return *compared, x + 300, x * 1000, x // -1, x % -2, -x, x.abs(), x**3, x << 9, x >> x

    def booleans(a, b):
        return a + b, a * b, a.sum(), a.cumsum(0), a > b, a.max(), a / b, a * 2, a + True

    cases = [
        (integers, torch.tensor([1, -128, 127], dtype=torch.int8)),
        (integers, torch.tensor([0, 3, 255], dtype=torch.uint8)),
        (booleans, *torch.tensor([[True, False, True, False], [True, True, False, False]])),
    ]
    report = check(cases, tolerance=0, may_fall_back=True)
    assert set(report.fallbacks) <= {"aten.pow.Tensor_Scalar", "aten.remainder.Scalar"}


def test_long_sums_and_variances_stay_close_to_float64():
    def fn(x):
        return x.sum(), x.mean(0), x.var(), x.var(0), x.cumsum(0)[-1]

    x = torch.randn(300007, 3) + 1000
    expected = [y.float() for y in fn(x.double())]
    torch.testing.assert_close(list(torchweft.compile(fn)(x)), expected, rtol=2e-6, atol=0)


def test_a_long_float64_sum_loses_nothing_and_keeps_an_infinity():
    x = torch.full((3, 5000), 0.1, dtype=torch.float64)
    x[1, 7], x[2, :2] = torch.inf, 1.7e308
    assert torchweft.compile(lambda x: x.sum(1))(x).tolist() == [500, torch.inf, torch.inf]


def test_batch_norm_honours_the_stride_of_its_weight():
    def gradient(function, weight):
        return torch.autograd.grad(function(x, weight), x, upstream)[0]

    def norm(x, weight):
        return F.batch_norm(x, None, None, weight, training=True)

    x, upstream, weight = torch.randn(15, 7, requires_grad=True), torch.randn(15, 7), torch.rand(14)
    expected = gradient(norm, weight[::2].contiguous())
    torch.testing.assert_close(gradient(torchweft.compile(norm), weight[::2]), expected)
