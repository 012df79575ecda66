"""Where Python's numbers meet tensors, in a trace of a step.

An operator gets a symbol for each proxy, and `item` gives a proxy. A stock optimizer computes
with the symbols themselves, as it does in the live step.
"""

from __future__ import annotations

import math
import sys
from types import FrameType
from typing import Any, cast

import torch
from torch import Tensor
from torch.fx.node import map_aggregate

from torchweft.compat import private
from torchweft.compat.pytree import tree_leaves, tree_map_only
from torchweft.core.symbolic import SYMBOLIC_TYPES, first_spelling
from torchweft.frontend.origins import Author, caller, remark_here
from torchweft.frontend.standalone.conversions import follow
from torchweft.frontend.standalone.numbers import Arithmetic, NumberProxy
from torchweft.frontend.standalone.recorder import StepRecorder
from torchweft.frontend.tape.scalars import Scalars
from torchweft.frontend.tracing.composites import EagerComposites
from torchweft.frontend.tracing.steps import Scan

_CONVERSIONS = {
    Tensor.item: lambda number: number,
    Tensor.__bool__: bool,
    Tensor.__float__: float,
    Tensor.__int__: int,
    Tensor.__index__: int,
}
_EXPOSERS = (Tensor.numpy, Tensor.__array__, Tensor.__dlpack__, Tensor.data_ptr)
_ON_NUMBERS = (torch.sym_max, torch.sym_min, torch.sym_float)
_ON_SYMBOLS: dict[Any, Any] = {
    max: torch.sym_max,
    min: torch.sym_min,
    float: torch.sym_float,
    int: torch.sym_int,
    math.sqrt: torch.sym_sqrt,
}
_SET_DATA = vars(Tensor.__base__)["data"].__set__


class StepCalls(EagerComposites):
    def __init__(
        self, recorder: StepRecorder, scan: Scan, scalars: Scalars, arithmetic: Arithmetic
    ) -> None:
        super().__init__(recorder.options.eager_random, scan)
        self._recorder, self._scalars, self._arithmetic = recorder, scalars, arithmetic
        self.symbols: dict[str, tuple[NumberProxy, Any, str]] = {}
        """By its name: a proxy that an operator took, its symbol, and the line."""
        self.reads: dict[str, tuple[NumberProxy, Tensor]] = {}
        """By its name: the value of a tensor that the program computes, and a copy of that."""
        self.update: FrameType | None = None
        """That of the stock optimizer's step that is running."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _ON_NUMBERS:
            return follow(func, *args)
        if func in _CONVERSIONS and not self._is_updating():
            return _CONVERSIONS[func](self._item(args[0]))
        if func is Tensor.tolist:
            return self._list(args[0])
        if func in (Tensor.__repr__, Tensor.__format__):
            return "<a tensor>" if self._arithmetic.shows_values else "?"
        if func in _EXPOSERS:
            self._arithmetic.refuse(f"`{func.__name__}` needs a tensor's memory. Use PyTorch")
        if func == _SET_DATA and not isinstance(args[0], private.FakeTensor):
            return self._recorder.rebind(args[0], args[1].detach())
        if func == _SET_DATA:
            return func(args[0], args[1].detach())
        if func is private.is_all_true and torch.compiler.is_compiling():
            return True  # A distribution's check of its arguments is left out.
        operands = tree_leaves((args, kwargs))
        if any(isinstance(x, torch.Generator) for x in operands):
            self._arithmetic.refuse("a saved step has one generator. Leave out `generator=`")
        if any(isinstance(x, NumberProxy) for x in operands):
            args, kwargs = tree_map_only(NumberProxy, self.symbol, (args, kwargs))
            if func in (torch.tensor, torch.as_tensor) and isinstance(args[0], torch.SymInt):
                settings: Any = {"dtype": torch.int64} | (kwargs or {})
                return torch.full((), cast(int, args[0]), **settings)
            if func is torch.nn.functional.batch_norm and kwargs["training"]:
                return _batch_norm(*args, **kwargs)
        return super().__torch_function__(func, types, args, kwargs)

    def _is_updating(self) -> bool:
        """The user's closure and hooks are no part of the update."""
        others = Author.FRAMEWORK, Author.PYTHON
        return bool(self.update) and caller(self.update, *others) is caller(
            sys._getframe(), *others
        )

    def _list(self, tensor: Tensor) -> Any:
        return [*map(self._list, tensor.unbind())] if tensor.dim() else self._item(tensor)

    def _item(self, tensor: Tensor) -> Any:
        if tensor.numel() != 1 or tensor.is_complex():
            self._arithmetic.refuse("it reads a tensor that is not one real number")
        copy = tensor.detach().clone()  # The step may yet write to it.
        if isinstance(value := self._recorder.item(copy), SYMBOLIC_TYPES):
            if value.node.has_hint():
                return self._arithmetic.read(first_spelling(value), value.node.hint)
        elif value is not None:
            return value
        like = 1.0 if tensor.is_floating_point() else tensor.dtype is torch.bool or 1
        number = self._arithmetic.input(like, "the value of a tensor", is_late=True)
        self.reads[number.name] = number, copy
        return number

    def symbol(self, number: Any) -> Any:
        if not isinstance(number, NumberProxy):
            return number
        if number.is_late:
            return self._late_symbol(number)
        if not math.isfinite(number.value):
            return number.assumed()
        if number.name not in self.symbols:
            symbol = self._scalars.symbol(+number.value, self._arithmetic.subject(number))
            self.symbols[number.name] = number, symbol, remark_here("").line
        symbol = self.symbols[number.name][1]
        return symbol != 0 if isinstance(number, bool) else symbol

    def _late_symbol(self, number: NumberProxy) -> Any:
        """The program reads the tensor, and computes the number itself."""
        if number.call is None:
            with private.disable_functions():
                return self.reads[number.name][1].item()
        function, operands = number.call
        if function not in _ON_SYMBOLS and getattr(function, "__module__", None) == "math":
            self._arithmetic.refuse(
                f"an operator takes `math.{function.__name__}` of a tensor's value. "
                "Use PyTorch's function on the tensor"
            )
        return _ON_SYMBOLS.get(function, function)(*map(self.symbol, operands))

    def settings(self, group: dict[str, Any]) -> dict[str, Any]:
        """Those that a stock optimizer gets in place of its own."""

        def setting(value: Any) -> Any:
            is_count = isinstance(value, NumberProxy) and isinstance(value, int)
            return value.assumed() if is_count else self.symbol(value)

        own = {k: map_aggregate(x, setting) for k, x in group.items() if k != "params"}
        if not (own.get("nesterov") and own["foreach"]):  # That adds to `grad`.
            own |= {name: False for name in ("foreach", "fused") if name in own}
        return own


def _batch_norm(x: Tensor, *statistics: Tensor | None, momentum: Any, **settings: Any) -> Tensor:
    """The operator would be compiled for one momentum, and `momentum=None` changes it each call."""
    mean, variance = (None if old is None else torch.zeros_like(old) for old in statistics)
    result = torch.nn.functional.batch_norm(x, mean, variance, momentum=1.0, **settings)
    for old, new in zip(statistics, (mean, variance), strict=True):
        if old is not None and new is not None:
            old.data.mul_(1 - momentum).add_(new * momentum)
    return result
