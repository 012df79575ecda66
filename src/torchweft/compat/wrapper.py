"""Keeps Dynamo's wrapper of a module out of the names of its parameters and of its state."""

from __future__ import annotations

import copy
from typing import Any

from torch.nn import Module
from torch.nn.modules.utils import consume_prefix_in_state_dict_if_present

_INNER = "_orig_mod."


def unwrapped(compiled: Any) -> Any:
    return getattr(compiled, "_orig_mod", compiled)


def keep_names(wrapper: Module, module: Module) -> None:
    """Checkpoints then pass between the two. Those of `torch.compile` load as well."""

    def load_state_dict(state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        if any(key.startswith(_INNER) for key in state_dict):
            tensors = {id(value): value for value in state_dict.values()}
            state_dict = copy.deepcopy(state_dict, tensors)  # The caller's keeps its names.
            consume_prefix_in_state_dict_if_present(state_dict, _INNER)
        return module.load_state_dict(state_dict, *args, **kwargs)

    vars(wrapper).update(
        named_modules=module.named_modules,
        state_dict=module.state_dict,
        load_state_dict=load_state_dict,
        _load_from_state_dict=_name_inner_module,
        _parameters=module._parameters,  # Where `functional_call` looks for a name with no dot.
        _buffers=module._buffers,
    )


def _name_inner_module(state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
    """A parent does not call `load_state_dict`: it walks through the wrapper by itself."""
    for key in list(state_dict):
        if key.startswith(prefix) and not key.startswith(prefix + _INNER):
            state_dict[prefix + _INNER + key.removeprefix(prefix)] = state_dict.pop(key)
