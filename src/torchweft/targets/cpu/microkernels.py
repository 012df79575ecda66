"""The CPU's microkernels: calls to the routines of `gemm.c` and `attention.c`, and their costs."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from types import MappingProxyType
from typing import Any

from torchweft.ir import expr as ex
from torchweft.ir import index as ix
from torchweft.ir.dtypes import DType
from torchweft.ir.index import Axis, Index
from torchweft.ir.loops import Nest
from torchweft.ir.machine import Machine, TileLimits
from torchweft.ir.microkernels import PANEL, Attention, Blocking, GroupedMatmul, Matmul, Pack
from torchweft.ir.mixed_radix import Digit, mixed_radix_digits
from torchweft.ir.stages import ATTENTION_AXES
from torchweft.targets.cpu.signature import NestFunction, Signature, block
from torchweft.targets.cpu.values import ValueWriter

_GEMM_UNITS = {DType.F32: '#include "gemm.c"', DType.F64: '#define GEMM_F64\n#include "gemm.c"'}
USUAL_ROUTINES = (f"#define GEMM_WALKED 0\n{_GEMM_UNITS[DType.F32]}",)
"""The translation units that nearly every training step needs."""
# A multiple of the rows of every register tile in `gemm.c`.
_PRODUCT_ROWS = 24
_CYCLES_PER_MULTIPLY_ADD = 0.6
TACTICS = ix.Symbol("tactics", 0, 0, None)
"""Stands for a kernel's tactics among the arguments of a product."""
TACTIC_CHOICES = ((1, 2, 4), (8, 16), (32, 64), (128, 256), (512, 1024))
"""The flags of `gemm.h`, in groups that exclude each other."""


@dataclass(frozen=True)
class Routine:
    """How a CPU runs one kind of microkernel. Each function takes a nest of that kind."""

    write: Callable[[Any], NestFunction]
    units: Callable[[Any], list[str]]
    """The translation units that define what it calls."""
    cycles_per_vector: Callable[[Any], float]
    """For one vector's worth of steps."""
    tile_limits: Callable[[Any, Machine], TileLimits] = lambda nest, machine: TileLimits()
    workspace_l2s: int = 0
    """What its header asks of each thread, as a multiple of the L2 cache."""


def _stride(nest: Nest, place: ex.Load, position: int) -> Index:
    return ix.coefficient(place.indices[0], Axis(position, nest.extents[position]))


def _digits(nest: Nest, place: ex.Load, position: int) -> list[Digit]:
    digits = mixed_radix_digits(place.indices[0], Axis(position, nest.extents[position]))
    assert digits, "a product cannot walk its left operand"
    return digits


def _is_walked(nest: Matmul) -> bool:
    """Whether its rows or its depth run through several dimensions of the left operand."""
    left = nest.stores[0].value.args[0]
    assert isinstance(left, ex.Load)
    return any(len(_digits(nest, left, position)) > 1 for position in (1, 3))


def _matrix(nest: Nest, signature: Signature, show: Any, place: Any, *positions: int) -> str:
    """The address of an operand at the counters' values, and its strides along some loops."""
    pointer, offset = signature.pointer(place)
    strides = [show(_stride(nest, place, position)) for position in positions]
    return ", ".join([f"{pointer} + ({show(offset)})", *strides])


def _by_batch(rows: str, body: list[str]) -> list[str]:
    """Runs `body` for the `count` rows from row `i1` that the tile has of each batch `i0`."""
    head = [
        f"const i64 i0 = row / ({rows}), i1 = row % ({rows}), i2 = 0;",
        f"count = least(tile->end - row, {rows} - i1);",
    ]
    return block("for (i64 row = tile->begin, count; row < tile->end; row += count)", head + body)


