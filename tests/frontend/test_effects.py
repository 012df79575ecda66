"""Effects run once per call, in program order."""

import pytest
import torch
from against_eager import compare, gradients, leaf
from torch.testing._internal.torchbind_impls import init_torchbind_implementations
from torch.testing._internal.two_tensor import TwoTensor

import torchweft as weft

SEEN = []


@torch.library.custom_op("effects::note", mutates_args=())
def note(x: torch.Tensor, label: int) -> torch.Tensor:
    SEEN.append((label, x.sum().item()))
    return x.clone()


note.register_fake(lambda x, label: torch.empty_like(x))
note.register_autograd(
    lambda ctx, grad: (note(grad, -ctx.label), None),
    setup_context=lambda ctx, inputs, output: setattr(ctx, "label", inputs[1]),
)
weft.register_effect(note)


def hooked(x):
    y = x.sin()
    y.register_hook(lambda grad: note(grad, 7))
    return [y.exp()]


def round_a_cond(x):
    y = torch.cond(x.sum() > 0, torch.sin, torch.cos, (note(x, 1),))
    return [note(y, 2)]


def twice(outputs, x):
    return gradients(outputs, x, retain_graph=True), gradients(outputs, x)


def second_order(outputs, x):
    return gradients(torch.autograd.grad(outputs[0].sum(), x, create_graph=True), x)


@pytest.mark.parametrize(
    ("fn", "derive"),
    [
        (hooked, twice),
        (round_a_cond, gradients),
        (lambda x: [note(x.sin(), 1), note(x.cos(), 2)], lambda outs, x: gradients(outs[1], x)),
        (lambda x: [note(x.sin(), 1).square()], second_order),
    ],
)
def test_effects_are_eagers(fn, derive):
    def scenario(wrap):
        SEEN.clear()
        x = leaf(3)
        return derive(wrap(fn)(x), x), list(SEEN)

    compare(scenario)


def test_a_written_subclass_with_symbolic_sizes():
    def fn(x, total):
        total.add_(note(x.detach(), 1))
        return note(x.sin(), 2) * x.shape[0]

    def scenario(wrap):
        SEEN.clear()
        call, seen = wrap(fn), []
        for n in (3, 5):
            x, total = (TwoTensor(torch.randn(n), torch.randn(n)) for _ in range(2))
            y = call(x.requires_grad_(), total)
            seen += [(t.a, t.b) for t in (y.detach(), total, *gradients(y, x))]
        return seen, list(SEEN)

    compare(scenario, dynamic=True)


@pytest.mark.parametrize("by_operator", [False, True])
def test_a_torchbind_object_is_used_in_order(by_operator):
    init_torchbind_implementations()
    operators = torch.ops._TorchScriptTesting

    def by_methods(queue, x):
        queue.push(x.detach().cos())
        queue.push(x.detach().sin())
        return queue.pop() * x + queue.size()

    def by_operators(queue, x):
        operators.queue_push(queue, x.detach().cos())
        operators.queue_push(queue, x.detach().sin())
        return operators.queue_pop(queue) * x

    def scenario(wrap):
        queue = torch.classes._TorchScriptTesting._TensorQueue(torch.zeros(3))
        call, x = wrap(by_operators if by_operator else by_methods), leaf(3)
        outputs = [call(queue, x) for _ in range(2)]
        return outputs, gradients(outputs, x), queue.size(), queue.pop()

    compare(scenario, traced=False)


def test_tensors_that_a_torchbind_object_holds_outlive_the_call():
    init_torchbind_implementations()

    def fn(queue, x):
        queue.push(x.cos())
        queue.push(x.sin())
        return (x @ x).softmax(0) @ x

    def scenario(wrap):
        queue, call = torch.classes._TorchScriptTesting._TensorQueue(torch.zeros(3)), wrap(fn)
        outputs = [call(queue, torch.randn(3, 3)) for _ in range(2)]
        return outputs, [queue.pop() for _ in range(4)]

    compare(scenario)


KEPT = []


@torch.library.custom_op("effects::keep", mutates_args=())
def keep(x: torch.Tensor) -> None:
    KEPT.append(x)


keep.register_fake(lambda x: None)
weft.register_effect(keep)


def test_tensors_that_an_effect_holds_outlive_the_call():
    def fn(x):
        keep(x.detach().cos())
        keep((x @ x).detach()[1])
        return (x @ x).softmax(0) @ x

    def scenario(wrap):
        KEPT.clear()
        call = wrap(fn)
        return [gradients(call(x), x) for x in (leaf(3, 3), leaf(3, 3))], list(KEPT)

    compare(scenario)
