"""Stand-ins for the functions that would turn a symbol into today's number, or hide a read.

`float`, `math.cos` and their like offer no hook, so their names are shadowed in the globals of the
function that is running, for just as long as it runs.
"""

from __future__ import annotations

import dis
import functools
import math
import sys
import types
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor

from torchweft.capture import composites
from torchweft.capture.step.origins import Author, author_of_file
from torchweft.capture.step.scalars import Scalars
from torchweft.capture.step.state import MISSING, State
from torchweft.core.options import Options
from torchweft.core.symbolic import SYMBOLIC_TYPES

_MATHS = ("sqrt", "exp", "log", "log2", "log10", "log1p", "pow", "cos", "sin", "tan", "tanh")
_TAKES_SETTINGS = (
    torch.optim.__path__[0],
    torch.nn.utils.clip_grad.__file__,
    torch.nn.functional.__file__,
    composites.__file__,
)


class _Overridden:
    def __init__(self, module: Any, overrides: dict[str, Any]) -> None:
        vars(self).update(overrides, _module=module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


class Shadows:
    def __init__(self, scalars: Scalars, state: State, options: Options) -> None:
        self._scalars, self._state = scalars, state
        maths = {name: functools.partial(self._maths, getattr(math, name)) for name in _MATHS}
        makers = {n: functools.partial(_tensor, getattr(torch, n)) for n in ("tensor", "as_tensor")}
        self._functions: dict[int, Any] = {id(getattr(math, name)): maths[name] for name in _MATHS}
        self._functions |= {id(float): _float, id(int): self._int}
        for access in (getattr, hasattr, setattr):
            self._functions[id(access)] = functools.partial(self._by_name, access)
        self._modules: dict[int, dict[str, Any]] = {id(math): maths, id(torch): makers}
        if not options.eager_random:
            self._modules[id(vars(torch.nn.functional)["_VF"])] = {"dropout": _dropout}
            self._modules[id(torch)]["dropout"] = _dropout
        self._by_code: dict[tuple[int, int], tuple[types.CodeType, dict[str, Any]]] = {}
        self._hidden: list[tuple[dict[str, Any], str, Any]] = []

    def cover(self, frame: types.FrameType) -> None:
        code, namespace = frame.f_code, frame.f_globals
        key = id(code), id(namespace)
        if key not in self._by_code:
            self._by_code[key] = code, self._stand_ins(frame)
        for name, stand_in in self._by_code[key][1].items():
            self._hidden.append((namespace, name, namespace.get(name, MISSING)))
            namespace[name] = stand_in

    def lift(self) -> None:
        while self._hidden:
            namespace, name, value = self._hidden.pop()
            if value is MISSING:
                del namespace[name]
            else:
                namespace[name] = value

    def _stand_ins(self, frame: types.FrameType) -> dict[str, Any]:
        code = frame.f_code
        found: dict[str, Any] = {}
        is_users = author_of_file(code.co_filename) is Author.USER
        for name in (
            code.co_names if is_users or code.co_filename.startswith(_TAKES_SETTINGS) else ()
        ):
            value = frame.f_globals.get(name, frame.f_builtins.get(name))
            overrides = self._modules.get(id(value), {})
            if not overrides.keys().isdisjoint(code.co_names):
                found[name] = _Overridden(value, overrides)
            elif id(value) in self._functions and _is_only_called(name, code):
                found[name] = self._functions[id(value)]
            elif value is max and not is_users:
                found[name] = _max
        return found

    def _maths(self, function: Callable[..., float], *numbers: Any) -> Any:
        numbers = tuple(map(_number, numbers))
        if any(isinstance(number, SYMBOLIC_TYPES) for number in numbers):
            return self._scalars.apply(function, numbers)
        return function(*numbers)

    def _by_name(self, access: Callable[..., Any], owner: Any, name: str, *rest: Any) -> Any:
        """The name may have been put together just now, where no code spells it."""
        observer = sys.getprofile()
        sys.setprofile(None)
        try:
            self._state.reach(name, name)
        finally:
            sys.setprofile(observer)
        return access(owner, name, *rest)

    def _int(self, value: Any = 0, *args: Any, **kwargs: Any) -> Any:
        value = _number(value)
        if isinstance(value, torch.SymFloat) and not value.node.has_hint():
            return self._scalars.apply(int, [value])
        return value if isinstance(value, torch.SymInt) else int(value, *args, **kwargs)


def _is_only_called(name: str, code: types.CodeType) -> bool:
    """`isinstance(x, float)` needs the real one. The low bit marks a load for a call."""
    loads = [step for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"]
    return all((step.arg or 0) & 1 for step in loads if step.argval == name)


def _number(value: Any) -> Any:
    return value.item() if isinstance(value, Tensor) else value


def _float(value: Any = 0.0) -> Any:
    value = _number(value)
    return torch.sym_float(value) if isinstance(value, SYMBOLIC_TYPES) else float(value)


def _max(*values: Any, **kwargs: Any) -> Any:
    """For Adafactor's `max(eps, norm.item())`. Not for users: it may treat a NaN otherwise."""
    is_unknown = any(isinstance(x, torch.SymFloat) and not x.node.has_hint() for x in values)
    if kwargs or not is_unknown or any(isinstance(x, Tensor) for x in values):
        return max(*values, **kwargs)
    return functools.reduce(torch.sym_max, values)


def _tensor(make: Callable[..., Tensor], data: Any, *args: Any, **kwargs: Any) -> Tensor:
    if args or not isinstance(data, torch.SymInt | torch.SymFloat):
        return make(data, *args, **kwargs)
    usual = torch.int64 if isinstance(data, torch.SymInt) else torch.get_default_dtype()
    kwargs["dtype"] = kwargs.get("dtype") or usual
    return torch.full((), cast(Any, data), **kwargs)


def _dropout(input: Tensor, p: Any, train: bool) -> Tensor:
    if not isinstance(p, torch.SymFloat):
        return torch.dropout(input, p, train)
    if not train or p == 1:
        return input * 0 if train else input
    return input * (torch.rand(input.shape, device=input.device) >= p) * (1 / (1 - cast(float, p)))
