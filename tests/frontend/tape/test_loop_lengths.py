"""One program serves a Python loop at every length, unless something is particular to one."""

import pytest
import test_step_loops as loops
import torch
from against_eager import assert_same, within
from test_step_loops import long, weights, with_backward, zeros
from torch.nn import functional as F

import torchweft

LENGTHS = [6, 9, 9, 5, 5, 21, 21, 6, 9]


def trains_like_eager(forward, lengths=LENGTHS, batches=(3,), **options):
    def make_step():
        model = weights()
        optimizer = torch.optim.Adam(model.parameters(), 0.01)

        def step(x, tokens):
            results = with_backward(lambda m, x: forward(m, x, tokens))(model, x)
            optimizer.step()
            optimizer.zero_grad()
            return results, [weight.detach().clone() for weight in model.parameters()]

        step(*batch(2, 4))  # The optimizer makes its state.
        return step, model, optimizer

    def batch(size, length):
        return torch.randn(size, length, 4).double(), torch.randint(2, (size, length))

    compiled, eager = torchweft.compile_step(*make_step(), **options), make_step()[0]
    for n, length in enumerate(lengths):
        x, tokens = batch(batches[n % len(batches)], length)
        assert_same(compiled(x.clone(), tokens), eager(x.clone(), tokens), **within(1e-8))
    return compiled


def without_tokens(forward):
    return pytest.param(lambda m, x, tokens: forward(m, x), id=forward.__name__)


def with_teacher_forcing(m, x, tokens):
    h, loss = m.mix(x.mean(1)), x.new_zeros(())
    for t in range(tokens.shape[1] - 1):
        h = m.cell(m.table(tokens[:, t]), h)
        loss = loss + F.cross_entropy(m.head(h), tokens[:, t + 1])
    return [loss / (tokens.shape[1] - 1)]


def with_attention(m, x, tokens):
    h = zeros(x)
    for reading in x.unbind(1):
        h = m.cell(reading, h)
    outputs, memory = [], m.mix(x)
    for _ in range(2 * x.shape[1] - 3):
        scores = (memory * h[:, None]).sum(-1, keepdim=True).softmax(1)
        h = m.cell((scores * memory).sum(1), h)
        outputs.append(h)
    return [m.head(torch.stack(outputs)).view(-1, 2), reading]


def with_three_layers(m, x, tokens):
    for _ in range(3):
        state, outputs, x = zeros(x), [], m.mix(x)
        for t in range(x.shape[1]):
            state = 0.9 * state + x[:, t]
            outputs.append(state.tanh())
        x = torch.stack(outputs, 1)
    return [x]


def with_two_layers_and_a_list_of_losses(m, x, tokens):
    (first, *readings), lower, losses = x.unbind(1), [], []
    h = m.mix(first)
    for reading in readings:
        lower.append(h := m.cell(reading, h))
    c = lower[1]
    for n, reading in enumerate(reversed(lower)):
        h, c = m.lstm(reading, (h, c))
        losses.append(F.cross_entropy(m.head(h), tokens[:, n]))
    return [sum(losses) / len(losses)]


@pytest.mark.parametrize(
    "forward",
    [
        with_teacher_forcing,
        *long(
            with_attention,
            with_three_layers,
            with_two_layers_and_a_list_of_losses,
            lambda m, x, _: loops.selective(m, x),
        ),
    ],
)
def test_a_new_length_costs_no_compilation(forward):
    report = torchweft.explain(trains_like_eager(forward))
    assert report.compilations == 1 and not report.fallbacks


@pytest.mark.long
@pytest.mark.parametrize(
    "forward",
    [
        *map(
            without_tokens,
            [
                loops.cell_on_the_batch,
                loops.backwards_in_time,
                loops.with_the_first_state,
                loops.adding_in_place,
                loops.into_a_buffer,
                loops.with_an_unused_last_state,
            ],
        )
    ],
)
def test_other_loops_take_any_length_and_any_batch(forward):
    lengths = [6, 9, 9, 9, 9, 5, 5, 5, 5, 5, 5]
    assert torchweft.explain(trains_like_eager(forward, lengths, (3, 7))).compilations == 1


def starting_elsewhere(m, x, tokens):
    h = zeros(x)
    for t in range(x.shape[1] % 2, x.shape[1]):
        h = m.cell(x[:, t], h)
    return [h]


