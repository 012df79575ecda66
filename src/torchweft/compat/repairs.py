"""Edits Dynamo's graph where running it as it is would give other gradients than eager."""

from __future__ import annotations

import torch
from torch.fx import GraphModule
from torch.utils.checkpoint import checkpoint

from torchweft.compat import private


def repair(module: GraphModule) -> None:
    backwards = set()
    _assign_data_as_eager_does(module)
    for node in module.graph.nodes:
        if node.target is torch.ops.higher_order.tag_activation_checkpoint:
            # Run in PyTorch, the tag would draw new random numbers when it recomputes.
            node.target, node.kwargs = checkpoint, {"use_reentrant": False}
            repair(getattr(module, node.args[0].target))
        elif node.target is private.autograd_function_apply:
            backwards.add(getattr(module, node.args[1].target))
    for backward in backwards:
        _follow_grad_mode(backward)
    module.recompile()


def _assign_data_as_eager_does(module: GraphModule) -> None:
    """Dynamo spells `x.data = y` with `set_`, which gives a leaf a new place for its gradient.

    Since torch 2.14 it uses an operator whose schema passes it off as a write of values.
    """
    for node in module.graph.nodes:
        if node.op == "call_function" and str(node.target) == "aten.shallow_copy_data_":
            node.target = _assign_data
    for node in module.graph.find_nodes(op="call_function", target=torch.Tensor.set_):
        for user in list(node.users):
            if getattr(user.target, "__name__", "") == "_lower_version_count_by_1":
                user.replace_all_uses_with(node)
                module.graph.erase_node(user)
                node.target = _assign_data


def _assign_data(tensor: torch.Tensor, data: torch.Tensor) -> torch.Tensor:
    tensor.data = data
    return tensor


def _follow_grad_mode(backward: GraphModule) -> None:
    """Dynamo traces a Function's backward under `no_grad`, which loses its higher derivatives."""
    switches = backward.graph.find_nodes(op="call_function", target=private.set_grad_enabled)
    if switches and (switches[0].args, switches[-1].args) == ((False,), (True,)):
        backward.graph.erase_node(switches[0])
        backward.graph.erase_node(switches[-1])
        backward.recompile()
