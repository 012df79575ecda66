"""The attention routine, built with each compiler and width and compared with float64 autograd."""

import ctypes
import dataclasses
import itertools
import math
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from widths import at_width

SUPPORT = Path(__file__).parents[3] / "src/torchweft/targets/cpu/support"
FLAGS = [
    *("-std=gnu11", "-O2", "-march=native", "-fPIC", "-fwrapv", "-fno-strict-aliasing"),
    *("-ffp-contract=off", "-fno-math-errno", "-Wno-psabi", "-Wall", "-Werror", "-shared"),
]
# The cache size decides the height of a tile. The smallest leaves the least room to spare.
L2_BYTES_BY_WIDTH = {128: 128 * 1024, 256: 512 * 1024, 512: 128 * 1024}
COMPILERS = [name for name in ("gcc", "clang") if shutil.which(name)] or ["cc"]
BUILDS = [at_width(b[1], b) for b in itertools.product(COMPILERS, L2_BYTES_BY_WIDTH)]
GUARD = -12345.0
# The counter's low half wraps within the first rows.
KEY, COUNTER = 0x1234_5678_9ABC, 2**32 - 1001
UNIFORMS = """
#include "random.h"
void uniforms(i64 key, i64 first, i64 count, f32 *out) {
    for (i64 i = 0; i < count; i++) out[i] = uniform_f32(key, first + i)[0];
}
"""


class Matrix(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), ("row", ctypes.c_int64), ("column", ctypes.c_int64))


class Attention(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int64) for name in ("queries", "keys", "depth", "value_depth")),
        *((name, Matrix) for name in ("q", "k", "v", "bias")),
        *((name, ctypes.c_float) for name in ("scale", "drop")),
        *((name, ctypes.c_int) for name in ("is_causal", "is_safe")),
        *((name, ctypes.c_int64) for name in ("key", "counter")),
        ("bias_replaces", ctypes.c_int),
        ("needed", Matrix),
    )


def matrix(tensor):
    return Matrix() if tensor is None else Matrix(tensor.data_ptr(), *tensor.stride())


def address(tensor):
    return ctypes.c_void_p(tensor.data_ptr())


def integers(*values):
    return [ctypes.c_int64(value) for value in values]


def laid_out(values, layout):
    """The values amid NaN, so that using anything beside them spoils the result."""
    if layout == "columns":
        return laid_out(values.T, "rows").T
    if layout == "one row":
        return laid_out(values[:1], "rows").expand_as(values)
    step = 2 if layout == "scattered" else 1
    frame = torch.full((len(values) + 2, step * values.shape[1] + 3), math.nan)
    return frame[1:-1, 1:-2:step].copy_(values)


@dataclasses.dataclass
class Case:
    queries: int
    keys: int
    depth: int = 19
    value_depth: int = 13
    bias: torch.Tensor | None = None
    drop: float = 0.0
    is_causal: bool = False
    is_safe: bool = True
    accumulate: bool = False
    layout: str = "rows"
    scale: float = 0.3
    needed: torch.Tensor | None = None
    unread: tuple[slice, slice] = (slice(0), slice(0))
    """Queries and keys that become NaN once the reference is known."""


def reference(case, q, k, v, grad_out, kept):
    q, k, v = inputs = [x.double().requires_grad_() for x in (q, k, v)]
    scores = q @ k.T * case.scale
    if case.bias is not None:
        # In float32 a huge bias swallows the scores, though not their gradient.
        scores = (scores.detach() + case.bias).float() + (scores - scores.detach())
    if case.is_causal:
        scores = scores.masked_fill(torch.ones_like(kept).triu(1), -math.inf)
    empty = (scores == -math.inf).all(1, keepdim=True) & case.is_safe
    probabilities = scores.masked_fill(empty, 0).softmax(1).masked_fill(empty, 0)
    out = (probabilities * kept / (1 - case.drop)) @ v
    return [out.detach(), *torch.autograd.grad(out, inputs, grad_out.double())]


