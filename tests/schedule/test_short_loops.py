"""A nest that would use a few lanes of each vector reads a copy instead."""

import pytest
import torch
from against_eager import calls, compare


@pytest.mark.parametrize("taps", [2, 3, 9])
def test_an_update_whose_gradient_has_a_short_last_dimension_elsewhere(taps):
    def update(weight, mean, square, gradient):
        gradient = gradient.permute(0, 2, 1)
        mean.lerp_(gradient, 0.1)
        square.mul_(0.9).addcmul_(gradient, gradient)
        weight.addcdiv_(mean, square.sqrt())

    def make():
        return *(torch.rand(37, 61, taps) for _ in range(3)), torch.randn(37, taps, 61)

    report = compare(calls(update, make))
    functions = [text for kernel in report.kernels for text in kernel.source.split("void ")]
    updating = [text for text in functions if "sqrt_f32" in text]
    assert updating and not any("load_strided" in text for text in updating)
