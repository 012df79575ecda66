"""How each stage is used, and from that, whether to store it or to compute it where it is read."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

from torchweft.ir import expr as ex
from torchweft.ir import index as ix
from torchweft.ir.machine import Machine, operations
from torchweft.ir.stages import Call, Map, Materialised, Read, Region, Stage, TensorProgram, Update

_LARGEST_INLINED = 64
_GATHER_OF_ROWS, _GATHER_OF_ELEMENTS = 1, 8


@dataclass
class Demand:
    evaluations: int = 0
    needs_memory: bool = False
    is_masked: bool = False
    is_read_whole: bool = False
    order: list[int] | None = None
    """The order of dimensions in which a reader wants it stored."""


def demands(program: TensorProgram) -> dict[Stage, Demand]:
    """A stage that nothing needs has no entry."""
    found: dict[Stage, Demand] = defaultdict(Demand)
    found.update((output, Demand()) for output in program.outputs)
    for step in reversed(program.steps):
        if isinstance(step, Call | Region):
            found.update((operand, found[operand]) for operand in step.operands)
        elif (
            step in found
            or step.defines != [step]
            or (isinstance(step, Materialised) and step.into)
        ):
            _note_reads(step, found)
    return dict(found)


def _note_reads(reader: Stage, found: dict[Stage, Demand]) -> None:
    is_masked, work = found[reader].is_masked, reader.work()
    if isinstance(reader, Update):
        places = ex.indirects(index for write in reader.writes for index in write.coordinates)
        work += [(atom.value, 1) for atom in places]
    for root, count in work:
        for read in ex.walk(root):
            if not isinstance(read, Read):
                continue
            demand = found[read.stage]
            masks = [a for i in read.indices for a in ix.atoms(i) if isinstance(a, ix.Masked)]
            demand.is_masked |= is_masked or bool(masks)
            demand.is_read_whole |= _reads_every_element(read)
            demand.evaluations += ix.hint(count)
            if read is root and reader.needs_stored_operands:
                demand.needs_memory = True
                demand.order = _wanted_order(read, reader) or demand.order


def _reads_every_element(read: Read) -> bool:
    shape = read.stage.shape
    loops = {a for index in read.indices for a in ix.atoms(index) if isinstance(a, ix.Axis)}
    return (
        not ex.indirects(read.indices)
        and ix.is_nonnegative(ix.product(loop.extent for loop in loops) - ix.product(shape))
        and all(ix.bounds(i) == (0, n - 1) for i, n in zip(read.indices, shape, strict=True))
    )


def _wanted_order(read: Read, reader: Stage) -> list[int] | None:
    """The order in which the stage that `reader` views is already laid out as `reader` must be."""
    if not isinstance(reader, Materialised) or reader.strides is None:
        return None
    strides = [ix.hint(stride) for stride in reader.strides]

    def slowest(index: ix.Index) -> int:
        found = [strides[a.position] for a in ix.atoms(index) if isinstance(a, ix.Axis)]
        return max(found, default=0)

    return sorted(range(len(read.indices)), key=lambda dim: -slowest(read.indices[dim]))


def should_inline(stage: Map, body: ex.Expr, demand: Demand, machine: Machine) -> bool:
    """`body` is the stage's, with its own inlined operands in it."""
    nodes, count = list(ex.walk(body)), max(ix.hint(ix.product(stage.shape)), 1)
    if demand.needs_memory or len(nodes) > _LARGEST_INLINED:
        return False
    # A check must see every element, and none of the zeros that a masked load makes up.
    if any(map(ex.can_fault, nodes)) and (demand.is_masked or not demand.is_read_whole):
        return False
    streams = {
        (node.buffer, node.indices)
        for node in nodes
        if isinstance(node, ex.Load) and 2 * ix.hint(node.buffer.size) > count
    }
    extra = operations(nodes) + sum(_gathering(node, stage) for node in nodes)
    extra += machine.recompute_allowance * max(len(streams) - 1, 0)
    return (demand.evaluations / count - 1) * extra < machine.recompute_allowance


def _gathering(node: ex.Expr, stage: Map) -> int:
    """The instructions that it takes to follow indices that are data."""
    if not isinstance(node, ex.Load) or not (places := ex.indirects(node.indices)):
        return 0
    indices = (index for read in ex.walk(*(x.value for x in places)) for index in read.indices)
    loops = {a.position for index in indices for a in ix.atoms(index) if isinstance(a, ix.Axis)}
    return _GATHER_OF_ELEMENTS if len(stage.shape) - 1 in loops else _GATHER_OF_ROWS
