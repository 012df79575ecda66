"""The C headers' arithmetic, memory access and random numbers, checked against torch."""

import ctypes
import itertools
import math
import mmap
import platform
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from widths import WIDTHS, at_width

import torchweft.targets.cpu

SUPPORT = Path(torchweft.targets.cpu.__file__).parent / "support"
FLAGS = (
    "-std=gnu11 -O2 -fPIC -fwrapv -fno-strict-aliasing -ffp-contract=off -fno-math-errno "
    "-Wall -Werror -Wno-psabi -shared"
)
# Without -march an x86 compiler assumes only SSE2, which exercises the portable paths.
BUILDS = [at_width(128, ("cc", 128, "baseline"))] + [
    at_width(bits, (compiler, bits, "native"))
    for compiler in ("cc", "clang")
    for bits in WIDTHS
    if shutil.which(compiler)
]
DTYPES = {
    "b8": torch.bool,
    "u8": torch.uint8,
    "i8": torch.int8,
    "i16": torch.int16,
    "i32": torch.int32,
    "i64": torch.int64,
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "f32": torch.float32,
    "f64": torch.float64,
}
INTEGERS = ("i32", "i64")
FLOATS = ("f32", "f64")
NUMBERS = INTEGERS + FLOATS
COMPUTED = ("b8", *NUMBERS)
NARROW = {"u8": "i32", "i8": "i32", "i16": "i32", "f16": "f32", "bf16": "f32"}


class Shim:
    """Compiles `signatures`, a map from a C function to its result and argument types."""

    def __init__(self, build, directory, signatures, prelude):
        compiler, bits, machine = build
        self.lanes = bits // 32
        self.machine = machine
        self.signatures = signatures
        source, library = directory / "shim.c", directory / "shim.so"
        source.write_text(self.source(signatures, prelude))
        command = [compiler, *FLAGS.split(), f"-DVECTOR_BITS={bits}", f"-I{SUPPORT}"]
        if machine == "native" and platform.machine() == "x86_64":
            command.append("-march=native")
        subprocess.run([*command, source, "-o", library, "-lm"], check=True)
        self.library = ctypes.CDLL(str(library))

    @staticmethod
    def source(signatures, prelude):
        lines = [
            prelude,
            "void each(void (*step)(void **, i64), void **p, i64 count) {",
            "    for (i64 i = 0; i < count; i += LANES) step(p, i);",
            "}",
        ]
        for name, (result, *arguments) in signatures.items():
            loads = ", ".join(f"load_{t}(({t} *)p[{n}] + i)" for n, t in enumerate(arguments, 1))
            store = f"store_{result}(({result} *)p[0] + i, {name}({loads}))"
            lines.append(f"void step_{name}(void **p, i64 i) {{ {store}; }}")
        return "\n".join(lines)

    def map(self, name, *arguments):
        result, *types = self.signatures[name]
        assert [a.dtype for a in arguments] == [DTYPES[t] for t in types]
        count = len(arguments[0])
        padded = [torch.cat([a, a.new_zeros(-count % self.lanes)]) for a in arguments]
        out = torch.empty(len(padded[0]), dtype=DTYPES[result])
        pointers = torch.tensor([t.data_ptr() for t in (out, *padded)])
        self.call("each", self.library[f"step_{name}"], pointers, count)
        return out[:count]

    def call(self, name, *arguments):
        addresses = [a.data_ptr() if isinstance(a, torch.Tensor) else a for a in arguments]
        self.library[name](*(ctypes.c_int64(a) if isinstance(a, int) else a for a in addresses))


def build_id(build):
    return "-".join(map(str, build))


def assert_same(actual, expected, name, signed_zeros=True):
    torch.testing.assert_close(
        actual, expected, rtol=0, atol=0, equal_nan=True, msg=lambda text: f"{name}: {text}"
    )
    if signed_zeros and expected.is_floating_point():
        zero = expected == 0
        assert torch.equal(actual[zero].signbit(), expected[zero].signbit()), name


def seeded():
    return torch.Generator().manual_seed(0)


