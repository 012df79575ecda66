"""What `explain` prints and saves, the warning, and the progress line."""

import copy
import dataclasses
import inspect
import io
import itertools
import os
import re
import shutil
import subprocess
import threading
import time
import warnings
from html import unescape
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import torchweft as weft
from torchweft.core.records import Compilation, GraphRecord, Remark
from torchweft.core.registry import registry
from torchweft.frontend.backend import backend
from torchweft.frontend.dynamo.benchmark import Benchmark
from torchweft.report.report import Report


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return f"{Path(__file__).name}:{first + [text in line for line in lines].index(True)}"


def row_with(report, text):
    return next(row for row in str(report).splitlines() if text in row)


def troubled(x):
    y = (x @ x).tanh()
    if y.sum() > -1000:
        y = y.sin()  # </script><img src=x onerror="document.title='injected'">
    return torch.linalg.matrix_exp(y).cos()


def run_troubled(*sizes):
    compiled = weft.compile(troubled)
    for size in sizes:
        compiled(torch.randn(size, size, requires_grad=True)).sum().backward()
    return compiled


def test_breaks_fallbacks_and_recompilations_have_their_lines_and_reasons(no_cached_programs):
    report = weft.explain(run_troubled(4, 5))
    assert line_of(troubled, "if y") in row_with(report, "a branch on the value of a tensor")
    assert line_of(troubled, "matrix_exp") in row_with(report, "matrix_exp.default: no lowering")
    assert line_of(troubled, "x @ x") in row_with(report, "expected 4, actual 5")
    assert report.causes[:2] == [
        "the first call of troubled",
        "the rest of troubled, after a graph break",
    ]
    assert len(report.graph_breaks) == 1 and "graphs: 8 (4 backward)" in str(report)
    assert {"dynamo", "capture", "build"} <= report._overview.seconds.keys()


def test_a_kernel_lists_the_lines_that_were_inlined_into_it():
    def fn(x):
        y = x + 1
        return y.sum()

    compiled = weft.compile(fn)
    compiled(torch.ones(3))
    (kernel,) = weft.explain(compiled).kernels
    assert [Path(line).name for line in kernel.lines] == [line_of(fn, "+ 1"), line_of(fn, "sum")]


def test_another_wrappers_guards_are_not_a_cause():
    def fn(x):
        return x.sin()

    weft.compile(fn)(torch.ones(2))
    again = weft.compile(fn)
    again(torch.ones(3))
    assert weft.explain(again).causes == ["the first call of fn"]


def test_what_torch_compile_did_is_explained_too():
    compiled = torch.compile(lambda x, mode: x + len(mode), backend="weft")
    compiled(torch.ones(2), "a"), compiled(torch.ones(2), "bb")
    assert weft.explain().causes[-1] == "a guard failed: mode == 'a'"


def test_the_recompile_limit_is_reported():
    compiled = weft.compile(lambda x, mode: x + len(mode))
    with torch._dynamo.config.patch(recompile_limit=1):
        compiled(torch.ones(2), "a"), compiled(torch.ones(2), "bb")
    assert "limit exceeded, by mode == 'a'" in str(weft.explain(compiled))


def test_a_step_reports_where_it_starts_and_its_memory():
    model = nn.Sequential(nn.Linear(8, 256), nn.Tanh(), nn.Linear(256, 1))

    def step(x):
        model.zero_grad()
        model(x).square().sum().backward()

    compiled = weft.compile_step(step, model)
    for _ in range(2):
        compiled(torch.ones(64, 8))
    report = weft.explain(compiled)
    assert line_of(step, "model(x)") in row_with(report, "the second sight")
    gradients = 4 * sum(p.numel() for p in model.parameters())
    assert float(re.search(r"memory: (\S+) KiB live", str(report))[1]) * 1024 >= gradients


def test_a_steps_cuts_and_gain_are_on_the_screen_and_the_page(tmp_path):
    model = nn.Linear(8, 8)

    def step(x):
        if (loss := model(x).sum()).item():
            loss.backward()

    compiled = weft.compile_step(step, model)
    for _ in range(4):
        compiled(torch.ones(4, 8))
    report = weft.explain(compiled)
    assert line_of(step, "item()") in report.cuts[0] and "`item`" in row_with(report, "needs")
    assert 0 < report.kernel_share < 1 and report.speedup > 0 and report.compile_seconds > 0
    report.save_html(page := tmp_path / "page.html")
    shown = unescape(page.read_text())
    assert all(x in shown for x in ("<dt>cuts", "`item` needs", row_with(report, "speed: ")))


