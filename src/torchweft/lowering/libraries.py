"""What a GPU leaves to cuBLAS, cuDNN and flash attention, which ATen calls."""

from __future__ import annotations

from typing import Any

import torch

aten = torch.ops.aten

_FUSED_ATTENTION = (
    aten._scaled_dot_product_flash_attention,
    aten._scaled_dot_product_efficient_attention,
    aten._scaled_dot_product_cudnn_attention,
)
_IN_GPU_LIBRARIES = (
    *(aten.mm, aten.bmm, aten.addmm, aten.baddbmm, aten.convolution, aten.convolution_backward),
    *_FUSED_ATTENTION,
    aten._scaled_dot_product_flash_attention_backward,
    aten._scaled_dot_product_efficient_attention_backward,
    aten._scaled_dot_product_cudnn_attention_backward,
    aten._scaled_dot_product_flash_attention_for_cpu,
    aten._scaled_dot_product_flash_attention_for_cpu_backward,
)
# Results that only the operator's own backward reads, and whose traced types may be wrong.
_WORKSPACES: dict[Any, Any] = {
    aten._embedding_bag: (1, 2, 3),
    aten._embedding_bag_forward_only: (1, 2, 3),
    aten.mkldnn_rnn_layer: (3,),
    **dict.fromkeys(_FUSED_ATTENTION, range(1, 9)),
}


def is_in_gpu_library(op: Any) -> bool:
    return getattr(op, "overloadpacket", None) in _IN_GPU_LIBRARIES


def workspaces_of(op: Any) -> Any:
    return _WORKSPACES.get(getattr(op, "overloadpacket", None), ())
