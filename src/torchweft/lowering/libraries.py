"""The workspaces that PyTorch's libraries pass from an operator to its backward."""

from __future__ import annotations

from typing import Any

import torch

aten = torch.ops.aten

_FUSED_ATTENTION = (
    aten._scaled_dot_product_flash_attention,
    aten._scaled_dot_product_efficient_attention,
    aten._scaled_dot_product_cudnn_attention,
)
# Results that only the operator's own backward reads, and whose traced types may be wrong.
_WORKSPACES: dict[Any, Any] = {
    aten._embedding_bag: (1, 2, 3),
    aten._embedding_bag_forward_only: (1, 2, 3),
    aten.mkldnn_rnn_layer: (3,),
    **dict.fromkeys(_FUSED_ATTENTION, range(1, 9)),
}


def workspaces_of(op: Any) -> Any:
    return _WORKSPACES.get(getattr(op, "overloadpacket", None), ())