@pytest.mark.parametrize("door", ["compile", "in place", "torch.compile"])
def test_the_backend_reports_its_gain_and_leaves_no_trace(door):
    class Net(nn.Sequential):
        def forward(self, x):
            return self[2](self[1](self[0](x)))

    compiled = model = Net(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout())
    if door == "in place":
        model.compile(backend=backend)
    else:
        compiled = (
            weft.compile(model) if door == "compile" else torch.compile(model, backend=backend)
        )
    for _ in range(5):
        compiled(torch.randn(4, 8)).sum().backward()

    def state():
        return copy.deepcopy([model.state_dict(), model[0].weight.grad, torch.get_rng_state()])

    before, report = state(), weft.explain(None if door == "torch.compile" else compiled)
    assert 0 < report.kernel_share < 1 and report.speedup > 0 and report.compile_seconds > 0
    assert (report.repaid_at is not None) == (report.speedup > 1)
    assert "made-up data" in row_with(report, "speed: ")
    assert_close(state(), before, rtol=0, atol=0)


def test_a_graph_with_the_users_code_in_it_is_not_run_for_the_gain():
    seen = []

    @torch.library.custom_op("report::noted", mutates_args=())
    def noted(x: torch.Tensor) -> torch.Tensor:
        seen.append(1)
        return x + 1

    noted.register_fake(torch.empty_like)
    compiled = weft.compile(lambda x: noted(x).sin())
    for _ in range(5):
        compiled(torch.ones(3))
    report = weft.explain(compiled)
    assert report.kernel_share > 0 and report.speedup is None and len(seen) == 5
    assert "its time in eager is not known" in str(report)


def test_the_gain_counts_warm_calls_and_their_backwards():
    """A step of 10 s has 1 s of forward and 2 s of backward, which take 3 s and 5 s in eager."""
    benchmark = SimpleNamespace(runs=[(n, n + 1) for n in (-500, 0, 10, 20)], is_on_host=True)
    benchmark.dynamo_seconds = 1  # Eager would not pay it.
    benchmark.eager_seconds = lambda has_backward: (3, 5 * has_backward)
    backward = SimpleNamespace(runs=[(n, n + 2) for n in (-100, 2, 12, 22)], last_values=None)
    graphs = GraphRecord(seconds={"build": 50}), [GraphRecord(executables=[lambda: backward])]
    report = Report([Compilation("", *graphs, benchmarks=[lambda: benchmark])])
    assert (report.kernel_share, report.speedup, report.repaid_at) == (0.3, 1.4, 13)


@pytest.mark.parametrize("is_slower", [False, True])
@pytest.mark.parametrize("door", ["compile", "torch.compile"])
def test_the_backend_warns_once_if_it_is_slower_than_eager(door, is_slower, monkeypatch, recwarn):
    def fn(x):
        x = x.sin()
        torch._dynamo.graph_break()
        return x.cos()

    ticks = itertools.count()
    monkeypatch.setattr(time, "perf_counter", lambda: float(next(ticks)))
    monkeypatch.setattr(Benchmark, "eager_seconds", lambda *_: (0.1 if is_slower else 100, 0))
    compiled = weft.compile(fn) if door == "compile" else torch.compile(fn, backend=backend)
    known = registry().compilations[:]
    try:
        registry().compilations.clear()
        for _ in range(600):
            compiled(torch.ones(3))
    finally:
        registry().compilations[:] = known
    found = [x for x in recwarn if "does not pay" in str(x.message)]
    assert [x.filename for x in found] == [__file__] * is_slower
    assert all(line_of(fn, "graph_break") in str(x.message) for x in found)


@pytest.mark.parametrize("is_cut", [False, True])
def test_a_steps_time_in_eager_is_taken_warm_and_leaves_no_trace(is_cut):
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout())
    optimizer = torch.optim.Adam(model.parameters())

    def step(x):
        loss = model(x).sum()
        if not is_cut or loss.isfinite():
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    def state():
        tensors = model.state_dict(), optimizer.state_dict()["state"], torch.get_rng_state()
        return copy.deepcopy(tensors)

    compiled = weft.compile_step(step, model, optimizer)
    for _ in range(6):
        compiled(torch.randn(4, 8))
    before, cold = state(), weft.explain(compiled)._overview._gain
    warm = dataclasses.replace(cold, eager_step_seconds=1e9).warmed()
    assert 0 < warm.eager_step_seconds < 1e9 and "made-up data" in warm.basis
    assert_close(state(), before, rtol=0, atol=0)


