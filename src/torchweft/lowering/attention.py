"""Attention, tiled so that no matrix of scores reaches memory."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch

from torchweft.core import graph
from torchweft.core.graph import Attending
from torchweft.core.symbolic import SEED
from torchweft.ir import expr as ex
from torchweft.ir import index as ix
from torchweft.ir.dtypes import DType
from torchweft.ir.microkernels import Attention
from torchweft.ir.stages import ATTENTION_AXES, Attend, AttentionSettings, InMemory
from torchweft.lowering.builder import Builder, Declined, Rules, require
from torchweft.lowering.pointwise import log
from torchweft.lowering.values import Value

aten = torch.ops.aten
RULES = Rules()
_PER_KEY_HEAD = ("k", "v", "grad_k", "grad_v")
# Each further part of a head's queries adds this share to the work, and needs this many queries.
_COST_OF_A_PART, _FEWEST_QUERIES = 0.03, 128


def _parts(b: Builder, heads: ix.Size, queries: ix.Size) -> int:
    """How many tasks each head makes, so that no thread is left idle."""
    threads, most = b.machine.threads, max(ix.hint(queries) // _FEWEST_QUERIES, 1)

    def time(parts: int) -> float:
        return math.ceil(ix.hint(heads) * parts / threads) * (1 / parts + _COST_OF_A_PART)

    return min(range(1, min(threads, most) + 1), key=time)


def _attend(
    b: Builder, how: Attending, given: Mapping[str, Value | None], *wanted: str
) -> list[Value]:
    """The results named `wanted`, each as (batch, head, row, column)."""
    require(Attention in b.machine.microkernels)
    tensors = {role: value.widened for role, value in given.items() if value and role != "needed"}
    q, k, v = (tensors[role] for role in "qkv")
    lead = b.sizes.shape(how.heads) or (1,)
    batch, heads = ix.product(lead[:-1]), lead[-1]
    key_heads = ix.exact_quotient(ix.product(k.shape[:-2]), batch)
    group = None if key_heads is None else ix.exact_quotient(heads, key_heads)
    if (
        key_heads is None
        or group is None
        or any(x.dtype is not DType.F32 for x in tensors.values())
    ):
        raise Declined
    parts = _parts(b, batch * (key_heads if "grad_k" in wanted else heads), q.shape[-2])
    sizes = q.shape[-2], k.shape[-2], q.shape[-1], v.shape[-1]
    extents = (batch, key_heads, group, *sizes, 2, parts)
    at = ix.axes(extents)

    def place(role: str) -> tuple[tuple[ix.Size, ...], tuple[ix.Index, ...]]:
        """The shape of the role's tensor, and its coordinates."""
        count, head = (
            (key_heads, at[1]) if role in _PER_KEY_HEAD else (heads, at[1] * group + at[2])
        )
        row, column = ATTENTION_AXES[role]
        return (batch, count, extents[row], extents[column]), (at[0], head, at[row], at[column])

    if "bias" in tensors:
        tensors["bias"] = tensors["bias"].expand((*lead, *extents[3:5]))
    if needed := given.get("needed"):
        tensors["needed"] = needed.to(DType.F32).expand((*q.shape[:-1], 2))
    operands = {role: x.reshape(place(role)[0]).at(*place(role)[1]) for role, x in tensors.items()}
    if how.drop:
        operands["key"] = b.number(SEED + how.stream, DType.I64)
    results = {}
    for role in wanted:
        shape, coordinates = place(role)
        # With the heads of one position side by side, the next product reads them as one row.
        order = (1, 0, 2, 3, 4) if role == "statistics" else (1, 0, 3, 2, 4)
        count, part = (parts, at[8]) if role in _PER_KEY_HEAD else (1, 0)
        strides = ix.dense_strides((count, *shape), order)
        result = InMemory(b.name(), b.origin, (count, *shape), DType.F32, strides)
        results[role] = result, (part, *coordinates)
    settings = AttentionSettings(how.scale, how.drop, how.is_causal, how.is_safe, how.bias_replaces)
    b.steps.append(Attend(b.name(), b.origin, extents, None, settings, operands, results))
    each = (Value.of(result) for result, _ in results.values())
    return [(x if x.shape[0] == 1 else b.reduce("add", x, [0])).reshape(x.shape[1:]) for x in each]


def _as_results(b: Builder, values: list[Value]) -> list[Value]:
    return [x.to(kind.dtype).reshape(kind.shape) for x, kind in zip(values, b.results, strict=True)]


@RULES(graph.attention)
def attention(
    b: Builder, q: Value, k: Value, v: Value, bias: Any, how: Attending, needed: Any = None
) -> Any:
    operands = {"q": q, "k": k, "v": v, "bias": bias, "needed": needed}
    return _as_results(b, _attend(b, how, operands, "out", "statistics"))


@RULES(graph.attention_backward)
def attention_backward(b: Builder, *args: Any) -> Any:
    given = dict(zip(("grad_out", "out", "statistics", "q", "k", "v", "bias"), args, strict=False))
    return _as_results(b, _attend(b, args[-1], given, "grad_q", "grad_k", "grad_v"))


def _flash(b: Builder, q: Value, drop: Any, is_causal: bool, scale: Any) -> Attending:
    depth = ix.hint(q.shape[-1])  # The scale is compiled in, so another depth is compiled anew.
    if scale is None and b.is_at_most(q.shape[-1], depth) and b.is_at_most(depth, q.shape[-1]):
        scale = depth**-0.5
    if drop != 0 or not isinstance(scale, int | float) or not math.isfinite(scale):
        raise Declined
    return Attending(q.shape[:2], float(scale), is_safe=True, is_causal=is_causal)


@RULES(aten._scaled_dot_product_flash_attention_for_cpu, graph.flash_attention)
def flash_attention(b: Builder, q: Value, k: Value, v: Value, *rest: Any) -> Any:
    drop, is_causal, bias, scale, *needed = rest
    operands = {"q": q, "k": k, "v": v, "bias": bias, "needed": needed[0] if needed else None}
    out, statistics = _attend(
        b, _flash(b, q, drop, is_causal, scale), operands, "out", "statistics"
    )

    def log_of_total(*at: ix.Index) -> ex.Expr:
        peak, reciprocal = statistics.at(*at, 0), statistics.at(*at, 1)
        return ex.select(reciprocal.eq(0), 0, peak - log(reciprocal))

    return _as_results(b, [out, b.map(out.shape[:3], log_of_total)])


@RULES(aten._scaled_dot_product_flash_attention_for_cpu_backward)
def flash_attention_backward(
    b: Builder, grad: Value, q: Value, k: Value, v: Value, *rest: Any
) -> Any:
    out, total, drop, is_causal, bias, scale = rest
    require(total.rank == 3)
    statistics = Value(
        (*total.shape, 2),
        total.dtype,
        lambda *at: ex.select(ex.within(at[3], 1), total.at(*at[:3]), 1),
    )
    return attention_backward(
        b, grad, out, statistics, q, k, v, bias, _flash(b, q, drop, is_causal, scale)
    )
