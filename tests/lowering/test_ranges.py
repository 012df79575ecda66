"""Indices that a sort made go unchecked only where they cannot be out of range."""

import pytest
import torch
from against_eager import assert_raises_like_eager, assert_same

import torchweft


def has_checks(compiled):
    (stages,) = (trace for trace in torchweft.last_traces(compiled) if trace.name == "generate")
    calls = [line for line in str(stages).splitlines() if "checked_index(" in line]
    assert calls
    return any("UNREPORTED" not in line for line in calls)


def test_places_from_a_sort_are_not_checked():
    def route(x, scores):
        gates, chosen = scores.topk(2)
        order = chosen.flatten().sort(stable=True).indices
        rows = x[order // 2]
        back = torch.zeros_like(rows).index_copy(0, order, rows)
        return back, x.index_add(0, order // 2, rows), scores.scatter(1, chosen, -gates)

    compiled, args = torchweft.compile(route), (torch.randn(6, 3), torch.randn(6, 5))
    assert_same(compiled(*args), route(*args))
    assert not has_checks(compiled)


@pytest.mark.parametrize(
    "pick",
    [
        pytest.param(
            lambda x, keys: x[keys.flatten().sort().indices // 2], id="divided too little"
        ),
        pytest.param(lambda x, keys: x[keys.topk(1).indices], id="along a longer dimension"),
        pytest.param(lambda x, keys: x[keys.sort(0).values], id="the values"),
        pytest.param(lambda x, keys: x[keys.sort(0).indices.mul_(3)], id="changed"),
        pytest.param(lambda x, keys: x[keys.max(0).indices, keys[0]], id="one of two"),
    ],
)
def test_places_that_may_be_out_of_range_are(pick):
    args = torch.randn(3, 3), torch.arange(12).view(3, 4)
    assert_raises_like_eager(torchweft.compile(pick), pick, *args)
