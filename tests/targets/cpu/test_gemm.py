"""The matrix-product block routine, built with each compiler and width and called via ctypes."""

import ctypes
import itertools
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from widths import WIDTHS, at_width

from torchweft.targets.cpu.microkernels import TACTIC_CHOICES

SOURCE = Path(__file__).parents[3] / "src/torchweft/targets/cpu/support/gemm.c"
FLAGS = [
    *("-std=gnu11", "-O2", "-march=native", "-fPIC", "-fwrapv", "-fno-strict-aliasing"),
    *("-ffp-contract=off", "-fno-math-errno", "-Wno-psabi", "-Wall", "-Werror", "-shared"),
]
# Small caches, so that small operands span several blocks.
L1_BYTES, L2_BYTES = 16384, 65536
GUARD = -12345.0
COMPILERS = [name for name in ("gcc", "clang") if shutil.which(name)] or ["cc"]
BUILDS = [at_width(b[1], b) for b in itertools.product(COMPILERS, WIDTHS, ("f32", "f64"))]
LAYOUTS = ("rows", "columns", "scattered", "one row", "one column")


def guarded(size, dtype):
    """Returns a 64-byte aligned array of NaN, and the guard values that follow it."""
    memory = np.full(size + 128, GUARD, dtype)
    start = -memory.ctypes.data % 64 // memory.itemsize
    memory[start : start + size] = np.nan
    return memory[start : start + size], memory[start + size :]


def address(array):
    return ctypes.c_void_p(array.ctypes.data)


def integers(*values):
    return [ctypes.c_int64(value) for value in values]


