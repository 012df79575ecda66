"""Writes, and which tensors share memory."""

import pytest
import torch
import torch.nn.functional as F
from against_eager import calls, compare, leaf

import torchweft


def through_idle_dropout(x, y):
    F.dropout(y, 0.5, training=False).add_(1)
    return F.dropout(x, 0.0), y * x


def through_views(x, y):
    y.T[1].mul_(2)
    y.diagonal().copy_(x[0].detach())
    return y[1:], x.T, (x * y.clone()).T


def with_history(x, y):
    y[0] += x[1]
    return y, y.sum(0)


def into_out(x, y):
    torch.mm(x.detach(), x.detach(), out=y)
    return torch.sort(y, 0, out=(torch.empty(3, 3), torch.empty(3, 3, dtype=torch.long)))[0]


def through_data(x, y):
    x.data.mul_(2)
    y.view(torch.int32)[0].clone().add_(1)
    return x.detach(), x.sin()


def swapping(x, y):
    first = y[0].clone()
    y[0], y[2] = y[2], first
    return y.clone(), y.clone(), y.contiguous(), y.float()


@torch.library.custom_op("mutation::accumulate", mutates_args=("total",))
def accumulate(total: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    total += x
    return total * 2


accumulate.register_fake(lambda total, x: torch.empty_like(total))


def by_a_custom_operator(x, y):
    return accumulate(y[:, 1], x[0].detach()) * x, y + 1


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    "fn",
    [
        through_idle_dropout,
        through_views,
        with_history,
        into_out,
        through_data,
        swapping,
        by_a_custom_operator,
    ],
)
def test_writes_and_aliases_are_eagers(fn, dynamic):
    compare(calls(fn, lambda: (leaf(3, 3), torch.randn(3, 3))), dynamic=dynamic)


def test_inputs_that_overlap_only_in_a_later_call():
    def fn(a, b):
        a.add_(1)
        return b * 2

    def overlapping():
        whole = torch.randn(6)
        return whole[:4], whole[2:]

    compare(calls(fn, lambda: (torch.randn(4), torch.randn(4)), overlapping), traced=False)


def test_outputs_have_eagers_strides_where_fake_tensors_have_others():
    def fn(x):
        pointwise = x // 2, x.div(x[0], rounding_mode="trunc"), x.copysign(-1), x.xlogy(x[0].abs())
        moved = x.roll(1, 1), x.roll((1, 2), (2, 3)), x.roll(1), F.channel_shuffle(x, 2)
        return pointwise, moved, F.logsigmoid(x), x / 2, F.dropout(x, 1e-9)

    compare(calls(fn, lambda: [torch.randn(2, 3, 5, 4).permute(0, 3, 1, 2)]))


def test_an_operator_in_place_may_rely_on_a_default_that_its_functional_variant_lacks():
    dropped = torchweft.compile(torch.nn.Dropout2d(0.5))(torch.ones(8, 8, 2, 2))
    assert set(dropped.sum((2, 3)).flatten().tolist()) == {0, 8}