class Routine:
    def __init__(self, library, l2_bytes):
        self.library, self.workspace_floats = library, 3 * l2_bytes // 4

    def check(self, case):
        random = torch.Generator().manual_seed(0)
        sizes = case.queries, case.keys, case.depth, case.value_depth
        shapes = [(sizes[i], sizes[j]) for i, j in [(0, 3), (0, 2), (1, 2), (1, 3)]]
        grad_out, q, k, v = (
            laid_out(torch.randn(shape, generator=random), case.layout) for shape in shapes
        )
        uniforms = torch.ones(case.queries, case.keys)
        if case.drop:
            self.library.uniforms(*integers(KEY, COUNTER, uniforms.numel()), address(uniforms))
        needed = None if case.needed is None else laid_out(case.needed[:, None], "scattered")
        if needed is not None:
            grad_out *= needed
        expected = reference(case, q, k, v, grad_out, uniforms >= case.drop)
        if needed is not None:
            expected[0] *= needed
        q[case.unread[0]] = k[case.unread[1]] = v[case.unread[1]] = math.nan

        frames = [torch.full((rows + 2, columns + 5), GUARD) for rows, columns in shapes]
        out, *grads = results = [frame[1:-1, 1:-4].fill_(math.nan) for frame in frames]
        if case.accumulate:
            for result, wanted in zip(results[2:], expected[2:], strict=True):
                wanted += result.normal_(generator=random)
        statistics = torch.full((2 * case.queries + 16,), GUARD)
        workspace = torch.full((self.workspace_floats + 64,), GUARD)
        workspace[:-64] = math.nan
        options = case.scale, case.drop, case.is_causal, case.is_safe, KEY, COUNTER
        operands = map(matrix, (q, k, v, case.bias))
        problem = ctypes.byref(Attention(*sizes, *operands, *options, False, matrix(needed)))

        cut = case.queries // 7
        for task in [(cut, case.queries), (0, cut)]:
            self.library.attention_forward(
                problem, *integers(*task), matrix(out), address(statistics), address(workspace)
            )
        saved = laid_out(out, "rows" if case.layout == "one row" else case.layout)
        for task, adds in [((cut, case.queries), case.accumulate), ((0, cut), True)]:
            self.library.attention_backward(
                *(problem, *integers(*task), matrix(saved), matrix(grad_out), address(statistics)),
                *(*map(matrix, grads), int(adds), address(workspace)),
            )

        for result, wanted in zip(results, expected, strict=True):
            torch.testing.assert_close(
                result.double(), wanted, rtol=1e-4, atol=1e-4, equal_nan=True
            )
            result.fill_(GUARD)
        for untouched in (*frames, statistics[-16:], workspace[-64:]):
            assert (untouched == GUARD).all()


@pytest.fixture(scope="module", params=BUILDS, ids=lambda build: "-".join(map(str, build)))
def routine(request, tmp_path_factory):
    compiler, bits = request.param
    folder, l2_bytes = tmp_path_factory.mktemp("attention"), L2_BYTES_BY_WIDTH[bits]
    (folder / "uniforms.c").write_text(UNIFORMS)
    sources = [SUPPORT / "attention.c", SUPPORT / "gemm.c", folder / "uniforms.c"]
    defines = [f"-DVECTOR_BITS={bits}", "-DL1_BYTES=32768", f"-DL2_BYTES={l2_bytes}"]
    library = folder / "attention.so"
    command = [compiler, *FLAGS, *defines, f"-I{SUPPORT}", *sources, "-lm", "-o", library]
    subprocess.run(command, check=True)
    return Routine(ctypes.CDLL(str(library)), l2_bytes)


