"""Random operators draw their own numbers, so they are compared with their distributions."""

import math

import pytest
import torch
from against_eager import assert_raises_like_eager, compare

import torchweft

COUNT = 40_001


def draw(x, p):
    return {
        "uniform": torch.empty_like(x).uniform_(-2, 3),
        "normal": torch.empty_like(x).normal_(1, 2),
        "exponential": torch.empty_like(x).exponential_(4),
        "randint": torch.randint(-3, 4, x.shape),
        "wide": torch.randint(2**31, x.shape),
        "many": torch.multinomial(p, len(x), replacement=True),
        "one": torch.multinomial(p.expand(len(x), -1), 1)[:, 0],
        "two": torch.multinomial(p.expand(len(x), -1), 2),
    }


def assert_follows(values, cdf):
    """A Kolmogorov-Smirnov test that a right generator fails once in 10^7 seeds."""
    ordered, counts = values.double().unique(return_counts=True)
    assert (counts.cumsum(0) / len(values) - cdf(ordered)).abs().max() < 3 / math.sqrt(len(values))


def test_each_follows_its_distribution_and_the_seed():
    compiled = torchweft.compile(draw, fullgraph=True)
    x, p = torch.zeros(COUNT), torch.tensor([0, 1, 0, 5, 2, 0.0])
    torch.manual_seed(1)
    found = compiled(x, p)
    assert not torchweft.explain(compiled).fallbacks
    assert_follows(found["uniform"], lambda v: (v + 2) / 5)
    assert_follows(found["normal"], torch.distributions.Normal(1.0, 2.0).cdf)
    assert_follows(found["exponential"], lambda v: 1 - (-4 * v).exp())
    assert_follows(found["randint"], lambda v: (v + 4) / 7)
    assert_follows(found["wide"] % 128, lambda v: (v + 1) / 128)
    assert found["randint"].unique().tolist() == [*range(-3, 4)]
    for chosen in (found["many"], found["one"], found["two"][:, 0]):
        assert_follows(chosen, lambda v: (p.cumsum(0) / 8)[v.long()])
        assert chosen.unique().tolist() == [1, 3, 4]
    after_three = found["two"][found["two"][:, 0] == 3, 1]
    assert_follows(after_three, lambda v: torch.tensor([0, 1 / 3, 0, 0, 1])[v.long()])

    assert not any(torch.equal(found[name], again) for name, again in compiled(x, p).items())
    torch.manual_seed(1)
    torch.testing.assert_close(compiled(x, p), found, rtol=0, atol=0)
    for bad in (p * 0, p - 1, p / 0):
        assert_raises_like_eager(compiled, draw, x, bad)


@pytest.mark.long
def test_eager_random_gives_eagers_numbers():
    compare(lambda wrap: wrap(draw)(torch.zeros(9), torch.rand(5)), eager_random=True)


@pytest.mark.long
def test_draws_of_any_size_share_one_compilation():
    def pick(x):
        return torch.randint(len(x), x.shape), torch.empty_like(x).uniform_()

    compiled = torchweft.compile(pick, fullgraph=True, dynamic=True)
    for n in (1000, 3001):
        places, units = compiled(torch.zeros(n))
        assert_follows(places, lambda v, n=n: (v + 1) / n)
        assert_follows(units, lambda v: v)
    report = torchweft.explain(compiled)
    assert report.compilations == 1 and not report.fallbacks
