"""A result that is made again must be what PyTorch's own fake tensors give."""

import pytest
import torch

from torchweft.compat import private
from torchweft.frontend.tape.scalars import Scalars
from torchweft.frontend.tracing.aliasing import geometry
from torchweft.frontend.tracing.fake_mode import new_fake_mode

CALLS = {
    "pointwise": lambda x: x.t().relu(),
    "promotion": lambda x: (x.long() * 2, x.long() * 2.0, x.long() * True),
    "views": lambda x: (x[1:], x[1:][1:], x[2:][1:], *x.t().unbind()),
    "other_type": lambda x: x.view(torch.int32),
    "in_place": lambda x: x.add_(x).mul_(2),
    "several": lambda x: torch.native_layer_norm(x, [3], None, None, 1e-5),
    "resized": lambda x: torch.add(x, x, out=x.new_empty(0)),
    "restrided": lambda x: x.t_(),
}


def described(mode, call, rows):
    """The layout of each result, and which tensors before it are the same or share its storage."""
    with mode, private.enable_python_dispatcher():
        x = torch.empty(rows, 3)
        result = call(x)
    tensors = [x, *(result if isinstance(result, tuple) else [result])]
    storages = [tensor.untyped_storage()._cdata for tensor in tensors]
    return [
        (geometry(tensor), tensor.device, tensor is x, storages.index(storage))
        for tensor, storage in zip(tensors, storages, strict=True)
    ]


@pytest.mark.parametrize("is_symbolic", [False, True])
@pytest.mark.parametrize("name", CALLS)
def test_a_repeated_operator_gives_what_pytorch_gives(name, is_symbolic):
    scalars = Scalars()
    rows = scalars.size(7, "rows") if is_symbolic else 7
    theirs = private.FakeTensorMode(shape_env=scalars.shape_env)
    theirs.cache_enabled, ours = False, new_fake_mode(scalars.shape_env)
    expected = described(theirs, CALLS[name], rows)
    assert [described(ours, CALLS[name], rows) for _ in range(2)] == [expected] * 2


def test_each_result_has_a_storage_of_its_own():
    with new_fake_mode(private.ShapeEnv()):
        x = torch.empty(4)
        results = [x.sin() for _ in range(3)]
    assert len({result.untyped_storage()._cdata for result in results}) == 3


def test_a_size_that_depends_on_data_is_new_each_time():
    with new_fake_mode(private.ShapeEnv()):
        first, second = (torch.empty(4).nonzero() for _ in range(2))
    assert geometry(first) != geometry(second)


def test_the_default_type_is_part_of_an_operator():
    with new_fake_mode(private.ShapeEnv()):
        x = torch.empty(4, dtype=torch.int64)
        assert (x / 2).dtype is torch.float32
        try:
            torch.set_default_dtype(torch.float64)
            assert (x / 2).dtype is torch.float64
        finally:
            torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: (x.t().sin(), x.sin(), x[:, :2].sin(), x[1:].sin(), x[:1].sin()),
        lambda x: (x.long() + x.sum(), x.long() + x, x.half() * x.sum(), x.sum() * x.half()),
        lambda x: (x * x[0], x[0] * x, x[:, :1] * x, x * x, x.clone().mul_(x)),
    ],
)
def test_a_pointwise_operator_of_another_shape_gives_what_pytorch_gives(call):
    theirs, ours = private.FakeTensorMode(), new_fake_mode(private.ShapeEnv())
    for rows in 3, 5, 2, 1:
        assert described(ours, call, rows) == described(theirs, call, rows)
