"""Where PyTorch on CUDA differs from PyTorch on the CPU, shown without a GPU."""

import contextlib
import gc
import importlib
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import torchweft as weft
from torchweft.core.drivers import CudaDriver


def test_batch_norm_in_evaluation_saves_statistics_off_the_host(second_device):
    def fn(x, mean, variance):
        return torch.native_batch_norm(x, None, None, mean, variance, False, 0.1, 0.0)

    x, mean, variance = torch.randn(2, 3), torch.randn(3), torch.rand(3) + 1
    found = weft.compile(fn, fullgraph=True)(*(t.to(second_device) for t in (x, mean, variance)))
    expected = (x - mean) * variance.rsqrt(), mean, variance.rsqrt()
    assert_close([t.cpu() for t in found], expected)


def is_same(first, second):
    return torch.equal(first.cpu(), second.cpu())


@pytest.fixture
def generator(second_device, request):
    if second_device == "cuda":
        return torch.cuda.default_generators[torch.cuda.current_device()]
    return request.getfixturevalue("simulated").generator


@pytest.mark.parametrize("compile", [weft.compile, weft.compile_step])
def test_dropout_follows_the_generator_of_its_device(second_device, generator, compile):
    compiled, ones = compile(lambda x: F.dropout(x)), torch.ones(64).to(second_device)
    compiled(ones), compiled(ones)
    on_host, masks = torch.get_rng_state(), []
    for seed in (1, 2, 1):
        generator.manual_seed(seed)
        masks += compiled(ones), compiled(ones)
    assert is_same(masks[0], masks[4]) and is_same(masks[1], masks[5])
    assert len({tuple(mask.cpu().tolist()) for mask in masks}) == 4
    assert is_same(on_host, torch.get_rng_state()) and weft.explain(compiled).kernels


def test_a_step_winds_the_generator_of_a_gpu_back_on_every_call(second_device, generator):
    def step(x):
        state = generator.get_state()
        first = F.dropout(x)
        generator.set_state(state)
        return first, F.dropout(x)

    compiled, ones = weft.compile_step(step), torch.ones(64).to(second_device)
    masks = [compiled(ones) for _ in range(4)]
    assert all(is_same(*pair) for pair in masks) and not is_same(masks[2][0], masks[3][0])


@pytest.mark.parametrize("vendor", ["amd", "nvidia"])
def test_a_launch_has_only_options_that_the_vendors_compiler_knows(vendor, monkeypatch):
    compiler = importlib.import_module(f"triton.backends.{vendor}.compiler")
    kernel = mock.MagicMock()
    known = compiler.HIPOptions if vendor == "amd" else compiler.CUDAOptions
    monkeypatch.setattr(torch.version, "hip", "7.0" if vendor == "amd" else None)
    CudaDriver("cuda:0").launch(kernel, 1, 4, [])
    assert kernel[(1,)].call_args.kwargs.keys() <= known.__dataclass_fields__.keys()


def test_no_garbage_is_collected_during_a_recording():
    seen, graph = [], lambda *_: contextlib.nullcontext()
    with mock.patch.multiple(torch.cuda, CUDAGraph=object, Stream=str, graph=graph):
        CudaDriver("cuda:0").record(lambda: seen.append(gc.isenabled()), None)
    assert seen == [False] and gc.isenabled()


def test_a_capture_by_the_user_that_would_freeze_host_numbers_is_refused(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    assert CudaDriver("cuda:0").stream() is None
    with pytest.raises(weft.WeftError, match="outside the capture"):
        CudaDriver("cuda:0").upload(torch.ones(1))
