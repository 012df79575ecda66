"""The C headers' elementary functions, checked against torch in float64."""

import functools
import math
import re

import pytest
import torch
from test_vector import (
    BUILDS,
    FLOATS,
    SUPPORT,
    Shim,
    assert_same,
    build_id,
    combinations,
    divide,
    samples,
    seeded,
)

ULP_BOUNDS = {
    "exp": 1.5,
    "expm1": 2,
    "log": 1,
    "log1p": 1.5,
    "sin": 2,
    "cos": 2,
    "tanh": 3,
    "erf": 1.5,
}
UNARY = [
    *ULP_BOUNDS,
    *("exp2", "log2", "log10", "erfc", "lgamma"),
    *("tan", "asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh", "atanh"),
]
BINARY = ["pow", "atan2", "hypot"]
EXACT = {
    "floordiv": divide("floor"),
    "remainder": torch.remainder,
    "fmod": torch.fmod,
    "nextafter": torch.nextafter,
}
NORMAL = {"bell": lambda x: (-x * x / 2).exp(), "normal_cdf": torch.special.ndtr}
SIGNATURES = {
    **{f"{name}_f32": ("f32", "f32") for name in [*NORMAL, "sigmoid"]},
    **{f"{name}_{t}": (t, t) for name in UNARY for t in FLOATS},
    **{f"{name}_{t}": (t, t, t) for name in [*BINARY, *EXACT] for t in FLOATS},
}
PRELUDE = '#include "maths.h"\n#include "memory.h"\n'


@pytest.fixture(scope="module", params=BUILDS, ids=build_id)
def shim(request, tmp_path_factory):
    return Shim(request.param, tmp_path_factory.mktemp("maths"), SIGNATURES, PRELUDE)


@functools.cache
def demanding_inputs():
    every_binade = torch.arange(-(2**31), 2**31, 65521).int().view(torch.float32)
    dense = [(torch.rand(20_000, generator=seeded()) * 2 - 1) * scale for scale in (1, 5, 110)]
    zeros_of_sine_and_cosine = (torch.arange(21_000, dtype=torch.float64) * math.pi / 2).float()
    # Where a function changes method, overflows or underflows.
    edges = [2**-126, 2**-25, math.log(2) / 2, 0.5**0.5, 1, 2**0.5, 4, 10, 20, 89, 104, 2**15]
    edges += [exponent * math.log(2) for exponent in (126, 127.5, 128, 149, 150)]
    steps = torch.arange(-32, 33, dtype=torch.int32)
    around = (torch.tensor(edges).view(torch.int32)[:, None] + steps).flatten().view(torch.float32)
    return torch.cat(
        [samples("f32"), every_binade, *dense, zeros_of_sine_and_cosine, around, -around]
    )


@functools.cache
def exact_results(name):
    return getattr(torch, name)(demanding_inputs().double())


def test_the_header_states_the_tested_bounds():
    line = re.search(r"//     exp .*", (SUPPORT / "maths.h").read_text())[0]
    assert {name: float(ulps) for name, ulps in re.findall(r"(\w+) ([\d.]+)", line)} == ULP_BOUNDS


@pytest.mark.parametrize("name", ULP_BOUNDS)
def test_vector_functions_stay_within_their_bounds(shim, name):
    x, exact = demanding_inputs(), exact_results(name)
    actual = shim.map(f"{name}_f32", x)
    special = ~exact.float().isfinite() | (exact == 0)
    assert_same(actual[special], exact[special].float(), name)
    ulp = torch.exp2((exact.frexp().exponent - 24).clamp(min=-149).double())
    error = ((actual - exact).abs() / ulp).masked_fill(special, 0)
    assert error.max() <= ULP_BOUNDS[name], f"at {x[error.argmax()].item()}"
    if name in ("sin", "cos", "tanh", "erf"):
        assert not (actual.abs() > 1).any()


@pytest.mark.parametrize("name", NORMAL)
def test_the_normal_distribution_has_a_small_absolute_error(shim, name):
    x = demanding_inputs()[~demanding_inputs().isnan()]
    actual = shim.map(f"{name}_f32", x)
    assert (actual - NORMAL[name](x.double())).abs().max() < 2e-7
    assert ((actual >= 0) & (actual <= 1)).all()
    limits = torch.tensor([-math.inf, -1e30, 0, 1e30, math.inf])
    assert torch.equal(shim.map(f"{name}_f32", limits), NORMAL[name](limits))


def test_sigmoid_stays_within_its_bound(shim):
    x = demanding_inputs()
    actual, exact = shim.map("sigmoid_f32", x), x.double().sigmoid()
    assert torch.equal(actual.isnan(), x.isnan())
    ulp = torch.exp2((exact.frexp().exponent - 24).double())
    is_normal = exact >= 2**-126
    assert ((actual - exact).abs() / ulp)[is_normal].max() <= 3
    assert (actual[exact < 2**-126] <= 2**-126).all()
    limits = torch.tensor([-math.inf, -89, 0, 20, math.inf])
    assert shim.map("sigmoid_f32", limits).tolist() == [0, 0, 0.5, 1, 1]


def test_limits_are_exact(shim):
    x = torch.tensor([0, -200, -1e9, torch.finfo(torch.float32).min, -math.inf])
    assert shim.map("exp_f32", x).tolist() == [1, 0, 0, 0, 0]
    assert shim.map("cos_f32", x[:1]).tolist() == [1]
    for name in ("expm1", "tanh", "erf"):
        assert shim.map(f"{name}_f32", x).tolist() == [0, -1, -1, -1, -1]


@pytest.mark.parametrize("name", ["sin", "cos"])
def test_a_huge_angle_leaves_other_lanes_alone(shim, name):
    x = torch.randn(4096, generator=seeded()) * 100
    mixed = x.clone()
    mixed[::2] = 1e20
    assert torch.equal(shim.map(f"{name}_f32", mixed)[1::2], shim.map(f"{name}_f32", x)[1::2])


@pytest.mark.parametrize("kind", FLOATS)
def test_functions_agree_with_torch(shim, kind):
    for name in UNARY + BINARY:
        arguments = combinations(*SIGNATURES[f"{name}_{kind}"][1:])
        actual = shim.map(f"{name}_{kind}", *arguments)
        expected = getattr(torch, name)(*(a.double() for a in arguments)).to(actual.dtype)
        info = torch.finfo(actual.dtype)
        close = actual.isclose(expected, 4 * info.eps, info.tiny * info.eps, equal_nan=True)
        assert close.all(), (name, [a[~close] for a in arguments])


@pytest.mark.parametrize("kind", FLOATS)
def test_remainders_and_floor_division_match_torch_exactly(shim, kind):
    # torch's vector fmod gives NaN where a / b overflows; strided operands take its scalar kernel.
    a, b = torch.stack(combinations(kind, kind), dim=1).unbind(1)
    for name, reference in EXACT.items():
        assert_same(shim.map(f"{name}_{kind}", a, b), reference(a, b), name)
