"""Joint graphs: exported, edited and compiled, against the module itself."""

import contextlib
import copy
import dataclasses
import operator
import random
import runpy
from pathlib import Path

import pytest
import torch
from against_eager import assert_same, fresh_copies, within
from torch import nn
from torch._functorch.aot_autograd import aot_export_joint_with_descriptors
from torch.export import Dim
from torch.testing import assert_close
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only
from torch.utils.checkpoint import checkpoint

import torchweft
from torchweft import CaptureError, compile_joint, export_joint
from torchweft import descriptors as d

aten = torch.ops.aten
heard = []
CLOSE = within(1e-4)


@torch.library.custom_op("joint_tests::note", mutates_args=())
def note(x: torch.Tensor, label: str) -> None:
    heard.append((label, x.sum().item()))


note.register_fake(lambda x, label: None)
torchweft.register_effect(note)


@torch.library.custom_op("joint_tests::bump", mutates_args=("x",))
def bump(x: torch.Tensor) -> None:
    x.add_(1)


class Noted(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, label):
        ctx.label = label
        note(x, label)
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        note(gradient, f"{ctx.label} backward")
        return gradient * 2, None


class Net(nn.Module):
    """`function(self, *args)` is the forward."""

    def __init__(self, function):
        super().__init__()
        self.a, self.b, self.function = nn.Linear(4, 4), nn.Linear(4, 4), function
        self.register_buffer("total", torch.ones(4))

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def two_layers():
    return Net(lambda m, x: m.b(m.a(x).tanh()))


def two_heads():
    return Net(lambda m, x: (Noted.apply(m.a(x), "a"), Noted.apply(m.b(x), "b").sqrt()))


def x_of(rows=3):
    return torch.randn(rows, 4)


def plain(x):
    return (x.a, x.b) if isinstance(x, TwoTensor) else x


def trained(net, call, args, kwargs=None, used=slice(None)):
    """All that one forward and backward leave behind."""
    leaves = fresh_copies((args, kwargs or {}))
    args, kwargs = tree_map_only(torch.Tensor, torch.clone, leaves)
    heard.clear()
    net.zero_grad()
    torch.manual_seed(1)
    result = call(*args, **kwargs)
    ends = [y for y in tree_leaves((result, args)) if getattr(y, "requires_grad", False)]
    if ends[used]:
        sum(y.sin().sum() for y in ends[used]).backward()
    gradients = [getattr(x, "grad", None) for x in (*net.parameters(), *tree_leaves(leaves))]
    return tree_map(plain, [result, args, dict(net.state_dict()), gradients, len(ends), [*heard]])


def by_pytorch(net, args, kwargs=None, **settings):
    with contextlib.ExitStack() as stack:
        return aot_export_joint_with_descriptors(stack, net, args, kwargs, **settings)


def with_state(net, compiled):
    return lambda *args, **kwargs: compiled(*net.parameters(), *net.buffers(), *args, **kwargs)


def check(net, *args, calls=(), used=slice(None), shapes=None, options=None, **kwargs):
    eager = copy.deepcopy(net)
    joint = export_joint(net, args, kwargs, shapes)
    compiled = compile_joint(joint, **options or {})
    for given in (args, *calls):
        expected = trained(eager, eager, given, kwargs, used)
        assert_same(trained(net, compiled, given, kwargs, used), expected, **CLOSE)
    return joint, compiled


def insert_after(joint, node, op, *rest):
    """Everything that used `node` now uses `op(node, *rest)`."""
    with joint.graph.graph.inserting_after(node):
        new = joint.graph.graph.create_node("call_function", op, (node, *rest), name="edit")
    node.replace_all_uses_with(new, delete_user_cb=lambda user: user is not new)
    return new