def samples(kind):
    dtype = DTYPES[kind]
    if kind == "b8":
        return torch.rand(40, generator=seeded()) < 0.5
    if dtype.is_floating_point:
        info = torch.finfo(dtype)
        edges = [0, 0.1, 0.5, 1, 1.5, 2.5, 3, 2**23 - 0.5, 2**24 + 2, math.inf, math.nan]
        edges += [info.max, info.tiny, info.tiny / 4]
        values = torch.tensor(edges, dtype=torch.float64)
        return torch.cat([values, -values, torch.randn(20, generator=seeded()) * 9]).to(dtype)
    info = torch.iinfo(dtype)
    values = torch.tensor([0, 1, 2, 3, 7, 31, 32, 33, 63, 64, 65, 2**32, info.max, info.min])
    spread = torch.randint(info.min, info.max, (20,), generator=seeded())
    return torch.cat([values, -values, spread]).to(dtype)


def combinations(*kinds):
    columns = [samples(kind) for kind in kinds]
    grids = torch.meshgrid(*(torch.arange(len(column)) for column in columns), indexing="ij")
    return [column[grid.flatten()] for column, grid in zip(columns, grids, strict=True)]


def divide(mode):
    return lambda a, b: torch.div(a, b, rounding_mode=mode)


def exact_cases():
    """Maps a C function to its torch counterpart, its result type and its argument types."""
    cases = {}

    def add(kinds, arity, result=None, **references):
        for kind, (name, reference) in itertools.product(kinds, references.items()):
            cases[f"{name.rstrip('_')}_{kind}"] = (reference, result or kind, *[kind] * arity)

    add(COMPUTED, 2, "b8", eq=torch.eq, ne=torch.ne, lt=torch.lt, le=torch.le)
    add(COMPUTED, 2, add=torch.add, mul=torch.mul, max=torch.maximum, min=torch.minimum)
    add(NUMBERS, 2, sub=torch.sub)
    add(NUMBERS, 1, neg=torch.neg, abs=torch.abs)
    add(("b8", *INTEGERS), 2, and_=torch.bitwise_and, or_=torch.bitwise_or, xor=torch.bitwise_xor)
    add(("b8", *INTEGERS), 1, not_=torch.bitwise_not)
    add(INTEGERS, 2, shl=torch.bitwise_left_shift, shr=torch.bitwise_right_shift, pow=torch.pow)
    add(FLOATS, 2, div=torch.div, copysign=torch.copysign)
    add(FLOATS, 1, floor=torch.floor, ceil=torch.ceil, trunc=torch.trunc, round=torch.round)
    add(FLOATS, 1, "b8", signbit=torch.signbit)
    for kind in COMPUTED:
        cases[f"select_{kind}"] = (torch.where, kind, "b8", kind, kind)
    return cases


EXACT = exact_cases()
DIVISIONS = ("truncdiv", "floordiv", "fmod", "remainder")
FOLDS = {"add": torch.add, "mul": torch.mul, "max": torch.maximum, "min": torch.minimum}
SIGNATURES = {
    **{name: case[1:] for name, case in EXACT.items()},
    **{f"{name}_{t}": (t, t, t) for name in DIVISIONS for t in INTEGERS},
    **{f"fold_{name}_{t}": (t, t) for name in FOLDS for t in COMPUTED},
    **{f"cast_{a}_{b}": (b, a) for a, b in itertools.permutations(COMPUTED, 2)},
    **{f"narrow_{s}": (t, t) for s, t in NARROW.items()},
    **{f"read_{s}": (t, s) for s, t in NARROW.items()},
    **{f"write_{s}": (s, t) for s, t in NARROW.items()},
    **{f"sqrt_{t}": (t, t) for t in FLOATS},
    **{f"fma_{t}": (t, t, t, t) for t in FLOATS},
}
PRELUDE = r"""
#include "memory.h"
#include "random.h"
#define MEMORY(S) \
    void one_##S(S *out, S *p) { store_##S(out, load_one_##S(p)); } \
    void part_##S(S *out, S *p, i64 first, i64 last) { \
        store_##S(out, load_part_##S(p, first, last)); \
    } \
    void strided_##S(S *out, S *p, i64 stride, i64 first, i64 last) { \
        store_##S(out, load_strided_##S(p, stride, first, last)); \
    } \
    void put_part_##S(S *p, S *a, i64 count) { store_part_##S(p, load_##S(a), count); } \
    void put_strided_##S(S *p, i64 stride, S *a, i64 count) { \
        store_strided_##S(p, stride, load_##S(a), count); \
    } \
    void take_##S(S *out, S *p, i64 *offsets, b8 *active) { \
        store_##S(out, gather_##S(p, load_i64(offsets), load_b8(active))); \
    } \
    void put_##S(S *p, i64 *offsets, S *a, b8 *active, i64 adding) { \
        (adding ? scatter_add_##S : scatter_##S)( \
            p, load_i64(offsets), load_##S(a), load_b8(active)); \
    }
void lane_numbers(i32 *narrow, i64 *wide, b8 *between, i64 first, i64 last) {
    store_i32(narrow, iota_i32());
    store_i64(wide, iota_i64());
    store_b8(between, lanes_between(first, last));
}
void uniform(f32 *out, i64 key, i64 first, i64 count) {
    for (i64 i = 0; i < count; i += LANES) store_f32(out + i, uniform_f32(key, first + i));
}
void uniform_at(f32 *out, i64 key, i64 *counters, i64 count) {
    for (i64 i = 0; i < count; i += LANES)
        store_f32(out + i, uniform_at_f32(key, load_i64(counters + i)));
}
void make_key(i64 *out, i64 seed, i64 stream) { *out = random_key(seed, stream); }
"""
PRELUDE += "".join(f"MEMORY({s})\n" for s in DTYPES)
PRELUDE += "".join(f"#define read_{s}(a) a\n#define write_{s}(a) a\n" for s in NARROW)


