"""The names under which a saved step keeps its state."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from torchweft.core.descriptors import Buffer, Descriptor, Parameter


def outermost(modules: Sequence[nn.Module]) -> list[nn.Module]:
    inner = {id(part) for module in modules for part in module.modules() if part is not module}
    return list({id(module): module for module in modules if id(module) not in inner}.values())


def weights(modules: Sequence[nn.Module]) -> Iterator[tuple[str, Tensor, Descriptor]]:
    """As `state_dict` names them: that of the one module, or of a `ModuleList` of several."""
    root = modules[0] if len(modules) == 1 else nn.ModuleList(modules)
    kinds: dict[int, Any] = dict.fromkeys(map(id, root.buffers()), Buffer)
    kinds |= dict.fromkeys(map(id, root.parameters()), Parameter)
    # What a hook computes for the dictionary would not follow the training.
    named = {k: x for k, x in root.state_dict(keep_vars=True).items() if id(x) in kinds}
    listed = set(map(id, named.values()))
    named |= {name: x for name, x in root.named_parameters() if id(x) not in listed}
    return ((name, tensor, kinds[id(tensor)](name)) for name, tensor in named.items())


def optimizer_state(optimizers: Sequence[Optimizer], names: dict[int, str]) -> dict[int, str]:
    """By `id`, the name of each moment and count. `names` has those of the parameters."""
    return {
        id(value): f"state.{names[id(parameter)]}.{key}"
        for optimizer in optimizers
        for parameter, entries in optimizer.state.items()
        for key, value in entries.items()
        if id(parameter) in names and isinstance(value, Tensor)
    }