def test_the_graph_is_plain_and_runs_as_it_is():
    def forward(m, x):
        y = m.a(x)
        y[:, 1:3] *= x.shape[0] // 2
        m.total.add_(y.detach().t().contiguous().sum(1))
        return Noted.apply(y, "y").t().mul_(2)

    net, x = Net(forward), x_of(7)
    joint = export_joint(net, (x_of(),), dynamic_shapes=[{0: Dim("rows")}])
    for node in joint.graph.graph.nodes:
        assert node.op == "output" or "val" in node.meta
        assert "torchweft" not in getattr(node.target, "__module__", "")
    tangent = torch.randn(7, 4).t()
    given = {d.Input("args[0]"): x, d.Tangent(d.Output("")): tangent}
    state = net.state_dict()
    values = [given.get(i, state.get(getattr(i, "name", ""), torch.empty(0))) for i in joint.inputs]
    heard.clear()
    found = dict(zip(joint.outputs, joint.graph(*values), strict=True))
    assert [label for label, _ in heard] == ["y", "y backward"]
    assert_close(net.total, torch.ones(4))
    y = net(x)
    y.backward(tangent)
    assert_close(found[d.Output("")], y)
    assert_close(found[d.Mutation(d.Buffer("total"))], net.total)
    assert_close(found[d.Gradient(d.Parameter("a.weight"))], net.a.weight.grad)


def test_nested_arguments_keywords_and_values_that_are_not_tensors():
    def forward(m, batch, power, *, mode, shift):
        y = m.a(batch["xs"][0]) * batch["xs"][1] ** power + shift
        return {"y": [y, None], "mode": mode, "rows": len(y), "best": y.argmax(1)}

    batch = {"xs": (x_of().requires_grad_(), x_of()), "mask": None}
    joint, compiled = check(Net(forward), batch, 2, mode="fast", shift=x_of())
    assert d.Gradient(d.Input("args[0]['xs'][0]")) in joint.outputs
    assert d.Gradient(d.Parameter("b.weight")) not in joint.outputs
    assert compiled(batch, 2, shift=x_of(), mode="fast")["rows"] == 3
    with pytest.raises(ValueError, match=r"args\[1\] is 2.0, but .* for 2"):
        compiled(batch, 2.0, mode="fast", shift=x_of())
    with pytest.raises(TypeError, match=r"exported for the arguments .*kwargs\['shift'\]"):
        compiled(batch, 2, mode="fast")
    with pytest.raises(KeyError, match=r"nearest are Parameter\(name='a.weight'\)"):
        joint.node(d.Parameter("a.wieght"))


def test_the_state_is_live_whether_tied_frozen_or_replaced():
    net = two_layers()
    net.b.weight = net.a.weight
    net.a.bias.requires_grad_(False)
    joint, compiled = check(net, x_of())
    assert d.Gradient(d.Parameter("a.bias")) not in joint.outputs
    net.b.bias = nn.Parameter(torch.randn(4))
    net.a.weight.requires_grad_(False).mul_(3)
    x = x_of()
    assert_same(trained(net, compiled, (x,)), trained(net, net, (x,)), **CLOSE)
    net.a.bias.requires_grad_(True)
    with pytest.raises(ValueError, match=r"a\.bias needs a gradient"):
        compiled(x)
    with torch.inference_mode():
        assert_close(compiled(x.clone()), net(x))
    net.b.weight = nn.Parameter(torch.randn(4, 4))
    with pytest.raises(ValueError, match=r"b\.weight is no longer tied"):
        compiled(x)


def test_a_layer_that_is_used_twice_is_exported_once():
    shared = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    joint, _ = check(nn.Sequential(shared, nn.Tanh(), shared), x_of(6))
    assert {x.name[:2] for x in joint.inputs if isinstance(x, d.Parameter | d.Buffer)} == {"0."}
    assert type(shared[0].weight) is nn.Parameter


def test_a_method_is_exported_with_the_state_of_its_module():
    net = two_layers()
    eager = copy.deepcopy(net)
    compiled = compile_joint(export_joint(net.forward, (x_of(),), None, [{0: Dim("rows")}]))
    args = (x_of(1),)
    assert_same(trained(net, compiled, args), trained(eager, eager, args), **CLOSE)


