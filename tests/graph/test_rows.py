"""Skipping rows changes no result, and says what it did."""

import copy
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from against_eager import assert_same, compare
from programs.masked import (
    CLASSES,
    IGNORED,
    WIDTH,
    Model,
    check_model,
    draw_batch,
    draw_settings,
    skipping_any_product,
)
from torch import nn

import torchweft
from torchweft.core.graph import list_rows
from torchweft.lowering import attention


@pytest.fixture(autouse=True)
def small_products_skip_rows():
    with skipping_any_product():
        yield


def remarks(compiled):
    return [line.partition(": ")[2] for line in torchweft.explain(compiled).skipped_rows]


def head_step(layer, keeps_logits=False):
    def step(x, labels):
        layer.zero_grad()
        logits = layer(x)
        loss = F.cross_entropy(logits, labels)
        loss.backward()
        return loss.detach(), layer.weight.grad, layer.bias.grad, keeps_logits and logits.detach()

    return step


def head_batch(counted):
    labels = torch.randint(CLASSES, (40,)).where(torch.randperm(40) < counted, IGNORED)
    return torch.randn(40, WIDTH, dtype=torch.float64), labels


@pytest.fixture
def layer():
    return nn.Linear(WIDTH, CLASSES).double()


def test_one_program_serves_any_number_of_labels(layer):
    eager, step = head_step(copy.deepcopy(layer)), torchweft.compile_step(head_step(layer))
    for counted in (9, 9, 40, 1, 0, 39, 7):
        batch = head_batch(counted)
        assert_same(step(*batch), eager(*batch), equal_nan=True)
    report = torchweft.explain(step)
    assert (report.compilations, report.fallbacks, report.library_calls) == (1, [], [])
    assert remarks(step) == ["80% of 40 in the last step"]
    assert "skipped rows: 1" in str(report)

    x, labels = head_batch(9)
    expected = eager(x, labels)
    x[labels == IGNORED] = torch.nan
    assert_same(step(x, labels), expected)
    assert eager(x, labels)[1].isnan().all()

    labels[3] = CLASSES
    with pytest.raises(IndexError, match=f"Target {CLASSES} is out of bounds"):
        step(x, labels)


def test_the_option_computes_every_row(layer):
    step = torchweft.compile_step(head_step(layer), skip_rows=False)
    x, labels = head_batch(9)
    x[labels == IGNORED] = torch.nan
    assert all(step(x, labels)[1].isnan().all() for _ in range(3))
    assert torchweft.explain(step).compilations == 1 and remarks(step) == []


def test_logits_that_python_keeps_are_whole(layer):
    eager, step = (
        head_step(copy.deepcopy(layer), True),
        torchweft.compile_step(head_step(layer, True)),
    )
    for counted in (9, 9, 7):
        batch = head_batch(counted)
        assert_same(step(*batch), eager(*batch))
    assert "none before this, as Python keeps its result" in remarks(step)


def test_padding_is_skipped_through_attention():
    report = check_model(Model(["causal_attention", "by_length"], ["next_label"]))
    assert report.compilations == 1 and report.skipped_rows
    assert all("%" in line for line in report.skipped_rows)


@pytest.mark.parametrize(
    "name", ["causal_attention", pytest.param("spelled_attention", marks=pytest.mark.long)]
)
def test_attention_is_told_which_queries_are_needed(name):
    """Only float32 has the routine. The lengths span several of its steps."""
    with mock.patch.object(attention, "_attend", wraps=attention._attend) as attend:
        report = check_model(Model([name], ["next_label"]), [(3, 41)], torch.float32)
    assert (report.compilations, report.fallbacks) == (1, [])
    forward, _ = (call.args[2] for call in attend.call_args_list)
    assert forward["needed"] is not None


def test_padding_is_skipped_through_strided_slices_of_a_row():
    report = check_model(Model(["interleaved", "interleaved"], ["ignored_labels"]))
    assert report.skipped_rows and all("%" in line for line in report.skipped_rows)


@pytest.mark.long
def test_a_strided_slice_of_the_tokens_needs_them_all():
    check_model(Model(["interleaved", "every_other_token", "attention"], ["ignored_labels"]))


def test_the_label_of_a_whole_example_makes_no_list_of_its_tokens(layer):
    def step(x, labels):
        states = layer(x).cumsum(1) @ layer.weight
        F.cross_entropy(layer(states).mean(1), labels).backward()

    step = torchweft.compile_step(step)
    for _ in range(3):
        step(torch.randn(4, 16, WIDTH, dtype=torch.float64), torch.arange(4))
    assert remarks(step) == ["0% of 4 in the last step"]  # The loss's own rows.


def test_a_softmax_of_shifted_logits_has_a_list_of_its_own():
    report = check_model(Model([], ["log_probabilities"], seed=1), [(3, 6)])
    assert {line.split()[-5] for line in report.skipped_rows} == {"18", "15"}


@pytest.mark.long
def test_a_nan_that_skipping_makes_reaches_no_gradient():
    assert check_model(Model(["by_column"], ["pooled"])).skipped_rows


