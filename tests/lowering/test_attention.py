"""Attention against eager, as one operator and spelled out, and what only looks like it."""

import math
from functools import partial

import pytest
import torch
from against_eager import Together, check, leaf
from torch.nn import functional as F

import torchweft

sdpa = F.scaled_dot_product_attention


def qkv(lead=(2, 3), rows=13, keys=19, depth=7, width=None, trained="qkv"):
    shapes = (rows, depth), (keys, depth), (keys, width or depth)
    return [
        leaf(*lead, *shape).requires_grad_(name in trained)
        for name, shape in zip("qkv", shapes, strict=True)
    ]


def spelled(q, k, v, bias=None, scale=0.3):
    scores = q @ k.mT * scale
    return (scores if bias is None else scores + bias).softmax(-1) @ v


def operators_of(report):
    return {name for kernel in report.kernels for name in kernel.operators}


def test_the_operator():
    mask = torch.rand(13, 19) > 0.5
    mask[4] = False
    cases = [
        (partial(sdpa, is_causal=True), *qkv(rows=67, keys=131)),
        (partial(sdpa, is_causal=True, scale=0.5), *qkv(rows=70, keys=9)),
        (partial(sdpa, scale=0.0), *qkv()),
        (partial(sdpa, scale=-0.5), *qkv()),
        (sdpa, *qkv(), mask),
        (sdpa, *qkv(), torch.randn(2, 1, 1, 19)),
        (sdpa, *qkv(), torch.randn(13, 1)),
        (sdpa, *qkv(), leaf(3, 13, 19)),
        (sdpa, *qkv(lead=(3,), width=5), mask),
        (sdpa, *qkv((1, 1), 1, 1, 1)),
        (sdpa, *qkv(rows=1, trained="k")),
        (sdpa, leaf(2, 4, 5, 7), leaf(1, 4, 9, 7), leaf(1, 4, 9, 7)),
        (sdpa, leaf(2, 4, 5, 7), leaf(2, 1, 9, 7), leaf(2, 1, 9, 7)),
        (partial(sdpa, enable_gqa=True), leaf(2, 6, 5, 7), leaf(2, 2, 9, 7), leaf(2, 2, 9, 7)),
        (partial(sdpa, enable_gqa=True), leaf(2, 6, 5, 7), leaf(2, 2, 9, 7), leaf(2, 3, 9, 7)),
    ]
    check(cases)


def test_spelled_out():
    dead_row = torch.zeros(13, 19)
    dead_row[2] = -math.inf
    cases = [
        *((spelled, *qkv(trained=trained)) for trained in ("qkv", "q", "k", "v", "qv")),
        (spelled, *qkv(width=3), dead_row),
        (spelled, *qkv(), torch.full((2, 1, 13, 19), torch.finfo().min)),
        (spelled, *qkv(), torch.tensor(2.0)),
        (spelled, *qkv(lead=(2, 3, 2)), torch.randn(3, 1, 1, 19)),
        (spelled, *qkv((2,), 1, 1, 1)),
        (spelled, leaf(2, 3, 5, 7), leaf(3, 9, 7), leaf(2, 1, 9, 4)),
        (spelled, leaf(1, 3, 5, 7), leaf(1, 3, 9, 7), leaf(2, 3, 9, 4)),
        (lambda x: spelled(x, x, x), leaf(2, 7, 7)),
    ]
    assert {"attention", "attention_backward"} <= operators_of(check(cases))


def filled(q, k, v, mask, fill=-math.inf):
    return (q @ k.mT / 3).masked_fill(mask, fill).softmax(-1) @ v


def test_a_mask_that_replaces_scores():
    ragged = torch.rand(2, 1, 13, 19) > 0.5
    ragged[0, 0, 4] = True
    cases = [
        (filled, *qkv(rows=67, keys=67), torch.ones(67, 67).tril() == 0),
        (filled, *qkv(), ragged),
        *((partial(filled, fill=fill), *qkv(), ragged) for fill in (-1e9, -2)),
        (partial(filled, fill=-5.0), *qkv(), torch.arange(13)[:, None] > 6),
        (partial(filled, fill=0.0), *qkv(), ragged),
        (filled, *qkv(trained="k"), torch.arange(19) > 15),
    ]
    check(cases)
    compiled = torchweft.compile(filled)
    assert torchweft.check(compiled, *cases[0][1:]).ok
    operators = operators_of(torchweft.explain(compiled))
    assert {"attention", "attention_backward"} <= operators and "aten.bmm.default" not in operators


