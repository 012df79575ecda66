"""Which 16-bit products and convolutions are left to PyTorch's library, on which processors."""

import pytest
import torch
import torch.nn.functional as F
from against_eager import leaf
from torch.testing import assert_close

import torchweft
from torchweft.core.options import Options
from torchweft.ir.dtypes import DType
from torchweft.runtime.processor import Processor
from torchweft.targets.cpu.machine import Cpu

AMX, ZEN_4 = "avx512_bf16 amx_bf16", "avx512_bf16 sse4a"
pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")


def types_left(extensions, multiply_adds, shortcut=1):
    machine = Cpu.of(Processor(512, 32 << 10, 1 << 20, extensions), Options())
    return {x for x in DType if machine.leaves_product_to_library(x, multiply_adds, shortcut)}


def test_the_extensions_and_the_size_decide():
    assert types_left(AMX, 1 << 22) == types_left(ZEN_4, 1 << 24) == {DType.BF16}
    assert types_left(f"{AMX} amx_fp16", 1 << 22) == {DType.BF16, DType.F16}
    assert not types_left(AMX, 1 << 21) | types_left(ZEN_4, 1 << 23)
    assert not types_left("avx512_bf16", 1 << 30) | types_left("avx2 sse4a", 1 << 30)
    assert types_left(AMX, 1 << 30, 2.25) and not types_left(ZEN_4, 1 << 30, 2.25)
    with torch.backends.mkldnn.flags(False, allow_tf32=None, fp32_precision=None):
        assert not types_left(AMX, 1 << 30)


def test_only_the_16_bit_product_goes_to_the_library(describe_processor):
    describe_processor(AMX)
    narrow, wide = torch.randn(200, 200, dtype=torch.bfloat16), torch.randn(200, 200)
    compiled = torchweft.compile(lambda a, b: (a @ a, b @ b))
    by_library, by_kernel = compiled(narrow, wide)
    assert_close(by_library, narrow @ narrow, rtol=0, atol=0)
    assert_close(by_kernel, wide @ wide, rtol=1e-4, atol=1e-4)
    report = torchweft.explain(compiled)
    assert (report.library_calls, report.fallbacks) == (["aten.mm.default"], [])


@pytest.mark.parametrize(
    ("convolve", "weight", "is_left"),
    [
        pytest.param(lambda x, w: F.conv2d(x, w, None, 2, 1), (24, 16, 3, 3), True, id="strided"),
        pytest.param(F.conv_transpose2d, (16, 24, 2, 2), True, id="transposed"),
        pytest.param(lambda x, w: F.conv2d(x, w, groups=16), (16, 1, 3, 3), False, id="depthwise"),
    ],
)
def test_convolutions(convolve, weight, is_left, describe_processor, monkeypatch):
    describe_processor(ZEN_4)
    monkeypatch.setattr("torchweft.targets.cpu.machine._LEAST_FOR_LIBRARY", 1)
    args = leaf(2, 16, 6, 5, dtype=torch.bfloat16), leaf(*weight, dtype=torch.bfloat16)
    exact = [x.detach().double().requires_grad_() for x in args]
    compiled = torchweft.compile(convolve)
    found, expected = compiled(*args), convolve(*exact)
    assert found.stride() == expected.stride()
    grad = torch.randn_like(found)
    found = found, *torch.autograd.grad(found, args, grad)
    expected = expected, *torch.autograd.grad(expected, exact, grad.double())
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours - theirs).norm() <= torch.finfo(torch.bfloat16).eps * theirs.norm()
    report, calls = torchweft.explain(compiled), ["convolution", "convolution_backward"]
    assert sorted(report.library_calls) == [f"aten.{name}.default" for name in calls * is_left]
    assert not report.fallbacks


@pytest.mark.long
@pytest.mark.parametrize(("extensions", "is_left"), [(AMX, True), (ZEN_4, False)])
def test_only_amx_beats_winograd(extensions, is_left, describe_processor, two_ice_lake_cores):
    describe_processor(extensions)
    x, w = torch.randn(8, 50, 23, 27).bfloat16(), torch.randn(67, 50, 3, 3).bfloat16()
    compiled = torchweft.compile(lambda x, w: F.conv2d(x, w, padding=1))
    expected = F.conv2d(x.float(), w.float(), padding=1)
    assert (compiled(x, w) - expected).norm() <= torch.finfo(x.dtype).eps * expected.norm()
    assert bool(torchweft.explain(compiled).library_calls) == is_left
