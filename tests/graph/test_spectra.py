"""Transforms with few modes, against eager."""

import pytest
import torch
import torch.nn.functional as F
from against_eager import calls, compare, compare_training, leaf
from torch import fft


def transforms_left(report):
    assert not report.fallbacks
    return [name for name in report.library_calls if "fft" in name]


def low_corner(x, w):
    return fft.irfft2(fft.rfft2(x)[..., :3, :4] * w, x.shape[-2:])


def both_corners(x, w):
    spectrum = fft.rfft2(x, norm="ortho")
    mixed = torch.zeros(spectrum.shape, dtype=spectrum.dtype)
    mixed[..., :3, :4] = spectrum[..., :3, :4] * w
    mixed[..., -3:, :4] = spectrum[..., -3:, :4] * w.conj()
    return fft.irfft2(mixed, x.shape[-2:], norm="forward") / 10


@pytest.mark.parametrize("layer", [low_corner, both_corners])
def test_a_spectral_layer_trains_without_a_fast_transform(layer):
    def loop():
        x, w = leaf(6, 16, 30, 33), leaf(16, 3, 4, 2)
        optimizer = torch.optim.SGD([x, w], 1e-2)
        for _ in range(5):
            layer(x, torch.view_as_complex(w)).sin().mean((0, 1)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        return x, w

    report = compare_training(loop)
    assert report.kernels and not transforms_left(report)


def pairs(z):
    return torch.view_as_real(z) * 2


FEW_MODES = {
    "the highest mode": lambda x, z: fft.irfft(F.pad(z[..., :3], (14, 0)), 32),
    "an odd length": lambda x, z: fft.irfft(z[..., :3], 33, norm="ortho"),
    "dimensions out of order": lambda x, z: pairs(fft.rfftn(x, dim=(3, 0))[1:3, ..., 5:7]),
    "three dimensions": lambda x, z: fft.irfftn(z[:2, :, :2, :3], (9, 24, 32), (0, 2, 3)),
    "complex to few": lambda x, z: pairs(fft.ifft2(z)[..., -2:, 1:4]),
    "complex from few": lambda x, z: pairs(fft.fft2(z[..., :2, :3], (24, 32), norm="ortho")),
    "overlapping reads": lambda x, z: pairs((y := fft.rfft(x))[..., :3] * y[..., 2:5]) / 32,
    "the phase of a mean": lambda x, z: fft.rfft2(x)[..., :1, :1].angle(),
}


@pytest.mark.parametrize("name", FEW_MODES)
def test_few_modes_become_products(name):
    def make():
        return torch.randn(8, 32, 24, 32), torch.randn(8, 32, 24, 32, dtype=torch.complex64)

    assert not transforms_left(compare(calls(FEW_MODES[name], make)))


def test_float64_keeps_its_precision():
    def make():
        return leaf(6, 16, 30, 32, dtype=torch.float64), leaf(16, 3, 4, dtype=torch.complex128)

    compare(calls(low_corner, make), tolerance=1e-12)


def test_a_spectrum_that_is_needed_whole_stays_with_the_library():
    def fn(x):
        read_whole, returned = fft.rfft2(x), fft.rfft(x)
        return pairs(read_whole[..., :2, :2]), read_whole.abs().mean(), returned[..., :2]

    assert len(transforms_left(compare(calls(fn, lambda: (torch.randn(8, 32, 24, 32),))))) == 2


def test_a_part_that_holds_no_mode_may_be_read():
    def copy_and_add(x):
        spectrum = fft.rfft2(x)
        low = torch.zeros(spectrum.shape, dtype=spectrum.dtype)
        low[..., :4, :4] = spectrum[..., :4, :4]
        low[..., -4:, :4] += spectrum[..., -4:, :4]
        return fft.irfft2(low, x.shape[-2:])

    compare(calls(copy_and_add, lambda: [leaf(4, 16, 32, 32)]))