@pytest.fixture(scope="module", autouse=True)
def one_thread():
    """On a busy machine, threads spend far longer waiting than these small references take."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def random_bias(rows, columns):
    return laid_out(torch.randn(rows, columns, generator=torch.Generator().manual_seed(1)), "rows")


@pytest.mark.parametrize("is_causal", [False, True])
def test_sizes(routine, is_causal):
    lengths = [(1, 1), (1, 263), (263, 1), (33, 31), (64, 64), (67, 301), (301, 67), (531, 523)]
    for queries, keys in lengths:
        routine.check(Case(queries, keys, is_causal=is_causal))
    for depths in [(1, 1), (3, 67), (64, 32), (601, 2)]:
        routine.check(Case(101, 131, *depths, is_causal=is_causal, scale=-(depths[0] ** -0.5)))


def test_layouts(routine):
    for layout in ("columns", "scattered", "one row"):
        routine.check(Case(101, 67, 35, 37, layout=layout, is_causal=True))


def test_dropout_and_accumulation(routine):
    for drop, accumulate, is_causal in itertools.product((0, 0.3), *[(False, True)] * 2):
        routine.check(Case(277, 301, drop=drop, accumulate=accumulate, is_causal=is_causal))


def test_broadcast_bias(routine):
    for shape, is_causal in itertools.product([(277, 301), (1, 301), (277, 1)], (False, True)):
        bias = random_bias(*shape).expand(277, 301)
        routine.check(Case(277, 301, bias=bias, is_causal=is_causal))


@pytest.mark.parametrize("mask", [-math.inf, -1e9, torch.finfo(torch.float32).min])
def test_masks(routine, mask):
    bias = random_bias(307, 541)
    bias[bias < -1] = mask
    bias[::3, :270] = bias[1::5, 100:] = bias[2::11] = mask
    for is_causal, drop in [(False, 0), (True, 0.2)]:
        routine.check(Case(307, 541, bias=bias, is_causal=is_causal, drop=drop))


def hiding(allowed, mask=-math.inf):
    return laid_out(random_bias(*allowed.shape).masked_fill(~allowed, mask), "rows")


def shapes_of_masks(length):
    i, j = torch.arange(length)[:, None], torch.arange(length)
    past = j <= i
    return {
        "right padding": (j < 141).expand(length, -1),
        "left padding": past & (j >= 267),
        "causal with padding": past & (j < 203),
        "sliding window": past & (i - j < 37) & (j < 280),
        "both ways": (i - j).abs() < 150,
        "documents with gaps": (i // 70 == j // 70) & (j % 70 < 29) & (i % 70 < 61),
        "backwards": (i + j - length).abs() < 20,
        "one key": i == j,
        "nothing": i < 0 * j,
    }


@pytest.mark.parametrize("mask", [-math.inf, -1e9, -1.5e8, torch.finfo(torch.float32).min])
def test_masks_with_edges(routine, mask):
    for n, allowed in enumerate(shapes_of_masks(331).values()):
        bias = hiding(allowed, mask)
        routine.check(Case(331, 331, bias=bias, drop=0.2, is_safe=n % 2 == 0))
        routine.check(Case(331, 331, bias=bias, is_causal=True, accumulate=True))


def test_a_low_bias_hides_nothing_beside_one_that_is_as_low(routine):
    bias = torch.full((40, 70), -3e8)
    bias[:20, 30:40], bias[20:, 30:40] = -4e8, -math.inf
    routine.check(Case(40, 70, bias=bias))


def test_queries_that_nobody_needs(routine):
    i, masks = torch.arange(331), shapes_of_masks(331)
    for needed in (i < 141, i >= 267, i == 200, i % 97 < 9, i < 0):
        for name in ("right padding", "sliding window", "documents with gaps"):
            routine.check(Case(331, 331, bias=hiding(masks[name]), needed=needed, drop=0.2))
        routine.check(Case(331, 301, needed=needed, is_causal=True, is_safe=False))


def test_padding_is_not_read(routine):
    """But for as much as fills a vector."""
    i = torch.arange(331)
    for real, unread in [
        (i < 141, (slice(141, None), slice(141 + 15, None))),
        (i >= 267, (slice(267), slice(267))),
    ]:
        for mask, is_causal in [(-math.inf, True), (-1e9, False)]:
            bias = hiding(real[None], mask).expand(331, -1)
            routine.check(
                Case(331, 331, bias=bias, needed=real, unread=unread, is_causal=is_causal)
            )


def test_empty_rows_are_nan_unless_safe(routine):
    bias = random_bias(37, 301)
    bias[1, :270] = -math.inf
    routine.check(Case(37, 301, bias=bias, is_safe=False))
    bias[5] = -math.inf
    routine.check(Case(37, 301, bias=bias, is_safe=False))


@pytest.mark.parametrize("score", [math.nan, math.inf])
def test_undefined_scores_spoil_their_own_rows(routine, score):
    bias = random_bias(37, 301)
    bias[7:9] = -math.inf
    bias[2, 0] = bias[3, 300] = bias[7, 5] = bias[8, 299] = score
    routine.check(Case(37, 301, bias=bias))
    unseen = torch.full((67, 67), score).triu(1)
    routine.check(Case(67, 67, bias=unseen, is_causal=True))