def test_a_refusal_inside_pytorchs_own_layers_names_the_layer_and_the_users_line():
    net = nn.Sequential(nn.Tanh(), nn.Sequential(nn.BatchNorm1d(4, momentum=None)))
    with pytest.raises(CaptureError, match=r"test_export.py:\d+: .* the layer `1.0`"):
        export_joint(net, (x_of(),))


def test_mutations_are_applied_and_the_backward_sees_the_old_values():
    def forward(m, x, scaled, counts):
        with torch.no_grad():
            m.a.weight.clamp_(-0.2, 0.2)
        y = m.a(x) * m.total
        m.total = m.total * 0.5 + y.detach().mean(0)
        scaled.mul_(y)
        bump(counts[1])
        return y, counts[1:], m.total

    args = x_of(), x_of().requires_grad_(), torch.zeros(2, 3)
    joint, compiled = check(Net(forward), args[0], args[1].clone(), args[2], calls=[args])
    assert d.Tangent(d.Mutation(d.Input("args[1]"))) in joint.inputs
    counts = torch.zeros(2, 3)
    _, view, total = compiled(x_of(), x_of(), counts)
    before = total.clone()
    compiled(x_of(), x_of(), counts)
    assert view.tolist() == [[2, 2, 2]] and torch.equal(total, before)
    strided = torch.zeros(3, 2).t()
    compiled(x_of(), x_of(), strided)
    assert strided.tolist() == [[0, 0, 0], [1, 1, 1]]
    x = x_of()
    for twin in (x, x.view(4, 3).t()):
        with pytest.raises(ValueError, match="shares memory"):
            compiled(x, twin, counts)
    with pytest.raises(RuntimeError, match="is a leaf"):
        compiled(*args)


def test_a_write_cannot_spoil_the_gradient_of_an_output_that_shares_its_memory():
    _, compiled = check(Net(lambda m, x: (y := m.a(x), y[0], m.b.weight.t(), m.b(x))), x_of())
    whole, _, _, own = compiled(x_of())
    own.mul_(2)
    with pytest.raises(RuntimeError, match="inplace"):
        whole.mul_(2)


def test_subclasses_go_in_and_come_out():
    x = TwoTensor(x_of(), x_of()).requires_grad_()
    joint, compiled = check(Net(lambda m, x: m.a(x).tanh()), x)
    assert d.Part(d.Tangent(d.Output("")), "b") in joint.inputs
    assert d.Part(d.Gradient(d.Input("args[0]")), "a") in joint.outputs
    with pytest.raises(TypeError, match="exported for a TwoTensor"):
        compiled(x_of())


@pytest.mark.parametrize("is_pytorchs", [False, True])
def test_effects_run_once_in_order_and_an_unused_output_leaves_its_gradients_none(is_pytorchs):
    net, x = two_heads(), x_of()
    heard.clear()
    compiled = compile_joint((by_pytorch if is_pytorchs else export_joint)(net, (x,)))
    assert heard == []
    call = with_state(net, compiled) if is_pytorchs else compiled
    for used in (slice(2), slice(1)):
        assert_same(
            trained(net, call, (x,), used=used), trained(net, net, (x,), used=used), **CLOSE
        )
    assert net.b.weight.grad is None


@pytest.mark.parametrize("eager_random", [False, True])
def test_the_backward_has_the_masks_of_its_forward_also_through_a_checkpoint(eager_random):
    def dropped(x):
        return nn.functional.dropout(x, 0.5).square()

    def forward(x):
        return dropped(x), checkpoint(dropped, x, use_reentrant=False), dropped(x)

    x = torch.ones(256, requires_grad=True)
    joint = export_joint(forward, (x,))
    compiled = compile_joint(joint, eager_random=eager_random)
    torch.manual_seed(1)
    ys = compiled(x)
    assert_close(torch.autograd.grad(sum(ys).sum(), x)[0], 2 * sum(ys))
    assert len({tuple(y.tolist()) for y in (*ys, *compiled(x))}) == 6
    if eager_random:
        torch.manual_seed(1)
        assert_close(ys, forward(x))
    else:
        assert torchweft.explain(compiled).fallbacks == []