@pytest.fixture(scope="module", params=BUILDS, ids=build_id)
def shim(request, tmp_path_factory):
    return Shim(request.param, tmp_path_factory.mktemp("vector"), SIGNATURES, PRELUDE)


def test_elementwise_operations_match_torch_exactly(shim):
    for name, (reference, _, *kinds) in EXACT.items():
        arguments = combinations(*kinds)
        # torch itself picks either zero as the larger, depending on the element's position.
        signed_zeros = not name.startswith(("max", "min"))
        assert_same(shim.map(name, *arguments), reference(*arguments), name, signed_zeros)


@pytest.mark.parametrize("kind", INTEGERS)
def test_integer_division_matches_torch_and_never_traps(shim, kind):
    a, b = combinations(kind, kind)
    defined = (b != 0) & ~((a == torch.iinfo(a.dtype).min) & (b == -1))
    references = (divide("trunc"), divide("floor"), torch.fmod, torch.remainder)
    for name, reference in zip(DIVISIONS, references, strict=True):
        actual = shim.map(f"{name}_{kind}", a, b)
        assert_same(actual[defined], reference(a[defined], b[defined]), name)


@pytest.mark.parametrize("kind", FLOATS)
def test_sqrt_is_correctly_rounded(shim, kind):
    a = samples(kind)
    roots = [math.sqrt(x) if x >= 0 else math.nan for x in a.tolist()]
    assert_same(shim.map(f"sqrt_{kind}", a), torch.tensor(roots, dtype=a.dtype), "sqrt")


@pytest.mark.parametrize("kind", FLOATS)
def test_fma_rounds_once_where_the_hardware_can(shim, kind):
    eps = torch.finfo(DTYPES[kind]).eps
    steps = torch.arange(16, dtype=DTYPES[kind])
    assert_same(shim.map(f"fma_{kind}", steps, steps + 1, -steps), steps * steps, "fma")
    if shim.machine == "native" and torch.backends.cpu.get_cpu_capability() != "DEFAULT":
        small = steps * eps
        actual = shim.map(f"fma_{kind}", 1 + small, 1 + small, -1 - 2 * small)
        assert_same(actual, small * small, "fma")


def test_casts_match_torch(shim):
    for source, target in itertools.permutations(COMPUTED, 2):
        a = samples(source)
        if source in FLOATS and target in INTEGERS:
            a = a[a.abs() < torch.iinfo(DTYPES[target]).max]
        name = f"cast_{source}_{target}"
        assert_same(shim.map(name, a), a.to(DTYPES[target]), name)


@pytest.mark.parametrize("kind", NARROW)
def test_every_narrow_value_loads_and_stores(shim, kind):
    stored = torch.arange(2**16).to(torch.int16).view(DTYPES[kind])
    wide = stored.to(DTYPES[NARROW[kind]])
    assert_same(shim.map(f"read_{kind}", stored), wide, "load")
    assert_same(shim.map(f"write_{kind}", wide), stored, "store")


