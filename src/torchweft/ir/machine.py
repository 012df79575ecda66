"""All that lowering, the graph passes and the scheduler know of a target.

A target subclasses `Machine` to declare what it can do and what that costs. Costs are rough
cycles, and steer only choices. Passes are handed `Machines`, which looks one up by device.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, TypeAlias

from torchweft.ir import expr as ex
from torchweft.ir import index as ix
from torchweft.ir.dtypes import DType
from torchweft.ir.loops import Microkernel, Nest

Machines: TypeAlias = Callable[[str], "Machine"]

_FREE = frozenset({"cast"})
_CHEAP = frozenset("add sub mul fma neg abs max min select eq ne lt le and or xor not".split())
_MODERATE = frozenset("div sqrt floor ceil trunc round shl shr copysign signbit".split())
_VECTOR_MATHS = frozenset("exp expm1 log log1p tanh erf sin cos bell normal_cdf sigmoid".split())


class TileLimits(NamedTuple):
    """What one nest asks of its kernel's tiles, in steps of its own loops. Zero asks nothing."""

    least_rows: int = 0
    row_multiple: int = 0
    cache_bytes: int = 0
    """What a tile may stream, in place of the default."""
    most_rows: int = 0
    """This and the next two hold where tiles cut columns as well."""
    most_columns: int = 0
    column_multiple: int = 0


@dataclass(frozen=True)
class Machine(ABC):
    threads: int
    lanes: int
    l1_bytes: int
    l2_bytes: int
    saves_memory: bool
    """Whether to give up a little speed for a smaller arena."""
    uses_winograd: bool = field(default=False, kw_only=True)

    microkernels: ClassVar[Collection[type[Microkernel]]] = ()
    """Those that it implements."""
    is_accelerator: ClassVar[bool] = False
    """Whether it runs beside the host, which uploads its operands and waits for its results."""
    runs_loops: ClassVar[bool] = False
    """Whether it can repeat a run of kernels by itself. If not, a recurrence is unrolled."""
    tiles_every_loop: ClassVar[bool] = False
    """Whether it joins a nest's parallel loops by itself, and cuts tiles from them all."""
    scatters_atomically: ClassVar[bool] = False
    """Whether tiles may add to one place: in no fixed order, and only in 32 bits or more."""
    has_tensor_cores: ClassVar[bool] = False
    """Whether its libraries are fast only for aligned matrices and channels-last images."""
    has_activations: ClassVar[bool] = False
    """Whether it has the float32 operations `sigmoid`, `normal_cdf` and `bell`."""
    longest_row: ClassVar[int | None] = None
    """That stays in registers. Set if each pass over a longer one reads it from memory again."""

    launch_cycles: ClassVar[int]
    """To start the threads on a kernel and wait for them."""
    cycles_per_byte: ClassVar[float]
    """For data that is not in a core's own caches."""
    small_cycles: ClassVar[int]
    """Neighbours with less work than this between them share a kernel in any case."""
    recompute_allowance: ClassVar[int]
    """Extra instructions for each element that cost no more than storing and loading it."""

    @property
    def product_columns(self) -> int:
        """With fewer, a product leaves registers idle."""
        return 0

    def leaves_to_library(self, operator: Any) -> bool:
        """Whether PyTorch runs this ATen operator better, whatever its operands."""
        return False

    def leaves_product_to_library(
        self, dtype: DType, multiply_adds: int, shortcut: float = 1
    ) -> bool:
        """Our own way would need `shortcut` times fewer multiplications than the library's."""
        return False

    def can_share_tiles(self, first: Nest, second: Nest) -> bool:
        return True

    def tile_limits(self, nest: Nest) -> TileLimits:
        return TileLimits()

    def workspace_bytes(self, nest: Nest) -> int:
        """The memory that each thread needs to run the nest, apart from its buffers."""
        return 0

    @abstractmethod
    def should_split(self, results: int, terms: int, rows_are_folded: bool) -> bool:
        """Whether each task folds only some of the terms, and leaves a partial result."""

    @abstractmethod
    def is_worth_threads(self, cycles: float) -> bool: ...

    @abstractmethod
    def cycles_per_step(self, nest: Nest) -> float: ...

    @abstractmethod
    def elapsed(self, cycles: float, rows: int) -> float:
        """For a kernel of this much work, which can be cut into at most `rows`."""

    def cycles(self, nest: Nest) -> float:
        """For one thread to run the whole nest."""
        return self.cycles_per_step(nest) * ix.hint(ix.product(nest.extents))


def operations(nodes: Iterable[ex.Expr]) -> int:
    """Vector instructions, loads aside."""
    return sum(map(_operations, nodes))


def _operations(node: ex.Expr) -> int:
    if isinstance(node, ex.Uniform):
        return 16
    if not isinstance(node, ex.Apply) or node.op in _FREE:
        return 0
    if node.op in _CHEAP:
        return 1
    return 4 if node.op in _MODERATE else 20 if node.op in _VECTOR_MATHS else 200