def strided(matrix):
    return [address(matrix), *integers(*(step // matrix.itemsize for step in matrix.strides))]


class Walk(ctypes.Structure):
    _fields_ = (("first", ctypes.c_int64), ("count", ctypes.c_int64), ("digits", ctypes.c_void_p))


class Windows:
    """The matrix of the 3 x 2 windows of images (n, h, w, c), less its first rows and columns."""

    def __init__(self, images, skipped):
        view = np.lib.stride_tricks.sliding_window_view(images, (3, 2), (1, 2))
        view = np.moveaxis(view[:, ::2], 3, -1)
        digits = np.array([view.shape, np.array(view.strides) // view.itemsize]).T
        self.digits = [digits[:3][::-1].copy(), digits[3:][::-1].copy()]
        self.images, self.skipped = images, skipped
        self.matrix = view.reshape(np.prod(view.shape[:3]), -1)[skipped:, skipped:]

    def arguments(self):
        walks = [Walk(self.skipped, len(digits), digits.ctypes.data) for digits in self.digits]
        return [address(self.images), *walks]


class Routine:
    def __init__(self, library, suffix):
        self.dtype = np.dtype(np.float32 if suffix == "f32" else np.float64)
        self.gemm, self.pack, self.gemm_packed = (
            getattr(library, f"gemm_{name}_{suffix}") for name in ("strided", "pack", "packed")
        )
        self.walked, self.walked_packed = (
            getattr(library, f"gemm_{name}_{suffix}") for name in ("walked", "walked_packed")
        )
        self.random = np.random.default_rng(0)

    def matrix(self, rows, columns, layout):
        """A random matrix amid NaN, so that using anything beside it spoils the result."""
        values = self.random.standard_normal((rows, columns)).astype(self.dtype)
        if layout == "one row":
            return np.broadcast_to(values[:1], values.shape)
        if layout == "one column":
            return np.broadcast_to(values[:, :1], values.shape)
        if layout == "scattered":
            view = np.full((rows, 2 * columns), np.nan, self.dtype)[::-1, ::2]
        else:
            order = "C" if layout == "rows" else "F"
            view = np.full((rows + 3, columns + 3), np.nan, self.dtype, order)[1:-2, 1:-2]
        view[...] = values
        return view

    def multiply(self, a, b, c, accumulate, prepack, walks, tactics):
        (m, k), n = a.shape, b.shape[1]
        left = walks or strided(a)
        workspace, workspace_guard = guarded(2 * L2_BYTES // self.dtype.itemsize, self.dtype)
        output = [*strided(c)[:2], int(accumulate), address(workspace), tactics]
        if prepack:
            packed, packed_guard = guarded(k * -(-n // 64) * 64, self.dtype)
            for first in reversed(range(0, n, 128)):
                columns = integers(first, min(first + 128, n))
                self.pack(*integers(n, k), *strided(b), address(packed), *columns)
            assert (packed_guard == GUARD).all()
            routine = self.walked_packed if walks else self.gemm_packed
            routine(*integers(m, n, k), *left, address(packed), *output)
        else:
            (self.walked if walks else self.gemm)(*integers(m, n, k), *left, *strided(b), *output)
        assert (workspace_guard == GUARD).all()

    def check(self, a, b, walks=None, tactics=0):
        (m, k), n = a.shape, b.shape[1]
        with np.errstate(invalid="ignore"):
            product = np.einsum("ip,pj->ij", a.astype(np.float64), b.astype(np.float64))
        magnitude = np.einsum("ip,pj->ij", *(np.where(np.isfinite(x), abs(x), 0) for x in (a, b)))
        tolerance = 4 * np.sqrt(k) * np.finfo(self.dtype).eps * (magnitude + 1)
        for accumulate, prepack in itertools.product((False, True), repeat=2):
            case = f"{m=} {n=} {k=} {a.strides=} {b.strides=} {accumulate=} {prepack=} {tactics=}"
            frame = np.full((m + 2, n + 5), GUARD, self.dtype)
            c = frame[1:-1, 1:-4]
            c[...] = self.random.standard_normal((m, n)) if accumulate else np.nan
            expected = product + c if accumulate else product
            self.multiply(a, b, c, accumulate, prepack, walks, tactics)
            assert np.isclose(c, expected, rtol=0, atol=tolerance, equal_nan=True).all(), case
            c[...] = GUARD
            assert (frame == GUARD).all(), case


@pytest.fixture(scope="module")
def builds(tmp_path_factory):
    return tmp_path_factory.mktemp("gemm")


@pytest.fixture(scope="module", params=BUILDS, ids=lambda build: "-".join(map(str, build)))
def routine(request, builds):
    compiler, bits, suffix = request.param
    library = builds / f"{compiler}-{bits}-{suffix}.so"
    defines = [f"-DVECTOR_BITS={bits}", f"-DL1_BYTES={L1_BYTES}", f"-DL2_BYTES={L2_BYTES}"]
    defines += ["-DGEMM_F64"] if suffix == "f64" else []
    subprocess.run([compiler, *FLAGS, *defines, SOURCE, "-o", library], check=True)
    return Routine(ctypes.CDLL(str(library)), suffix)


def test_every_layout(routine):
    for a_layout, b_layout in itertools.product(LAYOUTS, repeat=2):
        for m, n, k in [(13, 71, 37), (37, 3, 101), (2, 37, 101)]:
            routine.check(routine.matrix(m, k, a_layout), routine.matrix(k, n, b_layout))


@pytest.mark.parametrize("layouts", ["rows rows", "rows columns", "columns rows"])
@pytest.mark.parametrize(
    "sizes",
    [
        pytest.param(list(itertools.product(range(1, 10), (7, 29, 43, 48, 127), [19])), id="edges"),
        pytest.param([(103, 211, 263), (49, 131, 401), (50, 17, 131), (7, 1031, 67)], id="blocks"),
        pytest.param([(151, 80, 300), (11, 700, 150), (125, 64, 70)], id="fetched ahead"),
        pytest.param([(1, 1, 4099), (131, 1, 67), (1, 131, 67), (19, 4, 2111)], id="thin"),
        pytest.param([(301, 7, 83), (29, 150, 90)], id="streamed"),
        pytest.param([(37, 41, 1), (37, 41, 2), (37, 1, 1), (1, 8209, 1)], id="shallow"),
        pytest.param([(0, 5, 3), (5, 0, 3), (5, 19, 0), (0, 0, 0)], id="empty"),
    ],
)
def test_sizes(routine, sizes, layouts):
    a_layout, b_layout = layouts.split()
    for m, n, k in sizes:
        routine.check(routine.matrix(m, k, a_layout), routine.matrix(k, n, b_layout))


@pytest.mark.parametrize("shape", [(1, 3, 3, 1), (3, 8, 7, 5), (5, 13, 12, 53)])
def test_windows_are_read_in_place(routine, shape):
    images = routine.random.standard_normal(shape).astype(routine.dtype)
    for skipped, n, layout in itertools.product((0, 1), (3, 16, 71), LAYOUTS[:2]):
        windows = Windows(images, skipped)
        a, (start, rows, depth) = windows.matrix, windows.arguments()
        routine.check(a, routine.matrix(a.shape[1], n, layout), [start, rows, depth])
        routine.check(a.T, routine.matrix(a.shape[0], n, layout), [start, depth, rows])


def test_the_tuner_knows_every_tactic():
    flags = re.findall(r"GEMM_\w+ = (\d+)", SOURCE.with_suffix(".h").read_text())
    assert [*map(int, flags)] == [*itertools.chain(*TACTIC_CHOICES)]


def test_tactics(routine):
    alone = itertools.chain(*TACTIC_CHOICES)
    together = (sum(group[n] for group in TACTIC_CHOICES) for n in (0, 1))
    largest_workspace = 1 + 16 + 32
    windows = Windows(routine.random.standard_normal((2, 9, 9, 37)).astype(routine.dtype), 1)
    for tactics in (*alone, *together, largest_workspace):
        for a_layout, b_layout in itertools.product(LAYOUTS[:2], repeat=2):
            a, b = routine.matrix(71, 101, a_layout), routine.matrix(101, 135, b_layout)
            routine.check(a, b, tactics=tactics)
        b = routine.matrix(windows.matrix.shape[1], 71, "rows")
        routine.check(windows.matrix, b, windows.arguments(), tactics)


def test_infinities_and_nan_reach_only_their_own_sums(routine):
    for a_layout, b_layout in itertools.product(LAYOUTS[:2], repeat=2):
        for m, n, k in [(13, 21, 67), (13, 2, 67), (2, 21, 67)]:
            a, b = routine.matrix(m, k, a_layout), routine.matrix(k, n, b_layout)
            a[-1, -1], b[-1, 0] = np.inf, 0
            a[m // 2, 5], b[-3, -1] = np.nan, -np.inf
            routine.check(a, b)
