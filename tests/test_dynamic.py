"""Symbolic sizes and numbers, and control flow that depends on data."""

import functools

import pytest
import torch
import torch.nn.functional as F
from comparisons import calls, compare, leaf
from torch.nn.attention.flex_attention import flex_attention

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
