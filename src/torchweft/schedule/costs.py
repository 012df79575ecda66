"""All that the scheduler knows of a target. Costs are rough cycles, and steer only choices."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from torchweft.core.devices import uses_triton
from torchweft.ir import expr as ex
from torchweft.ir import index as ix
from torchweft.ir.loops import Attention, Matmul, Nest

_FREE = frozenset({"cast"})
_CHEAP = frozenset("add sub mul fma neg abs max min select eq ne lt le and or xor not".split())
_MODERATE = frozenset("div sqrt floor ceil trunc round shl shr copysign signbit".split())
_VECTOR_MATHS = frozenset("exp expm1 log log1p tanh erf sin cos".split())
_FEWEST_SPLIT_ELEMENTS = 1 << 15


@dataclass(frozen=True)
class Machine:
    threads: int
    lanes: int
    l1_bytes: int
    l2_bytes: int
    saves_memory: bool
    """Whether to give up a little speed for a smaller arena."""

    launch_cycles = 6_000
    """To start the threads on a kernel and wait for them."""
    cycles_per_byte = 0.12
    """For data that is not in a core's own caches."""

    small_cycles = 18_000
    """Neighbours with less work than this between them share a kernel in any case."""
    recompute_allowance = 4
    """Extra instructions for each element that cost no more than storing and loading it."""

    def on(self, device: str) -> Machine:
        """The costs of a device that this host drives."""
        return GPU if uses_triton(device) else self

    def should_split(self, results: int, terms: int, rows_are_folded: bool) -> bool:
        """Whether each task folds only some of the terms, and leaves a partial result."""
        is_long = results * terms >= _FEWEST_SPLIT_ELEMENTS and terms >= 16 * self.threads
        return is_long and (rows_are_folded or results < self.threads)

    def can_share_tiles(self, first: Nest, second: Nest) -> bool:
        return True

    def is_worth_threads(self, cycles: float) -> bool:
        return self.threads > 1 and cycles > 3 * self.launch_cycles

    def cycles_per_step(self, nest: Nest) -> float:
        if isinstance(nest, Attention):  # Its two depths and its statistics are not nested loops.
            return len(nest.stores) * 0.6 / self.lanes / ix.hint(ix.product(nest.extents[-2:]))
        if isinstance(nest, Matmul):
            return 0.6 / self.lanes
        return (operations(nest.nodes) / 2 + len(nest.loads) + len(nest.stores)) / self.lanes

    def cycles(self, nest: Nest) -> float:
        """For one thread to run the whole nest."""
        return self.cycles_per_step(nest) * ix.hint(ix.product(nest.extents))

    def elapsed(self, cycles: float, rows: int) -> float:
        """For a kernel of this much work, which can be cut into at most `rows`."""
        if rows < 2 or not self.is_worth_threads(cycles):
            return cycles
        return self.launch_cycles + cycles * -(-rows // self.threads) / rows


class _Gpu(Machine):
    """A thread of the model is one Triton program, and two of them share a multiprocessor."""

    launch_cycles = 3_000
    cycles_per_byte = 0.25
    small_cycles = 1_500
    recompute_allowance = 24

    def should_split(self, results: int, terms: int, rows_are_folded: bool) -> bool:
        programs = results // self.lanes if rows_are_folded else results
        return programs < self.threads and terms >= (1_024 if rows_are_folded else 16_384)

    def can_share_tiles(self, first: Nest, second: Nest) -> bool:
        """A split fold wants a few long tiles, and everything else many short ones."""
        return first.is_split == second.is_split

    def is_worth_threads(self, cycles: float) -> bool:
        return True

    def cycles_per_step(self, nest: Nest) -> float:
        return (operations(nest.nodes) / 8 + len(nest.loads) + len(nest.stores)) / 8

    def elapsed(self, cycles: float, rows: int) -> float:
        return self.launch_cycles + cycles / min(max(rows, 1), self.threads)


GPU = _Gpu(threads=264, lanes=32, l1_bytes=64 << 10, l2_bytes=512 << 10, saves_memory=False)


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
