"""Two ways to run PyTorch's operators that show how much of a result is rounding."""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from torchweft.compat import private, schemas
from torchweft.compat.pytree import tree_leaves, tree_map, tree_map_only
from torchweft.core.graph import is_plain, with_strides

# Words in the names of operators whose last bits are up to the implementation.
_INEXACT = frozenset(
    """mm bmm addmm baddbmm mv addmv dot convolution attention rnn sum cumsum prod mean var std
    norm softmax logsumexp loss avg embedding scatter put exp expm1 log log1p tanh sigmoid sin cos
    erf gelu silu softplus rsqrt""".split()
)
_JITTER_ULPS = {2: 2, 4: 32, 8: 32}
"""By the bytes in an element."""


def _is_real(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and is_plain(value)


def _only_moves_views(op: Any) -> bool:
    return op.is_view or torch.Tag.inplace_view in op.tags or op.__name__.startswith("_unsafe_view")


class Float64(private.DispatchMode):
    """Keeps a float64 twin of each storage, and runs each operator on the twins too.

    What has no float64 form, or may not run twice, leaves its twin the result as it is.
    """

    def __init__(self) -> None:
        super().__init__()
        self._twins = WeakIdKeyDictionary()

    def twin(self, value: Any) -> Any:
        if isinstance(value, torch.dtype):
            return torch.float64 if value.is_floating_point else value
        if not _is_real(value):
            return value
        storage = value.untyped_storage()
        kind = value.dtype, storage.nbytes()
        if self._twins.get(storage, [None])[0] != kind:
            whole = value.detach().as_strided((storage.nbytes() // value.itemsize,), (1,), 0)
            self._twins[storage] = kind, whole.to(torch.float64, copy=True)
        twin = self._twins[storage][1]
        return twin.as_strided(value.shape, value.stride(), value.storage_offset())

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not isinstance(op, private.OpOverload) or _only_moves_views(op):
            return op(*args, **kwargs)
        written, exact = schemas.written_tensors(op, args, kwargs), NotImplemented
        draws = torch.Tag.nondeterministic_seeded in op.tags and "flash" not in op.__name__
        if op.namespace == "aten" and not draws and all(map(_is_real, written)):
            twins, twin_kwargs = tree_map(self.twin, (args, kwargs))
            with contextlib.suppress(RuntimeError, IndexError):
                exact = op(*twins, **twin_kwargs)
        result = op(*args, **kwargs)
        if exact is NotImplemented:
            made = [(tensor, tensor) for tensor in written]
        else:
            made = [*zip(tree_leaves(result), tree_leaves(exact), strict=False)]
        for tensor, value in made:
            if _is_real(tensor) and isinstance(value, Tensor) and tensor.shape == value.shape:
                with contextlib.suppress(RuntimeError):  # Its elements overlap.
                    self.twin(tensor).copy_(value)
        return result


class Jitter(private.DispatchMode):
    """Moves what enters and leaves each inexact operator by a few units in the last place.

    Trials 2n and 2n + 1 move opposite ways. So where rounding decides a ReLU, a maximum or the
    sign of an Adam step, one of the two decides it the other way.
    """

    def __init__(self, trial: int) -> None:
        super().__init__()
        self._sign, self._generator = (-1) ** trial, torch.Generator().manual_seed(trial // 2)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, op.__name__.partition(".")[0]
        is_inexact = name.startswith("index_add") or not _INEXACT.isdisjoint(name.split("_"))
        if not is_inexact or op.namespace != "aten":
            return op(*args, **kwargs)
        written = set(map(id, schemas.written_tensors(op, args, kwargs)))

        def move(tensor: Tensor) -> Tensor:
            return self._moved(tensor) if _is_real(tensor) and id(tensor) not in written else tensor

        return tree_map_only(Tensor, move, op(*tree_map_only(Tensor, move, args), **kwargs))

    def _moved(self, x: Tensor) -> Tensor:
        reach = self._sign * _JITTER_ULPS.get(x.itemsize, 0) * torch.finfo(x.dtype).eps
        noise = torch.rand(x.shape, generator=self._generator, device="cpu").to(x.device) * 2 - 1
        moved = x.double() * (1 + reach * noise.double())
        limit = torch.where(x.double().abs() <= 1, 1, torch.inf)  # A probability stays one.
        return with_strides(moved.clamp(-limit, limit).to(x.dtype), x.stride())
