"""The private attributes of PyTorch's objects. The getters run no Python, for the hot paths."""

from __future__ import annotations

import functools
import inspect
from operator import attrgetter, methodcaller
from types import FunctionType
from typing import Any

from torch import nn
from torch.autograd import forward_ad

# Tensors and their storages.
version_of = attrgetter("_version")
base_of = attrgetter("_base")
is_view = methodcaller("_is_view")
is_zero_tensor = methodcaller("_is_zerotensor")
handle_of = attrgetter("_cdata")
"""The address of a storage's C++ object, which tells it from any other that is alive."""
TENSOR_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")
IS_PARAMETER = "_is_param"

# Operators, graphs and symbolic numbers.
schema_of = attrgetter("_schema")
overload_name_of = attrgetter("_overloadname")
is_erased = attrgetter("_erased")
original_expr_of = attrgetter("node._expr")
OPERATOR_PACKAGES = ("torch._ops.", "torch._library.")

# Autograd.
sequence_number_of = methodcaller("_sequence_nr")
forward_mode_level = functools.partial(getattr, forward_ad, "_current_level")
"""Negative outside forward-mode differentiation."""

# Modules and optimizers.
children_of = attrgetter("_modules")
plain_call_of = attrgetter("_call_impl")
MODULE_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
MODULE_TABLES = ("_parameters", "_buffers")
MODULE_PATHS = ("._modules", "._parameters", "._buffers")
MODULE_OVERRIDE = "_compiled_call_impl"
"""What a module calls in place of itself, as after `module.compile()`."""
MODULE_CALL = nn.Module._wrapped_call_impl.__code__
FOR_CHECKPOINTS = ("dict_hooks", "dict_pre_hooks", "dict_post_hooks", "persistent_buffers_set")
"""The endings of the attributes that only `state_dict` and `load_state_dict` read."""
CONVOLUTION_PADDING = "_reversed_padding"
SEEN_BY_SCHEDULER, HAS_STEPPED = "_wrapped_by_lr_sched", "_opt_called"
"""What a scheduler sets on an optimizer's `step`, and what that then sets on the optimizer."""
SCALER_STATES = "_per_optimizer_states"


def overload_of(op: Any) -> Any:
    """That of a `torch.library.custom_op`. Anything else stays as it is."""
    return getattr(op, "_opoverload", op)


def function_of(node: Any) -> Any:
    """The `autograd.Function` that made the node, if one did."""
    return getattr(node, "_forward_cls", None)


def derivative_formula(node: Any) -> list[Any]:
    """The user's functions: those given to `register_autograd`, or those of a `Function`."""
    function = function_of(node)
    if not function.__name__.startswith("GeneratedBackwardFor"):
        return [function.backward, function.setup_context]
    pending = [function.backward]
    while pending:  # An operator that takes lists has one more wrapper.
        reached = inspect.getclosurevars(pending.pop()).nonlocals
        if info := reached.get("info"):
            return [f for f in (info._backward_fn, info._setup_context_fn) if f is not None]
        pending += (value for value in reached.values() if isinstance(value, FunctionType))
    return [node]


def is_global_hooks(name: str) -> bool:
    """Whether a global of PyTorch's holds the hooks of all modules or all optimizers."""
    return name.startswith("_global_") and name.endswith("hooks")


def is_derived(module: nn.Module, name: str) -> bool:
    """PyTorch makes these attributes from the parameters on every call, as for `weight_norm`."""
    hooks = module._forward_pre_hooks.values()
    made = [getattr(hook, "name", None) or getattr(hook, "_tensor_name", None) for hook in hooks]
    return name in made or (isinstance(module, nn.RNNBase) and name.startswith("_flat_weight"))
