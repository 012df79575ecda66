"""Products over ragged groups against eager, alone and inside a mixture of experts."""

import pytest
import torch
import torch.nn.functional as F
from against_eager import assert_same, check, leaf

import torchweft


def ends(*numbers):
    return torch.tensor(numbers, dtype=torch.int32)


@pytest.mark.long
def test_groups_of_rows_columns_or_depth():
    def x(*shape):
        return leaf(*shape, dtype=torch.bfloat16)

    def grouped(a, b, offs):
        return torch._grouped_mm(a, b, offs).float() / 8

    cases = [
        (grouped, x(232, 24), x(4, 24, 72), ends(0, 101, 101, 232)),
        (grouped, x(16, 8), x(3, 40, 8).mT.detach().requires_grad_(), ends(9, 2, 99)),
        (grouped, x(8, 40), x(40, 24), ends(3, 3, -8, 40)),
        (grouped, x(2, 16, 8), x(8, 24), ends(8, 24)),
    ]
    assert not check(cases, 1e-2).library_calls


@pytest.mark.long
def test_rows_beyond_the_last_group_are_zeros():
    a, b = torch.ones(9, 8).bfloat16(), torch.ones(2, 8, 8).bfloat16()
    found = torchweft.compile(torch._grouped_mm, fullgraph=True)(a, b, ends(2, 5))
    assert found[:, 0].tolist() == [8] * 5 + [0] * 4


class Experts(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.router = torch.nn.Linear(12, 5)
        self.up, self.down = (torch.nn.Parameter(leaf(5, *s) / 4) for s in ((20, 12), (20, 12)))

    def forward(self, x):
        gates, chosen = self.router(x).softmax(-1).topk(2)
        experts, order = chosen.flatten().sort()
        offs = experts.float().histc(5, 0, 4).cumsum(0, dtype=torch.int32)
        hidden = F.silu(torch._grouped_mm(x[order // 2], self.up.mT, offs))
        y = torch._grouped_mm(hidden, self.down, offs) * gates.flatten()[order, None]
        return x.index_add(0, order // 2, y).square().mean()


@pytest.mark.parametrize(
    "sizes", [[37] * 5, pytest.param([37, 91, 14, 55] * 2, marks=pytest.mark.long)]
)
def test_a_mixture_of_experts_trains_as_one_program(sizes):
    def train(wrap):
        torch.manual_seed(0)
        net = Experts()
        optimizer = torch.optim.SGD(net.parameters(), 0.1)

        def step(x):
            loss = net(x)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss.detach()

        run = wrap(step, net, optimizer)
        return run, ([run(torch.randn(n, 12)) for n in sizes], [*net.parameters()])

    compiled, found = train(torchweft.compile_step)
    assert_same(found, train(lambda step, *_: step)[1], rtol=1e-4, atol=1e-5)
    report = torchweft.explain(compiled)
    assert not (report.fallbacks or report.cuts)
    assert any("aten._grouped_mm.default" in kernel.operators for kernel in report.kernels)
