"""The nest of each stage that a target runs with a routine. No later pass tells these apart."""

from __future__ import annotations

from torchweft.ir import expr as ex
from torchweft.ir import index as ix
from torchweft.ir import stages
from torchweft.ir.buffer import Buffer
from torchweft.ir.dtypes import DType
from torchweft.ir.expr import Expr, Load
from torchweft.ir.index import Axis, Index, Shape, Size
from torchweft.ir.loops import (
    Fold,
    Store,
)
from torchweft.ir.microkernels import PANEL, Attention, Blocking, GroupedMatmul, Matmul, Pack
from torchweft.ir.mixed_radix import mixed_radix_digits
from torchweft.ir.stages import Origin
from torchweft.schedule.blocking import choose_blocking
from torchweft.schedule.emitter import Emitter


def matmul(out: Emitter, stage: stages.Contract) -> None:
    extents = (*stage.shape, stage.depth)
    left = out.resolved(stage.left)
    if not _is_mixed_radix(left, extents, (1, 3)):
        left = out.operand(stage.origin, extents, stage.left, (1, 3))
    right = out.operand(stage.origin, extents, stage.right, (3, 2))
    outside = out.makers.get(right.buffer)
    blocking = choose_blocking(extents, left, right, out.machine, outside is not None)
    if blocking is Blocking.PACKED_ROWS:
        right = _pack(outside or out, stage.origin, right, extents)
    view = out.allocate(stage, None, ix.dense_strides(stage.shape))
    result = ex.Folded(left.dtype, (), ())
    nest = Matmul(
        origins=(stage.origin,),
        extents=extents,
        stores=(Fold(view.at(*ix.axes(stage.shape)), left * right, "add", result),),
        tiled_loops=(3,) if blocking is Blocking.DEPTH else (0, 1),
        vector=2,
        folded=1,
        blocking=blocking,
    )
    if blocking is Blocking.DEPTH:
        out.add_split(nest, left.dtype)
    else:
        out.steps.append(nest)


def _pack(out: Emitter, origin: Origin, right: Load, extents: Shape) -> Load:
    _, _, columns, depth = extents
    key = right.buffer, right.indices, columns, depth
    if key not in out.packed:
        panels: Size = ix.floordiv(columns + PANEL - 1, PANEL)
        buffer = Buffer(f"{right.buffer.name}_packed", right.dtype, panels * PANEL * depth)
        panel, column, k = ix.axes((panels, PANEL, depth))
        moved: dict[int, Index] = {2: panel * PANEL + column, 3: k}
        target = ex.load(buffer, (panel * PANEL + column) * depth + k)
        out.packed[key] = buffer
        out.steps.append(
            Pack(
                origins=(origin,),
                extents=(panels, PANEL, depth),
                stores=(Store(target, ex.Rewriter(moved)(right)),),
                tiled_loops=(0,),
                vector=1,
                columns=columns,
            )
        )
    _, _, column, k = ix.axes(extents)
    return ex.load(out.packed[key], column * depth + k)


def grouped_matmul(out: Emitter, stage: stages.GroupedContract) -> None:
    extents = (*stage.shape, stage.depth, stage.groups)
    operands = tuple(
        out.operand(stage.origin, extents, expr, positions)
        for expr, positions in (
            (stage.left, (1, 3)),
            (stage.right, (4, 3, 2)),
            (stage.ends, (4,)),
        )
    )
    target = out.allocate(stage, None, ix.dense_strides(stage.shape)).at(*ix.axes(stage.shape))
    value = ex.Apply(target.dtype, operands, (), "grouped_mul")
    out.steps.append(
        GroupedMatmul(
            origins=(stage.origin,),
            extents=extents,
            stores=(Fold(target, value, "add", ex.Folded(target.dtype, (), ())),),
            tiled_loops=(0, 1),
            vector=2,
            folded=2,
            cuts_depth=stage.cuts_depth,
        )
    )


def attention(out: Emitter, stage: stages.Attend) -> None:
    operands = tuple(
        out.operand(
            stage.origin,
            stage.shape,
            expr,
            stages.ATTENTION_AXES[role],
            role in ("bias", "statistics"),
        )
        for role, expr in stage.operands.items()
    )
    value = ex.Apply(DType.F32, operands, (), "attend")
    stores = tuple(
        Store(out.in_memory(result).at(*at), value) for result, at in stage.results.values()
    )
    out.steps.append(
        Attention(
            origins=(stage.origin,),
            extents=stage.shape,
            stores=stores,
            tiled_loops=(0, 1, 8) if "grad_k" in stage.results else (0, 1, 2, 8),
            vector=5,
            settings=stage.settings,
            roles=(*stage.results, *stage.operands),
        )
    )


def _is_mixed_radix(load: Expr, extents: Shape, positions: tuple[int, ...]) -> bool:
    if not isinstance(load, Load):
        return False
    offset = load.indices[0]
    is_plain = not any(isinstance(atom, ix.Masked | ex.Indirect) for atom in ix.atoms(offset))
    return is_plain and all(mixed_radix_digits(offset, Axis(n, extents[n])) for n in positions)
