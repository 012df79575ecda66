"""Convolution and pooling against eager, with every gradient."""

import math
from functools import partial

import pytest
import torch
from against_eager import Together, calls, check, compare, gradients, leaf
from torch.nn import functional as F

import torchweft


def convolutions(dtype=torch.float32):
    x = partial(leaf, dtype=dtype)
    last = x(2, 7, 9, 5).detach().permute(0, 3, 1, 2).requires_grad_()
    return [
        (partial(F.conv1d, stride=3, padding=4, dilation=2), x(2, 3, 17), x(5, 3, 3), x(5)),
        (partial(F.conv2d, stride=(2, 1), padding=(0, 3)), last, x(7, 5, 3, 2)),
        (partial(F.conv2d, groups=2, stride=3), x(3, 6, 8, 7), x(10, 3, 2, 2), x(10)),
        (partial(F.conv2d, groups=3, padding=1), x(1, 3, 5, 7), x(6, 1, 3, 3)),
        (partial(F.conv2d, groups=19, stride=2, padding=2), x(2, 19, 6, 5), x(19, 1, 3, 3)),
        (partial(F.conv2d, groups=5, padding=3, dilation=2), x(2, 5, 1, 4), x(5, 1, 1, 3), x(5)),
        (partial(F.conv2d, stride=2, padding=1), x(2, 5, 3, 3), x(1, 5, 1, 1)),
        (partial(F.conv2d, padding=(1, 0)), x(2, 1, 6, 19), x(5, 1, 3, 19)),
        (partial(F.conv2d, groups=17), x(2, 17, 4, 5), x(17, 1, 4, 4)),
        (partial(F.conv3d, stride=(1, 2, 3), padding=1), x(1, 2, 4, 5, 7), x(3, 2, 2, 3, 1)),
    ]


def transposed_convolutions():
    up1, up2 = F.conv_transpose1d, F.conv_transpose2d
    return [
        (partial(up1, stride=3, output_padding=2), leaf(2, 3, 7), leaf(3, 5, 2), leaf(5)),
        (partial(up1, dilation=3, output_padding=2, padding=1), leaf(2, 3, 7), leaf(3, 5, 2)),
        (partial(up1, stride=2, dilation=4, output_padding=3), leaf(2, 3, 5), leaf(3, 4, 2)),
        (partial(up2, stride=2, padding=2, groups=2), leaf(2, 6, 5, 4), leaf(6, 5, 3, 4), leaf(10)),
        (partial(up2, stride=2, output_padding=1, groups=5), leaf(1, 5, 1, 3), leaf(5, 1, 3, 3)),
        (partial(F.conv_transpose3d, stride=(2, 1, 2)), leaf(2, 3, 2, 3), leaf(2, 3, 2, 2, 1)),
        (up2, leaf(2, 7, 1, 1), leaf(7, 5, 4, 4)),
        (partial(F.conv2d, padding="same"), leaf(3, 6, 5), leaf(4, 3, 3, 5)),
        (F.conv2d, leaf(1, 1, 3, 3), leaf(1, 1, 3, 3), leaf(1)),
    ]


def test_convolutions():
    check(convolutions())


def test_transposed_convolutions():
    check(transposed_convolutions())


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_convolutions_that_span_many_tiles(layout):
    def images(*shape):
        return torch.randn(shape, dtype=torch.float64).to(memory_format=layout).requires_grad_()

    def twice(x, w):
        return F.conv2d(
            F.conv2d(x, w, padding=1).div(10).tanh(), w, stride=2, padding=2, dilation=2
        )

    weight = partial(leaf, dtype=torch.float64)
    cases = [
        (twice, images(7, 11, 23, 19), weight(11, 11, 3, 3)),
        (partial(F.conv2d, padding=(2, 0)), images(1, 3, 61, 67), weight(21, 3, 5, 4)),
        (partial(F.conv2d, padding=1), images(3, 70, 5, 6), weight(131, 70, 3, 3)),
        (partial(F.conv2d, groups=3, stride=2), images(5, 12, 21, 17), weight(15, 4, 3, 2)),
        (lambda x, w: F.conv2d(x[:, 1:, ::2].flip(3), w), images(6, 5, 30, 9), weight(2, 4, 2, 2)),
    ]
    check(cases, 1e-9)


