"""nn.LSTM, nn.GRU and nn.RNN."""

import copy

import pytest
import torch
from against_eager import assert_same, compare, fresh_copies, gradients, leaf, within
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import torchweft


def training(make, *shapes):
    def scenario(wrap):
        layer, seen = make(), []
        call = wrap(layer)
        for shape in shapes:
            outputs = tree_leaves(call(torch.randn(shape)))
            seen += outputs, gradients(outputs, *layer.parameters())
        return seen

    return scenario


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: nn.LSTM(4, 5), (3, 2, 4)),
        (lambda: nn.LSTM(4, 5, bias=False, proj_size=3, bidirectional=True), (2, 4)),
        (lambda: nn.GRU(4, 5, 2, batch_first=True, dropout=0.5), (3, 2, 4)),
        (lambda: nn.RNN(4, 5, 2, nonlinearity="relu", bidirectional=True), (2, 3, 4)),
    ],
)
def test_each_kind_of_layer_trains(make, shape):
    assert compare(training(make, shape), eager_random=True).kernels
    assert not torch._dynamo.config.allow_rnn


class Tagger(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.layer, self.head = kind(4, 5, batch_first=True), nn.Linear(5, 2)

    def forward(self, x):
        return self.head(self.layer(x.sin())[0]).tanh()


def test_a_long_sequence_is_compiled_with_its_neighbours():
    assert not compare(training(lambda: Tagger(nn.LSTM), (2, 70, 4))).fallbacks


def every_result(layer, x):
    return tree_leaves(layer(x))


def trains_like_eager(layer, shapes, use=every_result, tolerance=1e-4, **options):
    """Returns the compiled step."""

    def step(layer, x):
        layer.zero_grad()
        outputs = use(layer, x)
        sum(y.sin().sum() for y in outputs).backward()
        return [y.detach() for y in outputs]

    twin = copy.deepcopy(layer)
    compiled = torchweft.compile_step(lambda x: step(layer, x), layer, **options)
    for shape in shapes:
        x = torch.randn(shape, dtype=next(layer.parameters()).dtype)
        found, expected = compiled(x), step(twin, x)
        for results, module in (found, layer), (expected, twin):
            results += [weight.grad for weight in module.parameters()]
        assert_same(found, expected, **within(tolerance))
    assert not torchweft.explain(compiled).fallbacks
    return compiled


def loop_count(step):
    traces = (str(x) for x in torchweft.last_traces(step) if x.name == "schedule_loops")
    return sum(text.count("for trip <") for text in traces)


@pytest.mark.long
def test_lengths_that_never_repeat_are_compiled():
    step = trains_like_eager(nn.GRU(4, 5), [(length, 3, 4) for length in range(3, 9)])
    assert (torchweft.explain(step).compilations, loop_count(step)) == (1, 2)


def test_a_new_length_or_batch_costs_no_compilation():
    shapes = [(3, 7, 4), (3, 7, 4), (5, 2, 4), (2, 90, 4), (50, 3, 4)]
    step = trains_like_eager(nn.LSTM(4, 6, batch_first=True), shapes, dynamic=True)
    assert (torchweft.explain(step).compilations, loop_count(step)) == (1, 2)
    assert torchweft.check(step, torch.randn(3, 7, 4)).ok


def under_autocast(layer, x):
    with torch.autocast("cpu", torch.bfloat16):
        return [y.float() for y in every_result(layer, x)]


def second_derivative(layer, x):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(layer(x)[0].square().sum(), x, create_graph=True)


def with_frozen_state_weight(layer):
    layer.weight_hh_l0.requires_grad_(False)
    return layer


USES = {
    "only the lower layer": (lambda: nn.LSTM(4, 5, 2), lambda m, x: [m(x)[1][0][0]], 1e-4),
    "float64": (lambda: nn.LSTM(4, 5, proj_size=2).double(), every_result, 1e-12),
    "several kernels a trip": (lambda: nn.GRU(4, 600), every_result, 1e-4),
    "frozen": (lambda: with_frozen_state_weight(nn.GRU(4, 5)), every_result, 1e-4),
    "second derivative": (lambda: nn.GRU(4, 5), second_derivative, 1e-4),
    "autocast": (lambda: nn.RNN(4, 5), under_autocast, 0.1),
    "written": (lambda: nn.RNN(4, 5), lambda m, x: [m(x)[0].relu_()], 1e-4),
    "checkpoint": (
        lambda: nn.RNN(4, 5),
        lambda m, x: [checkpoint(m, x, use_reentrant=False)[0]],
        1e-4,
    ),
}


@pytest.mark.long
@pytest.mark.parametrize("name", USES)
def test_a_loop_serves_each_use(name):
    make, use, tolerance = USES[name]
    assert loop_count(trains_like_eager(make(), [(4, 3, 4)] * 3, use, tolerance))


@pytest.mark.long
def test_a_saved_step_keeps_its_loops(tmp_path):
    layer, batches = nn.GRU(4, 5, bidirectional=True), torch.randn(4, 80, 3, 4)
    optimizer = torch.optim.SGD(layer.parameters(), 0.1)

    def train(x):
        optimizer.zero_grad()
        (loss := layer(x)[0].square().mean()).backward()
        optimizer.step()
        return loss.detach()

    step = torchweft.compile_step(train, layer, optimizer)
    step(batches[0]), step(batches[1])
    step.save(tmp_path / "step")
    loaded = torchweft.load_step(tmp_path / "step")
    assert_same([*map(loaded, batches)], [*map(step, batches)], rtol=0, atol=0)
    assert len((tmp_path / "step" / "source" / "stages.c").read_text()) < 40_000


def test_the_plain_backend_where_dynamo_allows_it():
    scenario = training(lambda: Tagger(nn.LSTM), (2, 3, 4))
    expected = scenario(lambda model: model)
    torch.manual_seed(0)
    with torch._dynamo.config.patch(allow_rnn=True):
        found = scenario(lambda model: torch.compile(model, backend="weft", fullgraph=True))
    torch.testing.assert_close(found, expected)


@pytest.mark.long
@pytest.mark.parametrize(
    "make", [lambda: nn.LSTM(4, 5, 2, bidirectional=True), lambda: nn.GRU(4, 5, bias=False)]
)
def test_packed_sequences_of_any_lengths_share_a_program_in_a_step(make):
    def step(layer, x, lengths):
        layer.zero_grad()
        packed, state = layer(pack_padded_sequence(x, lengths, enforce_sorted=False))
        outputs = [pad_packed_sequence(packed)[0], *tree_leaves(state)]
        sum(y.sin().sum() for y in outputs).backward()
        return [y.detach() for y in outputs], x.grad, [w.grad for w in layer.parameters()]

    twin = copy.deepcopy(layer := make())
    compiled = torchweft.compile_step(lambda *args: step(layer, *args), layer)
    for n in range(12):
        x, lengths = leaf(9 + n, 3 + n % 3, 4), torch.randint(2, 10 + n, (3 + n % 3,))
        found = compiled(*fresh_copies([x]), lengths)
        assert_same(found, step(twin, x, lengths), **within(1e-4))
        if n == 7:
            compilations = torchweft.explain(compiled).compilations
    report = torchweft.explain(compiled)
    assert report.compilations == compilations
    assert any("aten.tanh.default" in kernel.operators for kernel in report.kernels)


def test_packed_sequences():
    def scenario(wrap):
        layer, x = nn.LSTM(4, 5, 2, bidirectional=True), leaf(5, 3, 4)

        def fn(x, lengths):
            packed, state = layer(pack_padded_sequence(x.sin(), lengths, enforce_sorted=False))
            return pad_packed_sequence(packed)[0].cos(), *state

        call = wrap(fn)
        outputs = [y for lengths in ([2, 5, 3], [5, 1, 4]) for y in call(x, torch.tensor(lengths))]
        return outputs, gradients(outputs, x, *layer.parameters())

    compare(scenario, traced=False, fullgraph=False)
