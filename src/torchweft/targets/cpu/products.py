"""Matrix products and packing, as calls to the block routines of `gemm.c`."""

from __future__ import annotations

from torchweft.ir import expr as ex
from torchweft.ir import index as ix
from torchweft.ir.index import Axis, Index
from torchweft.ir.loops import PANEL, Blocking, Matmul, Nest, Pack
from torchweft.runtime.plan import NestFunction
from torchweft.targets.cpu.signature import Signature, block
from torchweft.targets.cpu.values import ValueWriter


def _stride(nest: Nest, place: ex.Load, position: int) -> Index:
    return ix.coefficient(place.indices[0], Axis(position, nest.extents[position]))


def write_matmul(nest: Matmul) -> NestFunction:
    signature = Signature()
    show = ValueWriter(nest, signature).index
    (fold,) = nest.stores
    left, right = fold.value.args
    _, rows, columns, depth = map(show, nest.extents)

    def matrix(place: ex.Expr, *positions: int) -> str:
        assert isinstance(place, ex.Load)
        pointer, offset = signature.pointer(place)
        strides = [show(_stride(nest, place, position)) for position in positions]
        return ", ".join([f"{pointer} + ({show(offset)})", *strides])

    def gemm(m: str, n: str, k: str, accumulates: str = "0") -> str:
        is_packed = nest.blocking is Blocking.PACKED_ROWS
        b = f"{signature.pointer(right)[0]}" if is_packed else matrix(right, 3, 2)  # type: ignore[arg-type]
        operands = f"{matrix(left, 1, 3)}, {b}, {matrix(fold.target, 1)}"
        name = f"gemm{'_packed' * is_packed}_{fold.value.dtype}"
        return f"{name}({m}, {n}, {k}, {operands}, {accumulates}, tile->workspace);"

    height = "tile->end - tile->begin"
    if nest.blocking is Blocking.DEPTH:
        body = [
            "const i64 i1 = 0, i2 = 0, i3 = tile->begin;",
            gemm(rows, columns, height, "!tile->is_first"),
        ]
    elif nest.blocking is Blocking.BLOCKS:
        width = "tile->column_end - tile->column_begin"
        body = [
            "const i64 i1 = tile->begin, i2 = tile->column_begin, i3 = 0;",
            gemm(height, width, depth),
        ]
    else:
        body = block(
            "for (i64 row = tile->begin, count; row < tile->end; row += count)",
            [
                f"const i64 i0 = row / ({rows}), i1 = row % ({rows}), i2 = 0, i3 = 0;",
                f"count = least(tile->end - row, {rows} - i1);",
                gemm("count", columns, depth),
            ],
        )
    return signature.function(body)


def write_pack(nest: Pack) -> NestFunction:
    signature = Signature()
    show = ValueWriter(nest, signature).index
    (store,) = nest.stores
    assert isinstance(store.value, ex.Load)
    columns, strides = show(nest.columns), [show(_stride(nest, store.value, n)) for n in (2, 1)]
    source, target = signature.pointer(store.value)[0], signature.pointer(store.target)[0]
    matrix = f"{columns}, {show(nest.extents[2])}, {source}, {', '.join(strides)}"
    part = f"{PANEL} * tile->begin, least({PANEL} * tile->end, {columns})"
    call = f"gemm_pack_{store.value.dtype}({matrix}, {target}, {part});"
    return signature.function([f"if (tile->begin < tile->end) {call}"])
