"""Flat memory. Loads and stores reach it by an offset in elements."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from torchweft.ir.dtypes import DType
from torchweft.ir.index import Size


@dataclass(frozen=True, eq=False)
class Buffer:
    name: str
    dtype: DType
    size: Size
    host_source: Any = None
    """Set where it holds one number that the host computes."""
    is_partial: bool = False
    """Whether each task of the kernel that writes it has an equal slice of its own."""
    device: str = "cpu"
    has_overlapping_layout: bool = False
    """Whether it holds a view whose elements share places, so that tiles may repeat a store."""

    @property
    def bytes(self) -> Size:
        return self.size * self.dtype.bytes
