"""Each family of generated kernels against eager, on sizes that divide by nothing."""

import shutil
from functools import partial

import pytest
import torch
from against_eager import Together, assert_raises_like_eager, check, leaf
from torch.nn import functional as F
from widths import WIDTHS, at_width

import torchweft
from torchweft.ir.microkernels import Blocking
from torchweft.schedule import microkernels

COMPILERS = [name for name in ("gcc", "clang") if shutil.which(name)]


@pytest.fixture(params=[1, 3, 7])
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


def wide(*shape):
    return leaf(*shape, dtype=torch.float64)


def weights(rows, columns, depth, dtype=torch.float64):
    """Scaled so that sums of `depth` terms saturate no `tanh` or softmax, which would hide them."""
    return (torch.randn(rows, columns, dtype=dtype) / depth**0.5).requires_grad_()


def trace_after(name, traces):
    return next(str(trace) for trace in traces if trace.name == name)


def checked_loops(cases):
    """Compares float64 cases with eager, and gives the loops of their forward."""
    together = Together(cases)
    together.check(cases, 1e-9)
    return trace_after("tile", torchweft.last_traces(together.compiled))


def layer(x, weight, bias):
    return F.linear(x.sin(), weight, bias).tanh() * 2


def messages(x, weight, source, target):
    total = torch.zeros_like(x).index_add(0, target, x[source] * weight)
    return (total + x).relu().sum(1), total


def graph(nodes, edges, width):
    return wide(nodes, width), wide(edges, 1), *torch.randint(nodes, (2, edges))


