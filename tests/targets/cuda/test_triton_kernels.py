"""Generated Triton against eager: each way to walk a kernel, and arithmetic at its edges."""

import math
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from against_eager import assert_same, check, leaf, within
from torch.testing import assert_close

import torchweft as weft
from torchweft.core import drivers
from torchweft.targets.cuda import launch
from torchweft.targets.cuda.target import GpuBench

pytestmark = pytest.mark.usefixtures("device")
EDGES = [0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 3.0, math.inf, -math.inf, math.nan, 1e-40, 3e38]


def like_eager(fn, *args, tolerance=1e-5, **options):
    compiled = weft.compile(fn, fullgraph=True, **options)
    assert_same(compiled(*args), fn(*args), **within(tolerance))
    assert weft.explain(compiled).fallbacks == []
    source = str(weft.last_traces(compiled)[-1])
    assert "@triton.jit" in source and "#include" not in source
    return source


@pytest.fixture
def launches(monkeypatch):
    """The arguments of each launch."""
    seen, plain = [], drivers.Driver.launch
    monkeypatch.setattr(drivers.Driver, "launch", lambda *a: seen.append(a[-1]) or plain(*a))
    return seen


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    ("shape", "dims"),
    [((37, 50), 1), ((3, 5000), 1), ((70, 45), 0), ((5, 7, 9), (0, 2)), ((11, 13), (0, 1))],
)
def test_folds_along_rows_and_columns(shape, dims, dynamic):
    def fn(x):
        return x.sum(dims), x.amax(dims), x.var(dims), (x > 2).any(dims), x - x.mean(dims, True)

    like_eager(fn, torch.randn(shape), tolerance=1e-4, dynamic=dynamic)


@pytest.mark.parametrize(
    ("shape", "dims"), [((20_011,), 0), ((1_031, 20), 0), ((9, 2, 2_003), (0, 2))]
)
def test_a_long_fold_is_split_between_programs(shape, dims):
    source = like_eager(lambda x: x.mean(dims), torch.randn(shape))
    assert source.count("@triton.jit") == 2


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.long)])
def test_the_log_softmax_of_a_long_row_finds_its_maximum_and_sum_in_one_pass(dynamic):
    x = torch.randn(5, 9_001) * 30
    x[1, :5_000] = x[2] = -math.inf
    x[3, 8_500], x[4, 17] = math.inf, math.nan
    source = like_eager(lambda x: x.log_softmax(1), x, dynamic=dynamic)
    statistics = source.split("@triton.jit")[1].partition("libdevice.log(")[0]
    assert statistics.count("tl.load(p0 ") == 1 and "libdevice.exp(" in statistics


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.long)])
def test_a_long_cumsum_is_spread_over_programs(dynamic, monkeypatch):
    programs, plain = [], drivers.Driver.launch
    monkeypatch.setattr(drivers.Driver, "launch", lambda *a: programs.append(a[2]) or plain(*a))
    x = torch.randint(-99, 99, (20_011,))
    like_eager(lambda x: x.cumsum(0), x, dynamic=dynamic)
    assert programs[0] == 5


@pytest.mark.long
def test_long_rows_along_an_outer_dimension():
    like_eager(lambda x: (x.cumsum(1), x.log_softmax(1)), torch.randn(2, 16_400, 3).double())


@pytest.mark.parametrize(
    ("shape", "is_patched"), [((64, 96), True), ((3, 32, 64), True), ((33, 32), False)]
)
def test_a_transpose_moves_square_patches(shape, is_patched):
    x, y = torch.randn(shape), torch.randn(shape).mT.contiguous()
    source = like_eager(lambda x, y: y * x.mT + x[..., 0].unsqueeze(-2), x, y)
    blocks = "tl.arange(0, 32)[:, None]", "tl.arange(0, 32)[None, :]"
    assert all(block in source for block in blocks) == is_patched


def test_a_row_that_fits_one_block_is_read_once_and_stays_in_registers():
    source = like_eager(lambda x: x.softmax(1), torch.randn(300, 200))
    assert [source.count(word) for word in ("tl.load", "tl.store", "barrier")] == [1, 1, 0]


def test_nests_that_meet_in_memory_are_parted_by_a_barrier():
    source = like_eager(lambda x: x.cumsum(1).flip(1), torch.randn(20, 45))
    assert "tl.debug_barrier()" in source


