"""What eager refuses, compiled code refuses with the same type of exception."""

import pytest
import torch
from against_eager import assert_raises_like_eager
from torch.nn import functional as F

import torchweft

X = torch.arange(60.0).view(3, 4, 5).sin()
GOOD, TOO_LARGE, NEGATIVE = torch.tensor([[0, 1], [0, 7], [0, -9]])

INDEXING = {
    "index": lambda x, i: x[:, i],
    "part of a gather": lambda x, i: x[i][0] * x,
    "index_put": lambda x, i: x.index_put((i,), x[0], accumulate=True),
    "index_select rows": lambda x, i: x.index_select(0, i),
    "index_select columns": lambda x, i: x[0].index_select(1, i),
    "index_add rows": lambda x, i: x.index_add(0, i, x[:2]),
    "index_add middle": lambda x, i: x.index_add(1, i, x[:, :2]),
    "index_copy": lambda x, i: x.index_copy(0, i, x[:2]),
    "index_fill": lambda x, i: x.index_fill(2, i, 1.0),
    "gather": lambda x, i: x[0].gather(1, i[None]),
    "scatter": lambda x, i: x[0].scatter(0, i[None], 1.0),
    "embedding": lambda x, i: F.embedding(i, x[0]),
    "label": lambda x, i: F.cross_entropy(x[0, :2], i),
    "divisor": lambda x, i: (i // ((i - 7) * (i + 9)))[:1].expand(9) + 1,
}

ARGUMENTS = {
    "overflowing fill": lambda x, i: x.half().masked_fill(x > 0, -1e9),
    "overflowing full": lambda x, i: torch.full_like(x, 300, dtype=torch.int8),
    "overflowing bound": lambda x, i: i.to(torch.int8).clamp(-300, 300),
    "product of two types": lambda x, i: x[0] @ x[0].t().bfloat16(),
    "bias of another type": lambda x, i: torch.addmm(x[0, :, 0].double(), x[0], x[0].t()),
    "norm of another type": lambda x, i: F.layer_norm(x, [5], x[0, 0].double()),
    "float index": lambda x, i: x.index_select(0, i.float()),
    "slices too wide": lambda x, i: x.index_add(0, i, x[:2].repeat(1, 1, 2)),
    "values too narrow": lambda x, i: x.index_put((i,), x[:2, :, :3]),
    "mask too small": lambda x, i: x.index_put((x[:1] > 0,), x[0, 0, 0]),
    "too few labels": lambda x, i: F.nll_loss(x[None], i.expand(1, 4, 2)),
    "slice too long": lambda x, i: x.slice_scatter(x, 0, 2),
    "row too long": lambda x, i: x[0].select_scatter(x.flatten(), 0, 2),
    "diagonal too long": lambda x, i: x[0].diagonal_scatter(x.flatten()),
    "strides past the end": lambda x, i: (x + 1).as_strided((9, 9), (9, 1)) + 1,
    "negative beta": lambda x, i: F.smooth_l1_loss(x, x + 1, beta=-1.0),
    "alpha of zero": lambda x, i: F.celu(x, 0.0),
}


@pytest.mark.parametrize("name", INDEXING)
def test_a_bad_index_raises_and_the_next_call_works(name):
    fn = INDEXING[name]
    compiled = torchweft.compile(fn, fullgraph=True)
    for bad in (TOO_LARGE, NEGATIVE):
        assert_raises_like_eager(compiled, fn, X, bad)
    torch.testing.assert_close(compiled(X, GOOD), fn(X, GOOD))
    assert not torchweft.explain(compiled).fallbacks


@pytest.mark.parametrize("name", ARGUMENTS)
def test_arguments_that_tracing_lets_through(name):
    fn = ARGUMENTS[name]
    assert_raises_like_eager(torchweft.compile(fn, fullgraph=True), fn, X, GOOD)


@pytest.mark.parametrize(
    "fn",
    [lambda x, i: x[x > 9][i], lambda x, i: x[x > 9].index_add(0, i, x[0, 0, :2])],
    ids=["gather", "scatter"],
)
def test_an_index_into_what_turns_out_empty(fn):
    compiled = torchweft.compile(fn, fullgraph=True)
    assert_raises_like_eager(compiled, fn, X, GOOD)
    torch.testing.assert_close(compiled(X * 20, GOOD), fn(X * 20, GOOD))


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, y: x.slice_scatter(y, 0, 2),
        lambda x, y: x.expand(3, -1).select_scatter(y.repeat(2)[:-3], 0, 1),
        lambda x, y: x.index_put((x[2:].long() * 0,), y, accumulate=True),
        lambda x, y: x.as_strided((y.shape[0] + 2,), (1,)) + 1,
    ],
    ids=["slice", "select", "index_put", "as_strided"],
)
def test_symbolic_sizes_that_fit_only_at_first(fn):
    compiled, x = torchweft.compile(fn, dynamic=True), torch.randn(7)
    torch.testing.assert_close(compiled(x, x[:5] * 2), fn(x, x[:5] * 2))
    assert_raises_like_eager(compiled, fn, x, torch.randn(9))


@pytest.mark.parametrize(
    ("function", "dtype"),
    [(lambda x: x & x, torch.float32), (torch.nn.functional.gelu, torch.int8)],
)
def test_an_operator_that_a_type_lacks_raises_as_in_eager(function, dtype):
    with pytest.raises(NotImplementedError):
        torchweft.compile(function)(torch.ones(3, dtype=dtype))
