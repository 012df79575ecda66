"""Training goes on through crowds, interrupts and a missing compiler."""

import copy
import itertools
import json
import os
import shlex
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import torchweft as weft

DOORS = ["backend", "step"]


class Job:
    def __init__(self, door=None, first=lambda: nn.Linear(4, 4)):
        torch.manual_seed(0)
        self.net = nn.Sequential(first(), nn.LayerNorm(4), nn.GELU())
        self.batch = torch.randn(6, 4)
        optimizer = self.optimizer = torch.optim.SGD(self.net.parameters(), 0.1, momentum=0.9)
        model = weft.compile(self.net) if door == "backend" else self.net

        def step(x):
            optimizer.zero_grad()
            loss = model(x).square().mean()
            loss.backward()
            optimizer.step()
            return loss.detach()

        self.step = weft.compile_step(step, model, optimizer) if door == "step" else step
        self.compiled = self.step if door == "step" else model

    def train(self, steps=3):
        return [self.step(self.batch).item() for _ in range(steps)]

    def goes_on_like_eager(self):
        eager = Job()
        eager.net.load_state_dict(self.net.state_dict())
        eager.optimizer.load_state_dict(copy.deepcopy(self.optimizer.state_dict()))
        assert_close(torch.tensor(self.train()), torch.tensor(eager.train()))
        assert_close(self.net.state_dict(), eager.net.state_dict())
        assert weft.explain(self.compiled).kernels


def losses_through(door):
    """With no matrix product, whose routine is slow to compile eight times."""
    return Job(door, nn.Identity).train()


def set_compiler(folder, monkeypatch, script):
    compiler = folder / "compiler"
    compiler.write_text(f"#!/bin/sh\n{script}\n")
    compiler.chmod(0o700)
    monkeypatch.setenv("CC", shlex.quote(str(compiler)))
    monkeypatch.setenv("TORCHWEFT_CACHE_DIR", str(folder / "mémoire cachée"))


@pytest.mark.long
def test_eight_processes_fill_a_cold_cache_and_a_second_run_starts_no_compiler(
    tmp_path, monkeypatch
):
    log = tmp_path / "runs"
    set_compiler(tmp_path, monkeypatch, f'echo >> {shlex.quote(str(log))}; exec cc "$@"')
    script = (
        "import json, multiprocessing, sys, test_faults\n"
        "doors = sys.argv[1:]\n"
        "test_faults.losses_through(None)  # PyTorch's lazy imports, once for all.\n"
        "with multiprocessing.get_context('fork').Pool(len(doors)) as pool:\n"
        "    print(json.dumps(pool.map(test_faults.losses_through, doors, 1)))"
    )
    for doors in (["backend", *["step"] * 7], DOORS):
        count = len(doors)
        log.write_text("")
        output = subprocess.check_output(
            [sys.executable, "-c", script, *doors],
            cwd=os.path.dirname(__file__),
            env=os.environ | {"OMP_NUM_THREADS": "1", "PYTHONHASHSEED": str(count)},
        )
        assert_close(torch.tensor(json.loads(output)), torch.tensor([losses_through(None)] * count))
        assert bool(log.read_text()) == (count == 8)


@pytest.mark.parametrize("door", DOORS)
def test_the_toolchain_extra_trains_with_no_other_compiler(door, tmp_path, monkeypatch):
    monkeypatch.delenv("CC", raising=False)
    for name in ("PATH", "HOME", "XDG_CACHE_HOME"):
        monkeypatch.setenv(name, str(tmp_path))
    Job(door).goes_on_like_eager()
    assert list(tmp_path.iterdir()) == []


def test_threads_share_one_step():
    job, eager, start = Job("step"), Job(), threading.Barrier(4)

    def train(_):
        start.wait()
        return job.train(5)

    with ThreadPoolExecutor(4) as pool:
        losses = [loss for each in pool.map(train, range(4)) for loss in each]
    assert_close(torch.tensor(sorted(losses)), torch.tensor(sorted(eager.train(20))))
    assert_close(job.net.state_dict(), eager.net.state_dict())


@pytest.fixture
def ctrl_c():
    """A test runner's worker may ignore the signal."""
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    assert signal.signal(signal.SIGINT, handler) is signal.default_int_handler


@pytest.mark.parametrize("door", DOORS)
def test_ctrl_c_in_the_compiler_leaves_no_child_and_a_usable_model(
    door, ctrl_c, tmp_path, monkeypatch
):
    job, children = Job(door), tmp_path / "children"
    once = shlex.quote(str(tmp_path / "once"))
    with monkeypatch.context() as patch:
        script = f"echo $$ >> {shlex.quote(str(children))}; mkdir {once} && kill -INT $PPID"
        set_compiler(tmp_path, patch, f"{script}; exec sleep 60")
        with pytest.raises(KeyboardInterrupt):
            job.train()
    for child in children.read_text().split():
        with pytest.raises(ProcessLookupError):
            os.kill(int(child), 0)
    job.goes_on_like_eager()


@pytest.mark.parametrize("door", DOORS)
@pytest.mark.parametrize("operator", [0, 8, 16])
def test_ctrl_c_in_a_trace_waits_for_a_safe_moment(door, operator, ctrl_c, no_cached_programs):
    job, seen = Job(door), []
    emit = weft.frontend.tracing.recorder.Recorder.emit

    def interrupting(*args):
        if len(seen) == operator:
            signal.raise_signal(signal.SIGINT)
        seen.append(args)
        return emit(*args)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(weft.frontend.tracing.recorder.Recorder, "emit", interrupting)
        job.train()
    assert len(seen) > operator
    assert all(p.grad is None or type(p.grad) is torch.Tensor for p in job.net.parameters())
    job.goes_on_like_eager()


@pytest.mark.parametrize("door", DOORS)
def test_ctrl_c_in_any_of_wefts_functions_in_training_leaves_a_usable_model(door):
    job = Job(door)
    job.train()

    def interrupt_at(remaining):
        def trace(frame, event, _):
            nonlocal remaining
            code = frame.f_code
            if event == "call" and (
                code.co_filename.startswith(weft.__path__[0])
                or (door, code.co_name) == ("step", "__hash__")
            ):
                remaining -= 1
                if remaining == 0:
                    fired.append(True)
                    raise KeyboardInterrupt

        return trace

    previous = sys.gettrace()
    for call in itertools.count(1):
        fired, raised = [], False
        try:
            sys.settrace(interrupt_at(call))
            job.train(1)
        except KeyboardInterrupt:
            raised = True
        finally:
            sys.settrace(previous)
        assert raised == bool(fired)
        assert not torch._dynamo.config.allow_rnn
        if not fired:
            break
        job.goes_on_like_eager()
    assert call > 10