def test_near_misses():
    def twice(q, k, v):
        p = (q @ k.mT).softmax(-1)
        return p @ v, p

    def scores_too(q, k, v):
        scores = q @ k.mT
        return (scores / 2).softmax(-1) @ v, scores

    functions = [
        twice,
        scores_too,
        lambda q, k, v: (q @ k.mT).softmax(-2) @ v,
        lambda q, k, v: (q @ k.mT).softmax(-1).mT @ v,
        lambda q, k, v: (q @ k.mT).mT.softmax(-1) @ v,
        lambda q, k, v: v @ (q @ k.mT).softmax(-1),
        lambda q, k, v: (q @ k.mT).softmax(-1).transpose(0, 1) @ v,
        lambda q, k, v: (q @ k.mT).softmax(-1).detach() @ v,
        lambda q, k, v: (q @ k.mT).add(v.detach(), alpha=2).softmax(-1) @ v,
        lambda q, k, v: ((q @ k.mT + v.detach()) * 0.5).softmax(-1) @ v,
        lambda q, k, v: (q @ k + k @ q).softmax(-1) @ v,
        lambda q, k, v: (q @ k.mT + 1).softmax(-1) @ v,
    ]
    check([(f, *qkv((2, 2), 5, 5, 5)) for f in functions])


def test_any_length_shares_one_compilation():
    def cases(batch, rows, keys):
        return [
            (partial(sdpa, is_causal=True), *qkv((batch, 3), rows, keys)),
            (spelled, *qkv((batch, 3), rows, keys), torch.randn(batch, 1, 1, keys)),
        ]

    together = Together(cases(2, 13, 19), dynamic=True)
    for sizes in ((2, 13, 19), (5, 131, 70), (4, 2, 2)):
        report = together.check(cases(*sizes))
    assert report.compilations == 1


@pytest.mark.parametrize(
    "attend",
    [
        partial(sdpa, dropout_p=0.4, scale=1),
        lambda q, k, v: F.dropout((q @ k.mT).softmax(-1), 0.4) @ v,
    ],
    ids=["operator", "spelled"],
)
def test_backward_drops_what_forward_dropped(attend):
    q, k, _ = qkv(rows=37, keys=71)
    v = torch.eye(71).repeat(2, 3, 1, 1).requires_grad_()
    found = torchweft.compile(attend)(q, k, v)
    kept = found != 0
    expected = ((q @ k.mT).softmax(-1) * kept / 0.6) @ v
    assert kept.float().mean().item() == pytest.approx(0.6, abs=0.02)
    grad = torch.randn_like(found)
    results = ((y, torch.autograd.grad(y, (q, k, v), grad)) for y in (found, expected))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


@pytest.mark.long
@pytest.mark.parametrize("threads", [2, 5])
def test_few_heads_share_their_queries_among_the_threads(threads):
    def cases(n):
        grouped = leaf(1, 3, n, 8), leaf(1, 1, n, 8), leaf(1, 1, n, 8)
        hidden = torch.full((n, n), -math.inf).triu(1)
        hidden[n // 2, -1] = 0
        return [
            (partial(sdpa, is_causal=True, enable_gqa=True), *grouped),
            (spelled, *qkv((1, 1), n, n), hidden),
        ]

    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        together = Together(cases(1), dynamic=True)
        reports = [together.check(cases(n)) for n in (653, 3, 257)]
        assert reports[-1].compilations == 1
        assert f"i8 = row % {threads};" in "".join(kernel.source for kernel in reports[0].kernels)
        q, k, v = qkv((1, 1), 700, 700)
        compiled = torchweft.compile(partial(sdpa, is_causal=True))
        runs = [torch.autograd.grad(compiled(q, k, v).square().sum(), k)[0] for _ in range(5)]
        assert all(torch.equal(run, runs[0]) for run in runs)
    finally:
        torch.set_num_threads(before)
