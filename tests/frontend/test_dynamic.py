"""Symbolic sizes and numbers, and control flow that depends on data."""

import functools
import math

import pytest
import sympy
import torch
import torch.nn.functional as F
from against_eager import calls, compare, leaf
from torch.nn.attention.flex_attention import flex_attention
from torch.utils.checkpoint import checkpoint

import torchweft
from torchweft.core.symbolic import evaluator, names_in

reading_values = functools.partial(
    torch._dynamo.config.patch, capture_scalar_outputs=True, capture_dynamic_output_shape_ops=True
)


def test_one_compilation_serves_every_float_and_int():
    def fn(x, a, n):
        return x * a + n, x.add(x, alpha=a), F.leaky_relu(x, a), x.clamp(max=a)

    makers = [lambda a=a: (leaf(4), a, int(a * 4)) for a in (0.5, 1.5, 2.75)]
    assert compare(calls(fn, *makers), dynamic=True).compilations == 1


def test_sizes_of_zero_and_one():
    makers = [lambda n=n: [leaf(n, 3)] for n in (4, 1, 0)]
    compare(calls(lambda x: (x.sum(0), x.softmax(1)), *makers), dynamic=True)


def test_a_number_read_from_an_input_before_and_after_a_write():
    def fn(x, n):
        before = n.item()
        n += 1
        return x[:before] * n.item(), before + 1

    with reading_values():
        compare(calls(fn, *(lambda n=n: (leaf(6), torch.tensor(n)) for n in (2, 4, 3))))


def test_a_check_on_a_computed_size_is_kept():
    def fn(x, lengths):
        length = lengths.sum().item()
        torch._check(length >= 0)
        torch._check(length <= 5)
        return x.narrow(0, 0, length) * 2

    def scenario(wrap):
        call, x = wrap(fn), leaf(5)
        with pytest.raises(RuntimeError):
            call(x, torch.tensor([3, 4]))
        return [call(x, torch.tensor([0, n])) for n in (0, 1, 5)]

    with reading_values():
        assert compare(scenario).compilations == 1


def test_the_neighbours_of_cond_are_compiled_once_for_every_size():
    def fn(x, count, scale):
        y = x * scale
        with torch.no_grad():
            count.add_(1)
        z = torch.cond(y.sum() > 0, torch.sin, torch.cos, (y,))
        return (z + y).exp() * scale / x.shape[0], y

    makers = [
        lambda n=n: ((torch.rand(abs(n), 2) * n).requires_grad_(), torch.ones(()), abs(n) / 8)
        for n in (3, -4)
    ]
    report = compare(calls(fn, *makers), dynamic=True)
    assert (report.compilations, len(report.fallbacks)) == (1, 1)
    assert report.kernels


def test_while_loop():
    def fn(x):
        start = torch.tensor(0), x.sin()
        return torch.while_loop(lambda n, x: n < 3, lambda n, x: (n + 1, x * 2), start)[1] + x

    assert compare(calls(fn, lambda: [torch.randn(3)])).kernels


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention():
    def fn(x):
        return flex_attention(x.sin(), x, x, lambda score, b, h, i, j: score + i - j).cos()

    assert compare(calls(fn, lambda: [torch.randn(1, 2, 8, 16)])).kernels


def test_floats_that_only_an_inner_graph_reads_may_vary():
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, holder):
            ctx.slope = holder.slope
            return x * holder.gain

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.slope, None

    def inner(x):
        return x.sin() * holder.scale + holder.shift

    def model(x):
        y = checkpoint(lambda x: checkpoint(inner, x, use_reentrant=False), x, use_reentrant=False)
        return Scale.apply(y, holder) * 2

    holder = torch.nn.Module()
    compiled = torchweft.compile(model, dynamic=True)
    for rows in (3, 5):
        holder.scale, holder.shift, holder.gain, holder.slope = (n / rows for n in (1, 2, 4, 7))
        x = torch.randn(rows, 4, requires_grad=True)
        found, expected = ((y := f(x), torch.autograd.grad(y.sum(), x)) for f in (compiled, model))
        torch.testing.assert_close(found, expected)
    report = torchweft.explain(compiled)
    assert report.compilations == 1 and not report.fallbacks


def test_each_function_of_a_size_can_be_evaluated():
    n = sympy.Symbol("n", integer=True, positive=True)
    for name in ("exp", "log", "asinh", "sqrt", "tanh"):
        expr = getattr(torch.utils._sympy.functions, f"OpaqueUnaryFn_{name}")(n)
        assert names_in(expr) == {"n"}
        assert evaluator(expr)({"n": 3}) == getattr(math, name)(3)


@pytest.mark.filterwarnings("ignore:Weft compiled nothing")
def test_a_graph_with_a_symbol_that_no_input_binds_runs_in_pytorch(monkeypatch):
    monkeypatch.setattr(torchweft.frontend.autograd.joint, "_binders", lambda *_: {})
    compiled, x = torchweft.compile(lambda x: x * x.shape[0], dynamic=True), torch.randn(3)
    torch.testing.assert_close(compiled(x), x * 3)
    assert "cannot be computed from the inputs" in torchweft.explain(compiled).fallbacks[0]
