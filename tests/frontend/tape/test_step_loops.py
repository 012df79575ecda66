"""A Python loop over time steps is compiled once, unless Python could tell the difference."""

import pytest
import torch
from against_eager import assert_same, within
from torch import nn
from torch.nn import functional as F

import torchweft

STEPS = 17


def weights():
    torch.manual_seed(1)
    return nn.ModuleDict(
        {
            "cell": nn.GRUCell(4, 4),
            "lstm": nn.LSTMCell(4, 4),
            "mix": nn.Linear(4, 4),
            "head": nn.Linear(4, 2),
            "table": nn.Embedding(5, 4),
        }
    ).double()


def trains_like_eager(step, batches=(3, 3, 3), steps=STEPS, **options):
    """`step(model, x)` runs its own backward. Returns the compiled step."""
    ours, theirs = weights(), weights()
    compiled = torchweft.compile_step(lambda x: step(ours, x), ours, **options)
    for batch in batches:
        x = torch.randn(batch, steps, 4, dtype=torch.float64)
        results = []
        for model, run in (ours, compiled), (theirs, lambda x: step(theirs, x)):
            model.zero_grad()
            results.append([run(x.clone()), [weight.grad for weight in model.parameters()]])
        assert_same(*results, **within(1e-9))
    return compiled


def text_after(name, step):
    return "\n".join(str(trace) for trace in torchweft.last_traces(step) if trace.name == name)


def with_backward(forward):
    def step(m, x):
        results = forward(m, x)
        sum(y.sin().sum() for y in results).backward()
        return [y.detach() for y in results]

    return step


def zeros(x):
    return x.new_zeros(len(x), 4)


def cell_on_the_batch(m, x):
    h = zeros(x)
    for reading in x.unbind(1):
        h = m.cell(reading, h)
    return [m.head(h)]


def selective(m, x):
    x, state, outputs = m.mix(x), x.new_zeros(len(x), 4, 4), []
    for t in range(x.shape[1]):
        state = torch.exp(-x[:, t, :, None].abs() * m.mix.weight.exp()) * state + x[:, t, None]
        outputs.append((state * x[..., t, :][:, None]).sum(-1))
    return [torch.stack(outputs, 1)]


def backwards_in_time(m, x):
    h = c = zeros(x)
    x, outputs = m.mix(x), []
    for t in reversed(range(x.shape[1])):
        h, c = m.lstm(x[:, t], (h, c))
        outputs.insert(0, m.head(h).unsqueeze(1))
    return [torch.cat(outputs, dim=1), c]


def with_the_first_state(m, x):
    states = [m.mix(x[:, 0])]
    for reading in m.mix(x).transpose(0, 1):
        states.append(states[-1] + 0.1 * m.mix(states[-1] * reading).tanh())
    return [torch.stack(states)]


def into_a_buffer(m, x):
    h, x = zeros(x), m.mix(x)
    out = x.new_zeros(x.shape)
    for t in range(x.shape[1]):
        h = m.cell(x[:, t], h)
        out[:, -1 - t] = h
    return [out]


def with_a_running_loss(m, x):
    h, loss, labels = zeros(x), 0, (x[..., 0] > 0).long()
    for t in range(x.shape[1]):
        h = m.cell(m.table(labels[:, t]), h)
        loss = loss + F.cross_entropy(m.head(h), labels[:, t])
    return [loss]


def with_a_list_of_losses(m, x):
    h, x, losses = zeros(x), m.mix(x), []
    for t in range(x.shape[1]):
        h = m.cell(x[:, t : t + 1].squeeze(1), h)
        losses.append(h.square().mean())
    return [sum(losses), losses[3]]


def with_an_unused_head(m, x):
    h, unused = zeros(x), []
    for reading in x.unbind(1):
        h = m.cell(reading, h)
        unused.append(m.head(h))
    torch.stack(unused)
    return [h]


def swapping(m, x):
    a, b = m.mix(x[:, 0]), m.mix(x[:, 1])
    for _ in range(x.shape[1] + 2):
        a, b = b * 1, (a + m.mix(b)).tanh()
    return [a, b]


def with_a_mask(m, x):
    h, count, is_real = zeros(x), x.new_zeros(len(x), 1), x[..., :1] > 0
    for t in range(x.shape[1]):
        h = torch.where(is_real[:, t], m.cell(x[:, t], h), h)
        count = count + (h.detach()[:, :1] > 0)
    assert not count.requires_grad
    return [h, h * count]


def with_batch_statistics(m, x):
    h = m.mix(x[:, 0])
    for reading in x.unbind(1):
        h = (m.mix(h - h.mean(0)) + reading).tanh()
    return [h]


def with_its_operands_written_afterwards(m, x):
    h = first = m.mix(x[:, 0])
    x = m.mix(x)
    for t in range(x.shape[1]):
        h = (h + 2 * x[:, t]).tanh()
    return [h, x.mul_(3), first.add_(1)]


