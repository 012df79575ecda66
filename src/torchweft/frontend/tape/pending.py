"""A tensor that has a shape and a type, but no memory yet. It never shows memory that is unwritten.

Once it is computed, the same Python object becomes a plain tensor.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from torchweft.compat import private
from torchweft.compat.attributes import IS_PARAMETER
from torchweft.compat.pytree import tree_map_only
from torchweft.core.errors import WeftError
from torchweft.frontend.tape.functions import METADATA

_FREED = (
    "Trying to backward through the graph a second time, or after a tensor that it needs has been "
    "modified by an inplace operation. Specify retain_graph=True if you need to backward through "
    "the graph a second time."
)
_NO_MEMORY = (
    "Weft has not computed this tensor yet, and a C function that it cannot see, such as "
    "to_dlpack, wants its memory. Call tensor.data_ptr() first, or pass the tensor itself to "
    "from_dlpack."
)
_ANSWERED = METADATA | {Tensor.requires_grad.__get__}  # type: ignore[attr-defined]


class _EqualToTensor(type(Tensor)):  # type: ignore[misc]
    """PyTorch's clipping asks `type(x) in [Tensor, ...]`, and must choose as at the first sight."""

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is Tensor

    __hash__ = type.__hash__


class Pending(Tensor, metaclass=_EqualToTensor):
    """Its own handlers serve what the tape's mode cannot see: other threads, and calls from C++."""

    _weft_compute: ClassVar[Callable[[Tensor], None]]
    """Each session has a subclass of its own."""
    _weft_value: Tensor | None = None
    """Set on the shell that C++ is left holding after the object itself has become plain."""
    _weft_error = "an error"

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _ANSWERED:
            with private.disable_subclass_functions():
                return func(*args, **(kwargs or {}))
        return _on_values(func, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        with private.with_every_dispatch_key():
            args, kwargs = tree_map_only(Pending, computed, (args, kwargs or {}))
        return func(*args, **kwargs)


def _on_values(func: Any, args: Any, kwargs: Any) -> Any:
    args, kwargs = tree_map_only(Pending, computed, (args, kwargs or {}))
    return func(*args, **kwargs)


def subclass(compute: Callable[[Tensor], None]) -> type[Pending]:
    return _EqualToTensor("Pending", (Pending,), {"_weft_compute": compute})


def shells(kind: type[Pending], results: Sequence[Any], layouts: Sequence[Any]) -> list[Tensor]:
    make, strided = private.make_shell, torch.strided
    made: list[Tensor] = [
        make(kind, shape, strides, None, None, dtype, strided, device, False, requires_grad)
        for (dtype, device, requires_grad, _), (shape, strides) in zip(
            results, layouts, strict=True
        )
    ]
    for shell in made:
        private.forbid_data_access(shell)
    return made


def annotate(error: BaseException | None) -> None:
    """PyTorch's own message for a tensor without memory speaks of tracing."""
    if isinstance(error, RuntimeError) and str(error).startswith("Cannot access data pointer"):
        error.add_note(_NO_MEMORY)


def computed(tensor: Tensor) -> Tensor:
    if isinstance(tensor, Pending) and tensor._weft_value is None:
        type(tensor)._weft_compute(tensor)
    if not isinstance(tensor, Pending):
        return tensor
    if tensor._weft_value is None:
        raise WeftError(
            f"This tensor was never computed, because a call before it raised {tensor._weft_error} "
            "after Python had gone on. To keep a running total across such an error, add to it in "
            "place, or outside the step."
        )
    return tensor._weft_value


def settle(tensor: Tensor, value: Tensor) -> bool:
    """`tensor` becomes `value`, which nothing else may hold. Says whether C++ held the shell."""
    is_held = private.use_count(tensor) > 1
    private.swap_contents(tensor, value)
    # `Parameter(pending)` marks its argument instead of making a new object.
    plain = torch.nn.Parameter if vars(tensor).pop(IS_PARAMETER, False) else Tensor
    tensor.__class__, value.__class__ = plain, type(tensor)
    if is_held:
        value._weft_value = tensor  # type: ignore[attr-defined]
    return is_held


def pass_gradients_on(shell: Tensor, tensor: Tensor) -> None:
    """For an operator that took the shell behind the mode's back, and so takes it for a leaf."""
    edge = torch.autograd.graph.get_gradient_edge(tensor)

    def go_on(gradient: Tensor) -> None:
        torch.autograd.backward(edge, gradient, True, torch.is_grad_enabled())

    private.register_hook(shell, go_on)


def with_freed_graph(value: Tensor) -> Tensor:
    """As eager leaves a loss after its backward: it needs a gradient, but cannot give one."""
    return private.DelayedError(_FREED, 1)(value.requires_grad_())


def has_freed_graph(tensor: Tensor) -> bool:
    return type(tensor.grad_fn) is private.ErrorNode
