"""What a CPU can do, and what that costs."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch

from torchweft.core.options import Options
from torchweft.ir.dtypes import DType
from torchweft.ir.loops import Microkernel, Nest
from torchweft.ir.machine import Machine, TileLimits, operations
from torchweft.runtime.processor import Processor
from torchweft.targets.cpu.microkernels import ROUTINES

_FEWEST_SPLIT_ELEMENTS = 1 << 15
_GAIN_OF_AMX, _GAIN_OF_VECTORS = 8, 2
# Multiply-adds times the gain. With less, a call loses more by not fusing.
_LEAST_FOR_LIBRARY = 1 << 25
# A tile that cuts the vector loop holds whole vectors, at any width.
_WIDEST_VECTOR = 16


def _bf16_gain(processor: Processor) -> int:
    if processor.has("amx_bf16"):
        return _GAIN_OF_AMX
    # Only AMD has SSE4a. On Intel's cores the vector instruction is no faster than float32's.
    return _GAIN_OF_VECTORS if processor.has("avx512_bf16", "sse4a") else 1


@dataclass(frozen=True)
class Cpu(Machine):
    bf16_gain: int = 1
    """How much faster PyTorch's library multiplies this type than our kernels, which widen it."""
    f16_gain: int = 1

    microkernels = tuple(ROUTINES)
    runs_loops = True
    has_activations = True

    launch_cycles = 6_000
    cycles_per_byte = 0.12
    small_cycles = 18_000
    recompute_allowance = 4

    @property
    def waking_cycles(self) -> float:
        """`launch_cycles` is for two threads. Each doubling is taken to add as much again."""
        return self.launch_cycles * math.log2(max(self.threads, 2))

    @property
    def serial_cycles(self) -> int:
        """A kernel with no more work than this runs on one thread."""
        return round(1.5 * self.waking_cycles / (1 - 1 / max(self.threads, 2)))

    @classmethod
    def of(cls, processor: Processor, options: Options, uses_libraries: bool = True) -> Cpu:
        """With as many threads as PyTorch has now. A saved step cannot use its libraries."""
        onednn = torch.backends.mkldnn
        has_library = uses_libraries and onednn.is_available() and onednn.enabled
        return cls(
            threads=torch.get_num_threads(),
            lanes=processor.vector_bits // 32,
            l1_bytes=processor.l1_bytes,
            l2_bytes=processor.l2_bytes,
            saves_memory=options.memory_budget < 1,
            uses_winograd=options.winograd and options.memory_budget == 1,
            bf16_gain=_bf16_gain(processor) if has_library else 1,
            f16_gain=_GAIN_OF_AMX if has_library and processor.has("amx_fp16") else 1,
        )

    @property
    def product_columns(self) -> int:
        return self.lanes * (4 if self.lanes == _WIDEST_VECTOR else 2)

    def leaves_product_to_library(
        self, dtype: DType, multiply_adds: int, shortcut: float = 1
    ) -> bool:
        gain = {DType.BF16: self.bf16_gain, DType.F16: self.f16_gain}.get(dtype, 1)
        return gain > shortcut and multiply_adds * gain >= _LEAST_FOR_LIBRARY

    def tile_limits(self, nest: Nest) -> TileLimits:
        if isinstance(nest, Microkernel):
            return ROUTINES[type(nest)].tile_limits(nest, self)
        return TileLimits(row_multiple=_WIDEST_VECTOR if nest.tiled_loops == (nest.vector,) else 0)

    def workspace_bytes(self, nest: Nest) -> int:
        is_routine = isinstance(nest, Microkernel)
        return ROUTINES[type(nest)].workspace_l2s * self.l2_bytes if is_routine else 0

    def should_split(self, results: int, terms: int, rows_are_folded: bool) -> bool:
        is_long = results * terms >= _FEWEST_SPLIT_ELEMENTS and terms >= 16 * self.threads
        return is_long and (rows_are_folded or results < self.threads)

    def is_worth_threads(self, cycles: float) -> bool:
        return self.threads > 1 and cycles > self.serial_cycles

    def cycles_per_step(self, nest: Nest) -> float:
        if isinstance(nest, Microkernel):
            return ROUTINES[type(nest)].cycles_per_vector(nest) / self.lanes
        return (operations(nest.nodes) / 2 + len(nest.loads) + len(nest.stores)) / self.lanes

    def elapsed(self, cycles: float, rows: int) -> float:
        if rows < 2 or not self.is_worth_threads(cycles):
            return cycles
        return self.waking_cycles + cycles * -(-rows // self.threads) / rows