def adding_in_place(m, x):
    h, loss, count = zeros(x), 0, x.new_zeros(())
    for t in range(x.shape[1]):
        h = m.cell(x[:, t], h)
        loss += m.head(h).square().mean()
        count += (h.detach() > 0).sum()
    return [loss, loss * count]


def with_an_unused_last_state(m, x):
    """That one is 0 / 0, which eager never differentiates."""
    x[0, -1] = 0
    h, outputs = zeros(x) + 1, []
    for t in range(x.shape[1]):
        outputs.append(m.head(h))
        u = m.mix(h) * x[:, t]
        h = u / u.norm(dim=1, keepdim=True)
    return [torch.stack(outputs)]


def with_two_unused_last_states(m, x):
    x[0, -2:] = 0
    h, later, outputs = zeros(x) + 1, zeros(x) + 2, []
    for reading in x.unbind(1):
        outputs.append(m.head(h))
        u = m.mix(h) * reading
        h, later = later * 1, u / u.norm(dim=1, keepdim=True)
    return [torch.stack(outputs)]


def long(*cases):
    return [pytest.param(case, marks=pytest.mark.long) for case in cases]


@pytest.mark.parametrize(
    "forward",
    [
        selective,
        backwards_in_time,
        with_an_unused_last_state,
        *long(adding_in_place, with_two_unused_last_states),
        *long(cell_on_the_batch, with_the_first_state, into_a_buffer, with_a_running_loss),
        *long(with_a_list_of_losses, with_an_unused_head, swapping, with_a_mask),
        *long(with_batch_statistics, with_its_operands_written_afterwards),
    ],
)
def test_a_loop_stays_a_loop(forward):
    step = trains_like_eager(with_backward(forward))
    assert text_after("schedule_loops", step).count("for trip <") >= 2
    assert not torchweft.explain(step).fallbacks


@pytest.mark.long
def test_the_graph_does_not_grow_with_the_steps_and_serves_any_batch():
    short = trains_like_eager(with_backward(selective))
    step = trains_like_eager(with_backward(selective), (3, 3, 2, 7, 6, 5), 5 * STEPS)
    lengths = [len(text_after("hoist_from_loops", x).splitlines()) for x in (short, step)]
    assert lengths[1] < 1.2 * lengths[0] and torchweft.explain(step).compilations == 2
    assert torchweft.check(step, torch.randn(3, 5 * STEPS, 4, dtype=torch.float64)).ok


@pytest.mark.long
def test_a_loop_draws_the_numbers_that_it_would_draw_unrolled(monkeypatch):
    def forward(m, x):
        h, outputs = F.dropout(m.mix(x[:, 0])), []
        for reading in x.unbind(1):
            h = m.cell(reading + torch.randn_like(h), F.dropout(h, 0.3))
            outputs.append(h)
        return [F.dropout(torch.stack(outputs))]

    def run():
        model, x = weights().float(), torch.randn(3, STEPS, 4)
        train = with_backward(forward)
        step = torchweft.compile_step(lambda x: train(model, x), model, fullgraph=True)
        return step, x, [[step(x) for _ in range(3)], [w.grad for w in model.parameters()]]

    step, x, found = run()
    assert "for trip <" in text_after("schedule_loops", step) and torchweft.check(step, x).ok
    monkeypatch.setattr("torchweft.frontend.tape.rolling.FEWEST_TRIPS", 2 * STEPS)
    monkeypatch.setattr("torchweft.frontend.tape.program.trace_key", lambda *_: None)
    step, _, expected = run()
    assert "for trip <" not in text_after("schedule_loops", step)
    assert_same(found, expected, **within(1e-4))


def two_backwards(m, x):
    a = b = zeros(x)
    for reading in x.unbind(1):
        a, b = m.cell(reading, a), m.mix(b + reading).tanh()
    a.sum().backward()
    a.sum().item()
    b.sum().backward()


def gradient_of_a_state(m, x):
    h, outputs = zeros(x), []
    for reading in x.unbind(1):
        h = m.cell(reading, h)
        outputs.append(m.head(h))
    return torch.autograd.grad(torch.stack(outputs).sum() + h.sum(), h)


def a_late_backward_of_one_head(m, x):
    def forward():
        h, first, second = zeros(x), [], []
        for reading in x.unbind(1):
            h = m.cell(reading, h)
            first.append(m.head(h))
            second.append(m.mix(h))
        return torch.stack(first), torch.stack(second)

    first, second = forward()
    second.sum().item()
    first.sum().backward()


def written_before_the_join(m, x):
    h, outputs = zeros(x), []
    for reading in x.unbind(1):
        h = m.mix(h) + reading
        outputs.append(h.unsqueeze(0))
    h.mul_(2)
    (result := torch.cat(outputs)).sum().backward()
    return result.detach()


