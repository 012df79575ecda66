"""Tells whether a graph is right for a size of 0 or 1, which its trace took to be impossible.

It is if, at that very size, the module makes the same calls and gets results of the same shapes.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from torchweft.capture.recorder import tensors_in
from torchweft.core import private
from torchweft.core.symbolic import SYMBOLIC_TYPES, Values, evaluator, frozen


class Outline(TorchFunctionMode):
    """The calls that a forward makes to PyTorch."""

    def __init__(self, inputs: Iterable[Tensor]) -> None:
        super().__init__()
        self._steps: list[Any] = []
        self._names, self._numbers = WeakIdKeyDictionary(), itertools.count()
        self._name_anew(inputs)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operands = self._described((args, kwargs or {}))
        result = func(*args, **kwargs or {})
        if func is Tensor.contiguous and args[0] in self._names:
            self._names[result] = self._names[args[0]]  # Whether it copies depends on the sizes.
        elif result is None or tensors_in(result):
            self._name_anew(tensors_in(result))
            self._steps += [func, *operands]
            self.note(result)
        return result

    def note(self, result: Any) -> None:
        self._steps += self._described(result)

    def at(self, sizes: Values) -> list[Any]:
        """Equal for two forwards that do the same at these sizes."""

        def value(number: Any) -> Any:
            expr = frozen(number)
            is_known = all(symbol.name in sizes for symbol in getattr(expr, "free_symbols", ()))
            return evaluator(expr)(sizes) if is_known else "depends on data"

        return [value(x) if isinstance(x, SYMBOLIC_TYPES) else x for x in self._steps]

    def _name_anew(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            self._names[tensor] = next(self._numbers)

    def _described(self, values: Any) -> list[Any]:
        return [word for leaf in tree_leaves(values) for word in self._words(leaf)]

    def _words(self, leaf: Any) -> list[Any]:
        if isinstance(leaf, Tensor):
            address = None if isinstance(leaf, private.FakeTensor) else id(leaf)
            return [Tensor, self._names.get(leaf, address), *leaf.shape]
        if isinstance(leaf, slice):
            return [slice, *self._described((leaf.start, leaf.stop, leaf.step))]
        if isinstance(leaf, torch.Size):
            return [*leaf]
        return [leaf if isinstance(leaf, (int, float, *SYMBOLIC_TYPES)) else repr(leaf)]
