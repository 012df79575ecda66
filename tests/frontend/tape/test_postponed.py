"""Logits that are held but not read cost no rows, and are right whenever they are read."""

import threading

import pytest
import torch
import torch.nn.functional as F
from against_eager import assert_same, compare_training
from programs.masked import IGNORED, skipping_any_product
from torch import nn, optim

import torchweft
from torchweft.frontend.tape import postponed


@pytest.fixture(autouse=True)
def small_logits_are_postponed(monkeypatch):
    monkeypatch.setattr(postponed, "LEAST_BYTES", 0)
    with skipping_any_product():
        yield


def learner(before_the_update=lambda logits: None):
    body, head = nn.Linear(8, 8).double(), nn.Linear(8, 16).double()
    optimizer = optim.SGD([*body.parameters(), *head.parameters()], 0.5)

    def step():
        labels = torch.randint(16, (40,)).where(torch.randperm(40) < 9, IGNORED)
        logits = head(body(torch.randn(40, 8, dtype=torch.float64)).tanh())
        loss = F.cross_entropy(logits, labels)
        loss.backward()
        extra = before_the_update(logits)
        optimizer.step()
        optimizer.zero_grad()
        loss.item()
        return logits, extra

    return step, head, optimizer


def in_a_thread(logits):
    found = []
    thread = threading.Thread(target=lambda: found.append(logits.sum().item()))
    thread.start()
    thread.join()
    return found


def test_logits_are_right_however_late_they_are_read():
    reads = [lambda x: x.sum().item(), torch.Tensor.tolist, in_a_thread, lambda x: x.is_leaf]

    def loop():
        step, head, _ = learner()
        seen = []
        for read in reads:
            for _ in range(3):
                step()
            logits, _ = step()
            kinds.append(type(logits))
            step()
            head.load_state_dict({name: -x for name, x in head.state_dict().items()})
            seen.append(read(logits))
        return seen, step()[0], head.state_dict()

    kinds = []
    report = compare_training(loop)
    assert [kind is torch.Tensor for kind in kinds] == [True] * 4 + [False] * 4
    assert "%" in report.skipped_rows[0]


def test_logits_can_become_the_data_of_another_tensor():
    """That setter asks no handler of its value."""

    def loop():
        step, kept = learner()[0], torch.zeros(1, dtype=torch.float64)
        kept.data = [step()[0] for _ in range(3)][-1]
        return kept.tolist()

    compare_training(loop)


def test_logits_that_every_step_reads_become_an_output():
    def loop():
        step, _, _ = learner()
        return [step()[0].tolist() for _ in range(9)]

    assert compare_training(loop).compilations == 2


@pytest.mark.parametrize(
    "use", [lambda logits: logits.data.mul_(2).sum(), lambda logits: logits.detach()[0]]
)
def test_logits_that_are_written_or_viewed_are_not_postponed(use):
    def loop():
        step, _, _ = learner(use)
        logits, extra = [step() for _ in range(4)][-1]
        extra.zero_()
        return logits.detach()

    assert compare_training(loop).compilations == 1


def test_a_compiled_step_returns_a_plain_tensor():
    def last_logits(wrap):
        torch.manual_seed(0)
        step = wrap(*learner())
        return [step()[0] for _ in range(3)][-1]

    logits = last_logits(torchweft.compile_step)
    assert type(logits) is torch.Tensor and logits.requires_grad
    assert_same(logits, last_logits(lambda step, *_: step))
