"""What changes on a processor with many cores. The threads here share whatever cores there are."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import torchweft as weft
from torchweft.targets.cpu import launch


@pytest.fixture
def tables(monkeypatch):
    """Those that are made, while PyTorch has 16 threads."""
    made, make, threads = [], launch.NativeTables, torch.get_num_threads()
    monkeypatch.setattr(launch, "NativeTables", lambda x, y: made.append(x) or make(x, y))
    torch.set_num_threads(16)
    yield made
    torch.set_num_threads(threads)


def threads_of(tables):
    return max(kernel[6] for kernel in tables[-1].kernels)


def is_sorted(tables):
    return any(step[-1] for step in tables[-1].steps)


def test_a_kernel_gets_more_threads_as_its_work_grows(tables):
    compiled, threads = weft.compile(lambda x: x.exp().softmax(1), dynamic=True), []
    for power in range(2, 14):
        x = torch.randn(1 << power, 100)
        assert_close(compiled(x), x.exp().softmax(1))
        threads.append(threads_of(tables))
    assert threads == sorted(threads) and threads[0] == 1 and threads[-1] == 16
    assert len(set(threads)) > 2


def test_a_long_scatter_is_sorted_by_task_and_adds_in_the_same_order(tables):
    def scatter(into, index, terms):
        return into.index_add(0, index, terms)

    compiled = weft.compile(scatter, dynamic=True)
    for rows, edges, most, sorts in [
        (1001, 500, 1001, False),
        (1001, 90_001, 1001, True),
        (1001, 90_001, 2, True),
        (13, 190_001, 13, True),
    ]:
        args = torch.randn(rows, 19), torch.randint(most, (edges,)), torch.randn(edges, 19)
        assert torch.equal(compiled(*args), scatter(*args)) and is_sorted(tables) == sorts
    args[1][77_777] = 13
    with pytest.raises((IndexError, RuntimeError), match="out of"):
        compiled(*args)


@pytest.mark.long
def test_sorted_scatters_among_other_nests(tables):
    def layer(x, table, source, target):
        summed = torch.zeros_like(x).index_add(0, target, x[source] * F.embedding(source, table))
        return (summed.tanh() * x).square().sum()

    x, table = (torch.randn(3000, 24, dtype=torch.float64, requires_grad=True) for _ in range(2))
    args = x, table, *torch.randint(3000, (2, 120_000))
    found, expected = (
        torch.autograd.grad(f(*args), (x, table)) for f in (weft.compile(layer), layer)
    )
    assert_close(found, expected)
    assert is_sorted(tables)
