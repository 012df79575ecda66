"""What a GPU can do, and what that costs."""

from __future__ import annotations

from typing import Any

import torch

from torchweft.ir.loops import Nest
from torchweft.ir.machine import Machine, operations

aten = torch.ops.aten

# For these ATen calls cuBLAS, cuDNN and flash attention.
_IN_LIBRARIES = (
    *(aten.mm, aten.bmm, aten.addmm, aten.baddbmm, aten.convolution, aten.convolution_backward),
    aten._scaled_dot_product_flash_attention,
    aten._scaled_dot_product_efficient_attention,
    aten._scaled_dot_product_cudnn_attention,
    aten._scaled_dot_product_flash_attention_for_cpu,
    aten._scaled_dot_product_flash_attention_backward,
    aten._scaled_dot_product_efficient_attention_backward,
    aten._scaled_dot_product_cudnn_attention_backward,
    aten._scaled_dot_product_flash_attention_for_cpu_backward,
)


class Gpu(Machine):
    """A thread of the model is one Triton program, and two of them share a multiprocessor."""

    is_accelerator = True
    tiles_every_loop = True
    scatters_atomically = True
    has_tensor_cores = True
    longest_row = 4096

    launch_cycles = 3_000
    cycles_per_byte = 0.25
    small_cycles = 1_500
    recompute_allowance = 24

    def leaves_to_library(self, operator: Any) -> bool:
        return getattr(operator, "overloadpacket", None) in _IN_LIBRARIES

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


GPU = Gpu(threads=264, lanes=32, l1_bytes=64 << 10, l2_bytes=512 << 10, saves_memory=False)