def test_a_graph_exported_without_gradients_is_the_forward_alone():
    net, x = two_layers(), x_of()
    with torch.no_grad():
        joint = export_joint(net, (x,))
    assert joint.outputs == [d.Output("")]
    y = compile_joint(joint)(x)
    assert_close(y, net(x))
    assert not y.requires_grad


def test_sizes_vary_as_declared_with_one_compilation():
    def forward(m, x, pairs):
        return m.a(x) + pairs.view(-1, 2, 4).mean(1), x.shape[0] + 1

    rows = Dim("rows", max=40)
    calls = [(x_of(n), x_of(2 * n)) for n in (9, 2)]
    _, compiled = check(
        Net(forward), x_of(), x_of(6), shapes=[{0: rows}, {0: 2 * rows}], calls=calls
    )
    assert torchweft.explain(compiled).compilations == 1
    with pytest.raises(ValueError, match=r"args\[0\].size\(0\) is 41, but .* <= 40"):
        compiled(x_of(41), x_of(82))
    with pytest.raises(ValueError, match=r"args\[1\] is f32\[6, 4\] .* f32\[2\*args\[0\].size"):
        compiled(x_of(4), x_of(6))


def test_a_size_of_one_is_served_only_if_the_module_would_do_the_same():
    shapes = [{0: Dim.DYNAMIC}]
    check(two_layers(), x_of(), shapes=shapes, calls=[(x_of(1),), (x_of(0),), (x_of(5),)])
    for forward in (
        lambda x: x.squeeze(),
        lambda x: x - 1 if x.shape[0] > 1 else 1 - x,
    ):
        compiled = compile_joint(export_joint(forward, (x_of(),), dynamic_shapes=shapes))
        with pytest.raises(ValueError, match="is 1, but the graph is right only where"):
            compiled(x_of(1))


def test_a_branch_on_a_size_is_guarded():
    joint = export_joint(
        lambda x: x * 2 if x.shape[0] < 8 else x, (x_of(),), dynamic_shapes={"x": [Dim.AUTO, None]}
    )
    with pytest.raises(ValueError, match=r"is 8, but the graph is right only where .* < 8"):
        compile_joint(joint)(x_of(8))


def test_what_the_module_assumed_of_a_value_is_checked_on_each_call():
    def forward(m, x, count):
        torch._check((rows := count.item()) >= 0)
        torch._check(rows <= 3)
        return m.a(x)[:rows].sum(0)

    _, compiled = check(Net(forward), x_of(), torch.tensor(2), calls=[(x_of(), torch.tensor(3))])
    with pytest.raises(RuntimeError, match="<= 3"):
        compiled(x_of(), torch.tensor(7))


def test_eager_random_gives_eagers_numbers_in_any_layout_and_from_any_generator():
    generator = torch.Generator()

    def forward(m, x):
        y = nn.functional.dropout(m.a(x).t(), 0.3) + torch.empty_like(x.t()).bernoulli_(0.3)
        return y * torch.rand(9, generator=generator)

    net, x, results = Net(forward), x_of(9), []
    for call in (compile_joint(export_joint(net, (x,)), eager_random=True), net):
        generator.manual_seed(2)
        results.append(trained(net, call, (x,)))
    assert_same(*results, **CLOSE)


def test_a_view_of_a_written_input_stays_one():
    def forward(m, x):
        x[1:] *= m.a.bias
        return x[2], x

    _, compiled = check(Net(forward), x_of().requires_grad_().clone())
    given = torch.randn(5, 4)[2:]
    row, same = compiled(given)
    assert same is given and row.data_ptr() == given[2].data_ptr()
    assert torchweft.explain(compiled).fallbacks == []


