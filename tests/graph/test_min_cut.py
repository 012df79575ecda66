"""The cut is the cheapest of all, and of those the last."""

import itertools
import random

import pytest

from torchweft.graph.min_cut import Network


@pytest.mark.parametrize("seed", range(40))
def test_no_cut_is_cheaper(seed):
    draw, network = random.Random(seed), Network()
    pairs = [pair for pair in itertools.permutations(range(8), 2) if draw.random() < 0.35]
    edges = {pair: draw.randrange(4) for pair in pairs}
    for (start, end), capacity in edges.items():
        network.connect(start, end, capacity)

    def cost(behind):
        return sum(n for (start, end), n in edges.items() if start not in behind and end in behind)

    sides = ({7, *x} for count in range(7) for x in itertools.combinations(range(1, 7), count))
    assert set(network.sink_side(0, 7)) == min(sides, key=cost)
