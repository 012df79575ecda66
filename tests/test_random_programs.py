"""Random programs do the same compiled as in eager. `make fuzz` runs many more."""

import faulthandler
import sys
from unittest import mock

import pytest
import torch
from programs import __main__ as command
from programs.compare import check_program
from programs.draft import PRELUDE
from programs.generate import draw_program
from programs.steps import __main__ as step_command
from programs.steps.compare import Verdict, check_step
from programs.steps.generate import draw_step
from programs.steps.shrink import shrink

import torchweft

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


@pytest.fixture
def in_this_process(monkeypatch):
    """The commands start no worker, and leave `faulthandler` to pytest."""
    monkeypatch.setattr(command.Worker, "call", lambda _, function, *args: function(*args))
    for name in ("enable", "dump_traceback_later", "cancel_dump_traceback_later"):
        monkeypatch.setattr(faulthandler, name, mock.Mock())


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
    source, backend, status, last_line, in_this_process, monkeypatch, capsys
):
    monkeypatch.setattr(sys, "argv", ["programs", "--count=1"])
    arguments = command.parse_arguments()
    arguments.backend = backend
    monkeypatch.setattr(command, "parse_arguments", lambda: arguments)
    monkeypatch.setattr(command, "draw_program", lambda seed: source)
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


STEP_SEEDS = [*range(4), *(pytest.param(seed, marks=pytest.mark.long) for seed in range(4, 8))]
NEVER_REPEATS = 3  # It adds a hook on each call, so no path is seen twice.


@pytest.mark.parametrize("seed", STEP_SEEDS)
def test_a_random_step_does_the_same_as_eager(seed):
    source = draw_step(seed)
    print(source)
    assert check_step(source) == Verdict(is_compiled=seed != NEVER_REPEATS, is_refused=False)


def test_a_seed_names_one_step():
    assert draw_step(3) == draw_step(3) != draw_step(4)


@pytest.fixture(scope="module")
def example_step():
    head = draw_step(0).partition("def step(")[0]
    return f"""{head}
ENTRY, CALLS, ROWS, WATCHED_EVERY = "compile_step", [0, 1], [3, 3], 1

def step(x, labels, i):
    a = head(x)
    say("forward")
    a.square().mean().backward()
    say("backward")
    optimizers[-1].step()
    return a, x[1:]
"""


@pytest.mark.parametrize(
    ("right", "wrong", "complaint"),
    [
        ("return a,", "return a * 1.000001,", "'state.held.1.0'"),
        ("return a,", "return a.detach(),", "kind of state.held.1.0"),
        ("x[1:]", "x[1:].clone()", "state.held.1.1 shares memory with"),
        ('say("forward")', 'say("backward")', "say at line"),
        ("optimizers[-1].step()", "optimizers[-1].step(); head.bias.grad = None", "names"),
        ("optimizers[-1].step()", "optimizers[-1].step(); head.bias.data += 1e-6", "head.bias'"),
        ("optimizers[-1].step()", "optimizers[-1].step(); torch.rand(1)", "a random number"),
        ("optimizers[-1].step()", "raise Skip", "raised"),
    ],
)
def test_the_comparison_catches_a_wrong_step(monkeypatch, example_step, right, wrong, complaint):
    def miscompile(step, *_, **__):
        changed = example_step.replace(right, wrong)
        start = changed.index("def step(")
        source = "\n" * changed.count("\n", 0, start) + changed[start:]
        exec(compile(source, step.__code__.co_filename, "exec"), step.__globals__)
        return step.__globals__["step"]

    monkeypatch.setattr(torchweft, "compile_step", miscompile)
    with pytest.raises(AssertionError, match=complaint):
        check_step(example_step)


def test_shrinking_keeps_only_what_the_failure_needs(example_step):
    smaller = shrink(example_step, lambda source: "head(x)" in source and "backward()" in source)
    assert smaller.endswith("i):\n    a = head(x)\n    a.square().mean().backward()\n")


@pytest.mark.parametrize(
    ("outcome", "status", "last_line"),
    [
        (Verdict(is_compiled=True, is_refused=False), 0, "2 of those ran compiled"),
        (Verdict(is_compiled=False, is_refused=False), 1, "too few ran compiled"),
        ("a difference", 1, "failing seeds: 5 6"),
    ],
)
def test_the_command_for_steps_fails_unless_they_compile_and_agree(
    outcome, status, last_line, in_this_process, monkeypatch, capsys
):
    monkeypatch.setattr(sys, "argv", ["steps", "--count=2", "--first=5", "--workers=2"])
    monkeypatch.setattr(step_command, "draw_step", str)
    monkeypatch.setattr(step_command, "check_step", lambda source: outcome)
    assert step_command.main() == status
    assert capsys.readouterr().out.splitlines()[-1].startswith(last_line)