@pytest.fixture
def huge():
    """Forty compilations of fifty kernels, each with troubles of its own."""
    compiled = weft.compile(lambda x: x.sin())
    compiled(torch.ones(2))
    (kernel,), compilations = weft.explain(compiled).kernels, []
    for n in range(40):
        line = f"/{'deep/' * 30}model.py:{n + 1}"
        one = Compilation(f"cause {n} " * 30, line=line, graph_break=Remark(line, "a\nbreak"))
        for m in range(50):
            name = f"weft_{n}_{m}"
            one.forward.kernels.append(dataclasses.replace(kernel, name=name, lines=(line,)))
            one.forward.memory.append((name, m))
            one.forward.fallbacks.append(f"op{m}")
            one.forward.calls.append((f"op{m}", Remark(line, "no lowering")))
        compilations.append(one)
    return Report(compilations)


def test_the_text_fits_a_screen(huge):
    rows = str(huge).splitlines()
    assert len(rows) <= 24 and max(map(len, rows)) <= 120
    assert "kernels: 2000" in str(huge) and "model.py:40  cause 39" in str(huge)


def test_it_warns_once_when_nothing_was_compiled():
    def fn(x):
        for _ in range(2):
            print(x.sum())

    compiled = weft.compile(fn)
    with pytest.warns(UserWarning, match="compiled nothing of fn") as caught:
        compiled(torch.ones(2)), compiled(torch.ones(2))
    assert [warning.filename for warning in caught] == [__file__]
    assert line_of(fn, "print") in str(caught[0].message)


def test_it_does_not_warn_of_an_error_a_stance_or_a_compiled_call():
    compiled = weft.compile(lambda x: x.sin())
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Weft")
        with torch.compiler.set_stance("force_eager"):
            compiled(torch.ones(2))
        with pytest.raises(TypeError):
            compiled()
        compiled(torch.ones(2))
    assert weft.explain(compiled).kernels


@pytest.mark.parametrize("is_terminal", [True, False])
def test_progress_shows_only_on_a_terminal(is_terminal, monkeypatch):
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr("sys.stderr", stream)
    monkeypatch.setattr("torchweft.core.progress.QUIET_SECONDS", 0.001)
    monkeypatch.setattr("torchweft.core.progress._TICK_SECONDS", 0.001)
    threads = set(threading.enumerate())
    weft.compile(lambda x: (x @ x).softmax(0).cumsum(1) * 1.375)(torch.ones(3, 3))
    assert ("Weft is compiling" in stream.getvalue()) if is_terminal else not stream.getvalue()
    assert not [t for t in set(threading.enumerate()) - threads if "tick" in t.name]


def browse(page, fragment):
    """The document once its script has run."""
    chromium = shutil.which("chromium") or pytest.fail("needs chromium on PATH")
    quiet = "gpu quic background-networking component-update sync"
    command = [chromium, "--headless", "--no-first-run", f"--user-data-dir={page.parent / 'user'}"]
    command += [f"--disable-{feature}" for feature in quiet.split()]
    command += ["--no-sandbox"] if os.geteuid() == 0 else []
    command += ["--dump-dom", f"{page.as_uri()}#{fragment}"]
    return subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout


@pytest.mark.browser
def test_the_page_links_a_line_to_its_kernels_and_their_code(tmp_path):
    report, page = weft.explain(run_troubled(4)), tmp_path / "naïve report.html"
    state = torch.get_rng_state()
    report.save_html(page)
    text = page.read_text(encoding="utf-8")
    assert torch.equal(state, torch.get_rng_state())
    assert "not timed" not in text and text.count("<svg") == 4
    assert not re.search(r'<(img|link)|(src|href)="(?!#)', text)

    document = browse(page, re.search(r'href="#(line-\d+)".*y\.sin', text)[1])
    rows = re.findall(r'<a class="row([^>]*)>\s*<code>(\w+)', document)
    line = line_of(troubled, "y.sin")
    made = [k for k in report.kernels if any(x.endswith(line) for x in k.lines)]
    assert [name for tag, name in rows if "hidden" not in tag] == [k.name for k in made]
    assert unescape(re.search(r'id="listing">(.*?)</pre>', document, re.S)[1]) == made[0].source
    assert "<title>Weft report</title>" in document
    stage = re.search(r'href="#(stage-0-\d+)">lower ', text)[1]
    assert "# after lower" in re.search(r"</nav>\s*<pre.*", browse(page, stage))[0]


def test_the_page_takes_a_real_profile(tmp_path):
    compiled, x = weft.compile(lambda x: x.sin()), torch.ones(5)
    profile = weft.explain(compiled).profile(x)
    weft.explain(compiled).save_html(tmp_path / "page.html", profile)
    assert f'data-time="{-profile.kernels[0].seconds}"' in (tmp_path / "page.html").read_text()


@pytest.mark.browser
def test_a_page_of_2000_kernels_holds_repeated_code_once(huge, tmp_path):
    huge.save_html(page := tmp_path / "page.html")
    assert page.read_text().count("nest.h") == 1
    assert re.search(r'id="about">(\w+)', browse(page, "kernel-1999"))[1] == "weft_39_49"