def in_either_direction(m, x, tokens):
    h = zeros(x)
    for t in range(x.shape[1])[:: -1 if x.shape[1] % 2 else 1]:
        h = m.cell(x[:, t], h)
    return [h]


def keeping_the_middle(m, x, tokens):
    states = [zeros(x)]
    for reading in x.unbind(1):
        states.append(m.cell(reading, states[-1]))
    return [states[len(states) // 2]]


def writing_between_two_loops(m, x, tokens):
    h, states = zeros(x), []
    for reading in x.unbind(1):
        states.append(h := m.mix(h) + reading)
    h.mul_(2)
    for state in states:
        h = m.cell(state, h)
    return [h]


def with_pieces_of_several_sizes(m, x, tokens):
    h = x.new_zeros(4)
    for words in [tokens[:, : 1 + n % 3].clone() for n in range(x.shape[1])]:
        h = (m.table(words).mean((0, 1)) + m.mix(h)).tanh()
    return [h]


def joining_two_loops(m, x, tokens):
    h, states = zeros(x), []
    for reading in x.unbind(1):
        states.append(h := m.cell(reading, h))
    for reading in x.unbind(1):
        states.append(h := m.mix(reading + h).tanh())
    return [torch.stack(states)]


def writing_what_it_will_read(m, x, tokens):
    noise = torch.zeros(x.shape, dtype=x.dtype)
    pieces, h = noise.unbind(1), zeros(x)
    noise += m.mix(x).detach()
    for piece in pieces:
        h = m.cell(piece, h)
    return [h]


@pytest.mark.long
@pytest.mark.parametrize(
    "forward",
    [
        *(starting_elsewhere, in_either_direction, keeping_the_middle, writing_what_it_will_read),
        *(writing_between_two_loops, joining_two_loops, with_pieces_of_several_sizes),
        *map(without_tokens, [loops.with_a_list_of_losses, loops.swapping]),
    ],
)
def test_what_is_particular_to_a_length_is_still_right(forward):
    assert torchweft.explain(trains_like_eager(forward, [6, 9, 9, 8, 8, 7, 7])).compilations


@pytest.mark.long
def test_a_loop_of_any_length_draws_what_a_loop_of_one_length_does():
    def forward(m, x):
        h = zeros(x)
        for reading in x.unbind(1):
            h = m.cell(reading, F.dropout(h, 0.3))
        return [F.dropout(m.mix(h))]

    def run(dynamic):
        model, train = weights().float(), with_backward(forward)
        step = torchweft.compile_step(lambda x: train(model, x), model, dynamic=dynamic)
        results = []
        for x in (torch.randn(3, length, 4) for length in (6, 9, 9, 5, 5)):
            model.zero_grad()
            results.append(step(x))
        model.zero_grad()
        assert torchweft.check(step, x).ok
        return results, torchweft.explain(step).compilations

    (found, few), (expected, many) = run(None), run(False)
    assert_same(found, expected, **within(1e-5))
    assert (few, many) == (1, 2)


@pytest.mark.long
def test_a_bad_token_at_a_new_length_raises_and_changes_no_weight():
    step = trains_like_eager(with_teacher_forcing, [6, 9, 9, 5])
    x, tokens = torch.randn(3, 5, 4).double(), torch.zeros(3, 5, dtype=torch.int64)
    _, before = step(x, tokens)
    tokens[1, 3] = 7
    with pytest.raises(IndexError):
        step(x, tokens)
    assert_same([*step._modules[0].parameters()], before, rtol=0, atol=0)


@pytest.mark.long
def test_the_cache_tells_which_of_two_loops_varies():
    def step(h, first, second):
        for _ in range(first):
            h = h + 0.1 * model.mix(h).tanh()
        for _ in range(second):
            h = h + 0.1 * model.cell(h, h)
        return h.detach()

    model, x = weights(), torch.randn(3, 4).double()
    for order in 1, -1:
        compiled = torchweft.compile_step(step, model)
        for trips in ((length, 6)[::order] for length in (4, 6, 6, 9, 9)):
            assert_same(compiled(x, *trips), step(x, *trips), **within(1e-9))
        assert torchweft.explain(compiled).compilations == 1
