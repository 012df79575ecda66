"""What steps contain, each compiled and compared with PyTorch."""

import collections
import copy
import cProfile
import dataclasses
import gc
import math
import weakref

import pytest
import torch
from step_jobs import Job, like_eager, plain_step, update
from torch import nn, optim
from torch.optim import swa_utils
from torch.utils.checkpoint import checkpoint

import torchweft as weft

Pair = collections.namedtuple("Pair", "x weight")
BF16 = {"rtol": 2e-2, "atol": 2e-3}


@dataclasses.dataclass(frozen=True)
class Batch:
    pair: Pair
    names: list


def test_nested_arguments_and_results():
    def step(job, batch, *, extra):
        out = job.net(batch.pair.x) * batch.pair.weight + extra["shift"]
        return {"all": Pair(update(job, out.mean()), [out.max(1), out.shape, None, 3])}

    def story(job):
        batches = [Batch(Pair(torch.randn(5, 3), 2), ["a"]) for _ in range(3)]
        return [job.run(batch, extra={"shift": torch.randn(4)}) for batch in batches]

    like_eager(step, story)


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("by", ["flag", "index", "counter"])
def test_gradients_accumulate_across_calls(by, set_to_none):
    def step(job, x, signal):
        loss = job.net(x).square().mean()
        loss.backward()
        if by == "counter":
            job.calls += 1
        if signal if by == "flag" else (job.calls if by == "counter" else signal) % 3 == 0:
            nn.utils.clip_grad_value_(job.net.parameters(), 0.1)
            job.optimizer.step()
            job.optimizer.zero_grad(set_to_none)
        return loss.item()

    def story(job):
        signals = [{"flag": n % 3 == 0, "index": n, "counter": None}[by] for n in range(1, 15)]
        return [job.run(torch.randn(5, 3), signal) for signal in signals], job.calls

    like_eager(step, story, most=4, calls=lambda job: 0, close={"rtol": 1e-5, "atol": 1e-6})


def test_numbers_read_from_tensors_are_returned_and_summed():
    def step(job, x):
        loss = plain_step(job, x)
        job.total += loss.item() * len(x)
        job.last = loss
        return (
            loss.item(),
            float(loss),
            math.exp(loss),
            int(loss * 50),
            (x > 0).sum().item() / len(x),
        )

    def story(job):
        return job.train(6), job.total, job.last

    like_eager(
        step,
        story,
        most=2,
        total=lambda job: 0,
        last=lambda job: None,
        close={"rtol": 1e-5, "atol": 1e-6},
    )


def casting_step(job, x):
    with torch.autocast("cpu"):
        out = job.net(x)
    return update(job, out.float().square().mean()), out.detach()


def uncast_step(job, x):
    out = job.net(x)
    return update(job, out.float().square().mean()), out.detach()


def test_autocast_inside_the_step():
    like_eager(casting_step, close=BF16)


def test_autocast_round_the_step():
    def story(job):
        with torch.autocast("cpu", cache_enabled=False):
            return job.train()

    like_eager(uncast_step, story, close=BF16)


def test_precision_is_autocast_round_the_modules():
    expected = Job(casting_step).train()
    job = Job(uncast_step, options={"precision": "bf16"})
    torch.testing.assert_close(job.train(), expected, **BF16)
    assert job.net(torch.randn(2, 3)).dtype is torch.float32
    assert weft.explain(job.run).compilations == 1


def dropping_net():
    return nn.Sequential(nn.Linear(3, 4), nn.Dropout(0.5), nn.Tanh())


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_checkpoint_draws_eagers_numbers(reentrant):
    def step(job, x):
        out = checkpoint(job.net, x.requires_grad_(), use_reentrant=reentrant)
        return update(job, (out * torch.rand_like(out)).mean())

    like_eager(step, net=dropping_net, options={"eager_random": True})


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_checkpoint_draws_the_same_mask_twice(reentrant):
    def step(job, x):
        hidden = job.net[0](x)
        out = checkpoint(job.net[1], hidden, use_reentrant=reentrant)
        job.optimizer.zero_grad()
        out.sum().backward()
        return out.detach()

    job = Job(step, dropping_net, options={})
    for _ in range(4):
        (out,) = job.train(1)
        torch.testing.assert_close(job.net[0].bias.grad, 2.0 * (out != 0).sum(0))