@pytest.mark.parametrize("kind", NARROW)
def test_narrowing_rounds_like_torch(shim, kind):
    # Every tie of both half formats is a multiple of 2^12; take each with its neighbours.
    ties = torch.arange(2**20, dtype=torch.int32) << 12
    a = torch.cat([ties - 1, ties, ties + 1] if kind.endswith("f16") else [samples("i32")])
    a = a.view(DTYPES[NARROW[kind]])
    actual, expected = shim.map(f"narrow_{kind}", a), a.to(DTYPES[kind]).to(a.dtype)
    same_bits = actual.view(torch.int32) == expected.view(torch.int32)
    assert (same_bits | (actual.isnan() & expected.isnan())).all()


@pytest.mark.parametrize("kind", COMPUTED)
def test_folds_combine_halves_in_a_fixed_order(shim, kind):
    values = samples(kind)
    drawn = values[torch.randint(len(values), (300, shim.lanes), generator=seeded())]
    # Rows with one odd lane show that every lane counts, NaN included.
    odd_lane = torch.eye(shim.lanes, dtype=torch.bool)
    singles = [torch.where(odd_lane, a, b) for a in values for b in values[-4:]]
    rows = torch.cat([drawn, *singles])
    for name, combine in FOLDS.items():
        expected = rows
        while expected.shape[1] > 1:
            expected = combine(*expected.chunk(2, dim=1))
        actual = shim.map(f"fold_{name}_{kind}", rows.flatten()).view_as(rows)
        assert_same(actual, expected.expand_as(rows), name, name in ("add", "mul"))


def test_lane_numbers(shim):
    lanes = torch.arange(shim.lanes)
    narrow, wide, between = (torch.empty(shim.lanes, dtype=DTYPES[t]) for t in (*INTEGERS, "b8"))
    for first, last in itertools.product(range(-1, shim.lanes + 2), repeat=2):
        shim.call("lane_numbers", narrow, wide, between, first, last)
        assert torch.equal(between, (first <= lanes) & (lanes < last))
    assert narrow.tolist() == wide.tolist() == lanes.tolist()


def test_any_nonzero_byte_loads_as_true(shim):
    stored = torch.arange(256, dtype=torch.uint8)
    assert torch.equal(shim.map("cast_b8_i32", stored.view(torch.bool)), (stored != 0).int())


@pytest.fixture(scope="module")
def fenced_page():
    """One page of bytes, between two pages that fault when touched."""
    size = mmap.PAGESIZE
    pages = torch.frombuffer(mmap.mmap(-1, 3 * size), dtype=torch.uint8)
    for fence in (pages, pages[2 * size :]):
        address = ctypes.c_void_p(fence.data_ptr())
        assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(size), 0) == 0
    return pages[size : 2 * size]


def filled(page, kind):
    memory = page.view(DTYPES[kind])
    values = torch.randint(0 if kind == "b8" else 1, 100, memory.shape, generator=seeded())
    return memory.copy_(values % 2 if kind == "b8" else values)


@pytest.mark.parametrize("kind", DTYPES)
def test_load_one_fills_every_lane(shim, kind):
    values = samples(kind)
    out = values.new_empty(len(values), shim.lanes)
    for row, value in zip(out, values, strict=True):
        shim.call(f"one_{kind}", row, value)
    assert_same(out, values[:, None].expand_as(out), kind)


@pytest.mark.parametrize("kind", DTYPES)
def test_partial_loads_read_only_their_lanes(shim, fenced_page, kind):
    memory = filled(fenced_page, kind)
    values, size, out = memory.tolist(), memory.itemsize, memory.new_empty(shim.lanes)
    for first, last in itertools.product(range(shim.lanes + 1), repeat=2):
        end = len(values) - 1
        # Each start puts the lane next to the range on a fence.
        for stride, start in [
            (1, -first),
            (1, end + 1 - last),
            (3, -3 * first),
            (-2, 2 * last - 2),
        ]:
            address = memory.data_ptr() + start * size
            expected = [
                values[start + lane * stride] if first <= lane < last else 0
                for lane in range(shim.lanes)
            ]
            shim.call(f"strided_{kind}", out.fill_(1), address, stride, first, last)
            assert out.tolist() == expected
            if stride == 1:
                shim.call(f"part_{kind}", out.fill_(1), address, first, last)
                assert out.tolist() == expected