def test_a_size_may_depend_on_data():
    check(Net(lambda m, x: m.a(x[x[:, 0] > 0]).mean(0)), x_of(9), calls=[(x_of(9),)])


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"y": {0: Dim.AUTO}}, "names 'y'"),
        ([{2: Dim.AUTO}], "dimension 2"),
        ([{1: Dim("width")}], r"args\[0\].shape\[1\] vary, but the module works only with 4"),
        ([{0: Dim("rows", min=5)}], "outside the range"),
        ([{0: 7}], "is 3"),
        ([None, None], "an entry for each of 1"),
    ],
)
def test_wrong_dynamic_shapes_are_refused(shapes, message):
    with pytest.raises(ValueError, match=message):
        export_joint(nn.Linear(4, 2), (x_of(),), dynamic_shapes=shapes)


def test_a_call_unlike_the_export_is_right_or_refused():
    net = Net(lambda m, x: m.a(x).t().reshape(-1) + x.reshape(-1))
    _, compiled = check(net, torch.randn(4).expand(3, 4))
    for x in (x_of(), torch.randn(4, 3).t(), torch.randn(7, 8)[1::2, ::2]):
        x.requires_grad_(False)
        assert_close(compiled(x), net(x))
    for x, message in ((x_of(5), "dynamic_shapes"), (x_of().double(), r"f64\[3, 4\]")):
        with pytest.raises(ValueError, match=message):
            compiled(x)
    with pytest.raises(ValueError, match=r"args\[0\] needs a gradient"):
        compiled(x_of().requires_grad_())
    with pytest.raises(CaptureError, match="create_graph"):
        torch.autograd.grad(compiled(x_of()).sum(), net.a.weight, create_graph=True)
    net.a.eval()
    with pytest.raises(ValueError, match=r"`a` was exported in train\(\) mode"):
        compiled(x_of())
    net.a = nn.Identity()
    with pytest.raises(ValueError, match="layers of `Net` changed"):
        compiled(x_of())


@dataclasses.dataclass
class Unregistered:
    x: torch.Tensor


OUTSIDE = torch.ones(4, requires_grad=True)


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda m, x: x if x.sum() > 0 else -x, r"test_export.py:\d+: .* value of a tensor"),
        (lambda m, x: setattr(m, "last", x), "changes `last`"),
        (lambda m, x: m.seen.append(x), "changes `seen`"),
        (lambda m, x: setattr(m, "total", x), "assigns to `total`"),
        (lambda m, x: setattr(m.total, "data", x[0]), r"\(`total`\). .*`copy_`"),
        (lambda m, x: x * OUTSIDE, "needs a gradient is no parameter"),
        (lambda m, x: m.loose.add_(m.a(x)[0]), "written to is no parameter"),
        (lambda m, x: torch.manual_seed(0), "seeds PyTorch's generator"),
        (lambda m, x: x * random.random(), "draws from `random`"),
        (lambda m, x: Unregistered(x), "register_dataclass"),
    ],
)
def test_what_a_graph_cannot_hold_is_refused_and_the_module_is_untouched(forward, message):
    net = Net(forward)
    net.seen, net.loose = [], torch.zeros(4)
    weight, total = net.a.weight, net.total
    with pytest.raises(CaptureError, match=message):
        export_joint(net, (x_of(),))
    assert net.a.weight is weight and net.total is total
    assert net.seen == [] and not hasattr(net, "last") and not net.loose.requires_grad


