"""Random programs do the same compiled as in eager. `make fuzz` runs many more."""

import pytest
import torch
from programs.compare import check_program
from programs.draft import PRELUDE
from programs.generate import draw_program

EXAMPLE = f"""{PRELUDE}
INPUTS = [Input(((5, 7),), torch.float32, "transposed", False, "leaf", 0)]
DYNAMIC = False
DIFFERENTIATED_OUTPUTS = [0]

def program(x0):
    record(x0.detach(), "input")
    return [x0.softmax(1), x0[1:]]
"""


@pytest.mark.parametrize("seed", [*range(20), 113, 142, 274, 295, 296])
def test_a_random_program_does_the_same_as_eager(seed):
    source = draw_program(seed)
    print(source)
    check_program(source, "weft")


def test_a_seed_names_one_program():
    assert draw_program(3) == draw_program(3) != draw_program(4)


def with_wrong_slope(tensor):
    return tensor + (tensor - tensor.detach()) * 1e-4


@pytest.mark.parametrize(
    ("miscompile", "complaint"),
    [
        (lambda run, x: [run(x)[0] * 1.00001, x[1:]], "output 0: error"),
        (lambda run, x: [run(x)[0] * torch.nan, x[1:]], "output 0: error nan"),
        (lambda run, x: [run(x)[0].double(), x[1:]], "type of output 0"),
        (lambda run, x: [run(x)[0].t().contiguous().t(), x[1:]], "strides of output 0"),
        (lambda run, x: [run(x)[0], x[1:].clone()], "aliases of output 1"),
        (lambda run, x: [with_wrong_slope(run(x)[0]), x[1:]], "gradient of x0: error"),
        (lambda run, x: [run(x)[0], run(x)[1]], "effect log"),
        (lambda run, x: [run(x)[0], x.detach().add_(1)[1:]], "storage of x0"),
    ],
)
def test_the_comparison_catches_a_miscompile(monkeypatch, miscompile, complaint):
    monkeypatch.setattr(torch, "compile", lambda run, **_: lambda x: miscompile(run, x))
    with pytest.raises(AssertionError, match=complaint):
        check_program(EXAMPLE, "broken")
