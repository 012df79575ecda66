"""Sorting, histograms, bags and binary cross-entropy against eager, bad values included."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from against_eager import Together, assert_raises_like_eager, check, leaf

import torchweft

both_ways = pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.long)])


def check_sizes(cases, dynamic):
    together = Together(cases(5), dynamic=dynamic)
    for n in (5, 11) if dynamic else (5,):
        assert not together.check(cases(n)).library_calls


@both_ways
def test_sorting_and_counting(dynamic):
    def cases(n):
        ties = torch.randint(-3, 3, (n, 29)).float()
        ties[0, 5], ties[1, ::7], ties[2, 3] = math.nan, math.nan, -math.inf
        scores = leaf(n, 19)
        return [
            (lambda x: tuple(x.sort(stable=True)), ties),
            (lambda x: tuple(x.T.sort(dim=0, descending=True, stable=True)), ties),
            (lambda x: tuple(x.topk(3)), scores),
            (lambda x: tuple(x.topk(19, largest=False)), scores),
            (lambda x: x.histc(7, -2, 1), ties),
        ]

    check_sizes(cases, dynamic)


@pytest.mark.long
def test_ties_keep_their_order_and_long_rows_go_to_the_library():
    chosen = torchweft.compile(lambda x: x.topk(2).indices)(torch.tensor([1, 5, 5, 5, 0]))
    assert chosen.tolist() == [1, 2]
    assert check([(lambda x: x.sort()[0] * 2, leaf(5000))]).library_calls == ["aten.sort.default"]
    assert not check([(torch.argsort, torch.randperm(301))], dynamic=False).library_calls


@pytest.mark.long
@both_ways
def test_bags(dynamic):
    def cases(n):
        ids, offsets = torch.randint(7, (n + 4,)), torch.tensor([0, 0, 3, n + 4])

        def weighted(ids, table, offsets, weights):
            return F.embedding_bag(
                ids, table, offsets, mode="sum", per_sample_weights=weights, padding_idx=2
            )

        return [
            (weighted, ids, leaf(7, 19), offsets, leaf(n + 4)),
            (partial(F.embedding_bag, include_last_offset=True), ids, leaf(7, 3), offsets),
            (partial(F.embedding_bag, padding_idx=1), torch.randint(3, (n, 3)).int(), leaf(3, 5)),
        ]

    check_sizes(cases, dynamic)


@pytest.mark.long
def test_bad_bags_raise():
    def bag(ids, offsets, table):
        return F.embedding_bag(ids, table, offsets)

    compiled, table = torchweft.compile(bag, fullgraph=True), leaf(5, 3)
    for ids in ([0, 5, 1], [0, -1, 1]):
        assert_raises_like_eager(compiled, bag, torch.tensor(ids), torch.arange(3), table)
    # Whether eager notices all of these depends on the processor and the threads.
    for offsets in ([1, 1, 2], [0, 2, 1], [0, 1, 4]):
        with pytest.raises(RuntimeError, match="offsets must rise"):
            compiled(torch.arange(3), torch.tensor(offsets), table)
    check(
        [(partial(F.embedding_bag, mode="max"), torch.randint(5, (4, 2)), table)],
        may_fall_back=True,
    )


@pytest.mark.long
def test_binary_cross_entropy_checks_its_probabilities():
    p, target = torch.rand(3, 19), torch.rand(3, 19)
    p[0, :2], target[0, :2] = torch.tensor([0.0, 1]), torch.tensor([1.0, 1])
    loss = partial(F.binary_cross_entropy, weight=torch.rand(19))
    together = Together([(loss,)])
    together.check([(loss, p.requires_grad_(), target)])
    for bad in ((p + 0.5).detach().requires_grad_(), target), (p, target * math.nan):
        assert_raises_like_eager(together.compiled, together.eager, [bad])