def test_a_list_has_few_lengths_and_few_fillers():
    lengths = set()
    for count in range(1001):
        mask = torch.randperm(1000) < count
        rows, places = list_rows(mask)
        assert rows[:count].tolist() == mask.nonzero()[:, 0].tolist()
        assert (rows[count:] == -1).all() and (places[~mask] == -1).all()
        assert places[mask].tolist() == [*range(count)]
        assert 0 < len(rows) <= min(1.125 * count + 4, 1000)
        lengths.add(len(rows))
    assert len(lengths) < 50


@pytest.mark.long
def test_the_report_names_the_line_that_mixes_rows():
    report = check_model(Model(["batch_norm"], ["ignored_labels"]))
    assert any("masked.py" in x and "batch_norm" in x for x in report.skipped_rows)


@pytest.mark.long
@pytest.mark.parametrize("name", ["log_probabilities", "weighted_losses"])
def test_a_bad_index_in_a_skipped_row_raises(name):
    model, batch = Model([], [name], seed=1), draw_batch("right", 3, 6)
    model(batch)
    step = torchweft.compile_step(model.step)
    for _ in range(3):
        step(batch)
    assert "%" in remarks(step)[0] and not batch["mask"][0, -1]
    batch["ids"][0, -1] = batch["labels"][0, -1] = CLASSES
    with pytest.raises((IndexError, RuntimeError)) as expected:
        model.step(batch)
    with pytest.raises(expected.type):
        step(batch)


def encoder_step(dropout):
    encoder = nn.TransformerEncoderLayer(WIDTH, 2, 16, dropout, batch_first=True)
    model = nn.ModuleList([nn.Linear(WIDTH, WIDTH), encoder, nn.Linear(WIDTH, CLASSES)])
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def step(x, padding, labels):
        states = encoder(model[0](x), src_key_padding_mask=padding)
        loss = F.cross_entropy(model[2](states).flatten(0, 1), labels.flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step, model, optimizer


def encoder_batch():
    batch = draw_batch("right", 4, 12, torch.float32)
    return batch["x"], ~batch["mask"], batch["labels"]


@pytest.mark.long
def test_random_numbers_follow_the_position():
    def train(**options):
        torch.manual_seed(0)
        step, model, _ = encoder_step(0.3)
        step = torchweft.compile_step(step, **options)
        return step, [[step(*encoder_batch()) for _ in range(5)], [*model.parameters()]]

    (step, found), (_, expected) = train(), train(skip_rows=False)
    assert_same(found, expected, rtol=1e-4, atol=1e-5)
    assert remarks(step) and all("%" in remark for remark in remarks(step))


@pytest.mark.long
@pytest.mark.parametrize("dropout", [0.0, 0.3])
def test_a_step_that_skips_rows_can_be_checked_and_saved(dropout, tmp_path):
    step = torchweft.compile_step(*encoder_step(dropout))
    for _ in range(3):
        step(*encoder_batch())
    assert remarks(step)
    verdict = torchweft.check(step, *encoder_batch())
    assert verdict.ok, verdict
    batch = encoder_batch()
    step.save(tmp_path / "step")
    assert_same(torchweft.load_step(tmp_path / "step")(*batch), step(*batch))


@pytest.mark.long
@pytest.mark.parametrize("name", ["attention", "biased_attention"])
def test_a_step_that_is_cut_before_its_backward_skips_rows(name):
    report = check_model(Model([name, "layer_norm", name], ["ignored_labels"], cuts=True))
    assert report.cuts and report.skipped_rows and all("%" in x for x in report.skipped_rows)


@pytest.mark.long
def test_a_compiled_function_skips_rows_in_each_derivative():
    first, last = nn.Linear(WIDTH, WIDTH).double(), nn.Linear(WIDTH, CLASSES).double()
    weights = [*first.parameters(), *last.parameters()]

    def loss_of(x, labels):
        return F.cross_entropy(last(first(x).tanh()), labels)

    def scenario(wrap):
        call, seen = wrap(loss_of), []
        losses = [call(*head_batch(counted)) for counted in (9, 30, 2)]
        seen += losses, torch.autograd.grad(sum(losses), weights)
        slopes = torch.autograd.grad(call(*head_batch(5)), weights, create_graph=True)
        seen += slopes, torch.autograd.grad(sum(x.square().sum() for x in slopes), weights)
        with torch.no_grad():
            return seen, call(*head_batch(5))

    report = compare(scenario, tolerance=1e-10)
    assert any("80% of 40" in line for line in report.skipped_rows)


@pytest.mark.long
@pytest.mark.parametrize("seed", range(8))
def test_a_random_model_does_the_same_as_eager(seed):
    check_model(Model.draw(seed), *draw_settings(seed))


@pytest.mark.long
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_lengths_that_vary_compile_once_more(dtype):
    model = Model(["spelled_attention", "layer_norm"], ["next_label"])
    assert check_model(model, [(3, 6), (4, 9), (5, 7)], dtype).compilations == 2
