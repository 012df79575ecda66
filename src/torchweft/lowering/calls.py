"""What lowering knows of an operator that runs in PyTorch."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Node, map_arg

from torchweft.core import graph

aten = torch.ops.aten

_FUSED_ATTENTION = (
    aten._scaled_dot_product_flash_attention,
    aten._scaled_dot_product_efficient_attention,
    aten._scaled_dot_product_cudnn_attention,
)
_WORKSPACES: dict[Any, Any] = {
    aten._embedding_bag: (1, 2, 3),
    aten._embedding_bag_forward_only: (1, 2, 3),
    aten.mkldnn_rnn_layer: (3,),
    **dict.fromkeys(_FUSED_ATTENTION, range(1, 9)),
}


def workspaces_of(op: Any) -> Any:
    """The results that only the operator's backward reads, and whose traced types may be wrong."""
    return _WORKSPACES.get(getattr(op, "overloadpacket", None), ())


def arguments_of(node: Node) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Those of the operator itself, without an effect's token."""
    return node.args[2:] if node.target is graph.ordered else node.args, dict(node.kwargs)


def operands_of(node: Node) -> list[Node]:
    """The tensors among its arguments, in order and with repeats."""
    operands: list[Node] = []
    map_arg(arguments_of(node), operands.append)
    return operands


def is_traced_wrongly(node: Node) -> bool:
    """PyTorch's fake `unique_consecutive` has wrong shapes for a vector's or a negative `dim`."""
    if node.target is not aten.unique_consecutive.default:
        return False
    dim: Any = node.args[3] if len(node.args) > 3 else node.kwargs.get("dim")
    return dim is not None and (dim < 0 or len(node.all_input_nodes[0].meta["type"].shape) == 1)