def results_that_share_memory(m, x):
    h = zeros(x)
    for reading in x.unbind(1):
        h = m.mix(h) + reading
        view = h.view(-1)
    h.mul_(2)
    view.sum().backward()
    return view.detach()


def reading_its_own_buffer(m, x):
    out = m.mix(x)
    total = zeros(x)
    for t in range(1, x.shape[1]):
        total = total + out[:, t - 1]
        out[:, t] = total.tanh()
    out.sum().backward()
    return out.detach()


def two_steps_back(m, x):
    states = [m.mix(x[:, 0]), m.mix(x[:, 1])]
    for reading in x.unbind(1):
        states.append((m.mix(states[-2]) + states[-1] * reading).tanh())
    states[-1].sum().backward()


def a_number_that_moves(m, x):
    h = zeros(x)
    for t, reading in enumerate(x.unbind(1)):
        h = m.mix(h + reading).tanh() * (1 + t / 10)
    h.sum().backward()


def a_state_that_grows(m, x):
    h = m.mix(x[:, :1])
    for reading in x.unbind(1):
        h = torch.cat([h, m.mix(h.mean(1) + reading)[:, None]], 1)
    h.sum().backward()


def changing_an_operand_in_place(m, x):
    h, readings = zeros(x), [reading.clone() for reading in m.mix(x).detach().unbind(1)]
    for reading in readings:
        h = m.cell(reading.requires_grad_(), h)
    h.sum().backward()
    return readings[3].grad


def a_weight_written_through_data(m, x):
    (h,) = cell_on_the_batch(m, x)
    m.cell.weight_hh.data.mul_(0.5)
    h.sum().backward()


def the_last_state_written_through_data(m, x):
    h, outputs = zeros(x), []
    for reading in x.unbind(1):
        outputs.append(h := (m.mix(h) + reading).tanh())
    h.data.clamp_(-0.1, 0.1)
    (result := torch.stack(outputs)).sum().backward()
    return result.detach()


def a_view_of_a_total(m, x):
    h, total, seen = zeros(x), m.mix(x[:, 0]) * 1, []
    for reading in x.unbind(1):
        h = m.cell(reading, h)
        total += h
        seen.append(total.view(-1))
    (result := torch.stack(seen)).sum().backward()
    return result.detach()


def an_operator_with_no_code(m, x):
    h = zeros(x)
    for reading in x.unbind(1):
        h = torch.special.bessel_j0(reading + h.detach()) * m.mix(h).tanh()
    h.sum().backward()


@pytest.mark.long
@pytest.mark.parametrize(
    "step",
    [
        *(two_backwards, gradient_of_a_state, a_late_backward_of_one_head, written_before_the_join),
        *(results_that_share_memory, reading_its_own_buffer, two_steps_back, a_number_that_moves),
        *(a_state_that_grows, changing_an_operand_in_place, an_operator_with_no_code),
        *(a_weight_written_through_data, the_last_state_written_through_data, a_view_of_a_total),
    ],
)
def test_what_a_scan_cannot_do_is_still_right(step):
    assert torchweft.explain(trains_like_eager(step, (3,) * 4)).compilations


@pytest.mark.long
def test_a_bad_label_in_a_loop_raises_and_changes_no_weight():
    model = weights()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def train(tokens):
        h = torch.zeros(2, 4, dtype=torch.float64)
        for column in tokens.unbind(1):
            h = model.cell(model.table(column), h)
        optimizer.zero_grad()
        (loss := h.sum()).backward()
        optimizer.step()
        return loss.detach()

    tokens = torch.randint(5, (2, STEPS))
    step = torchweft.compile_step(train, model, optimizer)
    for _ in range(3):
        step(tokens)
    assert "for trip <" in text_after("schedule_loops", step)
    before, tokens[1, 9] = [weight.clone() for weight in model.parameters()], 5
    with pytest.raises(IndexError):
        step(tokens)
    assert_same([*model.parameters()], before, rtol=0, atol=0)


@pytest.mark.long
def test_after_a_save_the_live_step_and_the_loaded_one_agree_to_the_bit(tmp_path):
    model, batches = weights().float(), torch.randn(5, 3, STEPS, 4)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def train(x):
        h = model.mix(x.transpose(0, 1))[0]
        for _ in range(STEPS):
            h = model.mix(h).tanh()
        optimizer.zero_grad()
        (loss := h.square().sum()).backward()
        optimizer.step()
        return loss.detach()

    step = torchweft.compile_step(train, model, optimizer, fullgraph=True)
    for batch in batches:
        step(batch)
    assert "for trip <" in text_after("schedule_loops", step)
    step.save(tmp_path / "step")
    loaded = torchweft.load_step(tmp_path / "step")
    assert_same([*map(loaded, batches)], [*map(step, batches)], rtol=0, atol=0)
    assert_same(loaded.state_dict(), dict(model.state_dict()), rtol=0, atol=0)
