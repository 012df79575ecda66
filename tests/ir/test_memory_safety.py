"""The verifier's proofs about memory, on kernels that keep each rule and kernels that break it."""

import pytest

from torchweft.ir import expr as ex
from torchweft.ir import index as ix
from torchweft.ir.buffer import Buffer
from torchweft.ir.dependences import Dependences, slices
from torchweft.ir.dtypes import DType
from torchweft.ir.loops import Kernel, Nest, Program, Scatter, Store, View
from torchweft.ir.stages import Origin
from torchweft.ir.verifier import IllegalProgram, memory_claims, verify_program

ROWS = pytest.mark.parametrize("rows", [4, ix.Symbol("n", 2, 4, None).index], ids=["4", "n"])
ZERO = ex.const(0, DType.F32)


def buffers(size, names):
    return [Buffer(name, DType.F32, size) for name in names]


def nest(rows, store):
    """Over `rows` x 8 steps, of which tiles cut the rows."""
    origins = (Origin("test", "here"),)
    return Nest(origins=origins, extents=(rows, 8), stores=(store,), tiled_loops=(0,), vector=1)


def copy(rows, target, to, source, at):
    return nest(rows, Store(ex.load(target, to), ex.load(source, at)))


def verify(rows, *nests):
    kernel = Kernel(nests, rows, None, ())
    inputs = tuple(View(buffer, (buffer.size,), (1,)) for buffer in kernel.read - kernel.written)
    verify_program(Program(inputs, (kernel,), (), 0))
    assert all(holds for holds, _, _ in memory_claims(kernel)), "a claim is undecided"


@ROWS
@pytest.mark.parametrize("shift", [1, -1])
def test_a_load_past_either_end_is_refused_unless_it_is_masked(rows, shift):
    (x, y), (i, j) = buffers(8 * rows, "xy"), ix.axes([rows, 8])
    verify(rows, copy(rows, y, 8 * i + j, x, ix.masked(8 * i + j + shift, 8 * rows)))
    with pytest.raises(IllegalProgram, match="x is used out of bounds"):
        verify(rows, copy(rows, y, 8 * i + j, x, 8 * i + j + shift))


@ROWS
def test_a_store_past_the_end_is_refused(rows):
    (y,), (i, j) = buffers(8 * rows, "y"), ix.axes([rows, 8])
    with pytest.raises(IllegalProgram, match="y is used out of bounds"):
        verify(rows, nest(rows, Store(ex.load(y, 9 * i + j), ZERO)))


@ROWS
def test_two_tiles_may_not_write_one_place(rows):
    (y,), (i, j) = buffers(8 * rows, "y"), ix.axes([rows, 8])
    verify(rows, nest(rows, Store(ex.load(y, i + rows * j), ZERO)))
    with pytest.raises(IllegalProgram, match="tiles meet in y"):
        verify(rows, nest(rows, Store(ex.load(y, 7 * i + j), ZERO)))


@ROWS
def test_a_tile_may_not_read_what_another_writes(rows):
    (x, y, z), (i, j) = buffers(8 * rows, "xyz"), ix.axes([rows, 8])
    first = copy(rows, y, 8 * i + j, x, 8 * i + j)
    verify(rows, first, copy(rows, z, 8 * i + j, y, 8 * i + 7 - j))
    with pytest.raises(IllegalProgram, match="tiles meet in y"):
        verify(rows, first, copy(rows, z, 8 * i + j, y, 8 * (rows - 1 - i) + j))


def test_a_scatter_cut_by_its_source_must_be_atomic():
    (y,), (i, j) = buffers(32, "y"), ix.axes([4, 8])
    row = ex.Indirect(ex.load(Buffer("picks", DType.I64, 4), i), 4, False, None).index
    verify(4, nest(4, Scatter(ex.load(y, 8 * row + j), ZERO, True, is_atomic=True)))
    with pytest.raises(IllegalProgram, match="tiles meet in y"):
        verify(4, nest(4, Scatter(ex.load(y, 8 * row + j), ZERO, True)))


def test_a_tile_holds_whole_steps():
    (y,), (i, j) = buffers(32, "y"), ix.axes([4, 8])
    verify(2, nest(4, Store(ex.load(y, 8 * i + j), ZERO)))
    with pytest.raises(IllegalProgram, match="part of a step"):
        verify(3, nest(4, Store(ex.load(y, 8 * i + j), ZERO)))


@ROWS
def test_an_access_has_as_many_slices_as_it_has_rows_of_its_own(rows):
    (x, y), (i, j) = buffers(8 * rows, "xy"), ix.axes([rows, 8])
    transposing = copy(rows, y, 8 * i + j, x, i + rows * j)
    assert [slices(transposing, place) for place, _ in transposing.accesses()] == [1, rows]


def test_a_step_follows_the_last_writer_and_a_write_follows_the_readers():
    (x, y, z, w), (i, j) = buffers(32, "xyzw"), ix.axes([4, 8])
    steps = [copy(4, a, 8 * i + j, b, 8 * i + j) for a, b in [(y, x), (z, y), (w, x), (y, w)]]
    assert [*map(Dependences(steps).predecessors, range(4))] == [set(), {0}, set(), {0, 1, 2}]


def test_every_trip_of_a_loop_must_be_in_bounds():
    (y,), (i, j) = buffers(5 * 32, "y"), ix.axes([4, 8])

    def fill(trips):
        return nest(4, Store(ex.load(y, 32 * ix.Trip(trips).index + 8 * i + j), ZERO))

    verify(4, fill(5))
    with pytest.raises(IllegalProgram, match="y is used out of bounds"):
        verify(4, fill(6))
