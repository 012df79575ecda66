"""The index algebra against brute force, and what the verifier refuses."""

import itertools
import random

import pytest

from torchweft.ir import expr as ex
from torchweft.ir import index as ix
from torchweft.ir.buffer import Buffer
from torchweft.ir.dtypes import DType
from torchweft.ir.loops import Kernel, Nest, Program, Store, View
from torchweft.ir.stages import InMemory, Map, Origin, TensorProgram
from torchweft.ir.verifier import IllegalProgram, verify_program, verify_tensor_program

N = ix.Symbol("n", 2, 3, None)
HERE = Origin("test", "here")


def value(index, n, point=()):
    def of(atom):
        if isinstance(atom, ix.Symbol):
            return n
        if isinstance(atom, ix.Axis):
            return point[atom.position]
        quotient, remainder = divmod(value(atom.inner, n, point), value(atom.extent, n))
        return quotient if isinstance(atom, ix.Quotient) else remainder

    return ix.evaluate(index, of)


@pytest.mark.parametrize("count", [300, pytest.param(1500, marks=pytest.mark.long)])
def test_simplified_indices_keep_their_values_and_their_bounds(count):
    draw, n = random.Random(0).choice, N.index
    sizes = [2, 3, 4, 6, 12, n, 2 * n, n + 1, n - 1, n * n, 2 * n + 2]
    for _ in range(count):
        extents = draw(sizes[:8]), draw(sizes[:8])
        index, steps = 0, []
        for _ in range(3):
            scale, size, divides = draw([1, 1, -1, *sizes]), draw(sizes), draw([True, False])
            added = draw([1, -1, *sizes]) * draw(ix.axes(extents)) + draw([0, 0, 1, -3, n])
            index = (ix.floordiv if divides else ix.modulo)(index * scale + added, size)
            steps.append((scale, added, size, divides))
        spelled, bounds = ix.without_remainders(index), ix.bounds(index)
        for known in (2, 5):
            for point in itertools.product(*(range(value(e, known)) for e in extents)):
                expected = 0
                for *parts, divides in steps:
                    scale, added, size = (value(part, known, point) for part in parts)
                    expected = divmod(expected * scale + added, size)[not divides]
                assert value(index, known, point) == expected, steps
                assert value(spelled, known, point) == expected, steps
                if bounds:
                    assert value(bounds[0], known) <= expected <= value(bounds[1], known), steps


X = InMemory("x", HERE, (4,), DType.F32, (1,))
(AT,) = ix.axes([4])


@pytest.mark.parametrize(
    ("body", "problem"),
    [
        (X.at(AT) + X.at(AT).to(DType.F64), "mixes types"),
        (-X.at(AT).to(DType.BF16), "storage type"),
        (ex.select(X.at(AT), X.at(AT), 0), "not boolean"),
        (X.at(AT, 0), "another rank"),
        (InMemory("y", HERE, (4,), DType.F32, (1,)).at(AT), "y is not defined"),
    ],
)
def test_bad_pipelines_are_refused(body, problem):
    stage = Map("bad", HERE, (4,), body.dtype, body)
    with pytest.raises(IllegalProgram, match=problem):
        verify_tensor_program(TensorProgram((X,), (stage,), (), 0))


SOURCE, TARGET = (View(Buffer(name, DType.F32, 4), (4,), (1,)) for name in ("source", "target"))


@pytest.mark.parametrize(
    ("body", "problem"),
    [
        (TARGET.at(AT), "loaded before it is stored"),
        (SOURCE.at(*ix.axes([5])), "counts no loop"),
        (SOURCE.at(AT).to(DType.I32), "changes type"),
        (X.at(AT), "still read"),
    ],
)
def test_bad_programs_are_refused(body, problem):
    stores = (Store(TARGET.at(AT), body),)
    nest = Nest(origins=(HERE,), extents=(4,), stores=stores, tiled_loops=(0,), vector=0)
    with pytest.raises(IllegalProgram, match=problem):
        verify_program(Program((SOURCE,), (Kernel((nest,), 4, None, ()),), (TARGET,), 0))
