"""What can be said of a PyTorch function without running it."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from torchweft.compat.private import OpOverload, OpOverloadPacket
from torchweft.frontend.tracing.recorder import tensors_in


def _named(names: str) -> Iterator[Any]:
    """Each as a mode sees it: a method, the getter of an attribute, or a function of `torch`."""
    for name in names.split():
        member = getattr(Tensor, name, None)
        yield from [member if callable(member) else member.__get__] if member else []
        if callable(function := vars(torch).get(name)) and not isinstance(function, type):
            yield function


METADATA = frozenset(
    _named(
        """shape size dim ndim ndimension numel nelement stride is_contiguous dtype device layout
        itemsize element_size nbytes get_device is_floating_point is_complex is_signed is_conj
        is_neg is_cpu is_cuda is_meta is_mps is_xla is_xpu is_mtia is_sparse is_sparse_csr
        is_nested is_quantized is_mkldnn is_same_size result_type names has_names retains_grad
        __len__ grad"""
    )
)
"""A pending tensor answers these by itself."""
READERS = frozenset(
    _named(
        """item tolist equal allclose is_nonzero tensor new_tensor __bool__ __int__ __float__
        __complex__ __index__ __repr__ __format__ __contains__ __deepcopy__ storage_offset
        _version _base _is_view is_set_to"""
    )
)
"""They need their operands computed."""
EXPOSERS = frozenset(
    _named(
        """numpy data_ptr untyped_storage storage _typed_storage share_memory_ __array__ __dlpack__
        __reduce_ex__ __cuda_array_interface__ apply_ map_ map2_ set_ resize_ resize_as_"""
    )
)
"""They hand out memory, which may then be written where no mode sees it."""
RANDOM_LIKE = frozenset((torch.rand_like, torch.randn_like, torch.randint_like))
DETACHES = frozenset(_named("detach data"))
MOVES_STATE = DETACHES | {*_named("to cpu cuda type float half bfloat16 double clone contiguous")}
"""What checkpoints and conversions do to a parameter. None of them begins a step."""

_WRITE_STATISTICS = ("batch_norm", "instance_norm", "native_batch_norm", "fused_moving_avg")
_DRAW = ("rand", "bernoulli", "normal", "dropout", "multinomial", "uniform", "poisson")
_IN_PLACE_OPERATORS = frozenset(
    f"__i{name}__"
    for name in "add sub mul div truediv floordiv mod pow and or xor lshift rshift matmul".split()
)


def name_of(func: Any) -> str:
    name = getattr(func, "__name__", type(func).__name__)
    return func.__self__.__name__ if name in ("__get__", "__set__") else name.partition(".")[0]


def is_pytorchs(func: Any) -> bool:
    """Any other function that reaches a mode has Python of its own, which must run."""
    module = getattr(func, "__module__", None) or "torch"
    is_operator = isinstance(func, OpOverload | OpOverloadPacket)
    is_own = module.partition(".")[0] in ("torch", "torchweft")
    return is_operator or (is_own and not module.startswith("torch.distributed"))


def keeps_statistics(func: Any) -> bool:
    return name_of(func).startswith(_WRITE_STATISTICS)


def may_draw(func: Any) -> bool:
    return any(word in name_of(func) for word in _DRAW)


@functools.lru_cache(4096)
def _operands_written(func: Any) -> slice:
    name = name_of(func)
    is_operator = isinstance(func, OpOverload | OpOverloadPacket)
    if is_operator or keeps_statistics(func) or not is_pytorchs(func) or name.startswith("_amp_"):
        return slice(None)
    is_in_place = name.endswith("_") and not name.endswith("__")
    return slice(int(is_in_place or name == "__setitem__" or name in _IN_PLACE_OPERATORS))


def is_in_place(func: Any) -> bool:
    """Whether it writes its first operand, and no other."""
    return _operands_written(func) == slice(1) and func is not Tensor.requires_grad_


def written_by(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Tensor]:
    """The operands that the call may write. It errs towards too many."""
    written = _operands_written(func)
    if not kwargs:
        return tensors_in(args[written]) if written.stop != 0 else []
    is_told_to = kwargs.get("inplace") or kwargs.get("max_norm") is not None
    if written.stop is None or is_told_to or (written.stop and not args):
        return tensors_in((args, kwargs))
    return tensors_in((args[written], kwargs.get("out")))
