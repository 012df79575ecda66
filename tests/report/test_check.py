"""`check` finds planted faults, raises no false alarm, and leaves no trace."""

import copy
import dataclasses
import inspect
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torchweft as weft
from torchweft.ir import expr as ex
from torchweft.lowering import lower

aten = torch.ops.aten


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return f"{__file__}:{first + [text in line for line in lines].index(True)}"


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.norm, self.out = nn.Linear(8, 24), nn.BatchNorm1d(5), nn.Linear(8, 3)
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        q, k, v = self.qkv(x).unflatten(-1, (3, 2, 4)).permute(2, 0, 3, 1, 4)
        x = F.scaled_dot_product_attention(q, k, v, dropout_p=0.2).transpose(1, 2).flatten(2)
        x = F.dropout(self.norm(x).relu(), 0.3)
        return self.out(x)


def make_step(model, optimizer):
    def step(x):
        optimizer.zero_grad()
        loss = model(x).float().square().mean()
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def state_of(model, optimizer, x):
    tensors = [*model.parameters(), *model.buffers(), x]
    return copy.deepcopy(
        [
            [(t.data, t.grad, t._version, t.data_ptr(), id(t.grad)) for t in tensors],
            optimizer.state_dict()["state"],
            [model.calls, torch.get_rng_state(), random.getstate()[1]],
        ]
    )


def assert_passes(verdict):
    assert verdict and verdict.ok and verdict.problem is None, verdict
    assert "as close to float64" in str(verdict) and "only kernels" not in str(verdict), verdict


@pytest.mark.parametrize("options", [{}, {"precision": "bf16"}, {"eager_random": True}], ids=str)
def test_a_right_module_passes_and_is_left_as_it_was(options):
    model, x = Net(), torch.randn(4, 5, 8, requires_grad=True)
    optimizer, compiled = torch.optim.SGD(model.parameters()), weft.compile(model, **options)
    model(x).sum().backward()
    pending = model(x).sum()
    before = state_of(model, optimizer, x)
    assert_passes(weft.check(compiled, x))
    assert_close(state_of(model, optimizer, x), before, rtol=0, atol=0)
    pending.backward()


@pytest.mark.parametrize(("calls", "options"), [(0, {}), (2, {}), (2, {"precision": "bf16"})])
def test_a_right_step_passes_and_is_left_as_it_was(calls, options):
    model, x = Net(), torch.randn(4, 5, 8)
    optimizer = torch.optim.AdamW(model.parameters())
    step = weft.compile_step(make_step(model, optimizer), model, optimizer, **options)
    for _ in range(calls):
        step(x)
    before, compilations = state_of(model, optimizer, x), weft.explain(step).compilations
    assert_passes(weft.check(step, x))
    assert_close(state_of(model, optimizer, x), before, rtol=0, atol=0)
    step(x)
    assert weft.explain(step).compilations == compilations


def test_a_check_is_no_sight_and_no_step_of_the_session():
    model, x = nn.Linear(4, 4), torch.randn(3, 4)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    step = weft.compile_step(make_step(model, optimizer), model, optimizer)
    for compilations in (0, 1, 1):
        before = str(weft.explain(step)), weft.explain().compilations
        assert_passes(weft.check(step, x))
        assert_passes(weft.check(step, x[:2]))
        assert (str(weft.explain(step)), weft.explain().compilations) == before
        step(x)
        assert weft.explain(step).compilations == compilations


def cut_step(model, optimizer):
    def step(x):
        optimizer.zero_grad()
        loss = model(x).square().mean()
        if loss.item() > 0:
            loss.backward()
            optimizer.step()
        return loss.detach()

    return step


@pytest.mark.parametrize("calls", [0, 3])
def test_a_step_that_is_cut_passes_and_is_left_as_it_was(calls):
    model, x = Net(), torch.randn(4, 5, 8)
    optimizer = torch.optim.AdamW(model.parameters())
    step = weft.compile_step(cut_step(model, optimizer), model, optimizer)
    for _ in range(calls):
        step(x)
    before, cuts = state_of(model, optimizer, x), weft.explain(step).cuts
    assert_passes(weft.check(step, x))
    assert_close(state_of(model, optimizer, x), before, rtol=0, atol=0)
    assert weft.explain(step).cuts == cuts and bool(cuts) == bool(calls)


def test_numbers_that_pytorch_draws_in_the_middle_of_a_program_are_no_alarm():
    layer, x = nn.Linear(4, 4), torch.randn(3, 4)
    optimizer = torch.optim.SGD(layer.parameters(), 0.1)

    def apart(x):
        x = F.dropout(layer(x))
        x = x + torch.rand(3, 4)
        return F.dropout(x)

    def together(x):
        return F.dropout(F.dropout(layer(x)) + torch.rand(3, 4))

    assert_passes(weft.check(weft.compile_step(make_step(apart, optimizer), optimizer), x))
    verdict = weft.check(weft.compile_step(make_step(together, optimizer), optimizer), x)
    assert verdict and "only kernels count" in str(verdict), verdict