@pytest.mark.parametrize("compiler", COMPILERS)
@pytest.mark.parametrize("bits", [at_width(bits, str(bits)) for bits in WIDTHS])
def test_every_family_at_every_width(compiler, bits, monkeypatch):
    monkeypatch.setenv("CC", compiler)
    monkeypatch.setenv("TORCHWEFT_VECTOR_BITS", bits)
    attend = partial(F.scaled_dot_product_attention, is_causal=True)
    cases = [
        (layer, leaf(53, 37), weights(71, 37, 37, torch.float32), leaf(71)),
        (torch.bmm, wide(3, 11, 13), wide(3, 13, 19)),
        (attend, leaf(1, 2, 67, 11), leaf(1, 2, 67, 11), leaf(1, 2, 67, 11)),
        (
            lambda x, w: F.max_pool2d(F.conv2d(x, w, None, 2, 1), 2),
            leaf(2, 3, 11, 7),
            leaf(5, 3, 3, 3),
        ),
        (lambda x, y: F.cross_entropy(F.layer_norm(x, [37]), y), leaf(13, 37), torch.arange(13)),
        (messages, *graph(29, 101, 19)),
        (lambda x: (x.t().cumsum(1), x.argmax(1), (x // 3).bfloat16()), torch.randint(99, (7, 37))),
    ]
    check(cases)


@pytest.mark.parametrize("blocking", Blocking, ids=lambda blocking: blocking.name)
def test_every_blocking_of_a_product(blocking, threads, monkeypatch):
    monkeypatch.setattr(microkernels, "choose_blocking", lambda *_: blocking)

    def scores(x, weight, bias):
        return (x.t() @ weight + bias).softmax(1) * 787

    cases = [
        (layer, wide(531, 269), weights(401, 269, 269), wide(401)),
        (scores, wide(1031, 5), weights(1031, 787, 1031), wide(5, 787)),
    ]
    assert checked_loops(cases).count(f"matmul by {blocking.name.lower()},") == 2


def test_split_reductions(threads):
    def statistics(x):
        return x.sum(), x.mean(0), x.amax((0, 2)), x.argmin(), x.var((0, 1)), (x > 0).sum(0)

    cases = [
        (statistics, wide(1013, 7, 11)),
        (lambda x: x.clamp(min=-1).argmin(), torch.randn(70001)),  # Every part has a tie.
        (lambda x: x.softmax(0) * len(x), wide(70001)),  # Far above the absolute tolerance.
    ]
    loops = checked_loops(cases)
    assert torch.get_num_threads() == 1 or "_parts[" in loops


def test_a_scatter_of_one_element_in_each_line():
    def put(x, ids, values):
        return x.scatter(1, ids, values), x.scatter_add(1, ids, values), x.scatter(1, ids, 1)

    def whole(*shape, dtype):
        return torch.randint(3, shape).to(dtype)

    ids = torch.randint(19, (5, 1, 3))
    cases = [
        (put, leaf(5, 19, 3), ids, leaf(5, 1, 3)),
        (put, leaf(5, 19), ids[..., 0], leaf(5, 1)),
        *(
            (put, whole(5, 19, 3, dtype=dtype), ids, whole(6, 2, 4, dtype=dtype))
            for dtype in (torch.bool, torch.uint8, torch.bfloat16)
        ),
        (lambda x: (x.max(0), x.min(1), x.gather(2, x.argmax(2, True))), leaf(5, 19, 3)),
    ]
    check(cases)
    for bad in (-1, 19):
        args = torch.randn(5, 19, 3), ids.index_fill(0, torch.tensor(4), bad), torch.randn(5, 1, 3)
        assert_raises_like_eager(torchweft.compile(put), put, *args)


def test_weight_norm():
    cases = [
        (partial(torch._weight_norm, dim=0), leaf(5, 3, 7), leaf(5, 1, 1)),
        (partial(torch._weight_norm, dim=2), leaf(5, 3, 7), leaf(1, 1, 7)),
        (partial(torch._weight_norm, dim=0), leaf(19), leaf(19)),
        (partial(torch._weight_norm, dim=0), leaf(5, 5), leaf(5)),
    ]
    check(cases)


def test_scatters(threads):
    def spread(x, ids):
        return torch.zeros_like(x).scatter_add(0, ids, x).sin(), x.gather(1, ids % 37)

    def tied(table, ids):
        return F.linear(F.embedding(ids, table, padding_idx=3), table).logsumexp(-1)

    tokens = torch.randint(211, (7, 131))
    tokens[:, -9:] = 3
    cases = [
        (messages, *graph(1009, 20011, 37)),
        (spread, wide(2003, 37), torch.randint(2003, (2003, 37))),
        (tied, weights(211, 37, 37), tokens),
        (lambda x: F.pad(x, (3, 5, 2, 1), "reflect").unfold(2, 5, 2) * 2, wide(3, 211, 101)),
    ]
    assert checked_loops(cases).count("] += ") == 2


def test_updates_in_place(threads):
    def swap(a, b):
        old = a.clone()
        a.copy_(b)
        b.copy_(old)
        return old

    def rotate(a, b):
        a.copy_(a.t() + b)
        b.copy_(b.flip(0))
        return a.sum(0)

    def shift(a, b):
        a[1:] = a[:-1] * 2
        b.sub_(b[0].clone()).div_(b.abs().amax(1, keepdim=True) + 1)
        return a + b

    def descend(a, b):
        a.sub_(a @ b, alpha=0.01)
        b.add_(b.t() @ a, alpha=0.01)
        return a[0] + 1

    def join(a, b):
        a.copy_(torch.cat([a[100:], a[:100]]))
        b.index_add_(0, torch.arange(401).flip(0), b * 1)
        return b.cumsum(0)

    def share(a, b):
        both = a * b
        a.copy_(both)
        b.copy_(both)
        a[3] = 0
        return both

    updates = swap, rotate, shift, descend, join, share
    check([(update, *torch.randn(2, 401, 401, dtype=torch.float64)) for update in updates], 1e-9)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_recurrence_sums_its_weights_gradients_as_one_product(dynamic):
    def recur(x, weight, bias):
        state = x[:, 0]
        for step in range(1, 7):
            state = (F.linear(state, weight, bias) + x[:, step] @ weight).tanh()
        return state

    def cases(batch):
        return [(recur, wide(batch, 7, 11), weights(11, 11, 44), wide(11))]

    together = Together(cases(5), dynamic=dynamic)
    together.check(cases(5), 1e-9)
    together.check(cases(13), 1e-9)
    backward = trace_after("merge_products", torchweft.last_backward_traces(together.compiled))
    assert backward.count("aten.mm.") == 2 * 6 + 1  # Each step has two, for its state and input.


def test_large_kernels_at_sizes_far_from_the_first(threads):
    def cases(rows, depth, columns):
        return [
            (layer, wide(rows, depth), weights(columns, depth, depth), wide(columns)),
            (lambda x: (x.sum(), x.softmax(0), x.var(1)), wide(rows, columns)),
            (messages, *graph(depth, rows, columns)),
        ]

    together = Together(cases(2, 3, 4), dynamic=True)
    for sizes in ((3001, 67, 131), (2, 3, 5), (5, 1009, 787)):
        report = together.check(cases(*sizes), 1e-9)
    assert report.compilations == 1


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, w: (x.sin() * w[0] + x).relu(),
        lambda x, w: F.layer_norm(x + 1, [67]).softmax(1),
        lambda x, w: F.gelu(x @ w + w[0]) + x,
        lambda x, w: F.layer_norm(w[x[:, 0].long().abs()] + x, [67]),
    ],
    ids=["pointwise", "rows", "epilogue", "gather"],
)
def test_fuses_into_one_kernel(fn):
    assert len(check([(fn, torch.randn(1009, 67), torch.randn(67, 67))]).kernels) == 1


def test_a_write_that_covers_its_base_is_not_overwritten_by_that_base():
    h, w = leaf(1, 64, 64), leaf(64, 64)
    found = torch.autograd.grad(torchweft.compile(lambda h, w: h[0] @ w)(h, w).sum(), h)[0]
    torch.testing.assert_close(found, w.sum(1).expand_as(h))
