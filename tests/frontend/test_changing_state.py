"""What a model changes behind a graph's back: `.data`, saved tensors, hooks and Python state."""

import copy
import functools
import itertools
import math
import sys
import types

import pytest
import torch
from torch import nn
from torch.autograd.graph import saved_tensors_hooks
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torchweft
from torchweft.compat import settings


class Net(nn.Module):
    def __init__(self, before=lambda net: None):
        super().__init__()
        self.first, self.second, self.before = nn.Linear(4, 6), nn.Linear(6, 3), before
        self.register_buffer("mask", torch.rand(6, 4) < 0.5)

    def forward(self, x):
        self.before(self)
        return self.second(self.first(x).tanh()).sigmoid()


def train(net, call, batches):
    optimizer, seen = torch.optim.SGD(net.parameters(), 0.5), []
    for x in batches:
        optimizer.zero_grad()
        loss = (call(x) * call(x + 1)).sum()
        loss.backward()
        seen.append([loss, [p.grad for p in net.parameters()], copy.deepcopy(net.state_dict())])
        optimizer.step()
    return seen


def mask_in_place(net):
    net.first.weight.data *= net.mask
    net.first.bias.data.clamp_(-0.2, 0.2)
    net.second.weight.data[0] = 0.25
    net.second.weight.data = net.second.weight.data.clamp_(-0.3, 0.3)
    net.second.bias.data = net.second.bias.data
    net.mask.data |= net.first.weight > 0


def assign_new_data(net):
    net.first.weight.data = net.first.weight.data * 0.9


def assign_another_layout(net):
    net.first.weight.data = net.first.weight.data.mT.contiguous().mT


def set_to_itself(net):
    with torch.no_grad():
        torch.ops.aten.set_.source_Tensor(net.first.weight, net.first.weight.detach())


@pytest.mark.filterwarnings("ignore:Weft compiled nothing")
@pytest.mark.parametrize(
    "write", [mask_in_place, assign_new_data, assign_another_layout, set_to_itself]
)
def test_a_weight_that_is_written_through_data_trains(write):
    net, batches = Net(write), torch.randn(3, 5, 4)
    twin, compiled = copy.deepcopy(net), torchweft.compile(net)
    if write is set_to_itself:  # It raises the version, so two calls cannot share a backward.
        found, expected = (
            torch.autograd.grad(call(batches).sum(), [*call.parameters()])
            for call in (compiled, twin)
        )
    else:
        found, expected = train(net, compiled, batches), train(twin, twin, batches)
    assert_close(found, expected)
    assert bool(torchweft.explain(compiled).fallbacks) == (write is not mask_in_place)


@pytest.mark.filterwarnings("ignore:Weft compiled nothing")
def test_a_weight_may_be_swapped_for_one_use_and_put_back():
    def binarised(layer, x):
        kept = layer.weight.data
        layer.weight.data = kept.sign()
        y = layer(x)
        layer.weight.data = kept
        return y

    layer, x = nn.Linear(4, 3), torch.randn(5, 4, requires_grad=True)
    twin, compiled = copy.deepcopy(layer), torchweft.compile(binarised)
    found, expected = (
        (y := f(m, x), torch.autograd.grad(y.square().sum(), [x, m.weight]), m.weight)
        for f, m in ((compiled, layer), (binarised, twin))
    )
    assert_close(found, expected)


def test_an_activation_that_is_written_through_data_passes_its_gradient_straight_through():
    def rounded(x):
        y = x * 3
        y.data.round_()
        return (y * y).sum()

    x = torch.randn(9, requires_grad=True)
    torchweft.compile(rounded)(x).backward()
    assert_close(x.grad, 6 * (x.detach() * 3).round())


def reversed_dimensions(t):
    order = [*reversed(range(t.dim()))]
    return t.permute(order).contiguous().permute(order)


REPACKINGS = {
    "transposed": reversed_dimensions,
    "contiguous": torch.Tensor.contiguous,
    "with gaps": lambda t: torch.stack([t, t + 1], -1)[..., 0],
    "at an offset": lambda t: torch.cat([t.new_ones(1), t.flatten()])[1:].view(t.shape),
    "expanded": lambda t: t[:1].expand(t.shape) if t.dim() and (t == t[:1]).all() else t,
    "lazily negated": lambda t: torch._neg_view(-t) if t.is_floating_point() else t,
    "wider": torch.Tensor.double,
}


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_saved_tensor_may_come_back_in_any_layout(dynamic):
    def loss(x, w, rows, spread):
        y = ((x @ w).tanh() * rows * spread).softmax(-1)
        return (y @ w.mT).cumprod(-1).sin().sum()

    compiled = torchweft.compile(loss, dynamic=dynamic)
    args = torch.randn(5, 4), torch.randn(6, 4).mT, torch.randn(6).repeat(5, 1)
    args = [x.requires_grad_() for x in (*args, torch.randn(5, 1).expand(5, 6))]
    expected = torch.autograd.grad(loss(*args), args)
    for name, repack in REPACKINGS.items():
        with saved_tensors_hooks(lambda t, f=repack: f(t.detach()), lambda t: t):
            value = compiled(*args)
        assert_close(torch.autograd.grad(value, args), expected, msg=f"{name}: {{}}".format)

    with saved_tensors_hooks(lambda t: t.detach().flatten(), lambda t: t):
        value = compiled(*args)
    with pytest.raises(torchweft.WeftError, match="Keep its shape in saved_tensors_hooks"):
        value.backward()