def test_random_numbers_are_matched_across_graph_breaks_and_checkpoints():
    outside = torch.compiler.disable(lambda x: F.dropout(x, 0.5) * random.random())

    def fn(x, *, generator):
        x = checkpoint(lambda x: F.dropout(x.sin(), 0.25), x, use_reentrant=False)
        x = outside(x + torch.randn_like(x) + torch.randint(5, x.shape))
        return F.dropout1d(x, 0.4) * torch.rand(x.shape, generator=generator)

    generator = torch.Generator()
    state, x = generator.get_state(), torch.randn(6, 7, requires_grad=True)
    assert_passes(weft.check(weft.compile(fn), x, generator=generator))
    assert torch.equal(state, generator.get_state())


def test_written_arguments_and_the_callers_graph_are_left_alone():
    def fn(x, log):
        log.append(1)
        return x.mul_(2).sin()

    source, log = torch.randn(4, requires_grad=True), []
    x = source + 1
    before, node = x.detach().clone(), x.grad_fn
    assert_passes(weft.check(weft.compile(fn), x, log))
    assert torch.equal(x, before) and x.grad_fn is node and source.grad is None and log == []


def test_a_written_argument_gains_no_history():
    weight, whole, base = torch.ones(3, requires_grad=True), torch.ones(3), torch.ones(4)
    part = base[1:]
    assert_passes(
        weft.check(weft.compile(lambda a, b: a.add_(weight) * b.add_(weight)), whole, part)
    )
    assert all(not x.requires_grad and x.eq(1).all() for x in (whole, base, part))


def test_a_compiled_function_that_trains_by_itself():
    model, x = nn.Linear(3, 2), torch.randn(4, 3)
    optimizer, before = torch.optim.SGD(model.parameters(), 0.1), model.weight.detach().clone()

    def train(x):
        loss = model(x).square().sum()
        loss.backward()
        optimizer.step()
        return loss

    assert_passes(weft.check(weft.compile(train), x))
    assert torch.equal(model.weight, before) and model.weight.grad is None


def test_a_sparse_gradient_is_compared_too():
    model = nn.Sequential(nn.Embedding(5, 4, sparse=True), nn.Tanh())
    assert_passes(weft.check(weft.compile(model), torch.tensor([1, 3, 1])))
    assert model[0].weight.grad is None


def test_a_gradient_that_is_all_rounding_is_no_alarm():
    """The bias cancels in the softmax, so Adam scales up noise whose sign is anyone's."""
    weight, bias = nn.Parameter(torch.randn(33, 50)), nn.Parameter(torch.zeros(()))
    optimizer = torch.optim.Adam([weight, bias], eps=1e-30)
    step = make_step(lambda x: (x @ weight + bias).softmax(-1), optimizer)
    assert_passes(weft.check(weft.compile_step(step, optimizer), torch.randn(70, 33)))


@torch.library.custom_op("check::cube", mutates_args=())
def cube(x: torch.Tensor) -> torch.Tensor:
    return x**3


@torch.library.custom_op("check::slope", mutates_args=())
def slope(x: torch.Tensor) -> torch.Tensor:
    return 3 * x**2


cube.register_fake(torch.empty_like)
slope.register_fake(torch.empty_like)
cube.register_autograd(
    lambda ctx, grad: grad * slope(*ctx.saved_tensors),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


@pytest.mark.parametrize("front_door", ["compile", "compile_step"])
@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_a_wrong_registered_lowering_is_found(front_door, phase):
    weft.register_lowering(cube)(lambda x: x * x * x * (1.01 if phase == "forward" else 1))
    weft.register_lowering(slope)(lambda x: x * x * (3.03 if phase == "backward" else 3))
    layer = nn.Linear(6, 6)

    def model(x):
        x = F.dropout(layer(x), 0.2)
        x = cube(x)
        return x.tanh()

    optimizer = torch.optim.SGD(layer.parameters(), 0.1)
    step = weft.compile_step(make_step(model, optimizer), layer, optimizer)
    verdict = weft.check(
        weft.compile(model) if front_door == "compile" else step, torch.randn(5, 6)
    )
    assert not verdict and (verdict.problem, verdict.phase) == ("diverges", phase)
    assert verdict.line == line_of(model, "cube(x)") and verdict.line in verdict.kernel.lines
    assert all(x in str(verdict) for x in (verdict.kernel.name, "x = cube(x)", "registered"))


def miscompile(monkeypatch, op, spoil):
    """Weft then generates `spoil(element, *coordinates)` for each element of the operator."""
    rule = lower.LOWERINGS[op]

    def wrong(builder, *args):
        right = rule(builder, *args)
        return builder.map(right.shape, lambda *at: spoil(right.at(*at), *at))

    monkeypatch.setattr(lower, "LOWERINGS", {**lower.LOWERINGS, op: wrong})


def layered():
    layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(2))

    def model(x):
        x = torch.linalg.matrix_exp(layers[0](x))
        x = x.sigmoid()
        return layers[1](torch.linalg.matrix_exp(x))

    return layers, model