@pytest.mark.parametrize("kind", DTYPES)
def test_partial_stores_write_only_their_lanes(shim, fenced_page, kind):
    values = filled(fenced_page, kind)[: shim.lanes].clone()
    for count, stride in itertools.product(range(shim.lanes + 1), (1, 3)):
        memory = filled(fenced_page, kind)
        expected = memory.clone()
        start = len(memory) - count * stride
        expected[start::stride] = values[:count]
        address = memory.data_ptr() + start * memory.itemsize
        if stride == 1:
            shim.call(f"put_part_{kind}", address, values, count)
        else:
            shim.call(f"put_strided_{kind}", address, stride, values, count)
        assert torch.equal(memory, expected)


@pytest.mark.parametrize("kind", DTYPES)
def test_gather_and_scatter_visit_active_lanes_in_order(shim, fenced_page, kind):
    generator, pool = seeded(), samples(kind)[-20:]
    for adding in (0, 1) * 4:
        memory = filled(fenced_page, kind)
        active = torch.rand(shim.lanes, generator=generator) < 0.75
        offsets = torch.randint(3, (shim.lanes,), generator=generator).where(active, -1)
        values = pool[torch.randperm(len(pool), generator=generator)[: shim.lanes]]
        out = torch.ones_like(values)
        shim.call(f"take_{kind}", out, memory, offsets, active)
        assert torch.equal(out, memory[offsets] * active)

        expected = memory.clone()
        for offset, value in zip(offsets[active], values[active], strict=True):
            expected[offset] = expected[offset] + value if adding else value
        shim.call(f"put_{kind}", memory, offsets, values, active, adding)
        assert torch.equal(memory, expected)


DRAWS = 2**18


def uniform(shim, key, first=0, count=DRAWS):
    out = torch.empty(count)
    shim.call("uniform", out, key, first, count)
    return out


def random_key(shim, seed, stream):
    out = torch.empty((), dtype=torch.int64)
    shim.call("make_key", out, seed, stream)
    return out.item()


def assert_uncorrelated(a, b):
    correlation = torch.dot(a - 0.5, b - 0.5) * 12 / len(a)
    assert abs(correlation) < 4.5 / math.sqrt(len(a))


@pytest.mark.parametrize("first", [0, 2**31 - 5, 2**32 - 5, -5, 2**50 + 3])
def test_a_random_value_depends_only_on_key_and_counter(shim, first):
    key, order = random_key(shim, 1, 2), torch.randperm(64, generator=seeded())
    out = torch.empty(64)
    shim.call("uniform_at", out, key, first + order, 64)
    assert torch.equal(out, uniform(shim, key, first, 64)[order])


def test_random_values_are_the_same_in_every_build(shim):
    draws = uniform(shim, random_key(shim, 1, 2), 2**32 - 7, 64) * 2**24
    assert (draws.long() * torch.arange(1, 65)).sum() == 17_738_511_366


def test_random_values_are_uniform_and_independent(shim):
    draws = uniform(shim, random_key(shim, 0, 0))
    bits = draws * 2**24
    assert draws.min() >= 0 and draws.max() < 1 and torch.equal(bits, bits.floor())
    assert abs(draws.mean() - 0.5) < 4.5 / math.sqrt(12 * DRAWS)
    for shift in (0, 8, 16):
        counts = torch.bincount(bits.long() >> shift & 255, minlength=256)
        chi_squared = ((counts - DRAWS / 256) ** 2).sum() / (DRAWS / 256)
        assert abs(chi_squared - 255) < 4.5 * math.sqrt(2 * 255)
    for lag in (1, 2, 64, 4096):
        assert_uncorrelated(draws[:-lag], draws[lag:])


def test_related_keys_and_counters_give_unrelated_values(shim):
    keys = [random_key(shim, seed, stream) for seed in range(8) for stream in range(8)]
    assert len(set(keys)) == len(keys)
    draws = uniform(shim, keys[0])
    for other in [keys[1], keys[8], *(keys[0] ^ 1 << bit for bit in range(64))]:
        assert_uncorrelated(draws, uniform(shim, other))
    for shift in (1, 2**31, 2**32):
        assert_uncorrelated(uniform(shim, 0, shift), uniform(shim, shift))
        assert_uncorrelated(draws, uniform(shim, keys[0], shift))
