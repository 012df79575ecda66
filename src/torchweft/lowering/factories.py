"""Tensors made from nothing: constants, ranges and random numbers."""

from __future__ import annotations

from typing import Any

import torch

from torchweft.core import graph
from torchweft.core.symbolic import SEED
from torchweft.ir import expr as ex
from torchweft.ir import index as ix
from torchweft.ir.dtypes import DType
from torchweft.lowering.builder import Builder, Rules, scalar_kind
from torchweft.lowering.values import Value, filled

aten = torch.ops.aten
RULES = Rules()


@RULES(aten.scalar_tensor)
def _full(b: Builder, value: Any, *_: Any) -> Value:
    return filled(b.out.shape, b.number(value, b.out.dtype))


# Uninitialised memory may hold anything, so it may hold zeros.
_EMPTY = (aten.empty, aten.empty_like, aten.empty_strided, aten.empty_permuted, aten.new_empty)
_ZERO = (aten.zeros, aten.zeros_like, aten.new_zeros, aten.zero, aten._efficientzerotensor)
RULES(*_EMPTY, aten.new_empty_strided, *_ZERO)(lambda b, *_: _full(b, 0))
RULES(aten.ones, aten.ones_like, aten.new_ones)(lambda b, *_: _full(b, 1))
RULES(aten.full, aten.full_like, aten.fill.Scalar)(lambda b, _, value, *__: _full(b, value))
RULES(aten.new_full)(lambda b, x, _, value, *__: _full(b, value))


@RULES(aten.arange.start_step)
def arange(b: Builder, start: Any, _: Any, step: Any, *__: Any) -> Value:
    dtype = b.out.dtype
    if isinstance(start, int) and isinstance(step, int):
        return Value(b.out.shape, dtype, lambda i: ex.position(start + step * i).to(dtype))
    is_exact = not dtype.is_float and (dtype is DType.I64 or scalar_kind(step) is not float)
    wide = DType.I64 if is_exact else DType.F64
    first, stride = b.number(start, wide), b.number(step, wide)
    return b.map(b.out.shape, lambda i: (first + stride * ex.position(i).to(wide)).to(dtype))


RULES(aten.arange.default)(lambda b, end, *_: arange(b, 0, end, 1))
RULES(aten.arange.start)(lambda b, start, end, *_: arange(b, start, end, 1))


@RULES(graph.uniform)
def uniform(b: Builder, stream: int, _: Any, trip: Any = None, streams: int = 0) -> Value:
    key, strides = b.number(SEED + stream, DType.I64), ix.dense_strides(b.out.shape)
    key = key + trip.at() * streams if trip else key
    return b.map(
        b.out.shape, lambda *at: ex.Uniform(DType.F32, (key,), (ix.flat_offset(at, strides),))
    )