@pytest.mark.parametrize(
    ("op", "phase", "text"),
    [
        (aten.sigmoid.default, "forward", "x.sigmoid()"),
        (aten.sigmoid_backward.default, "backward", "x.sigmoid()"),
        (aten.sqrt.default, "update", "optimizer.step()"),
    ],
)
@pytest.mark.parametrize("make", [make_step, cut_step])
def test_a_wrong_kernel_is_found_in_each_phase_of_a_step(make, op, phase, text, monkeypatch):
    miscompile(monkeypatch, op, lambda x, *at: x * 1.01)
    layers, model = layered()
    optimizer = torch.optim.Adam(layers.parameters())
    step, x = weft.compile_step(make(model, optimizer), layers, optimizer), torch.randn(4, 4)
    step(x), step(x)
    verdict = weft.check(step, x)
    assert (verdict.problem, verdict.phase) == ("diverges", phase), verdict
    assert verdict.line == line_of(make if phase == "update" else model, text)
    wrong = [k for k in weft.explain(step).kernels if str(op) in k.operators]
    assert verdict.kernel in (wrong if make is cut_step else wrong[:1])  # It may be saved apart.


def test_one_wrong_element_in_a_backward_is_found(monkeypatch):
    def spoil(x, row, column):
        return ex.select(ex.within(row * 101 + column, 10200), x, 0)

    miscompile(monkeypatch, aten.tanh_backward.default, spoil)
    verdict = weft.check(weft.compile(lambda x: x.tanh()), torch.rand(101, 101, requires_grad=True))
    assert (verdict.problem, verdict.phase) == ("diverges", "backward")
    assert "is 0 at [100, 100]" in str(verdict)


def test_wrong_c_is_found_in_bf16(monkeypatch):
    from torchweft.targets.cpu import generate

    def write_nest(*args, write=generate.write_nest):
        function = write(*args)
        return dataclasses.replace(function, source=function.source.replace("sin_f32", "cos_f32"))

    monkeypatch.setattr(generate, "write_nest", write_nest)
    compiled = weft.compile(lambda x: (x @ x).sin(), precision="bf16")
    verdict = weft.check(compiled, torch.randn(9, 9))
    assert verdict.problem == "diverges" and "cos_f32" in verdict.kernel.source


def test_a_wrong_graph_shows_in_the_results(monkeypatch):
    def wrong(graph):
        for node in graph.find_nodes(op="call_function", target=aten.sin.default):
            node.target = aten.cos.default
        return graph

    monkeypatch.setattr("torchweft.pipeline.merge_products", wrong)
    verdict = weft.check(weft.compile(lambda x: x.sin()), torch.zeros(3))
    assert verdict.problem == "diverges" and "output 0 is 1 at [0]" in str(verdict)


def test_the_first_nan_is_named_in_each_phase():
    weight = nn.Parameter(torch.ones(3))
    optimizer = torch.optim.Adam([weight], eps=0.0)

    def model(x):
        y = (weight * x[0]).log()
        z = (weight * x[1]).sqrt()
        return (y + z) * x[2]

    step = weft.compile_step(make_step(model, optimizer), optimizer)
    step(torch.ones(3)), step(torch.ones(3))
    for entry in ("exp_avg", "exp_avg_sq"):
        optimizer.state[weight][entry].zero_()
    for x, phase, line in [
        ([-1, 1, 1], "forward", line_of(model, "log")),
        ([2, 0, 1], "backward", line_of(model, "sqrt")),
        ([2, 1, 0], "update", line_of(make_step, "optimizer.step")),
    ]:
        verdict = weft.check(step, torch.tensor(x).float())
        assert (verdict.problem, verdict.phase, verdict.line) == ("nan", phase, line), verdict
        assert verdict.kernel in weft.explain(step).kernels
    assert "in argument 0 before the call" in str(weft.check(step, torch.full((3,), torch.nan)))
    assert weight.isfinite().all()


def test_a_masked_nan_is_no_alarm():
    compiled = weft.compile(lambda x: torch.where(x > 0, x.log(), 0))
    assert_passes(weft.check(compiled, torch.tensor([-1.0, 2.0])))


def test_bad_input_is_refused_and_loses_nothing():
    with pytest.raises(TypeError, match="did not come from"):
        weft.check(nn.Linear(2, 2), torch.ones(2))
    model = Net()
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        weft.check(weft.compile(model), torch.ones(2, 3))
    assert model.calls == 0
    batches = iter([torch.ones(2)])
    with pytest.raises(weft.CaptureError, match="iterator `batches`"):
        weft.check(weft.compile(lambda: next(batches).sin()))
    assert len(list(batches)) == 1