def write_matmul(nest: Matmul) -> NestFunction:
    signature = Signature()
    show = ValueWriter(nest, signature).index
    (fold,) = nest.stores
    left, right = fold.value.args
    assert isinstance(left, ex.Load)
    batches, rows, columns, depth = map(show, nest.extents)
    walks = {n: _digits(nest, left, n) for n in (1, 3)}
    is_walked = _is_walked(nest)
    matrix = partial(_matrix, nest, signature, show)

    def walked(place: ex.Load) -> str:
        pointer, offset = signature.pointer(place)
        origin = ex.Rewriter(dict(enumerate([ix.axes(nest.extents)[0], 0, 0, 0]))).index(offset)
        parts = [f"{pointer} + ({show(origin)})"]
        for position, digits in walks.items():
            listed = ", ".join(f"{{{show(extent)}, {show(stride)}}}" for extent, stride in digits)
            parts.append(f"(Walk){{i{position}, {len(digits)}, (Digit[]){{{listed}}}}}")
        return ", ".join(parts)

    def gemm(m: str, n: str, k: str, accumulates: str = "0") -> str:
        is_packed = nest.blocking is Blocking.PACKED_ROWS
        b = f"{signature.pointer(right)[0]}" if is_packed else matrix(right, 3, 2)  # type: ignore[arg-type]
        a = walked(left) if is_walked else matrix(left, 1, 3)
        operands = f"{a}, {b}, {matrix(fold.target, 1)}"
        name = "_walked" * is_walked + "_packed" * is_packed or "_strided"
        rest = f"{accumulates}, tile->workspace, {signature.symbol(TACTICS)}"
        return f"gemm{name}_{fold.value.dtype}({m}, {n}, {k}, {operands}, {rest});"

    height = "tile->end - tile->begin"
    if nest.blocking is Blocking.DEPTH:
        body = [
            "const i64 i1 = 0, i2 = 0, i3 = tile->begin;",
            *block(
                f"for (i64 i0 = 0; i0 < {batches}; i0++)",
                [gemm(rows, columns, height, "!tile->is_first")],
            ),
        ]
    elif nest.blocking is Blocking.BLOCKS:
        width = "tile->column_end - tile->column_begin"
        body = [
            "const i64 i1 = tile->begin, i2 = tile->column_begin, i3 = 0;",
            gemm(height, width, depth),
        ]
    else:
        body = _by_batch(rows, ["const i64 i3 = 0;", gemm("count", columns, depth)])
    return signature.function(body)


def write_grouped_matmul(nest: GroupedMatmul) -> NestFunction:
    """Eager takes each group as a Python slice. Rows that no group has become zeros."""
    signature = Signature()
    show = ValueWriter(nest, signature).index
    (fold,) = nest.stores
    left, right, ends = fold.value.args
    _, rows, columns, depth, groups = map(show, nest.extents)
    matrix = partial(_matrix, nest, signature, show)

    def gemm(m: str, k: str) -> str:
        operands = f"{matrix(left, 1, 3)}, {matrix(right, 3, 2)}, {matrix(fold.target, 1)}"
        rest = f"0, tile->workspace, {signature.symbol(TACTICS)}"
        return f"gemm_strided_{fold.target.dtype}({m}, {columns}, {k}, {operands}, {rest});"

    length = depth if nest.cuts_depth else rows
    advance = f"start = end, end = slice_end(*({matrix(ends)}), {length});"
    if nest.cuts_depth:
        body = _by_batch(
            rows,
            [
                "i64 start = 0, end = 0;",
                *block("for (i64 i4 = 0; i4 <= i0; i4++)", [advance]),
                "const i64 i3 = start;",
                gemm("count", "greatest(end - start, 0)"),
            ],
        )
    else:
        each = [
            advance,
            "i1 = greatest(start, tile->begin), done = greatest(done, end);",
            f"if (i1 < least(end, tile->end)) {gemm('least(end, tile->end) - i1', depth)}",
        ]
        body = [
            "const i64 i2 = 0, i3 = 0;",
            "i64 i1, i4, start = 0, end = 0, done = tile->begin;",
            *block(f"for (i4 = 0; i4 < {groups}; i4++)", each),
            "i1 = done, i4 = 0;",
            f"if (i1 < tile->end) {gemm('tile->end - i1', '0')}",
        ]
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


