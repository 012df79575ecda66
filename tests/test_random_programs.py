"""Random programs do the same compiled as in eager. `make fuzz` runs many more."""

import sys
from unittest import mock

import pytest
import torch
from programs import __main__ as command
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

LATER_SEEDS = [pytest.param(seed, marks=pytest.mark.long) for seed in range(8, 20)]


@pytest.mark.parametrize("seed", [*range(8), *LATER_SEEDS, 113, 142, 274, 295, 296])
def test_a_random_program_does_the_same_as_eager(seed):
    source = draw_program(seed)
    print(source)
    check_program(source, "weft")


def test_a_seed_names_one_program():
    assert draw_program(3) == draw_program(3) != draw_program(4)


def crashing(graph, inputs):
    raise RuntimeError("a fault of the backend")


def doubling(graph, inputs):
    return lambda *args: [output * 2 for output in graph(*args)]


@pytest.mark.parametrize(
    ("source", "backend", "status", "last_line"),
    [
        (EXAMPLE.replace("x0[1:]", "(x0 > 0) >> 1"), crashing, 0, "seeds that Dynamo rejects"),
        (EXAMPLE, crashing, 1, "failing seeds: 0"),
        (EXAMPLE, doubling, 1, "failing seeds: 0"),
    ],
    ids=["rejected", "crashing", "wrong"],
)
def test_the_command_fails_only_for_a_backend(
    source, backend, status, last_line, monkeypatch, capsys
):
    monkeypatch.setattr(sys, "argv", ["programs", "--count=1"])
    arguments = command.parse_arguments()
    arguments.backend = backend
    monkeypatch.setattr(command, "parse_arguments", lambda: arguments)
    monkeypatch.setattr(command, "draw_program", lambda seed: source)
    monkeypatch.setattr(command, "faulthandler", mock.Mock())  # pytest has its own use for it.
    monkeypatch.setattr(command.Worker, "call", lambda _, function, *args: function(*args))
    assert command.main() == status
    assert capsys.readouterr().out.splitlines()[-1].startswith(last_line)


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
