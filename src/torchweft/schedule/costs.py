"""All that the scheduler knows of a target. Costs are rough cycles, and steer only choices."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from torchweft.ir import expr as ex
from torchweft.ir import index as ix
from torchweft.ir.loops import Attention, Matmul, Nest

_FREE = frozenset({"cast"})
_CHEAP = frozenset("add sub mul fma neg abs max min select eq ne lt le and or xor not".split())
_MODERATE = frozenset("div sqrt floor ceil trunc round shl shr copysign signbit".split())
_VECTOR_MATHS = frozenset("exp expm1 log log1p tanh erf sin cos".split())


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
