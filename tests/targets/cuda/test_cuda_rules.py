"""Where PyTorch on CUDA differs from PyTorch on the CPU, shown without a GPU."""

import contextlib
import gc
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


def test_a_step_winds_the_generator_of_a_gpu_back_on_every_call(monkeypatch):
    def step(x):
        state = torch.cuda.get_rng_state(0)
        first = F.dropout(x)
        torch.cuda.set_rng_state(state, 0)
        return first, F.dropout(x)

    monkeypatch.setattr(torch.cuda, "default_generators", (torch.default_generator,))
    monkeypatch.setattr(torch.cuda.random, "_lazy_init", lambda: None)
    monkeypatch.setattr(torch.cuda.random, "_lazy_call", lambda function: function())
    monkeypatch.setattr(torch.cuda.random, "is_initialized", lambda: True)
    compiled = weft.compile_step(step, eager_random=True)
    masks = [[mask.tolist() for mask in compiled(torch.ones(64))] for _ in range(3)]
    assert all(first == second for first, second in masks) and masks[1] != masks[2]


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
