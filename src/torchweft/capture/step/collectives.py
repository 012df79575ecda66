"""The collectives that a step calls itself, as effects that have finished when they return."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from torchweft.capture.recorder import tensors_in
from torchweft.core.errors import Untraceable
from torchweft.core.graph import exact_copy
from torchweft.core.private import OpOverload

# Ranks that each sent and then waited for the other would never finish.
_POINT_TO_POINT = ("send", "recv_", "recv_any_source_")


class Collective:
    """Takes the tensors among the arguments, and returns new values for those in the first.

    PyTorch's schemas do not say so, but that is the one that every collective writes to.
    """

    def __init__(self, op: OpOverload, args: Any, kwargs: Any) -> None:
        self._op, self.__name__ = op, op.overloadpacket.__name__
        if self.__name__ in _POINT_TO_POINT:
            raise Untraceable("the step sends to or receives from one rank. Do that outside it")
        leaves, self._structure = tree_flatten((args, kwargs))
        self._written = len(tensors_in(args[0]))
        self._leaves = [Tensor if isinstance(leaf, Tensor) else leaf for leaf in leaves]

    def __call__(self, *operands: Tensor) -> list[Tensor]:
        written = [*map(exact_copy, operands[: self._written])]
        tensors = iter([*written, *operands[self._written :]])
        leaves = [next(tensors) if leaf is Tensor else leaf for leaf in self._leaves]
        args, kwargs = tree_unflatten(leaves, self._structure)
        result = self._op(*args, **kwargs)
        if (work := result[-1] if isinstance(result, tuple) else result) is not None:
            work.wait()
        return written