def test_a_nan_wins_every_extreme():
    x = torch.randn(4, 9)
    x[1, 3] = math.nan
    like_eager(lambda x: (x.amax(1), x.amin(0), x.argmax(1), x.max(), x.prod(1)), x)


@pytest.mark.parametrize(("shape", "dim"), [((3, 4_200), 1), ((9, 40), 0), ((1,), 0)])
def test_scans(shape, dim):
    x = 1 + torch.randn(shape) / 100
    like_eager(lambda x: (x.cumsum(dim), x.cumprod(dim), (x > 1).cumsum(dim)), x, tolerance=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_float_arithmetic_at_the_edges(dtype):
    def fn(a, b):
        signs = (-a).signbit() & (a == a), torch.copysign(a, b * 0 - 0.0).abs()
        return a / b, a.maximum(b), a.minimum(b), a.sqrt(), a.round(), *signs

    edges = torch.tensor(EDGES, dtype=dtype)
    like_eager(fn, edges[:, None], edges, tolerance=1e-6)
    moderate = edges[:-2]  # Eager's own vector and scalar remainders differ on the others.
    like_eager(lambda a, b: (a // b, a % b, a.fmod(b)), moderate[:, None], moderate, tolerance=1e-6)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int32, torch.int64])
def test_integer_arithmetic_wraps_and_rounds_as_eager(dtype):
    def fn(a, b):
        divisions = a // b, a % b, a.fmod(b), a.div(b, rounding_mode="trunc")
        return a * a * b, -a, ~a, a << (b & 7), a >> (b & 7), a ** (b & 3), a.abs(), *divisions

    a, b = torch.tensor([0, 1, -7, 100, -127]), torch.tensor([1, -1, 3, -5, 70])
    like_eager(fn, a.to(dtype)[:, None], b.to(dtype))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int16])
def test_a_fold_of_narrow_integers_still_wraps(dtype):
    def fn(x):
        peak, total, running = x.amax(1), x.sum(1, dtype=dtype), x.cumsum(1, dtype=dtype)
        return (peak * peak * peak).long(), total.long(), running.long()

    like_eager(fn, torch.randint(100, 127, (3, 400), dtype=dtype))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_narrow_floats_round_at_each_cast_and_add_up_in_float32(dtype):
    like_eager(lambda x: (x.to(dtype).float() * 3).to(dtype), torch.randn(99), tolerance=0)
    ones, places = torch.ones(3_000, dtype=dtype), torch.zeros(3_000, dtype=torch.long)
    totals = weft.compile(lambda x, i: (x.sum(), x.new_zeros(1).index_add(0, i, x)[0]))(
        ones, places
    )
    assert_close(totals, (torch.tensor(3_000).to(dtype),) * 2, rtol=0, atol=0)


def test_gather_and_scatter():
    def fn(x, source, target):
        return torch.zeros_like(x).index_add(0, target, x[source] * 2), F.pad(x, (2, 1, 0, 3))

    like_eager(fn, torch.randn(30, 7), torch.randint(-30, 30, (200,)), torch.randint(30, (200,)))


def test_deterministic_mode_leaves_atomic_sums_to_pytorch():
    compiled = weft.compile(lambda x, i: x.index_add(0, i, x))
    torch.use_deterministic_algorithms(True)
    try:
        assert compiled(torch.ones(2), torch.tensor([0, 0])).tolist() == [3, 1]
    finally:
        torch.use_deterministic_algorithms(False)
    assert weft.explain(compiled).fallbacks == ["aten.index_add.default"]


def test_a_fault_is_reported_with_its_value_and_the_next_call_works():
    compiled, x = weft.compile(lambda x, i: (x[i], 6 // i)), torch.randn(5)
    with pytest.raises(IndexError, match=r"index 9 is out of bounds.* size 5"):
        compiled(x, torch.tensor([1, 9]))
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        compiled(x, torch.tensor([1, 0]))
    assert compiled(x, torch.tensor([1, -2]))[1].tolist() == [6, -3]


def test_dropout_draws_the_numbers_that_the_cpu_draws(device, monkeypatch):
    def draw(device):
        torch.compiler.reset(), torch.manual_seed(3)
        return weft.compile(lambda x: F.dropout(x, 0.3))(torch.ones(7, 50, device=device)).cpu()

    in_triton = draw(device)
    monkeypatch.delenv("TORCHWEFT_TRITON_DEVICE", raising=False)
    assert torch.equal(in_triton, draw("cpu")) and 0 < in_triton.count_nonzero() < 350


def test_indices_are_64_bits_wide_only_where_they_must_be(launches):
    like_eager(lambda x: x + torch.arange(4), torch.arange(4))
    like_eager(lambda x: x + torch.arange(0, 2**33, 2**31), torch.arange(4))
    assert [arguments[-1] for arguments in launches] == [False, True]


def test_every_kind_of_index_works_in_64_bits(launches, monkeypatch):
    def fn(x, i):
        return F.pad(x, (1, 2))[i].reshape(-1, 5).softmax(0)

    monkeypatch.setattr(launch, "_NARROW_LIMIT", 0)
    like_eager(fn, torch.randn(6, 7), torch.tensor([5, -1, 0]), dynamic=True)
    assert {arguments[-1] for arguments in launches} == {True}


def test_one_launch_updates_many_tensors(launches):
    def job():
        weights = [torch.linspace(-1, 1, 4_000 + n) for n in range(6)]
        for weight in weights:
            weight.grad = weight.cos()
        return weights, torch.optim.Adam(weights, 0.1)

    (ours, compiled), (theirs, eager) = job(), job()
    step = weft.compile_step(lambda: compiled.step(), compiled)
    step(), eager.step(), step(), eager.step()
    assert_close(ours, theirs)
    updated = [{x.data_ptr() for x in arguments if torch.is_tensor(x)} for arguments in launches]
    assert any(addresses >= {weight.data_ptr() for weight in ours} for addresses in updated)


def test_kernels_that_share_a_launch_have_pointers_of_one_type(launches):
    like_eager(lambda a, b: (a * a, b * b), torch.randn(5_001), torch.randn(5_003).double())
    assert [len({x.dtype for x in each if torch.is_tensor(x)}) for each in launches] == [1, 1]


@pytest.mark.parametrize("kind", [torch.nn.GRUCell, torch.nn.LSTMCell])
@pytest.mark.parametrize("bias", [False, True])
def test_recurrent_cells(kind, bias):
    cell = kind(3, 4, bias)
    like_eager(lambda x: cell(x, cell(x)), torch.randn(2, 3))


def test_tuning_tries_other_blocks_and_warps(monkeypatch):
    tried, launcher = [], GpuBench._launcher
    monkeypatch.setattr(drivers.Driver, "seconds", lambda *_: 1.0)  # The interpreter is slow.
    monkeypatch.setattr(GpuBench, "_launcher", lambda *a: tried.append(a[1]) or launcher(*a))
    like_eager(lambda x: (x * 2).softmax(1), torch.randn(5, 4_000), search_space=1)
    assert len({kernel.stretch for kernel in tried}) > 1


@pytest.mark.long
def test_a_cpu_user_needs_no_triton(monkeypatch):
    monkeypatch.delenv("TORCHWEFT_TRITON_DEVICE", raising=False)
    program = (
        "import sys; sys.modules['triton'] = None; import torch, torchweft;"
        "x = torch.ones(2, requires_grad=True);"
        "torchweft.compile(lambda x: (x * x).sum())(x).backward(); print(x.grad.tolist())"
    )
    output = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert output == "[2.0, 2.0]\n"


@pytest.mark.long
def test_complex_numbers_interpolation_bags_and_sorting():
    def waves(a, b):
        a, b = torch.view_as_complex(a), torch.view_as_complex(b)
        return torch.fft.ifft(a / b).abs() + torch.fft.ifft(a.sgn()).real

    def sample(x, grid):
        return F.grid_sample(F.interpolate(x, (5, 7), mode="bilinear"), grid, align_corners=True)

    ids, offsets = torch.randint(5, (9,)), torch.tensor([0, 0, 4])
    cases = [
        (waves, leaf(3, 5, 2), leaf(5, 2)),
        (sample, leaf(2, 3, 4, 3), leaf(2, 3, 2, 2)),
        (F.embedding_bag, ids, leaf(5, 3), offsets),
        (lambda x: (*x.topk(2), x.detach().histc(4, -1, 1)), leaf(5, 7)),
    ]
    check(cases)


@pytest.mark.long
def test_a_recurrent_layer_is_unrolled():
    layer = torch.nn.LSTM(3, 4)
    like_eager(lambda x: layer(x)[0], torch.randn(3, 2, 3))
