"""`search_space`, and the profile that shows what there is to tune."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from against_eager import gradients, leaf
from torch.testing import assert_close

import torchweft as weft
from torchweft.targets import tuning
from torchweft.targets.bench import Choice
from torchweft.targets.cpu.target import CpuBench


def block(x, w):
    return F.layer_norm(F.gelu(x @ w), w.shape[1:]).square().mean(0)


def arguments():
    return leaf(1201, 67), leaf(67, 131)


def outputs_and_gradients(function, args):
    out = function(*args)
    return out, gradients(out, *args)


@pytest.fixture
def searches(monkeypatch, tmp_path):
    """The level of each search, in a cache that has none yet."""
    monkeypatch.setenv("TORCHWEFT_CACHE_DIR", str(tmp_path))
    levels, best = [], CpuBench.best
    monkeypatch.setattr(CpuBench, "best", lambda *args: levels.append(args[1]) or best(*args))
    return levels


def test_a_tuned_function_is_right_and_is_tuned_only_once(searches):
    args, state = arguments(), torch.get_rng_state()
    counts = []
    for _ in range(2):
        torch.compiler.reset()
        found = outputs_and_gradients(weft.compile(block, search_space=1), args)
        assert_close(found, outputs_and_gradients(block, args), rtol=1e-4, atol=1e-5)
        counts.append(len(searches))
    assert counts[0] == counts[1] > 0
    assert torch.equal(state, torch.get_rng_state())


def test_max_autotune_is_level_two(searches):
    args = arguments()
    assert_close(torch.compile(block, backend="weft", mode="max-autotune")(*args), block(*args))
    assert set(searches) == {2}


def test_a_candidate_with_a_wrong_result_is_not_chosen(searches, monkeypatch):
    launcher, chosen = CpuBench._launcher, []
    remembered = tuning._remembered

    def instant_unless_default(bench, kernel):
        is_default = (kernel.stretch, kernel.tactics) == Choice()
        return launcher(bench, kernel) if is_default else lambda: 0

    monkeypatch.setattr(CpuBench, "_launcher", instant_unless_default)
    monkeypatch.setattr(tuning, "_remembered", lambda *a: chosen.append(remembered(*a)) or Choice())
    weft.compile(block, search_space=2)(*arguments())
    assert set(chosen) == {Choice()}


def test_chosen_tactics_reach_the_products_and_repeat_bit_for_bit(searches, monkeypatch):
    launcher, args = CpuBench._launcher, (torch.randn(200, 700), torch.randn(700, 90))

    def slow_unless_shallowest(bench, kernel):
        return partial(launcher(bench, kernel)) if kernel.tactics & 4 else launcher(bench, kernel)

    def product(**options):
        torch.compiler.reset()
        return weft.compile(lambda x, w: x @ w, **options)(*args)

    monkeypatch.setattr(CpuBench, "_launcher", slow_unless_shallowest)
    monkeypatch.setattr(CpuBench, "_seconds", lambda _, run: 1 if isinstance(run, partial) else 2)
    plain, tuned = product(), product(search_space=1)
    monkeypatch.setattr(CpuBench, "_seconds", lambda *_: 1)
    assert_close(tuned, torch.mm(*args), rtol=1e-4, atol=1e-3)
    assert not torch.equal(tuned, plain)  # Shallower blocks sum in another order.
    assert torch.equal(tuned, product(search_space=1))


def test_a_profile_times_every_kernel_beside_its_floors():
    compiled, args = weft.compile(block), arguments()
    profile = weft.explain(compiled).profile(*args)
    kernels = weft.explain(compiled).kernels
    assert [timed.kernel for timed in profile.kernels] == kernels
    assert sum(kernel.flops for kernel in kernels) == 3 * 2 * 1201 * 67 * 131
    assert all(timed.seconds > 0 and timed.byte_floor > 0 for timed in profile.kernels)
    assert kernels[0].name in str(profile)


def test_kernels_show_by_name_in_the_profiler():
    compiled, args = weft.compile(block), arguments()
    compiled(*args)
    with torch.profiler.profile() as profile:
        compiled(*args)
    names = {kernel.name for kernel in weft.explain(compiled).kernels}
    assert names and names <= {event.name for event in profile.events()}
