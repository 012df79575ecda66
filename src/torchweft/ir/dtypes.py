"""Element types. Narrow types exist in memory and in casts; arithmetic runs in `compute`."""

from __future__ import annotations

import math
from enum import StrEnum
from functools import cached_property


class DType(StrEnum):
    BOOL = "b8"
    U8 = "u8"
    I8 = "i8"
    I16 = "i16"
    I32 = "i32"
    I64 = "i64"
    F16 = "f16"
    BF16 = "bf16"
    F32 = "f32"
    F64 = "f64"

    @cached_property
    def bytes(self) -> int:
        return int(self.lstrip("buif")) // 8

    @cached_property
    def is_float(self) -> bool:
        return "f" in self

    @cached_property
    def compute(self) -> DType:
        if self is DType.BOOL or self.bytes >= 4:
            return self
        return DType.F32 if self.is_float else DType.I32

    @property
    def limits(self) -> tuple[float, float]:
        """The least and the greatest value."""
        if self.is_float:
            return float("-inf"), float("inf")
        if self in (DType.BOOL, DType.U8):
            return 0, (1 if self is DType.BOOL else 255)
        half = 1 << (8 * self.bytes - 1)
        return -half, half - 1

    def holds(self, number: float) -> bool:
        """Whether the number converts without overflow."""
        if self.is_float:
            return not math.isfinite(number) or abs(number) <= _GREATEST_FINITE[self]
        return self is DType.BOOL or self.limits[0] <= number <= self.limits[1]


_GREATEST_FINITE = {
    DType.F16: 65504.0,
    DType.BF16: float.fromhex("0x1.fep127"),
    DType.F32: float.fromhex("0x1.fffffep127"),
    DType.F64: math.inf,
}