def write_attention(nest: Attention) -> NestFunction:
    signature = Signature()
    show, settings = ValueWriter(nest, signature).index, nest.settings
    accesses = (*(store.target for store in nest.stores), *nest.stores[0].value.args)
    places: dict[str, Any] = dict(zip(nest.roles, accesses, strict=True))
    _, heads, group, queries, keys, depth, value_depth, _, parts = map(show, nest.extents)

    def address(role: str) -> str:
        return _matrix(nest, signature, show, places[role])

    def matrix(role: str) -> str:
        if role not in places:
            return "(AttentionMatrix){0}"
        row, column = (_stride(nest, places[role], position) for position in ATTENTION_AXES[role])
        is_single_column = nest.extents[ATTENTION_AXES[role][1]] == 1
        return (
            f"(AttentionMatrix){{{address(role)}, {show(row)}, {show(column + is_single_column)}}}"
        )

    problem = [
        f"{queries}, {keys}, {depth}, {value_depth},",
        *(f"{matrix(role)}," for role in ("q", "k", "v", "bias")),
        f"{settings.scale!r}, {settings.drop!r}, {settings.is_causal:d}, {settings.is_safe:d},",
        f"*({address('key')})," if "key" in places else "0,",
        f"head * ({queries}) * ({keys}), {settings.bias_replaces:d}, {matrix('needed')},",
    ]
    if "grad_q" in places:
        gradients = ", ".join(map(matrix, ("grad_q", "grad_k", "grad_v")))
        saved = f"{matrix('out')}, {matrix('grad_out')}, {address('statistics')}"
        call = f"backward(&a, first, last, {saved}, {gradients}, i2 > 0 || half,"
    else:
        call = f"forward(&a, first, last, {matrix('out')}, {address('statistics')},"
    per_row = group if "grad_q" in places else "1"
    halves, chunk = (1, queries) if nest.extents[8] == 1 else (2, show(nest.chunk))
    each_half = [
        f"const i64 first = (half ? 2 * {parts} - 1 - i8 : i8) * ({chunk});",
        f"const i64 last = least(first + {chunk}, {queries});",
        f"attention_{call} tile->workspace);",
    ]
    body = [
        f"const i64 row = step / ({per_row}), i8 = row % {parts};",
        f"const i64 head = row / {parts} * ({per_row}) + step % ({per_row});",
        f"const i64 i0 = head / ({group}) / ({heads}), i1 = head / ({group}) % ({heads});",
        f"const i64 i2 = head % ({group}), i3 = 0, i4 = 0, i5 = 0, i6 = 0, i7 = 0;",
        *block("const Attention a =", problem, ";"),
        *block(f"for (int half = 0; half < {halves}; half++)", each_half),
    ]
    loop = f"for (i64 step = tile->begin * ({per_row}); step < tile->end * ({per_row}); step++)"
    return signature.function(block(loop, body))


def _gemm_units(nest: Nest) -> list[str]:
    unneeded = "STRIDED" if isinstance(nest, Matmul) and _is_walked(nest) else "WALKED"
    return [f"#define GEMM_{unneeded} 0\n{_GEMM_UNITS[nest.stores[0].target.dtype]}"]


def _matmul_limits(nest: Matmul, machine: Machine) -> TileLimits:
    return TileLimits(
        least_rows=(4 if nest.blocking is Blocking.DEPTH and nest.extents[0] == 1 else 2)
        * _PRODUCT_ROWS,
        row_multiple=_PRODUCT_ROWS,
        cache_bytes=machine.l2_bytes // 4,
        most_rows=11 * _PRODUCT_ROWS,
        most_columns=6 * PANEL,
        column_multiple=PANEL,
    )


def _grouped_limits(nest: GroupedMatmul, machine: Machine) -> TileLimits:
    """A group that two tiles share has its right operand packed by both."""
    rows = 0 if nest.cuts_depth else 4 * ix.hint(nest.extents[1]) // ix.hint(nest.extents[4])
    least = max(rows, 4 * _PRODUCT_ROWS)
    return TileLimits(least, row_multiple=_PRODUCT_ROWS, cache_bytes=machine.l2_bytes // 4)


def _attention_cycles(nest: Attention) -> float:
    """Its two depths, its statistics and its parts are not nested loops."""
    return len(nest.stores) * _CYCLES_PER_MULTIPLY_ADD / ix.hint(ix.product(nest.extents[6:]))


ROUTINES: Mapping[type[Any], Routine] = MappingProxyType(
    {
        Matmul: Routine(
            write=write_matmul,
            units=_gemm_units,
            cycles_per_vector=lambda nest: _CYCLES_PER_MULTIPLY_ADD,
            tile_limits=_matmul_limits,
            workspace_l2s=2,
        ),
        GroupedMatmul: Routine(
            write=write_grouped_matmul,
            units=_gemm_units,
            cycles_per_vector=lambda nest: (
                _CYCLES_PER_MULTIPLY_ADD / ix.hint(nest.extents[0] * nest.extents[4])
            ),
            tile_limits=_grouped_limits,
            workspace_l2s=2,
        ),
        Pack: Routine(write=write_pack, units=_gemm_units, cycles_per_vector=lambda nest: 2),
        Attention: Routine(
            write=write_attention,
            units=lambda nest: [*_gemm_units(nest), '#include "attention.c"'],
            cycles_per_vector=_attention_cycles,
            workspace_l2s=3,
        ),
    }
)