@pytest.mark.parametrize("average", [None, swa_utils.get_ema_multi_avg_fn(0.9)], ids=["swa", "ema"])
def test_weight_averaging(average):
    def step(job, x):
        loss = plain_step(job, x)
        job.mean.update_parameters(job.net)
        return loss

    like_eager(
        step,
        lambda job: (job.train(6), job.mean.state_dict()),
        mean=lambda job: swa_utils.AveragedModel(job.net, multi_avg_fn=average),
    )


def test_updates_through_data():
    def step(job, x):
        loss = plain_step(job, x)
        for mean, p in zip(job.means, job.net.parameters(), strict=True):
            p.data.clamp_(-0.3, 0.3)
            mean.data = 0.9 * mean.data + 0.1 * p.data
        return loss

    like_eager(
        step,
        lambda job: (job.train(), job.means),
        means=lambda job: [p.detach().clone() for p in job.net.parameters()],
    )


def test_weights_are_perturbed_and_put_back():
    def step(job, x):
        job.net(x).square().mean().backward()
        saved = [(p, p.data.clone()) for p in job.net.parameters()]
        for p, _ in saved:
            p.data.add_(p.grad, alpha=0.05)
        job.net(x).square().mean().backward()
        for p, old in saved:
            p.data = old
        job.optimizer.step()
        job.optimizer.zero_grad()

    like_eager(step, most=2)  # Assigning to `data` cuts.


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_a_recurrent_layer_carries_its_state_across_calls(kind):
    def step(job, x):
        out, hidden = job.net(x[:2, None], job.hidden)
        job.hidden = tuple(h.detach() for h in hidden) if kind is nn.LSTM else hidden.detach()
        return update(job, out.square().mean())

    like_eager(
        step, lambda job: (job.train(), job.hidden), net=lambda: kind(3, 2), hidden=lambda job: None
    )


def test_a_record_is_updated_in_place_returned_and_replaced():
    def step(job, x):
        job.sums["loss"] += plain_step(job, x)
        job.sums["seen"] += len(x)
        return job.sums

    def story(job):
        found = []
        for _ in range(4):
            job.sums = {"loss": torch.zeros(()), "seen": 0}
            found += [copy.deepcopy(job.train(1)) for _ in range(2)], job.sums
        return found

    like_eager(step, story, most=2)


def test_sizes_vary_down_to_one():
    def story(job):
        sizes = [(4, 4), (4, 4), (5, 4), (6, 6), (2, 7), (3, 3), (1, 5), (9, 2), (1, 8), (8, 9)]
        return [job.run(torch.randn(*size, 3)) for size in sizes]

    like_eager(story=story, most=4)


def test_versions_are_bumped_and_nothing_is_kept_from_a_call():
    job = Job(optimizer=lambda net: optim.Adam(net.parameters()), options={})
    job.train(1)
    batch = torch.randn(5, 3)
    stale = job.net(batch.clone().requires_grad_()).sum()
    kept = [weakref.ref(job.run(batch)), weakref.ref(batch)]
    del batch
    gc.collect()
    assert [ref() for ref in kept] == [None, None]
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


@pytest.mark.parametrize("name", ["bert", "gpt2"])
def test_hugging_face_models_on_padded_batches(name):
    import transformers

    def net():
        if name == "gpt2":
            config = transformers.GPT2Config(
                vocab_size=11, n_positions=16, n_embd=8, n_layer=1, n_head=2, use_cache=False
            )
            return transformers.GPT2LMHeadModel(config).eval()
        config = transformers.BertConfig(
            vocab_size=11,
            hidden_size=8,
            num_hidden_layers=1,
            num_attention_heads=2,
            intermediate_size=8,
        )
        return transformers.BertForMaskedLM(config).eval()

    def step(job, batch):
        out = job.net(**batch, labels=batch.input_ids)
        update(job, out.loss)
        return out

    def story(job):
        found = []
        for length in (5, 5, 7, 9, 3, 6):
            mask = (torch.arange(length) < torch.tensor([[length], [2], [3]])).long()
            ids = torch.randint(11, mask.shape)
            out = job.run(transformers.BatchEncoding({"input_ids": ids, "attention_mask": mask}))
            found.append((out.loss.detach(), out["logits"].detach()))
        return found

    like_eager(step, story, net=net, most=2)


def test_a_step_compiles_under_cprofile_which_goes_on_afterwards():
    with cProfile.Profile() as profile:
        like_eager()
        math.cbrt(8)
    assert any("cbrt" in str(entry.code) for entry in profile.getstats())