def test_edits_reach_the_forward_the_backward_and_effects_but_not_what_is_compiled():
    net, x = two_layers(), x_of()
    joint = export_joint(net, (x,))
    before, graph = compile_joint(joint), joint.graph.graph
    joint.graph.register_buffer("scale", scale := torch.tensor(3.0))
    with graph.inserting_before(graph.find_nodes(op="call_function", target=aten.addmm.default)[0]):
        factor = graph.get_attr("scale")
    insert_after(joint, joint.node(d.Output("")), operator.add, 1)
    scaled = insert_after(joint, joint.node(d.Gradient(d.Parameter("a.bias"))), torch.mul, factor)
    with graph.inserting_after(scaled):
        graph.call_function(torch.ops.joint_tests.note.default, (scaled, "bias"))
    dropped = joint.outputs.index(d.Gradient(d.Parameter("b.bias")))
    del joint.outputs[dropped]
    returned = graph.output_node()
    returned.args = ([x for n, x in enumerate(returned.args[0]) if n != dropped],)

    heard.clear()
    y = compile_joint(joint)(x)
    assert heard == []
    y.sum().backward()
    assert_close(y, net(x) + 1)
    assert_close(net.a.bias.grad, scale * torch.autograd.grad(net(x).sum(), net.a.bias)[0])
    assert heard == [("bias", net.a.bias.grad.sum().item())] and net.b.bias.grad is None
    with torch.no_grad():
        assert_close(before(x), net(x))


def test_an_edit_may_add_a_mutation():
    net, x = two_layers(), x_of()
    joint = export_joint(net, (x,))
    graph, total = joint.graph.graph, d.Buffer("total")
    with graph.inserting_before(returned := graph.output_node()):
        mean = graph.call_method("mean", (joint.node(d.Output("")), 0))
        new = graph.call_function(torch.add, (joint.node(total), mean))
    returned.args = ((*returned.args[0], new),)
    with pytest.raises(CaptureError, match=r"`output`.* 6 outputs, but .* describes 5"):
        compile_joint(joint)
    joint.outputs.append(d.Mutation(total))
    assert_close(1 + compile_joint(joint)(x).mean(0), net.total)


def test_an_edit_sees_zeros_for_the_gradient_behind_an_unused_output():
    net, x = Net(lambda m, x: (m.a(x), m.b(x))), x_of()
    joint = export_joint(net, (x,))
    graph, (a, b) = (
        joint.graph.graph,
        (joint.node(d.Gradient(d.Parameter(f"{n}.bias"))) for n in "ab"),
    )
    with graph.inserting_before(graph.output_node()):
        edited = graph.call_function(torch.mul, (a, graph.call_method("cos", (b,))))
    graph.output_node().replace_input_with(a, edited)
    compile_joint(joint)(x)[0].sum().backward()
    assert net.a.bias.grad.tolist() == [3] * 4 and net.b.bias.grad is None


def gradient_of(joint):
    return joint.node(d.Gradient(d.Parameter("a.weight")))


def used_too_early(joint):
    first = joint.graph.graph.find_nodes(op="call_function", target=aten.addmm.default)[0]
    first.prepend(insert_after(joint, gradient_of(joint), aten.neg.default))


def new_input(joint):
    with joint.graph.graph.inserting_before():
        joint.graph.graph.placeholder("edit")


def unknown_descriptor(joint):
    new_input(joint)
    joint.inputs.insert(0, "a seed")


def tangent_in_the_forward(joint):
    tangent = joint.node(d.Tangent(d.Output("")))
    insert_after(joint, joint.node(d.Output("")), aten.add.Tensor, tangent)


def activation_of(joint):
    return joint.graph.graph.find_nodes(op="call_function", target=aten.tanh.default)[0]


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda j: insert_after(j, gradient_of(j), aten.sum.default), r"must be f32\[4, 4\]"),
        (lambda j: insert_after(j, gradient_of(j), aten.gt.Scalar, 0), r"gives b8\[4, 4\]"),
        (lambda j: insert_after(j, gradient_of(j), aten.view.default, [5]), "cannot run"),
        (lambda j: insert_after(j, gradient_of(j), aten.sort.default), "not a tensor"),
        (lambda j: insert_after(j, gradient_of(j), id_of_nothing), "returns nothing"),
        (lambda j: insert_after(j, activation_of(j), aten.t.default), r"gives f32\[4, 3\]"),
        (lambda j: insert_after(j, j.node(d.Tangent(d.Output(""))), aten.neg_.default), "writes"),
        (used_too_early, "comes after it"),
        (new_input, "describes"),
        (unknown_descriptor, "'a seed', which Weft does not know"),
        (tangent_in_the_forward, "only the backward has"),
    ],
)
def test_a_broken_edit_is_refused_by_the_name_of_its_node(edit, message):
    joint = export_joint(two_layers(), (x_of(),))
    edit(joint)
    with pytest.raises(CaptureError, match=f"`edit`.*{message}"):
        compile_joint(joint)


