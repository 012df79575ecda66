"""Interpolation at infinities and NaN, and operators that PyTorch cannot trace at varying sizes."""

import functools
import math

import pytest
import torch
import torch.nn.functional as F
from against_eager import Together, check, leaf

RANKS = {"linear": 1, "bilinear": 2, "bicubic": 2, "trilinear": 3}


def masked(*shape):
    x = torch.randn(shape)
    x[..., shape[-1] // 2 :] = -math.inf
    x[0, 0].view(-1)[0], x[0, 1].view(-1)[1] = math.inf, math.nan
    return x.requires_grad_()


def test_every_mode_keeps_infinities_and_nan_where_eager_does():
    cases = []
    for mode, rank in RANKS.items():
        x = masked(1, 2, *[6] * rank)
        for how in (
            {"size": 6},
            {"size": 11, "align_corners": True},
            {"scale_factor": 3},
            {"scale_factor": 0.7},
            {"scale_factor": (1.3,) * rank, "recompute_scale_factor": True},
        ):
            cases.append((functools.partial(F.interpolate, mode=mode, **how), x))
    image = masked(1, 2, 6, 6)
    for mode in ("nearest", "nearest-exact", "area"):
        cases.append((functools.partial(F.interpolate, size=(4, 9), mode=mode), image))
    for mode in ("bilinear", "bicubic"):
        cases.append((functools.partial(F.interpolate, size=4, mode=mode, antialias=True), image))
        grid = torch.rand(1, 3, 3, 2) * 2 - 1
        cases.append((functools.partial(F.grid_sample, mode=mode, align_corners=True), image, grid))
    cases += [
        (torch.nn.UpsamplingBilinear2d(9), image.contiguous(memory_format=torch.channels_last)),
        (lambda x: torch._C._nn.upsample_bilinear2d(x, None, False, [2.0, 2.0]), image),
        (lambda x: torch.ops.aten.upsample_bicubic2d(x, [9, 9], False), image),
    ]
    check(cases, may_fall_back=True)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_nearest_scale_that_is_almost_whole_picks_what_eager_picks(dynamic):
    def resize(x):
        return [F.interpolate(x, scale_factor=scale) + 1 for scale in (1.1, 2.1)]

    cases = [(resize, leaf(2, 3, *[7] * rank)) for rank in (1, 2, 3)]
    report = check(cases, dynamic=dynamic, may_fall_back=True)
    assert all(name.startswith("aten.upsample_nearest") for name in report.fallbacks)


@pytest.mark.parametrize("dynamic", [False, True])
def test_what_pytorch_traces_by_other_formulas_agrees_at_infinities_and_nan(dynamic):
    x = torch.tensor([[1, -math.inf, 0.2], [math.inf, 0.5, 2], [0.1, math.nan, 3]])
    x, classes = x.requires_grad_(), torch.tensor([0, 0, 2])
    labels = torch.tensor([[0, -1, 0], [0, 2, -1], [2, -1, 0]])
    report = check(
        [
            (F.hardshrink, x),
            (F.softshrink, x),
            (functools.partial(F.multi_margin_loss, reduction="none"), x, classes),
            (functools.partial(F.multilabel_margin_loss, reduction="none"), x, labels),
        ],
        dynamic=dynamic,
        may_fall_back=True,
    )
    assert all(name.startswith("aten.multi") for name in report.fallbacks), report.fallbacks


@pytest.mark.long
def test_resizing_to_varying_sizes_compiles_once_and_leaves_at_most_itself_to_pytorch():
    def resize(x, like, **how):
        return F.interpolate(x, like.shape, **how).tanh()

    smoothly = functools.partial(resize, antialias=True)

    def cases(n):
        return [
            *(
                (functools.partial(resize, mode=mode), leaf(2, 3, *[n] * k), leaf(*[n + 5] * k))
                for mode, k in RANKS.items()
            ),
            *(
                (functools.partial(smoothly, mode=m), leaf(2, 3, n, n), leaf(n + 5, 2))
                for m in ("bilinear", "bicubic")
            ),
            (lambda x: F.interpolate(x, scale_factor=1.5, mode="bilinear"), leaf(2, 3, n, n)),
        ]

    together = Together(cases(4), dynamic=True, may_fall_back=True)
    report = [together.check(cases(n)) for n in (4, 7)][-1]
    assert report.compilations == 1 and report.kernels
    assert all(name.startswith("aten.") and "upsample" in name for name in report.fallbacks)


def resizes(n):
    def resize(mode, **how):
        return functools.partial(F.interpolate, mode=mode, **how)

    last = leaf(2, n, n + 2, 19).detach().permute(0, 3, 1, 2).requires_grad_()
    return [
        (resize("bilinear", scale_factor=2.0), leaf(2, 3, n, 17)),
        (resize("bilinear", size=(13, 3), align_corners=True), last),
        (resize("linear", scale_factor=1.1), leaf(2, 3, n)),
        (
            resize("trilinear", scale_factor=(1.7, 0.6, 2.0)),
            leaf(2, 2, 3, n, 4, dtype=torch.float64),
        ),
    ]


def samples(n):
    def sample(edge, aligns):
        return functools.partial(F.grid_sample, padding_mode=edge, align_corners=aligns)

    grid = (torch.rand(2, n, 7, 2) * 3 - 1.5).requires_grad_()
    return [
        (sample("zeros", False), leaf(2, 19, n + 1, 6), grid),
        (sample("border", True), leaf(2, 9, 4, n), grid),
    ]


@pytest.mark.long
@pytest.mark.parametrize("cases", [resizes, samples])
@pytest.mark.parametrize("dynamic", [False, True])
def test_linear_interpolation_is_generated(cases, dynamic):
    together = Together(cases(5), dynamic=dynamic)
    for n in (5, 11) if dynamic else (5,):
        assert not together.check(cases(n)).library_calls


@pytest.mark.long
def test_a_grid_may_point_anywhere():
    grid = torch.tensor([[[[1e30, 0], [-1e12, 0.3], [0.2, math.nan], [-1, 1], [0.5, 3e9]]]])
    image = torch.randn(1, 8, 3, 4)
    check([(functools.partial(F.grid_sample, align_corners=True), image, grid)])


def test_fractional_pooling_of_varying_volumes_leaves_only_itself_to_pytorch():
    def pool(x, samples):
        return F.fractional_max_pool3d(x, 2, 3, _random_samples=samples).tanh()

    report = check(
        [(pool, leaf(2, 2, 7, 6, 5), torch.rand(2, 2, 3))], dynamic=True, may_fall_back=True
    )
    assert report.kernels and all(name.startswith("aten.frac") for name in report.fallbacks)


@torch.library.custom_op("resampling::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return x * 2


@torch.library.custom_op("resampling::twice_back", mutates_args=())
def twice_back(grad: torch.Tensor) -> torch.Tensor:
    """It has no shape function."""
    return grad * 2


twice.register_fake(torch.empty_like)
twice.register_autograd(lambda ctx, grad: twice_back(grad))


@pytest.mark.filterwarnings("ignore:Weft compiled nothing")
def test_a_backward_that_pytorch_cannot_trace_runs_in_pytorch():
    (entry,) = check([(lambda x: twice(x).sin(), leaf(3))], may_fall_back=True).fallbacks
    assert "PyTorch cannot trace its backward" in entry and "twice_back" in entry
