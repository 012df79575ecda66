"""A plan is plain data: it prints, goes to bytes and back, and runs wherever it came from."""

import hashlib
import math
import os
import subprocess
import sys

import pytest
import torch
from against_eager import assert_same

import torchweft
from torchweft.core.errors import PlanError, UnserialisablePlan
from torchweft.core.registry import registry
from torchweft.ir import formulas, plan
from torchweft.ir.plan_formats import from_bytes, show_plan, to_bytes
from torchweft.runtime.toolchain import find_compiler
from torchweft.targets.registry import load


def mixed(table, rows):
    """Kernels on both sides of a call to PyTorch, and one that can find bad data."""
    return torch.linalg.matrix_exp(table[rows].tanh()[:, :4].reshape(-1, 2, 2)).sum(0)


def arguments(count):
    return torch.randn(7, 5), torch.randint(7, (count,))


@pytest.fixture(scope="module")
def symbolic():
    """The plan of `mixed` for any number of rows, and the name of that number."""
    table, rows = arguments(6)
    torch._dynamo.mark_dynamic(rows, 0)
    torchweft.compile(mixed, fullgraph=True)(table, rows)
    (executable,) = registry().compilations[-1].forward.executables
    made = executable().plan
    (symbol,) = formulas.symbols_in(tuple(view.shape for view in made.tensors))
    return made, symbol


def test_a_plan_from_bytes_is_the_same_plan(symbolic):
    data = to_bytes(symbolic[0])
    assert vars(from_bytes(data)) == vars(symbolic[0]) and to_bytes(from_bytes(data)) == data


def test_a_plan_from_bytes_runs_at_other_sizes_and_finds_bad_data(symbolic):
    run, symbol = load(from_bytes(to_bytes(symbolic[0]))), symbolic[1]
    for count in (3, 50):
        table, rows = arguments(count)
        assert_same(run([table, rows], {symbol: count})[0], [mixed(table, rows)])
    with pytest.raises(IndexError, match="index 7 is out of bounds"):
        run([table, torch.tensor([0, 7])], {symbol: 2})


def test_a_plan_builds_its_kernels_again_if_the_cache_has_lost_them(symbolic, monkeypatch):
    monkeypatch.setattr("torchweft.targets.cpu.library.find_library", lambda key: None)
    table, rows = arguments(3)
    assert_same(load(symbolic[0])([table, rows], {symbolic[1]: 3})[0], [mixed(table, rows)])


def test_a_plan_prints_its_buffers_and_steps(symbolic):
    lines = show_plan(symbolic[0]).splitlines()
    assert f"inputs [%0[7, 5]:[5, 1], %1[{symbolic[1]}]:[1]]" in lines
    steps = [line.split()[0] for line in lines if line.startswith(("segment", "call", "return"))]
    assert steps == ["segment", "call", "segment", "return"]
    assert any("operator=aten.linalg_matrix_exp.default" in line for line in lines)
    assert not any("#include" in line for line in lines)


def resealed(data, old, new):
    """Altered, with a checksum that matches."""
    start = data.index(b"\n") + 1
    body = data[start + 32 :].replace(old(data[start + 32 :]), new, 1)
    return data[:start] + hashlib.sha256(body).digest() + body


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda data: b"\x80\x04" + data, "not a plan"),
        (lambda data: data[:-1], "truncated"),
        (lambda data: data.replace(b"float32", b"float64"), "altered"),
        (lambda data: resealed(data, lambda body: body[:32], bytes(32)), "another release"),
        (lambda data: resealed(data, lambda body: b'"Buffer"', b'"Live"'), "malformed"),
    ],
)
def test_other_bytes_are_refused(symbolic, spoil, cause):
    with pytest.raises(PlanError, match=cause):
        from_bytes(spoil(to_bytes(symbolic[0])))


def test_a_plan_that_calls_python_has_no_bytes():
    call = plan.Call("mixed", "?", plan.Live(mixed), (), plan.Keywords(()), ())
    with pytest.raises(UnserialisablePlan, match="mixed"):
        to_bytes(plan.Plan((), (), 0, (call,), ()))


@pytest.mark.parametrize(
    "text", ["2*s0 + (s1 - 9) // 4", "max(1, s0 % 2) if s0 < s1 else -1", "math.sqrt(s1)/s0**2"]
)
def test_a_formula_means_what_it_does_in_python(text):
    values = {"s0": 3, "s1": 8}
    assert formulas.evaluator(text)(values) == eval(text, {"math": math}, values)
    assert formulas.symbols_in(text) == {"s0", "s1"}


@pytest.mark.parametrize("text", ["print(1)", "s0.real", "[s0]", "'text'", "1 +", "max()"])
def test_a_formula_is_only_arithmetic(text):
    with pytest.raises(PlanError):
        formulas.evaluator(text)


ONE_THREAD_RUNTIME = """
int teams;
void GOMP_parallel(void (*work)(void *), void *data, unsigned n, unsigned flags) {
    teams++, work(data);
}
int omp_get_thread_num(void) { return 0; }
int omp_get_num_threads(void) { return 1; }
"""
COUNT_TEAMS = """
import ctypes, torch, torchweft
torch.set_num_threads(2)
teams, x = ctypes.c_int.in_dll(ctypes.CDLL(None), "teams"), torch.rand(512, 512)
compiled = torchweft.compile(torch.tanh)
torch.testing.assert_close(compiled(x), x.double().tanh().float())
before = teams.value
compiled(x)
assert teams.value == before + 1
"""


@pytest.mark.long
@pytest.mark.skipif(sys.platform != "linux", reason="it needs LD_PRELOAD")
def test_kernels_run_on_an_openmp_runtime_that_was_preloaded(tmp_path):
    (tmp_path / "runtime.c").write_text(ONE_THREAD_RUNTIME)
    build = [*find_compiler(), "-shared", "-fPIC", "runtime.c", "-o", "runtime.so"]
    subprocess.run(build, cwd=tmp_path, check=True)
    preloaded = os.environ | {"LD_PRELOAD": str(tmp_path / "runtime.so")}
    subprocess.run([sys.executable, "-c", COUNT_TEAMS], env=preloaded, check=True)
