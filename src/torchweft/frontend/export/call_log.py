"""Tells whether a graph is right for a size of 0 or 1, which its trace took to be impossible.

It is if, at that very size, the module makes the same calls and gets results of the same shapes.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from torchweft.compat import private
from torchweft.compat.pytree import tree_leaves
from torchweft.core.symbolic import SYMBOLIC_TYPES, Values, evaluator, frozen
from torchweft.frontend.tracing.recorder import tensors_in

# Where these leave the shape as it is, a module may as well not call them.
_RESHAPES = (Tensor.contiguous, Tensor.expand, Tensor.expand_as, Tensor.reshape)


@dataclass(eq=False)
class _Value:
    """A tensor, as one call left it."""

    shape: tuple[Any, ...]
    address: int | None
    """Of a real tensor, which the module reached by itself."""


class CallLog(TorchFunctionMode):
    """The calls that a forward makes to PyTorch."""

    def __init__(self, inputs: Iterable[Tensor]) -> None:
        super().__init__()
        self._values = WeakIdKeyDictionary()
        self._calls: list[tuple[Any, list[Any], list[Any]]] = [
            ("inputs", [], self._described([*inputs]))
        ]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operands = self._described((args, kwargs or {}))
        result = func(*args, **kwargs or {})
        if result is None or tensors_in(result):
            for tensor in tensors_in(result):
                self._values.pop(tensor, None)
            self._calls.append((func, operands, self._described(result)))
        return result

    def note_result(self, result: Any) -> None:
        self._calls.append(("result", self._described(result), []))

    def at(self, sizes: Values) -> list[Any]:
        """Equal for two forwards that do the same at these sizes."""
        names: dict[_Value, Any] = {}
        steps: list[Any] = []

        def evaluated(word: Any) -> Any:
            if isinstance(word, _Value):
                return names.get(word, word.address), [*map(evaluated, word.shape)]
            if not isinstance(word, SYMBOLIC_TYPES):
                return word
            is_known = all(s.name in sizes for s in getattr(frozen(word), "free_symbols", ()))
            return evaluator(frozen(word))(sizes) if is_known else "depends on data"

        for func, operands, results in self._calls:
            before, after = [*map(evaluated, operands)], [*map(evaluated, results)]
            if func in _RESHAPES and before[0][1] == after[0][1]:
                names[results[0]] = before[0][0]
                continue
            names |= {x: (len(steps), n) for n, x in enumerate(results) if isinstance(x, _Value)}
            steps.append((func, before, after))
        return steps

    def _described(self, values: Any) -> list[Any]:
        return [word for leaf in tree_leaves(values) for word in self._words(leaf)]

    def _words(self, leaf: Any) -> list[Any]:
        if isinstance(leaf, Tensor):
            address = None if isinstance(leaf, private.FakeTensor) else id(leaf)
            return [self._values.setdefault(leaf, _Value(tuple(leaf.shape), address))]
        if isinstance(leaf, slice):
            return [slice, *self._described((leaf.start, leaf.stop, leaf.step))]
        if isinstance(leaf, tuple):  # A `torch.Size`.
            return [*leaf]
        return [leaf if isinstance(leaf, (int, float, *SYMBOLIC_TYPES)) else repr(leaf)]