def id_of_nothing(x):
    heard.append(x)


@pytest.mark.parametrize("keeps_writes", [False, True])
def test_pytorchs_own_export_compiles(keeps_writes):
    def forward(m, x, scaled, power, *, shift):
        scaled.mul_(m.b.bias)
        m.total.add_(1)
        y = m.a(x) * torch.tensor([1.0, 2, 3, 4]) * m.total**power
        return y[0], y[1], {"n": 3, "x": x.view(-1), "w": m.b.weight.t()}, (y + shift).t()

    net, args, kwargs = Net(forward), (x_of(), torch.randn(4), 2), {"shift": x_of()}
    eager = copy.deepcopy(net)
    exported = by_pytorch(net, args, kwargs, keep_inference_input_mutations=keeps_writes)
    call = with_state(net, compile_joint(exported))
    assert_same(trained(net, call, args, kwargs), trained(eager, eager, args, kwargs), **CLOSE)


def test_pytorchs_own_export_compiles_while_its_stack_is_open():
    net, args = two_layers(), (x_of(),)
    eager = copy.deepcopy(net)
    with contextlib.ExitStack() as stack:
        compiled = compile_joint(aot_export_joint_with_descriptors(stack, net, args))
    assert_same(trained(net, with_state(net, compiled), args), trained(eager, eager, args), **CLOSE)


def test_pytorchs_own_export_with_a_subclass_and_with_an_unknown_descriptor():
    net, args = nn.Tanh(), (TwoTensor(x_of(), x_of()).requires_grad_(),)
    exported = by_pytorch(net, args)
    assert_same(trained(net, compile_joint(exported), args), trained(net, net, args), **CLOSE)
    first = next(iter(exported.graph_module.graph.nodes))
    first.meta["desc"] = torch._functorch._aot_autograd.descriptors.PhiloxForwardSeedAOTInput()
    with pytest.raises(CaptureError, match=f"`{first.name}`.*PhiloxForwardSeedAOTInput"):
        compile_joint(exported)


def test_pytorchs_decomposition_of_attention_is_refused_since_its_gradients_are_wrong():
    net, args = nn.TransformerEncoderLayer(8, 2, 16, 0.0), (torch.randn(5, 3, 8),)
    table = dict(torch._decomp.core_aten_decompositions())
    with pytest.raises(CaptureError, match=r"flash_attention.*Export again"):
        compile_joint(by_pytorch(net, args, decompositions=table))
    del table[aten._scaled_dot_product_flash_attention_for_cpu.default]
    eager, compiled = copy.deepcopy(net), compile_joint(by_pytorch(net, args, decompositions=table))
    assert_same(trained(net, with_state(net, compiled), args), trained(eager, eager, args), **CLOSE)


def test_the_example_clips_each_layer_as_pytorch_does():
    example = runpy.run_path(Path(__file__).parents[3] / "examples" / "clip_by_layer.py")
    net, x = two_layers(), x_of()
    eager, joint = copy.deepcopy(net), export_joint(net, (x,))
    example["clip_by_layer"](joint, 5.0)
    compile_joint(joint)(x).sum().backward()
    eager(x).sum().backward()
    norms = [nn.utils.clip_grad_norm_(layer.parameters(), 5.0) for layer in (eager.a, eager.b)]
    assert min(norms) < 5 < max(norms)
    assert_close([p.grad for p in net.parameters()], [p.grad for p in eager.parameters()])
    losses = example["main"](steps=60)
    assert losses[-1] < losses[0] / 4