@pytest.mark.long
def test_narrow_groups():
    def grouped(conv, groups, **settings):
        return partial(conv, groups=groups, **settings)

    cases = [
        (grouped(F.conv2d, 21, padding=3), leaf(4, 21, 9, 12), leaf(21, 1, 7, 7), leaf(21)),
        (grouped(F.conv2d, 19, padding=1), leaf(4, 57, 5, 14), leaf(76, 3, 3, 3)),
        (grouped(F.conv2d, 5, stride=3, dilation=(1, 2)), leaf(3, 10, 9, 13), leaf(15, 2, 2, 3)),
        (grouped(F.conv1d, 17, padding=12), leaf(2, 17, 108), leaf(34, 1, 26)),
        (grouped(F.conv3d, 6, padding=1), leaf(1, 12, 2, 9, 11), leaf(6, 2, 3, 1, 3)),
        (grouped(F.conv_transpose2d, 7, stride=2), leaf(4, 14, 9, 12), leaf(14, 3, 3, 3)),
    ]
    check(cases)


@pytest.mark.long
def test_few_out_channels_need_no_product():
    def scaled(conv, **settings):
        return lambda x, w: conv(x, w, **settings) / 30

    cases = [
        (scaled(F.conv2d, padding=2), leaf(40, 4, 35, 42), leaf(3, 4, 5, 5)),
        (scaled(F.conv1d, groups=2, stride=2), leaf(90, 38, 1005), leaf(8, 19, 7)),
    ]
    report = check(cases)
    assert "gemm" not in "".join(kernel.source for kernel in report.kernels[:2])


@pytest.mark.long
def test_narrow_groups_and_winograd_take_any_size(two_ice_lake_cores):
    net = torch.nn.Sequential(
        torch.nn.Conv2d(64, 64, 3, padding=1),
        torch.nn.Conv2d(64, 64, 5, padding=2, groups=64),
        torch.nn.Conv2d(64, 32, 3, stride=2, groups=16),
    )

    def scenario(wrap):
        run = wrap(net)
        for x in (leaf(5, 64, 28, 23), leaf(2, 64, 9, 14)):
            y = run(x)
            yield y, gradients(y / 16, x, *net.parameters())

    report = compare(lambda wrap: [*scenario(wrap)], dynamic=True, tolerance=5e-4)
    assert report.compilations == 1 and not report.fallbacks
    assert sum(kernel.flops for kernel in report.kernels) < 3 * 2 * 5 * 28 * 23 * 64 * 64 * 9 / 2


@pytest.mark.long
def test_an_infinity_stays_in_its_group_and_its_windows():
    x = torch.randn(2, 36, 6, 8)
    x[0, 5, 2, 7] = math.inf
    check([(partial(F.conv2d, groups=9, padding=1), x.requires_grad_(), leaf(36, 4, 3, 3))])


def winograd_errors(conv, x, w, **options):
    """For the result and both gradients, relative to the largest element; and the FLOPs."""

    def results(fn, *args):
        y = fn(*args)
        torch.manual_seed(0)
        return y, *torch.autograd.grad(y, args, torch.randn(y.shape).to(y.dtype))

    compiled = torchweft.compile(conv, fullgraph=True, **options)
    pairs = zip(results(compiled, x, w), results(conv, x.double(), w.double()), strict=True)
    errors = [(ours - exact).abs().max() / exact.abs().max() for ours, exact in pairs]
    return errors, sum(kernel.flops for kernel in torchweft.explain(compiled).kernels)


def test_winograd_multiplies_less_within_its_stated_error(two_ice_lake_cores):
    conv, x, w = partial(F.conv2d, padding=1), leaf(8, 50, 23, 27), leaf(67, 50, 3, 3)
    errors, flops = winograd_errors(conv, x, w)
    plain = 3 * 2 * x.numel() * 67 * 9
    assert max(errors) < 1e-5 and flops < plain / 3


@pytest.mark.long
@pytest.mark.parametrize(
    ("conv", "x", "w"),
    [
        (partial(F.conv2d, padding=(0, 3)), (3, 64, 31, 18), (96, 64, 3, 3)),
        (partial(F.conv2d, padding=1), (16, 512, 4, 4), (512, 512, 3, 3)),
        (F.conv_transpose2d, (2, 80, 29, 30), (80, 64, 3, 3)),
    ],
)
def test_winograd_at_other_sizes_and_turned_off(two_ice_lake_cores, conv, x, w):
    x, w = leaf(*x).relu(), leaf(*w)
    errors, flops = winograd_errors(conv, x, w)
    assert max(errors) < 1e-5 and flops < winograd_errors(conv, x, w, winograd=False)[1] / 2


def test_a_convolution_stores_no_windows(two_ice_lake_cores):
    x, w = leaf(1, 16, 128, 128), leaf(16, 16, 7, 7)
    windows_bytes = x.nbytes * 7 * 7
    assert check([(partial(F.conv2d, padding=3), x, w)], 1e-3).arena_bytes < windows_bytes / 4


