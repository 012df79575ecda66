"""nn.LSTM, nn.GRU and nn.RNN."""

import pytest
import torch
from against_eager import compare, gradients, leaf
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils._pytree import tree_leaves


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
def test_a_short_sequence_is_unrolled_and_trains(make, shape):
    assert compare(training(make, shape), eager_random=True).kernels
    assert not torch._dynamo.config.allow_rnn


class Tagger(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.layer, self.head = kind(4, 5, batch_first=True), nn.Linear(5, 2)

    def forward(self, x):
        return self.head(self.layer(x.sin())[0]).tanh()


@pytest.mark.parametrize("kind", [nn.LSTM, nn.RNN])
def test_a_long_sequence_runs_in_pytorch_between_compiled_neighbours(kind):
    report = compare(training(lambda: Tagger(kind), (2, 70, 4), (3, 2, 4)))
    assert [entry for entry in report.fallbacks if "long" in entry]


def test_the_plain_backend_where_dynamo_allows_it():
    scenario = training(lambda: Tagger(nn.LSTM), (2, 3, 4))
    expected = scenario(lambda model: model)
    torch.manual_seed(0)
    with torch._dynamo.config.patch(allow_rnn=True):
        found = scenario(lambda model: torch.compile(model, backend="weft", fullgraph=True))
    torch.testing.assert_close(found, expected)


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
