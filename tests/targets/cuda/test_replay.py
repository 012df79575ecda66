"""A warm step as one CUDA graph."""

import pytest
import torch
import torch.nn.functional as F
from simulated import cross_entropy
from torch.testing import assert_close

import torchweft as weft

SEEN = []


@torch.library.custom_op("replay::note", mutates_args=())
def note(x: torch.Tensor) -> None:
    SEEN.append(x.to("cpu", copy=True))


note.register_fake(lambda x: None)
weft.register_effect(note)


class Job:
    def __init__(self, device, watch=lambda x: None, **options):
        torch.manual_seed(0)
        self.device, self.weight = device, torch.randn(5, 3).to(device).requires_grad_()
        self.optimizer = torch.optim.Adam([self.weight], 0.1, foreach=False)

        def step(x, y):
            logits = x.tanh() @ self.weight
            watch(logits.detach())
            loss = cross_entropy(logits, y)
            loss.backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            return loss.detach()

        self.step = step if device == "cpu" else weft.compile_step(step, self.optimizer, **options)

    def call(self, size=7, shift=0):
        x, y = torch.randn(size, 5), torch.randint(3, (size,)) + shift
        self.optimizer.param_groups[0]["lr"] *= 0.7
        return self.step(x.to(self.device), y.to(self.device))

    def train(self, sizes=(7,) * 6):
        losses = [self.call(size) for size in sizes]
        assert self.device == "cpu" or weft.explain(self.step).kernels
        return [loss.cpu() for loss in losses], self.weight.detach().cpu()


@pytest.mark.parametrize("sizes", [(7,) * 6, (7, 7, 7, 4, 7, 4, 7, 4, 7)])
def test_a_replay_sees_each_batch_and_rate_and_keeps_earlier_results(second_device, sizes):
    assert_close(Job(second_device).train(sizes), Job("cpu").train(sizes))


def test_a_warm_step_is_one_replay(simulated):
    job = Job("meta")
    job.train()
    assert simulated.log.count("record") == 1
    simulated.log.clear()
    job.call()
    assert [entry.split()[0] for entry in simulated.log] == [
        "upload",
        "replay",
        "download",
        "stall",
    ]


def test_each_replay_draws_fresh_numbers(second_device):
    step, ones = weft.compile_step(lambda x: F.dropout(x, 0.5)), torch.ones(64).to(second_device)
    step(ones)
    masks = {tuple(mask.cpu().tolist()) for mask in [step(ones) for _ in range(5)]}
    assert len(masks) == 5 and weft.explain(step).kernels


def test_a_weight_that_moves_is_followed(second_device):
    def story(job):
        job.train()
        job.weight.data = job.weight.detach() * 2
        return job.train()

    assert_close(story(Job(second_device)), story(Job("cpu")))


def test_a_bad_label_in_a_replay_raises_and_changes_nothing(second_device):
    def story(job):
        job.train()
        with pytest.raises(IndexError, match="out of bounds"):
            job.call(shift=3)
        return job.train()

    assert_close(story(Job(second_device)), story(Job("cpu")))


def test_an_effect_splits_the_replay(simulated):
    results = []
    for device in ("cpu", "meta"):
        SEEN.clear()
        job = Job(device, note)
        results.append((job.train(), SEEN.copy()))
    assert_close(*results)
    simulated.log.clear()
    job.call()
    assert simulated.log.count("replay") == 2 and "launch" not in simulated.log


def test_graphs_can_be_turned_off(simulated):
    assert_close(Job("meta", cuda_graphs=False).train(), Job("cpu").train())
    assert "launch" in simulated.log and "record" not in simulated.log


def test_another_stream_launches_kernels_one_by_one(simulated):
    job = Job("meta")
    job.train()
    simulated.log.clear()
    simulated.cuda.synchronize()
    simulated.cuda.stream = simulated.cuda.Stream()
    job.call()
    assert "launch" in simulated.log and "replay" not in simulated.log
