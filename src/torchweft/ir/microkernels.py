"""The operations that a target may run with a routine of its own.

Each declares its loops, what it reads and writes, and how tiles may cut it. A target that has one
lists it in `Machine.microkernels`, and answers for its cost, tile limits and workspace.
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto

from torchweft.ir import index as ix
from torchweft.ir.index import Size
from torchweft.ir.loops import Microkernel
from torchweft.ir.stages import AttentionSettings

PANEL = 64
"""The columns in one panel of a packed operand."""


class Blocking(Enum):
    ROWS = auto()
    PACKED_ROWS = auto()
    """By rows, with a right operand that a `Pack` prepared."""
    BLOCKS = auto()
    """By rows and columns."""
    DEPTH = auto()


@dataclass(frozen=True, eq=False, kw_only=True)
class Matmul(Microkernel):
    """Loops (batch, m, n, k) around one `Fold` of a product of two loads.

    The right one is strided in k and n. In the left one, m and k may be mixed-radix indices.
    """

    blocking: Blocking

    has_mixed_radix_loops = True

    @property
    def multiply_adds(self) -> Size:
        return ix.product(self.extents)

    @property
    def tiled_columns(self) -> Size | None:
        return self.extents[2] if self.blocking is Blocking.BLOCKS else None

    @property
    def title(self) -> str:
        return f"matmul by {self.blocking.name.lower()}"


@dataclass(frozen=True, eq=False, kw_only=True)
class GroupedMatmul(Microkernel):
    """The loops of a `GroupedContract`. Its value has the left, the right and the ends."""

    cuts_depth: bool

    @property
    def multiply_adds(self) -> Size:
        return ix.product(self.extents[1:4])


@dataclass(frozen=True, eq=False, kw_only=True)
class Pack(Microkernel):
    """Copies a (k, `columns`) load into the target's panel format. Loops: (panel, column, k)."""

    columns: Size

    only_packs = True

    @property
    def masks(self) -> tuple[ix.Masked, ...]:
        panel, column, _ = ix.axes(self.extents)
        return (ix.Masked(panel * PANEL + column, self.columns),)


@dataclass(frozen=True, eq=False, kw_only=True)
class Attention(Microkernel):
    """The loops of an `Attend`. `roles` names its stores, then the operands of their one value."""

    settings: AttentionSettings
    roles: tuple[str, ...]

    @property
    def chunk(self) -> Size:
        """Part n takes this many queries, nth from the front and nth from the back.

        That evens out the work where later queries see more keys.
        """
        return ix.floordiv(self.extents[3] + 2 * self.extents[8] - 1, 2 * self.extents[8])

    @property
    def masks(self) -> tuple[ix.Masked, ...]:
        at, parts = ix.axes(self.extents), self.extents[8]
        number = ix.floordiv(at[3], self.chunk)
        return (ix.Masked((number - at[8]) * (2 * parts - 1 - number - at[8]), 1),) * (parts != 1)

    @property
    def multiply_adds(self) -> Size:
        scores, depths = ix.product(self.extents[:5]), self.extents[5] + self.extents[6]
        return scores * depths * (2 if "grad_q" in self.roles else 1)