def test_convolutions_in_float64():
    check(convolutions(torch.float64)[1:5], 1e-10)


def test_bfloat16_convolutions_round_once():
    x, w, b = (leaf(*shape, dtype=torch.bfloat16) for shape in ((2, 5, 7, 6), (3, 5, 3, 3), (3,)))
    found = Together([(F.conv2d,)]).compiled([(x, w, b)])[0]
    torch.testing.assert_close(found, F.conv2d(x.double(), w.double(), b.double()).bfloat16())


@pytest.mark.long
def test_windows_of_any_size_share_one_compilation():
    def cases(n, h, w):
        return [
            (lambda x, w: F.conv2d(x, w, None, 2, 1), leaf(n, 3, h, w), leaf(6, 3, 3, 3)),
            (F.conv2d, leaf(n, 3, h, w), leaf(6, 3, 3, 3)),
            (lambda x, w: F.conv_transpose2d(x, w, None, 2), leaf(n, 3, h, w), leaf(3, 6, 3, 3)),
            (lambda x: F.max_pool2d(x, 3, 2, 1), leaf(n, 3, h, w)),
            (lambda x: F.avg_pool2d(x, 3, 2, 1, count_include_pad=False), leaf(n, 3, h, w)),
        ]

    together = Together(cases(2, 9, 11), dynamic=True)
    for sizes in ((2, 9, 11), (5, 14, 8), (4, 7, 21)):
        report = together.check(cases(*sizes))
    assert report.compilations == 1


def with_ties(*shape):
    x = torch.randint(-2, 2, shape).float()
    x.view(-1)[::11], x.view(-1)[3::7] = math.nan, -math.inf
    return x.requires_grad_()


def test_the_gradient_of_a_filter_as_wide_as_its_input_multiplies_no_padding():
    conv, x = torchweft.compile(F.conv2d), leaf(2, 1, 12, 32)
    conv(x, torch.randn(5, 1, 3, 32)).sum().backward()
    forward = 2 * (2 * 10 * 5) * (3 * 32)
    assert 2 * forward <= sum(k.flops for k in torchweft.explain(conv).kernels) < 3 * forward


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.long)])
def test_a_window_larger_than_its_input_visits_only_the_input(dynamic):
    def pool(x):
        means = [F.avg_pool2d(x, (900, 2), None, (pad, 1), True, pad == 2) for pad in (0, 1, 2)]
        return means, F.max_pool2d(x, 900, 900, 1, ceil_mode=True, return_indices=True)

    sizes = [(3, 4), (5, 3), (901, 3)] if dynamic else [(3, 4)]
    report = compare(
        calls(pool, *(lambda size=size: [leaf(2, 3, *size)] for size in sizes)), dynamic=dynamic
    )
    assert not report.fallbacks
    compiled = torchweft.compile(pool)
    compiled(torch.randn(2, 3, 3, 4))
    assert "< 900" not in str(torchweft.last_traces(compiled)[-2])


@pytest.mark.parametrize("ceil_mode", [False, True])
def test_pooling(ceil_mode):
    def pool(function, *args, **more):
        return lambda x: function(x, *args, ceil_mode=ceil_mode, **more)

    lowest = torch.full((1, 2, 5, 5), -math.inf, requires_grad=True)
    cases = [
        (pool(F.max_pool2d, 3, 2, 1, return_indices=True), with_ties(2, 5, 8, 7)),
        (pool(F.max_pool2d, 2, 3, 1, 2, return_indices=True), with_ties(3, 9, 7)),
        (pool(F.max_pool2d, 3, 2, 1, return_indices=True), lowest),
        (pool(F.max_pool3d, (2, 1, 3), return_indices=True), with_ties(1, 2, 5, 3, 7)),
        (pool(F.max_pool1d, 3, 2), leaf(2, 3, 10)),
        (pool(F.avg_pool2d, 3, 2, 1), leaf(2, 5, 8, 6)),
        (pool(F.avg_pool2d, (3, 2), (2, 3), 1, count_include_pad=False), leaf(5, 8, 6)),
        (pool(F.avg_pool2d, 2, divisor_override=3), leaf(1, 1, 5, 7)),
        (pool(F.avg_pool3d, 2, 3, 1), leaf(1, 2, 5, 4, 6)),
        (pool(F.avg_pool2d, (7, 5), 1, (0, 2)), leaf(2, 3, 8, 21)),
        (
            lambda x: F.interpolate(F.adaptive_avg_pool2d(x, (2, 3)), scale_factor=3),
            leaf(2, 3, 4, 9),
        ),
    ]
    check(cases)
