"""Local rewrites of one expression whose operands are already simplified. None changes a value."""

from __future__ import annotations

import math
from dataclasses import replace

from torchweft.ir import expr as ex
from torchweft.ir import index as ix
from torchweft.ir.dtypes import DType


def simplified(expr: ex.Expr) -> ex.Expr:
    match expr:
        case ex.Within(indices=(index,)) if ix.is_within(index, expr.extent):
            return ex.const(True, DType.BOOL)
        case ex.Within():
            return expr
        case ex.Apply(
            op="and", dtype=DType.BOOL, args=(ex.Const(value=1), kept) | (kept, ex.Const(value=1))
        ):
            return kept
        case ex.Apply(op="select", args=(ex.Const(value=condition), chosen, otherwise)):
            return chosen if condition else otherwise
        case ex.Apply(op="select", args=(condition, ex.Load() as load, ex.Const(value=0) as zero)):
            if math.copysign(1, zero.value) > 0 and _is_masked_by(load, condition):
                return load
        case ex.Apply(op="mul", args=(ex.Const(value=1), kept) | (kept, ex.Const(value=1))):
            return kept
    indices = tuple(map(ix.without_remainders, expr.indices))
    return expr if indices == expr.indices else replace(expr, indices=indices)


def _is_masked_by(load: ex.Load, condition: ex.Expr) -> bool:
    """Whether the load already gives zero wherever the condition fails."""
    if isinstance(condition, ex.Within):
        return ix.Masked(condition.indices[0], condition.extent) in ix.atoms(load.indices[0])
    is_both = isinstance(condition, ex.Apply) and condition.op == "and"
    return is_both and all(_is_masked_by(load, part) for part in condition.args)
