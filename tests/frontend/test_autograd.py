"""Gradients of compiled functions, taken in each way that autograd offers."""

import pytest
import torch
import torch.nn.functional as F
from against_eager import calls, compare, gradients, leaf
from torch.autograd import forward_ad
from torch.autograd.functional import hessian, jacobian
from torch.utils.checkpoint import checkpoint


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, grad):
        return grad * 3 * ctx.saved_tensors[0] ** 2


class Exp(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        y = x.exp()
        ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0]


def hooked(x):
    y = x * 2
    y.register_hook(lambda grad: grad * 3)
    return y.sin()


def under_autocast(x):
    with torch.autocast("cpu", torch.bfloat16):
        return (x @ torch.eye(3)).float() * x


def writes_to_a_view(x):
    y = x.sin()
    y[1:].mul_(x[1:])
    return y


@pytest.mark.parametrize(
    ("fn", "tolerance"),
    [
        (lambda x: Cube.apply(x * 0.5).sin(), 1e-4),
        (lambda x: Exp.apply(x * 0.5), 1e-4),
        (lambda x: checkpoint(lambda x: Cube.apply(x.sin()), x, use_reentrant=False), 1e-4),
        (lambda x: F.dropout(x.sin(), 0.3) ** 2, 1e-4),
        (hooked, 1e-4),
        (writes_to_a_view, 1e-4),
        (under_autocast, 2**-6),
    ],
)
def test_second_derivatives(fn, tolerance):
    def scenario(wrap):
        x = leaf(4, 3)
        (slope,) = gradients(wrap(fn)(x), x, create_graph=True)
        return slope, gradients(slope, x)

    compare(scenario, eager_random=True, tolerance=tolerance)


def nested_vmap(fn, x):
    y = fn(x)

    def row(tangent):
        return torch.autograd.grad(y, x, tangent, retain_graph=True)[0]

    return torch.vmap(torch.vmap(row, in_dims=1))(torch.randn(2, 3, 4))


@pytest.mark.parametrize(
    "derive",
    [
        lambda fn, x: jacobian(fn, x, vectorize=True),
        lambda fn, x: gradients(jacobian(fn, x, vectorize=True, create_graph=True), x),
        lambda fn, x: hessian(lambda x: fn(x).sum(), x, vectorize=True),
        nested_vmap,
    ],
)
def test_batches_of_gradients(derive):
    compare(lambda wrap: derive(wrap(lambda x: x.sin() * x.sum()), leaf(3)))


@pytest.mark.parametrize(
    "fn",
    [
        torch.vmap(torch.func.grad(lambda x: x.tanh().square().sum())),
        torch.func.jacrev(lambda x: x.sin() * x.sum()),
        lambda x: torch.func.jvp(lambda x: x.sin() * x, (x,), (torch.ones(2, 3),)),
    ],
)
def test_transforms_inside_the_graph(fn):
    compare(calls(lambda x: fn(x), lambda: [leaf(2, 3)]))


def test_a_checkpoint_keeps_its_mask_in_a_graph_that_runs_in_pytorch():
    def fn(x, whole, part):
        whole.add_(1)
        return checkpoint(lambda x: F.dropout(x.exp()) * x, x, use_reentrant=False) + part

    def make():
        whole = torch.randn(60)
        return leaf(50), whole, whole[10:]

    assert compare(calls(fn, make), traced=False).fallbacks


def test_the_neighbours_of_a_sparse_embedding_are_compiled():
    def fn(ids, table):
        return F.embedding(ids + 1, table, sparse=True).tanh()

    assert compare(calls(fn, lambda: (torch.tensor([1, 2]), leaf(5, 3)))).kernels


def test_forward_mode_after_an_ordinary_call():
    def scenario(wrap):
        call, x = wrap(lambda x: x.sin()), torch.randn(3)
        call(x)
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(call(forward_ad.make_dual(x, torch.ones(3))))

    compare(scenario, traced=False)


@pytest.mark.parametrize("name", ["weight", "bias"])
def test_batch_norm_of_an_input_that_needs_no_gradient(name):
    def fn(x, parameter):
        return F.batch_norm(x, None, None, training=True, **{name: parameter})

    compare(calls(fn, lambda: [torch.randn(5, 4), leaf(4)]))
