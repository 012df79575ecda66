"""A compiled module is still a module: it is named, copied, saved and sent to workers."""

import copy
import io

import pytest
import torch
from torch import nn
from torch.func import functional_call
from torch.testing import assert_close
from torch.utils.data import DataLoader, Dataset

import torchweft as weft


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(64, 64), nn.BatchNorm1d(64)

    def forward(self, x):
        return self.norm(self.linear(x)).tanh()


def in_place(module):
    module.compile(backend="weft")
    return module


def with_torch(module):
    return torch.compile(module, backend="weft")


def reloaded(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


every_way = pytest.mark.parametrize("compile", [weft.compile, with_torch, in_place])


@pytest.mark.parametrize("compile", [weft.compile, in_place])
@pytest.mark.parametrize("place", [lambda net: net, nn.Sequential], ids=["alone", "in a parent"])
def test_checkpoints_pass_between_compiled_and_plain(compile, place):
    compiled, plain, other = place(compile(Net())), place(Net()), place(Net())
    assert list(compiled.state_dict()) == list(plain.state_dict())
    assert dict(compiled.named_parameters()).keys() == dict(plain.named_parameters()).keys()
    compiled.load_state_dict(reloaded(plain.state_dict()))
    x = torch.randn(8, 64)
    assert_close(compiled(x), plain(x))
    other.load_state_dict(compiled.state_dict())
    assert_close(other.state_dict(), plain.state_dict())
    with pytest.raises(RuntimeError, match=r"(?s)Missing.*linear\.bias"):
        compiled.load_state_dict({k: v for k, v in plain.state_dict().items() if "bias" not in k})


@pytest.mark.parametrize("place", [lambda net: net, nn.Sequential], ids=["alone", "in a parent"])
def test_a_checkpoint_of_torch_compile_loads(place):
    net, ours = Net(), Net()
    checkpoint = place(with_torch(net)).state_dict()
    place(weft.compile(ours)).load_state_dict(checkpoint)
    assert_close(ours.state_dict(), net.state_dict())
    assert all("_orig_mod." in key for key in checkpoint)


def test_the_names_of_a_compiled_module_reach_its_own_tensors():
    net, x = nn.BatchNorm1d(4).eval(), torch.randn(8, 4).double()
    compiled = weft.compile(net).double()
    others = {name: tensor + 1 for name, tensor in compiled.state_dict().items()}
    assert_close(functional_call(compiled, others, x), functional_call(net, others, x))
    nn.Sequential(compiled).load_state_dict({f"0.{name}": x for name, x in others.items()})
    assert_close(net.state_dict(), others)
    with pytest.raises(RuntimeError, match=r"(?s)Unexpected.*extra"):
        nn.Sequential(compiled).load_state_dict({"0.extra": x})


@every_way
@pytest.mark.parametrize("duplicate", [copy.deepcopy, reloaded])
def test_a_copy_trains_by_itself(compile, duplicate):
    net, x = Net(), torch.randn(8, 64)
    compiled = compile(net)
    compiled(x)
    twin, eager, before = duplicate(compiled), Net(), copy.deepcopy(net.state_dict())
    eager.load_state_dict(before)
    for model in (twin, eager):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(2):
            (model(x) - x).square().mean().backward()
            optimizer.step()
    assert_close(list(twin.state_dict().values()), list(eager.state_dict().values()))
    assert_close(net.state_dict(), before, rtol=0, atol=0)


@every_way
def test_a_compiled_module_joins_a_step_and_still_compiles_outside_it(compile):
    def losses(model, compile_step):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)

        def step():
            optimizer.zero_grad()
            (loss := (model(x) - x).square().mean()).backward()
            optimizer.step()
            return loss.detach()

        run = compile_step(step, model, optimizer)
        return [run() for _ in range(3)]

    net, x = Net(), torch.randn(8, 64)
    compiled = compile(copy.deepcopy(net))
    assert_close(losses(compiled, weft.compile_step), losses(net, lambda step, *_: step))
    before = weft.explain().compilations
    assert_close(compiled.eval()(x), net.eval()(x))
    assert weft.explain().compilations == before + 1


class Features(Dataset):
    def __init__(self, model):
        self.model, self.batches = model, torch.randn(4, 2048, 64)

    def __len__(self):
        return len(self.batches)

    @torch.no_grad()
    def __getitem__(self, n):
        return self.model(self.batches[n])


@every_way
def test_forked_workers_run_a_module_that_has_run_on_threads(compile):
    """The parent's OpenMP threads do not exist in a fork, and its outputs come from a pool."""
    net = Net().eval()
    features = Features(compile(copy.deepcopy(net)))
    features[0]
    loader = DataLoader(features, num_workers=2, multiprocessing_context="fork", timeout=120)
    assert_close(torch.cat(list(loader)), torch.stack([*map(net, features.batches)]))


@pytest.mark.long
def test_a_spawned_worker_gets_modules_compiled_in_every_way():
    net = Net().eval()
    ways = (weft.compile, with_torch, in_place)
    parts = [Features(compile(copy.deepcopy(net))) for compile in ways]
    for part in parts:
        part[0]
    loader = DataLoader(
        torch.utils.data.ConcatDataset(parts), num_workers=1, multiprocessing_context="spawn"
    )
    expected = [net(batch) for part in parts for batch in part.batches]
    assert_close(torch.cat(list(loader)), torch.stack(expected))
