"""Graphs with tensors on two devices: segments, transfers, and the order of waits."""

import copy

import pytest
import torch
from simulated import cross_entropy
from torch import nn
from torch.testing import assert_close
from torch.utils._pytree import tree_map_only

import torchweft as weft


def on_host(tree):
    return tree_map_only(torch.Tensor, lambda tensor: tensor.cpu(), tree)


def transfers(gpu):
    return [entry for entry in gpu.log if entry != "launch"]


class Lookup(nn.Module):
    """A table that stays on the host, before a network on another device."""

    def __init__(self, device):
        super().__init__()
        self.device, self.table = device, nn.Embedding(20, 6)
        self.weight = nn.Parameter(torch.randn(6, 4).to(device))

    def forward(self, ids, labels):
        logits = self.table(ids).tanh().to(self.device) @ self.weight
        return cross_entropy(logits, labels.to(self.device))


def batch():
    return torch.randint(20, (9,)), torch.randint(4, (9,))


def twins(device):
    torch.manual_seed(1)
    ours = Lookup(device)
    torch.manual_seed(1)
    return ours, Lookup("cpu")


def test_a_table_on_the_host_feeds_a_network_on_the_device(second_device):
    ours, theirs = twins(second_device)
    compiled, args = weft.compile(ours, fullgraph=True), batch()
    found, expected = compiled(*args), theirs(*args)
    found.backward(), expected.backward()
    assert (found.device.type, ours.table.weight.grad.device.type) == (second_device, "cpu")
    gradients = [[p.grad for p in model.parameters()] for model in (ours, theirs)]
    assert_close(on_host((found, gradients[0])), (expected, gradients[1]))
    assert weft.explain(compiled).fallbacks == []


def test_a_whole_step_trains_on_both_devices(second_device):
    def trainer(model):
        optimizer = torch.optim.AdamW(model.parameters(), 0.1, foreach=False)

        def step(ids, labels):
            loss = model(ids, labels)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss.detach()

        return step, model, optimizer

    ours, theirs = twins(second_device)
    compiled, eager = weft.compile_step(*trainer(ours)), trainer(theirs)[0]
    batches = [batch() for _ in range(6)]
    assert_close(on_host([compiled(*b) for b in batches]), [eager(*b) for b in batches])
    assert_close(on_host(list(ours.parameters())), list(theirs.parameters()))
    assert weft.explain(compiled).kernels and weft.explain(compiled).fallbacks == []

    before = copy.deepcopy(on_host([p.detach() for p in ours.parameters()]))
    with pytest.raises(IndexError):
        compiled(batches[0][0], batches[0][1] + 4)
    assert_close(on_host(list(ours.parameters())), before, rtol=0, atol=0)


def test_an_expanded_input_of_a_half_precision_module_on_the_host(second_device):
    class Spread(nn.Module):
        def __init__(self):
            super().__init__()
            self.gain = nn.Parameter(torch.randn(512))

        def forward(self, x, device):
            return x.unsqueeze(0).expand(4, 4, 512).to(device) * self.gain.to(device)

    module, x = Spread().half(), torch.randn(4, 512).half().requires_grad_()
    results = []
    for run, device in ((weft.compile(module, fullgraph=True), second_device), (module, "cpu")):
        out = run(x, device)
        assert out.device.type == device
        results.append(on_host((out, torch.autograd.grad(out.sum(), (x, module.gain)))))
    assert_close(*results)


def test_a_scalar_on_the_host_goes_into_a_kernel_on_the_device(second_device):
    def fn(x, scale):
        return (x * scale.exp()).sum(1).cpu().sin()

    x, scale = torch.randn(5, 7), torch.tensor(0.3, requires_grad=True)
    found, expected = weft.compile(fn)(x.to(second_device), scale), fn(x, scale)
    slopes = [torch.autograd.grad(out.sum(), scale) for out in (found, expected)]
    assert_close((found, slopes[0]), (expected, slopes[1]))


def test_a_copy_into_an_input_on_the_other_device(second_device):
    def fn(near, far):
        old = far.to("cpu", copy=True)
        far[1:].copy_(near[:2].t().t() * 2)
        near.copy_(old)

    near, far = torch.randn(3, 4), torch.randn(3, 4)
    ours = near.clone(), far.to(second_device)
    weft.compile(fn, fullgraph=True)(*ours), fn(near, far)
    assert_close(on_host(ours), (near, far))


def test_only_distinct_elements_travel(simulated):
    x = torch.randn(4, 100)
    out = weft.compile(lambda x: x[:, ::10].expand(3, 4, 10).to("meta") + 1)(x)
    assert transfers(simulated) == ["upload 40 torch.float32"]
    assert_close(out.cpu(), x[:, ::10].expand(3, 4, 10) + 1)


def test_a_move_to_the_same_device_is_free(simulated):
    x = torch.randn(8).to("meta")
    out = weft.compile(lambda x: x.sin().to("meta").to("meta", copy=True) + 1)(x)
    assert simulated.log == ["launch"]
    assert_close(out.cpu(), x.cpu().sin() + 1)


def test_the_device_gets_all_its_work_before_the_host_waits(simulated):
    def fn(a, b, c, device):
        first = a.to(device).exp().cpu() + 1
        second = (b * 2).to(device).cumsum(0).cpu()
        return first, second, c.tanh()

    args = torch.randn(3), torch.randn(4000), torch.randn(5)
    compiled = weft.compile(fn)
    assert_close(compiled(*args, "meta"), fn(*args, "cpu"), rtol=1e-4, atol=1e-4)
    kinds = [entry.split()[0].replace("stall", "wait") for entry in simulated.log]
    assert list(dict.fromkeys(kinds)) == ["upload", "launch", "download", "wait"]
    assert kinds == sorted(kinds, key=kinds.index)
    assert [kinds.count(kind) for kind in ("upload", "download", "wait")] == [2, 2, 2]


def test_nothing_waits_for_a_result_that_stays_on_the_device(simulated):
    weft.compile(lambda x: x.to("meta").softmax(0))(torch.randn(9))
    assert simulated.cuda.stream.queue and not {"wait", "stall"} & {*simulated.log}


def test_a_backward_does_not_repeat_a_transfer(simulated):
    x = torch.randn(30, requires_grad=True)
    out = weft.compile(lambda x: x.to("meta").sin())(x)
    simulated.log.clear()
    out.backward(torch.ones_like(out))
    assert transfers(simulated) == ["download 30 torch.float32", "stall"]
    assert_close(x.grad, x.cos())


def test_a_device_with_no_target_runs_in_pytorch_and_is_listed():
    compiled = weft.compile(lambda x: (x.sin().to("meta").cos(), x.exp()))
    far, near = compiled(torch.zeros(3))
    assert far.is_meta and near.tolist() == [1, 1, 1]
    assert "no target for meta" in str(weft.explain(compiled))
