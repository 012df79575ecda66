"""Random Python loops against eager. LOOP_SEEDS=100:300 runs others."""

import os
import random
import textwrap

import pytest
import torch
from against_eager import assert_same, within
from torch import nn

import torchweft
from torchweft.frontend.tape import rolling

STEPS = 4
SEEDS = range(*map(int, os.environ.get("LOOP_SEEDS", "0:12").split(":")))
READS = ["x[t]", "y[t]", "y[-1 - t]", "x.flip(0)[0]", "pieces[t]", "z[:, t]", "z[..., t, :]", "v"]
OPERATIONS = """
    {a} + {b}; {a} * {b}; {a} - 2 * {b}; {a}.tanh(); {a}.sigmoid() * {b}; {a}.clone(); {a} * 1
    {a} @ w; {a} @ w.t(); torch.addmm(bias, {a}, w); {a} * bias; {a} + bias.exp(); {a} @ (w * w)
    {a}.softmax(-1); {a}.softmax(0); {a} - {b}.mean(0); {a} / (1 + {b}.square().sum(1, True))
    {a}.flip(0); {a}.flip(1); {a}.roll(1, 1); {a}.cumsum(1); {a}[:, order]; {a}.detach() + {b}
    torch.cat([{a}[:, 2:], {b}[:, :2]], 1); torch.where({a} > 0.3, {b}, {a}); {a} @ ({b}.t() @ {a})
    ({a} * 1).add_({b}).tanh_(); ({a}[:, :, None] * w).sum(1); {a} * {b}.sum(); {a} + w[0]
    ({a} > 0.1) * {b}; {a}.t().contiguous().t() * 1; {a}.view_as({a}); {b}[:1].expand_as({a}) + 0
    torch.nn.functional.layer_norm({a}, bias.shape, bias); {a}.index_add(1, order, {b})
""".replace("\n", ";").split(";")[1:-1]
ENDINGS = [
    "torch.stack(outputs)",
    "torch.stack(outputs[::-1], 1)",
    "torch.cat(outputs, -1)",
    "torch.stack([y[0], *outputs], -1)",
    "outputs[1] + outputs[-1]",
    "buffer",
]


def draw_loop(seed):
    draw = random.Random(seed)
    states = ["s0", "s1", "s2"][: draw.randint(1, 3)]
    names, body = [*states, *draw.sample(READS, 2)], []
    for n in range(draw.randint(2, 7)):
        a, b = draw.choice(names[-3:] + states), draw.choice(names)
        body.append(f"u{n} = {draw.choice(OPERATIONS).strip().format(a=a, b=b)}")
        names.append(f"u{n}")
    made = names[len(states) + 2 :]
    following = [draw.choice([f"({draw.choice(made)} + {s}).tanh()", *made[-2:]]) for s in states]
    body.append(f"{', '.join(states)}, = {', '.join(following)},")
    ending, kept = draw.choice(ENDINGS), draw.choice(made + states)
    body.append(f"buffer[t] = {kept}" if ending == "buffer" else f"outputs.append({kept})")
    first = [draw.choice(["x[0] * 0", "y[0]", "v", "v.clone()", "v + bias"]) for _ in states]
    lines = [
        "y, v, outputs = x * bias, (x[1] @ w).tanh(), []",
        "z, pieces, buffer = y.transpose(0, 1).contiguous(), y.sin().unbind(), y * 0",
        f"{', '.join(states)}, = {', '.join(first)},",
        "for t in range(len(x)):",
        *(f"    {line}" for line in body),
        f"return {', '.join(draw.sample([ending, ending, *states], 2))}",
    ]
    shape = draw.choice([(1, 5), (3, 5), (7, 16), (70, 40)])
    return "def forward(x, w, bias, order):\n" + textwrap.indent("\n".join(lines), "    "), shape


def trains_like_eager(seed, lengths, scale=1):
    source, (batch, width) = draw_loop(seed)
    print(f"# Seed {seed}\n{source}")
    exec(source, scope := {"torch": torch})
    weights = [nn.Parameter(torch.randn(x).double() / width) for x in [(width, width), (width,)]]
    order = torch.randint(width, (width,))

    def train(x):
        for weight in weights:
            weight.grad = None
        results = scope["forward"](x, *weights, order)
        (sum(y.sin().sum() for y in results) + weights[1].sum()).backward()
        return [y.detach() for y in results], [weight.grad for weight in weights]

    step = torchweft.compile_step(train, fullgraph=True)
    for x in (torch.randn(length, batch, width).double() * scale for length in lengths):
        assert_same(step(x), train(x), **within(1e-8))
    return step


@pytest.mark.long
def test_random_loops_train_like_eager(monkeypatch):
    monkeypatch.setattr(rolling, "FEWEST_TRIPS", STEPS - 1)
    steps = [trains_like_eager(seed, [STEPS] * 3) for seed in SEEDS]
    assert {torchweft.explain(step).compilations for step in steps} == {1}
    traces = ("".join(map(str, torchweft.last_traces(step))) for step in steps)
    assert sum("for trip" in text for text in traces) > len(SEEDS) / 3


@pytest.mark.long
def test_random_loops_of_several_lengths_train_like_eager():
    """The inputs are small, as a state that is squared on every trip would lose all its digits."""
    steps = [trains_like_eager(seed, [4, 6, 6, 5, 5, 7, 7], 0.1) for seed in SEEDS]
    assert sum(torchweft.explain(step).compilations == 1 for step in steps) > len(SEEDS) / 5


def layers_train_like_eager(seed):
    """Each trip has weights of its own, which makes it a layer. Says whether any were shared."""
    source, (batch, width) = draw_loop(seed)
    source = source.replace("order):", "order, own):").replace(
        "range(len(x)):", "range(len(x)):\n        w, bias = own[t]"
    )
    print(f"# Seed {seed}\n{source}")
    exec(source, scope := {"torch": torch})
    order = torch.randint(width, (width,))

    def make_step():
        torch.manual_seed(seed)
        shapes = [(width, width), (width,)]
        own = [[nn.Parameter(torch.randn(x).double() / width) for x in shapes] for _ in range(7)]
        weights = [weight for pair in own for weight in pair]
        optimizer = torch.optim.SGD(weights, 1e-3, momentum=0.5, weight_decay=0.1, nesterov=True)

        def train(x):
            optimizer.zero_grad()
            results = scope["forward"](x, *own[-1], order, own)
            loss = sum(y.sin().mean() for y in results) + weights[-1].sum()
            assert seed % 2 or loss.isfinite()
            loss.backward()
            optimizer.step()
            return [y.detach() for y in results], [(w.detach().clone(), w.grad) for w in weights]

        return train, optimizer

    step, eager = torchweft.compile_step(*make_step()), make_step()[0]
    for x in torch.randn(4, 6, batch, width).double() * 0.1:
        assert_same(step(x), eager(x), **within(1e-8))
    return any("= region" in str(trace) for trace in torchweft.last_traces(step))


@pytest.mark.long
def test_random_layers_train_like_eager(monkeypatch):
    monkeypatch.setattr("torchweft.frontend.tape.layers.HEAVY", 1)
    monkeypatch.setattr("torchweft.lowering.regions._FEWEST_NODES", 2)
    monkeypatch.setattr("torchweft.lowering.regions._FEWEST_IN_A_CHAIN", 2)
    assert sum(map(layers_train_like_eager, SEEDS)) > len(SEEDS) / 2
