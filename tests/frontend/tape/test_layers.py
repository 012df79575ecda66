"""A repeated layer is traced and lowered once, and each copy does what eager's layer does."""

import functools
import re

import pytest
import torch
from against_eager import assert_same, within
from step_jobs import Job, like_eager, update
from torch import nn, optim
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import torchweft
from torchweft.frontend.tracing.recorder import Recorder

WIDTH = 4


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.batch_norm = nn.LayerNorm(WIDTH), nn.BatchNorm1d(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.shift = nn.Parameter(torch.randn(5, WIDTH))

    def forward(self, x):
        for _ in range(2):
            gate, value = self.up(self.norm(x)).chunk(2, -1)
            mixed = self.down(F.silu(gate) * value).softmax(-1)
            x = (x + mixed.tanh() * 0.5).sin() + (mixed * x).mean(0).cos()
        return x.flip(1)


def blocks(count=5):
    return nn.ModuleList(Block() for _ in range(count)).double()


def plain(net, x):
    for block in net:
        x = block(x)
    return [x]


def one_block_again_and_again(net, x):
    return plain([net[0]] * len(net), x)


def hidden_states_are_kept(net, x):
    states = []
    for block in net:
        x = block(inner := block.down(x).tanh())
        states += [inner, x]
    return states


def a_loss_of_each_weight(net, x):
    losses = []
    for block in net:
        x = block(x)
        losses.append(block.shift.square().sum())
    return [x, *losses]


def a_shared_operand_is_trained(net, x):
    memory = net[0].down(x).t()
    for block in net:
        x = block(x) + (x @ memory).softmax(-1) @ memory.t()
    return [x]


def two_operands_get_one_gradient(net, x):
    for block in net:
        x = block(x) + block.shift + block.shift.new_ones(())
    return [x]


def statistics_are_updated(net, x):
    for block in net:
        x = block.batch_norm(block(x))
    return [x]


def statistics_are_shared(net, x):
    for block in net:
        x = net[0].batch_norm(block(x))
    return [x]


def the_carry_is_written(net, x):
    for block in net:
        x += block(x.clone())
    return [x]


def a_number_differs_in_each_layer(net, x):
    for n, block in enumerate(net):
        x = block(x) * (1.5 if n == 3 else 0.5)
    return [x]


def the_wiring_differs_in_one_layer(net, x):
    for n, block in enumerate(net):
        first, second = block(x), x.cos()
        x = torch.sub(*((second, first) if n == 3 else (first, second)))
    return [x]


def the_layout_changes(net, x):
    for n, block in enumerate(net):
        x = block(x.t().contiguous().t() if n == 2 else x)
    return [x]


def some_layers_are_frozen(net, x):
    net[:2].requires_grad_(False)
    return plain(net, x)


def one_layer_has_no_gradient(net, x):
    for n, block in enumerate(net):
        with torch.set_grad_enabled(n != 1):
            x = block(x)
    return [x]


def views_are_passed_on(net, x):
    for block in net:
        x = block.up(block(x))[:, 2:6]
    return [x]


def each_is_a_checkpoint(net, x):
    for block in net:
        x = checkpoint(block, x.cos(), use_reentrant=False)
    return [x]


def all_are_one_checkpoint(net, x):
    return checkpoint(plain, net, net[0].down(x), use_reentrant=False)


def weights_are_written_through_data(net, x):
    results = plain(net, x)
    for block in net:
        block.down.weight.data.mul_(0.5)
    return results


def pytorch_runs_an_operator(net, x):
    for block in net:
        x = block(x).cummax(0).values
    return [x]


QUICK = [
    hidden_states_are_kept,
    the_wiring_differs_in_one_layer,
]
OTHERS = [
    plain,
    statistics_are_updated,
    a_number_differs_in_each_layer,
    one_block_again_and_again,
    a_loss_of_each_weight,
    a_shared_operand_is_trained,
    two_operands_get_one_gradient,
    statistics_are_shared,
    the_carry_is_written,
    the_layout_changes,
    some_layers_are_frozen,
    one_layer_has_no_gradient,
    views_are_passed_on,
    each_is_a_checkpoint,
    weights_are_written_through_data,
    pytorch_runs_an_operator,
]
FORWARDS = [*QUICK, *(pytest.param(forward, marks=pytest.mark.long) for forward in OTHERS)]


def step_of(forward, is_cut=False):
    def step(job, x):
        results = forward(job.net, F.pad(x, (0, 1)).double())
        loss = sum(result.sin().sum() for result in results)
        assert not is_cut or loss.isfinite()
        return update(job, loss), [result.detach() for result in results]

    return step


def adam(net):
    return optim.AdamW(net.parameters(), 1e-2)


def text_after(name, step):
    return "\n".join(str(trace) for trace in torchweft.last_traces(step) if trace.name == name)


@pytest.mark.parametrize("is_cut", [False, pytest.param(True, marks=pytest.mark.long)])
@pytest.mark.parametrize("forward", FORWARDS)
def test_layers_train_as_in_eager(forward, is_cut):
    story = functools.partial(Job.train, steps=3)
    like_eager(step_of(forward, is_cut), story, most=3, net=blocks, close=within(1e-9))


@pytest.mark.long
def test_layers_take_batches_of_any_size():
    def story(job):
        return [job.train(1, size) for size in (5, 6, 7, 8, 9)]

    like_eager(step_of(plain), story, net=blocks, optimizer=adam, close=within(1e-9))


@pytest.mark.long
@pytest.mark.parametrize("forward", [plain, hidden_states_are_kept])
def test_the_backend_shares_layers_too(forward):
    results, x = [], torch.randn(5, WIDTH, dtype=torch.float64)
    for run in forward, (compiled := torchweft.compile(forward)):
        torch.manual_seed(0)
        outputs = run(net := blocks(), x)
        outputs[-1].sum().backward()
        results.append([outputs, [weight.grad for weight in net.parameters()]])
    assert_same(*results, **within(1e-9))
    assert text_after("lower", compiled).count("= region") >= 3


@pytest.mark.long
@pytest.mark.parametrize("forward", [each_is_a_checkpoint, all_are_one_checkpoint])
def test_checkpoints_keep_as_little_as_when_each_layer_is_traced(forward, monkeypatch):
    def saved_bytes():
        job = Job(step_of(forward, is_cut=True), blocks, options={})
        job.train(3)
        return job.run._session.paths.compilations[0].forward.saved_bytes

    copied = saved_bytes()
    monkeypatch.setattr("torchweft.frontend.tape.layers.FEWEST_CALLS", 100)
    assert 0 < copied == saved_bytes()


@pytest.mark.parametrize("is_cut", [False, pytest.param(True, marks=pytest.mark.long)])
def test_checkpoints_lower_the_peak_of_a_residual_chain(is_cut):
    def peak_bytes(run):
        def layer(x, up, down):
            return x + (x @ up).softmax(0) @ down

        def step(x):
            for up, down in weights:
                x = run(layer, x, up, down)
            assert not is_cut or x.sum().isfinite()
            x.sum().backward()

        weights = [
            [nn.Parameter(torch.randn(s) / 9) for s in [(4, 32), (32, 4)]] for _ in range(16)
        ]
        compiled = torchweft.compile_step(step)
        for x in torch.randn(3, 4096, 4):
            compiled(x)
        graphs = compiled._session.paths.compilations[-1].graphs
        return max(live for graph in graphs for _, live in graph.memory)

    plainly = peak_bytes(lambda layer, *args: layer(*args))
    assert peak_bytes(functools.partial(checkpoint, use_reentrant=False)) < plainly / 2


@pytest.mark.long
def test_a_weight_whose_count_lags_is_updated_by_its_own_count():
    def story(job):
        job.train(1)
        job.optimizer.state[job.net[3].down.weight]["step"] += 7
        return job.train(3)

    like_eager(step_of(plain), story, most=2, net=blocks, optimizer=adam, close=within(1e-9))


def test_each_layer_draws_its_own_numbers_and_its_backward_draws_them_again():
    def step(x):
        masks = []
        for block in net:
            mask = F.dropout(torch.ones(64, WIDTH, dtype=torch.float64), 0.5)
            x = block(x) * mask
            masks.append(mask)
        return torch.autograd.backward(x.sum()), masks

    net, x = blocks(), torch.randn(64, WIDTH, dtype=torch.float64)
    compiled = torchweft.compile_step(step, net)
    for _ in range(2):
        net.zero_grad()
        _, masks = compiled(x)
    assert len({tuple(mask.flatten().tolist()) for mask in masks}) == len(net)
    assert text_after("lower", compiled).count("= region") >= 3
    weights = [weight for weight in net.parameters() if weight.grad is not None]
    for block, mask in zip(net, masks, strict=True):
        x = block(x) * mask
    expected = torch.autograd.grad(x.sum(), weights)
    assert_same([weight.grad for weight in weights], [*expected], **within(1e-9))


@pytest.mark.long
def test_a_result_that_no_backward_has_reached_can_have_one_later():
    def step(job, x):
        x, *losses = a_loss_of_each_weight(job.net, F.pad(x, (0, 1)).double())
        x.sum().backward()
        return losses

    def story(job):
        for _ in range(3):
            sum(job.train(1)[0]).backward()

    like_eager(step, story, most=2, net=blocks, close=within(1e-9))


def test_more_layers_take_no_more_tracing_and_no_more_stages(monkeypatch):
    def work(count):
        dispatched.clear()
        job = Job(step_of(plain), functools.partial(blocks, count), adam, options={})
        job.train(2)
        lines = text_after("lower", job.run).splitlines()
        return dispatched.count(torch.ops.aten.sqrt.default), sum("# aten.mm" in x for x in lines)

    dispatched, dispatch = [], Recorder._dispatch
    monkeypatch.setattr(
        Recorder, "_dispatch", lambda self, op, *x: dispatched.append(op) or dispatch(self, op, *x)
    )
    few, products = work(5), dispatched.count(torch.ops.aten.mm.default)
    assert work(9) == few and min(few) > 0
    assert dispatched.count(torch.ops.aten.mm.default) == products


@pytest.mark.long
def test_check_sees_inside_every_layer():
    job = Job(step_of(plain), blocks, adam, options={})
    job.train(2)
    assert torchweft.check(job.run, torch.randn(5, 3))


@pytest.mark.long
def test_indices_are_checked_in_the_one_layer_that_needs_it():
    def forward(x, given):
        sorted_places = [x[:, n].sort().indices for n in range(WIDTH)]
        for block, places in zip(net, [*sorted_places, given], strict=True):
            x = block(x).index_select(0, places).cos()
        return x

    net, x = blocks(), torch.randn(5, WIDTH, dtype=torch.float64)
    compiled = torchweft.compile(forward)
    with torch.no_grad():
        assert_same(compiled(x, torch.arange(5)), forward(x, torch.arange(5)), **within(1e-9))
        with pytest.raises(IndexError):
            compiled(x, torch.arange(5) + 1)
    assert text_after("lower", compiled).count("= region") >= 3


@pytest.mark.long
def test_under_autocast_no_gradient_is_stored_again_in_float32():
    def train(wrap):
        torch.manual_seed(0)
        net = nn.ModuleList(Block() for _ in range(5))
        optimizer, x = optim.SGD(net.parameters(), 0.1, momentum=0.5), torch.randn(5, WIDTH)

        def step():
            y = x
            with torch.autocast("cpu", torch.bfloat16):
                for block in net:
                    gate, value = block.up(block.norm(y)).chunk(2, -1)
                    y = y + block.down(F.silu(gate) * value)
                    for _ in range(6):  # A shorter layer would be no region.
                        y = (y + 0.5 * y.tanh()).sin()
            y.square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

        run = wrap(step, net, optimizer)
        for _ in range(3):
            run()
        return run, [*net.parameters()]

    compiled, found = train(torchweft.compile_step)
    assert_same(found, train(lambda step, *_: step)[1], **within(1e-3))
    assert text_after("lower", compiled).count("= region") >= 6
    loops = text_after("bufferise", compiled)
    assert not re.search(r"v0: f32 = cast\(\w+\[i0\]\)\n\s+t\d+_t\d+\[i0\]: f32 = v0\n", loops)
