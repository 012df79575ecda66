"""`training()` finds the steps of a loop, and `torchweft run` runs a script under it."""

import contextlib
import copy
import pickle
import signal
import subprocess
import sys
import warnings

import pytest
import torch
from against_eager import compare_training
from step_jobs import small_net
from torch import nn, optim

import torchweft as weft
from torchweft.frontend.tape import ledger


def learn(optimizer, loss):
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()


def test_accumulated_batches_share_a_program_and_evaluation_costs_none():
    def loop():
        net, scores = small_net(), []
        optimizer = optim.AdamW(net.parameters())
        for step in range(9):
            for _ in range(3):
                net(torch.randn(5, 3)).square().mean().backward()
            nn.utils.clip_grad_norm_(net.parameters(), 0.1)
            optimizer.step()
            net.zero_grad()
            with torch.no_grad():
                scores += [net(torch.randn(7, 3)).sum().item() for _ in range(4 * (step % 4 == 2))]
        return scores, net.state_dict()

    report = compare_training(loop)
    assert (report.compilations, report.cuts) == (2, [])


def test_two_optimizers_and_a_teacher():
    def loop():
        maker, critic = nn.Linear(2, 3), small_net()
        for_maker, for_critic = (optim.SGD(net.parameters(), 0.1) for net in (maker, critic))
        for _ in range(7):
            with torch.no_grad():
                fake = maker(torch.randn(5, 2))
            critic.zero_grad()
            learn(for_critic, critic(fake).mean())
            learn(for_maker, -critic(maker(torch.randn(5, 2))).square().mean())
        return maker.state_dict(), critic.state_dict()

    assert compare_training(loop).compilations == 3


def test_an_evaluation_is_not_compiled_although_every_step_has_a_teacher():
    def loop():
        teacher, net = small_net(), small_net()
        optimizer = optim.SGD(net.parameters(), 0.1)
        for x in torch.randn(6, 5, 3):
            with torch.no_grad():
                wanted = teacher(x)
            learn(optimizer, (net(x) - wanted).square().mean())
        with torch.no_grad():
            return [net(x).sum().item() for x in torch.randn(5, 7, 3)], net.state_dict()

    assert compare_training(loop).compilations == 2


def test_lengths_vary_and_a_read_of_the_batch_costs_no_cut():
    def loop():
        net, counts = nn.Sequential(nn.Embedding(9, 3), small_net()), []
        optimizer = optim.SGD(net.parameters(), 0.1)
        for length in (4, 4, 4, 4, 5, 9, 7, 3, 12, 6):
            ids = torch.randint(9, (2, length))
            out = net(ids).view(2 * length, 4)
            counts.append((ids > 0).sum().item())
            learn(optimizer, (out * (ids > 0).view(-1, 1)).square().sum() / counts[-1])
        return counts, net.state_dict()

    report = compare_training(loop)
    assert (report.compilations, report.cuts) == (2, [])
    assert report.compile_seconds > 0 and 0 < report.kernel_share < 1 and report.speedup > 0


def test_nothing_of_it_stays_on_an_optimizer_or_its_copies():
    def loop():
        net = nn.DataParallel(small_net())
        optimizer = optim.Adam(net.parameters())
        losses = [learn(optimizer, net(torch.randn(5, 3)).sum()) for _ in range(4)]
        copies.extend([optimizer, copy.deepcopy(optimizer), pickle.loads(pickle.dumps(optimizer))])
        return losses

    copies = []
    assert compare_training(loop).compilations == 1
    assert not [x for x in copies if {"step", "zero_grad"} & vars(x).keys()]


def test_precision_casts_the_modules():
    def loop(cast):
        net = small_net()
        optimizer, kinds = optim.SGD(net.parameters(), 0.1), []
        for _ in range(4):
            with cast:
                out = net(torch.randn(5, 3))
            kinds.append(out.dtype)
            learn(optimizer, out.float().sum())
        return kinds

    with weft.training(precision="bf16") as run:
        assert loop(contextlib.nullcontext()) == [torch.bfloat16] * 4
    assert weft.explain(run).compilations == 1 and not torch.is_autocast_enabled("cpu")


def test_a_loop_that_is_mostly_python_keeps_only_its_optimizer_compiled(monkeypatch):
    monkeypatch.setattr(ledger, "_WINDOW", 6)

    def loop():
        net, noise = small_net(), torch.zeros(3)
        optimizer = optim.Adam(net.parameters())
        for _ in range(10):
            for _ in range(200):
                noise = noise / 2 + 1
            learn(optimizer, net(noise).sum())
        modes.append(torch._C._len_torch_function_stack())
        return net.state_dict()

    modes = []
    with pytest.warns(UserWarning, match="only the optimizers' steps"):
        assert compare_training(loop).compilations == 2
    assert modes == [0, 0]


def test_rollouts_between_steps_count_against_watching(monkeypatch):
    monkeypatch.setattr(ledger, "_WINDOW", 4)
    monkeypatch.setattr(ledger, "_LONG_TRIAL", 2)

    def loop():
        net, noise = small_net(), torch.zeros(3)
        optimizer = optim.Adam(net.parameters())
        for step in range(11):
            for _ in range(1000 if step == 5 else 0):
                noise = noise / 2 + 1
            modes.append(torch._C._len_torch_function_stack())
            learn(optimizer, net(torch.randn(5, 3)).sum())
        return net.state_dict()

    modes = []
    with pytest.warns(UserWarning, match="only the optimizers' steps"):
        compare_training(loop)
    assert sum(modes) == 8


def test_a_long_loop_times_two_of_its_steps_in_pytorch(monkeypatch):
    monkeypatch.setattr(ledger, "_TIMED_IN_EAGER", range(4, 6))

    def loop():
        net = small_net()
        optimizer = optim.Adam(net.parameters())
        for _ in range(9):
            modes.append(torch._C._len_torch_function_stack())
            learn(optimizer, net(torch.randn(5, 3)).sum())
        return net.state_dict()

    modes = []
    assert "two steps that ran in PyTorch" in str(compare_training(loop))
    assert modes[9:] == [0, 1, 1, 1, 1, 0, 0, 1, 1]


def test_it_says_when_it_compiled_nothing():
    with warnings.catch_warnings(record=True, action="always") as caught, weft.training():
        assert torch._C._len_torch_function_stack() == 0
        small_net()(torch.ones(3)).sum().backward()
    assert [(w.filename, "took a step" in str(w.message)) for w in caught] == [(__file__, True)]


MODULE = """
import os, signal, sys
print(__name__, sys.argv[1:], os.path.basename(sys.argv[0]), flush=True)
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits none.
os.kill(os.getpid(), signal.SIGINT)
"""


def test_the_command_runs_a_module_and_keeps_its_signal(tmp_path):
    (tmp_path / "train.py").write_text(MODULE)
    command = [sys.executable, "-m", "torchweft", "run", "-m", "train", "-m", "--dynamic"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.stdout == "__main__ ['-m', '--dynamic'] train.py\n"
    assert done.returncode == -signal.SIGINT and "compiled nothing" in done.stderr
