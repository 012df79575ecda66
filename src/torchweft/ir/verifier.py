"""What is legal in a tensor program and in a loop program. A violation is a fault in Weft.

The proofs about memory cost too much for every compilation, so TORCHWEFT_VERIFY=1 asks for them.
"""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator

from torchweft.ir import expr as ex
from torchweft.ir import index as ix
from torchweft.ir import loops, stages
from torchweft.ir.buffer import Buffer
from torchweft.ir.dtypes import DType
from torchweft.ir.index import Shape
from torchweft.ir.memory_safety import Access, are_tiles_disjoint, is_in_bounds


class IllegalProgram(AssertionError):
    pass


def _require(holds: bool, where: stages.Origin, problem: str) -> None:
    if not holds:
        raise IllegalProgram(f"{problem}, in {where.operator} at {where.line}")


def _verify_types(expr: ex.Expr, where: stages.Origin) -> None:
    if not isinstance(expr, ex.Apply) or expr.op == "cast":
        return
    operands = expr.args[expr.op == "select" :]
    dtype = operands[0].dtype
    _require(all(x.dtype is dtype for x in operands), where, f"{expr.op} mixes types")
    if expr.op == "select":
        _require(expr.args[0].dtype is DType.BOOL, where, "a condition is not boolean")
    else:
        _require(dtype.compute is dtype, where, f"{expr.op} computes in a storage type")


def verify_tensor_program(program: stages.TensorProgram) -> None:
    defined: set[stages.Stage] = set(program.inputs)
    for step in program.steps:
        if isinstance(step, stages.Call | stages.Region):
            _require(defined.issuperset(step.operands), step.origin, "an operand is not defined")
            defined.update(step.results)
            continue
        for expr in ex.walk(*(root for root, _ in step.work())):
            _verify_types(expr, step.origin)
            if isinstance(expr, stages.Read):
                _require(expr.stage in defined, step.origin, f"{expr.stage.name} is not defined")
                same_rank = len(expr.indices) == len(expr.stage.shape)
                _require(same_rank, step.origin, f"{expr.stage.name} is read at another rank")
        if isinstance(step, stages.Loop):
            verify_tensor_program(step.body)
        defined.update(step.defines)
    for body in {step.body for step in program.steps if isinstance(step, stages.Region)}:
        verify_tensor_program(body)
    for output in program.outputs:
        _require(output in defined, output.origin, "an output is not defined")


def _verify_axes(indices: Iterable[ix.Index], extents: Shape, where: stages.Origin) -> None:
    for atom in (atom for index in indices for atom in ix.atoms(index)):
        if isinstance(atom, ix.Axis):
            matches = extents[atom.position : atom.position + 1] == (atom.extent,)
            _require(matches, where, f"{atom} counts no loop of its nest")


def _verify_nest(nest: loops.Nest, written: set[Buffer]) -> None:
    where = nest.origins[0]
    for expr in nest.nodes:
        _require(not isinstance(expr, stages.Read), where, "a stage is still read")
        _verify_axes(expr.indices, nest.extents, where)
        if isinstance(expr, ex.Load):
            buffer = expr.buffer
            ready = buffer in written or buffer.host_source is not None or buffer.size == 0
            _require(ready, where, f"{buffer.name} is loaded before it is stored")
    for store in nest.stores:
        _verify_axes(store.target.indices, nest.extents, where)
        _require(store.exprs[-1].dtype is store.target.dtype, where, "a store changes type")
        written.add(store.target.buffer)


def verify_program(program: loops.Program) -> None:
    """Checks a program whose steps are kernels and calls."""
    written = {view.buffer for view in program.inputs}
    for step in program.steps:
        if isinstance(step, loops.Extern):
            written.update(view.buffer for view in step.results)
            continue
        for nest in step.nests:
            _verify_nest(nest, written)
        written.difference_update(step.scratch)
    if os.environ.get("TORCHWEFT_VERIFY") == "1":
        for kernel in (step for step in program.steps if isinstance(step, loops.Kernel)):
            for holds, nest, problem in memory_claims(kernel):
                _require(holds is not False, nest.origins[0], problem)


def memory_claims(kernel: loops.Kernel) -> Iterator[tuple[bool | None, loops.Nest, str]]:
    """Whether each claim holds (None if undecided), its nest, and the fault if it does not."""
    accesses: dict[Buffer, list[Access]] = defaultdict(list)
    for nest in kernel.nests:
        if nest.tiled_extent != kernel.rows:
            rows, steps = ix.hint(kernel.rows), ix.hint(nest.tiled_extent)
            yield steps % rows == 0 if rows else steps == 0, nest, "a tile has part of a step"
        for place, writes in nest.accesses():
            # Such scratch is a thread's own, and its columns count from the start of the tile.
            if kernel.columns is not None and place.buffer in kernel.scratch:
                continue
            yield is_in_bounds(nest, place), nest, f"{place.buffer.name} is used out of bounds"
            if place.buffer in kernel.written:
                accesses[place.buffer].append((nest, place, writes))
    for buffer, uses in accesses.items():
        nest, problem = uses[-1][0], f"tiles meet in {buffer.name}"
        if buffer.is_partial:  # Each task writes a slice of its own, which the next kernel reads.
            yield buffer not in kernel.read, nest, problem
        elif len(uses) > 1 or not (buffer.has_overlapping_layout or _is_atomic(nest)):
            yield are_tiles_disjoint(kernel, uses), nest, problem


def _is_atomic(nest: loops.Nest) -> bool:
    return all(isinstance(store, loops.Scatter) and store.is_atomic for store in nest.stores)
