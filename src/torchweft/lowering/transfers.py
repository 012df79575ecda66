"""Moves a value to another device: its distinct elements, as one dense block.

An upload never waits. A download is two calls, so that other work can go between them.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from torchweft.ir import index as ix
from torchweft.ir.index import Shape
from torchweft.ir.stages import Call, InMemory, Materialised, Transfer
from torchweft.lowering.builder import Builder
from torchweft.lowering.values import Value


def moved(b: Builder, value: Value, strides: Shape, source: str) -> Value:
    """The value on the builder's device. `strides` are eager's, whose order it keeps."""
    target = b.device
    shape = tuple(1 if s == 0 else n for n, s in zip(value.shape, strides, strict=True))
    order = sorted(range(value.rank), key=lambda dim: -ix.hint(strides[dim]))
    layout = ix.dense_strides(shape, order)
    body = value.at(*ix.axes(shape))
    block = b.add(Materialised, shape, value.dtype, body, layout, may_alias=True, device=source)

    def given() -> InMemory:
        return InMemory(b.name(), b.origin, shape, value.dtype, layout, device=target)

    def call(kind: Transfer, operands: Any, results: Any) -> None:
        origin = replace(b.origin, operator=f"{kind.name.lower()} {source} -> {target}")
        b.steps.append(Call(origin, operands, results, frozenset(), True, transfer=kind))

    result = given()
    if b.machine.is_accelerator:
        call(Transfer.UPLOAD, (block,), (result,))
    else:
        pending = given(), InMemory(b.name(), b.origin, (), None, ())
        call(Transfer.DOWNLOAD, (block,), pending)
        call(Transfer.WAIT, pending, (result,))
    return Value.of(result).expand(value.shape)