def test_a_weight_may_get_another_layout_before_the_backward():
    w, x = nn.Parameter(torch.randn(4, 6)), torch.randn(5, 4, requires_grad=True)
    loss = torchweft.compile(lambda x: (x @ w).square().sum())(x)
    w.data = reversed_dimensions(w.data)
    assert_close(torch.autograd.grad(loss, x)[0], 2 * x @ w @ w.mT)


def halved(module, *tensors):
    last = tensors[-1]
    return tuple(x / 2 for x in last) if isinstance(last, tuple) else last / 2


HOOKS = {
    "forward": lambda net: net.first.register_forward_hook(halved),
    "before forward": lambda net: net.second.register_forward_pre_hook(halved),
    "on the root": lambda net: net.register_forward_hook(halved),
    "before backward": lambda net: net.second.register_full_backward_pre_hook(halved),
    "backward": lambda net: net.second.register_full_backward_hook(lambda m, g, _: halved(m, g)),
    "on a weight": lambda net: net.first.weight.register_hook(lambda grad: grad / 2),
}


def in_place(net):
    net.compile(backend="weft")
    return net


@pytest.mark.parametrize(("door", "hooks"), [(torchweft.compile, HOOKS), (in_place, ["forward"])])
def test_a_hook_runs_from_when_it_is_added_until_it_is_removed(door, hooks):
    net, x = Net(), torch.randn(5, 4)
    twin, compiled = copy.deepcopy(net), door(net)

    def gradients(call):
        return torch.autograd.grad(call(x).sum(), [*call.parameters()])

    plain = gradients(compiled)
    for name in hooks:
        with HOOKS[name](net), HOOKS[name](twin):
            assert_close(gradients(compiled), gradients(twin), msg=f"{name}: {{}}".format)
            assert not torch.allclose(gradients(twin)[0], plain[0])
        assert_close(gradients(compiled), plain)


def test_a_hook_that_is_added_later_runs_where_its_caller_has_no_graph():
    def call(x):
        return layer(x)

    class Opaque(nn.Module):
        def forward(self, x):
            return x

    layer, x = Opaque(), torch.ones(2)
    compiled = torchweft.compile(call)
    with pytest.warns(UserWarning, match="compiled nothing"):
        compiled(x)
    layer.register_forward_hook(halved)
    assert_close(compiled(x), x / 2)


strength, schedule = 1.0, types.SimpleNamespace(strength=1.0)


def _scaled(grad):
    return grad * strength


def _remember_strength(ctx, inputs, output):
    ctx.strength = schedule.strength


def _operator(name, backward, setup_context=None):
    op = torch.library.custom_op(
        f"changing::{name}", torch.clone, mutates_args=(), schema="(Tensor x) -> Tensor"
    )
    op.register_fake(torch.empty_like)
    op.register_autograd(backward, setup_context=setup_context)
    return op


from_global = _operator("from_global", lambda ctx, grad: _scaled(grad))
from_context = _operator("from_context", lambda ctx, grad: grad * ctx.strength, _remember_strength)
from_partial = _operator(
    "from_partial", functools.partial(lambda state, ctx, grad: grad * state.strength, schedule)
)
steady = _operator("steady", lambda ctx, grad: torch.mul(grad, math.sqrt(4)))


@pytest.mark.filterwarnings("ignore:Weft compiled nothing")
@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_the_backward_of_a_custom_operator_follows_what_it_reads(is_checkpointed, monkeypatch):
    def block(x):
        return steady(from_partial(from_context(from_global(x.sin())))).sum()

    compiled = torchweft.compile(
        (lambda x: checkpoint(block, x.clone(), use_reentrant=False)) if is_checkpointed else block
    )
    for value in (1.0, -2.0, 0.5):
        monkeypatch.setitem(globals(), "strength", value)
        monkeypatch.setattr(schedule, "strength", value)
        x = torch.randn(5, requires_grad=True)
        compiled(x).backward()
        assert_close(x.grad, 2 * value**3 * x.cos())
    report = torchweft.explain(compiled)
    reasons = [entry for entry in report.fallbacks if "which may change" in entry]
    assert len(reasons) == (1 if is_checkpointed else 3) and "`strength`" in reasons[0]
    assert report.compilations == 1 and (is_checkpointed or report.kernels)


def test_a_module_that_is_compiled_in_place_can_be_explained_and_checked():
    net, same, x = in_place(Net()), in_place(Net()), torch.randn(5, 4)
    with pytest.raises(TypeError, match=r'compile\(backend="weft"\)'):
        torchweft.explain(Net())
    torch.compile(torch.cos, backend="weft")(x)
    verdict = torchweft.check(net, x)
    assert verdict.ok and "kernels" in str(verdict) and net.first.weight.grad is None
    same(x)
    for module in (net, same):
        report = torchweft.explain(module)
        assert report.kernels and not any("cos" in str(k.operators) for k in report.kernels)
    assert torchweft.explain(net).compilations == 1 and torchweft.last_traces(net)


def test_dynamos_settings_come_back_wherever_ctrl_c_falls():
    config, seen = torch._dynamo.config, []
    traced = settings._configured(lambda: seen.append(config.allow_rnn))
    previous = sys.gettrace()
    for line in itertools.count():
        lines = itertools.count()

        def interrupt(frame, event, _, lines=lines, line=line):
            if next(lines) == line:
                raise KeyboardInterrupt
            return interrupt

        try:
            sys.settrace(interrupt)
            traced()
            break
        except KeyboardInterrupt:
            assert not config.allow_rnn and config.skip_nnmodule_hook_guards
        finally:
            sys.settrace(previous)
    assert line > 10 and all(seen) and not config.allow_rnn
