"""A call of a stock module that has no hooks as one entry, so that its Python need not run."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import chain
from operator import attrgetter
from types import BuiltinFunctionType
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn import functional

from torchweft.compat.attributes import (
    CONVOLUTION_PADDING,
    MODULE_HOOKS,
    MODULE_TABLES,
    children_of,
)
from torchweft.compat.private import dict_version
from torchweft.frontend.tape.operands import StateKinds

# The forward of each depends on its attributes alone, and changes none of them.
_STOCK = frozenset(
    getattr(nn, name)
    for name in """Sequential Identity Linear Flatten Conv1d Conv2d Conv3d Embedding Dropout
    LayerNorm RMSNorm GroupNorm BatchNorm1d BatchNorm2d BatchNorm3d MaxPool1d MaxPool2d AvgPool1d
    AvgPool2d AdaptiveAvgPool1d AdaptiveAvgPool2d ReLU ReLU6 LeakyReLU PReLU ELU SELU GELU SiLU Mish
    Tanh Sigmoid Softplus Hardswish Softmax LogSoftmax RNNCell GRUCell LSTMCell""".split()
)
# What they call, which tools for quantisation replace.
_functions_of = attrgetter(
    *"""linear conv1d conv2d conv3d pad embedding dropout layer_norm rms_norm group_norm batch_norm
    max_pool1d max_pool2d avg_pool1d avg_pool2d adaptive_avg_pool1d adaptive_avg_pool2d relu
    hardtanh leaky_relu prelu elu selu gelu silu mish softplus hardswish softmax
    log_softmax""".split()
)
_SIMPLE = (bool, int, float, str, type(None))
_MOST_CHANGES = 16
"""An attribute that keeps changing can become an input only if the module's own Python runs."""


class Blueprint(NamedTuple):
    """All of a module but its tensors. It takes those in order, and then the call's arguments."""

    kind: type[nn.Module]
    attributes: tuple[tuple[str, Any], ...]
    tensors: tuple[tuple[str, bool], ...]
    """The name of each parameter and buffer, and whether it is not None."""
    children: tuple[Blueprint, ...]

    def __call__(self, tensors: Sequence[Tensor], *args: Any) -> Any:
        return self._forward(iter(tensors), *args)

    def _forward(self, tensors: Iterator[Tensor], *args: Any) -> Any:
        own = {name: next(tensors) if is_there else None for name, is_there in self.tensors}
        if self.kind is nn.Sequential:
            (value,) = args
            for child in self.children:
                value = child._forward(tensors, value)
            return value
        double = object.__new__(self.kind)
        vars(double).update(self.attributes, **own)
        return double.forward(*args)


def _is_simple(value: Any) -> bool:
    return all(map(_is_simple, value)) if type(value) is tuple else type(value) in _SIMPLE


def _is_pytorchs(function: Any) -> bool:
    home = getattr(function, "__globals__", {}).get("__name__", "")  # `wraps` copies `__module__`.
    return home.startswith("torch.") or type(function) is BuiltinFunctionType


def _blueprint(module: Any) -> Blueprint | None:
    kind, attributes = type(module), vars(module)
    if (
        kind not in _STOCK
        or not all(map(_is_pytorchs, (kind.forward, *_functions_of(functional))))
        or any(map(attributes.get, MODULE_HOOKS))
        or attributes.get("momentum", 0) is None  # It reads its count of batches.
        or (children_of(module) and kind is not nn.Sequential)
    ):
        return None
    public = [(name, value) for name, value in attributes.items() if not name.startswith("_")]
    children = [*map(_blueprint, children_of(module).values())]
    if None in children or not all(_is_simple(value) for _, value in public):
        return None
    hidden = [(n, x) for n, x in attributes.items() if n.startswith("_") and _is_simple(x)]
    hidden += [(n, tuple(x)) for n, x in attributes.items() if n.startswith(CONVOLUTION_PADDING)]
    tensors = [
        (name, x is not None) for table in MODULE_TABLES for name, x in attributes[table].items()
    ]
    return Blueprint(kind, (*public, *hidden), tuple(tensors), tuple(children))  # type: ignore[arg-type]


def outermost_stock(module: nn.Module) -> Iterator[nn.Module]:
    if _blueprint(module):
        yield module
    elif not isinstance(module, nn.DataParallel):  # Its replicas would copy the override.
        for child in module.children():
            yield from outermost_stock(child)


def _parts(module: Any) -> Iterator[nn.Module]:
    """In the order of `Blueprint`, and a shared one as often as it appears."""
    yield module
    for child in children_of(module).values():
        yield from _parts(child)


class WatchedModule:
    """Keeps the blueprint of one module current, at the cost of comparing its attributes."""

    def __init__(self, module: nn.Module) -> None:
        self.module, self.kinds = module, StateKinds()
        self._known: dict[Blueprint | None, Blueprint | None] = {}
        self._read()

    def tensors(self) -> list[Tensor] | None:
        """Those that `blueprint` takes, or None if the module's own Python has to run."""
        try:  # Equal attributes are mostly the same objects, which makes comparing them quick.
            if (
                [*map(dict_version, self._tables)] == self._versions
                and [*map(_class_and_attributes, self._parts)] == self._attributes
                and (not self._ordered or [*chain(*self._ordered)] == self._names)
            ):
                return self._tensors
        except (RuntimeError, ValueError):  # Tensors or arrays were compared.
            pass
        if len(self._known) > _MOST_CHANGES:
            return None
        self._read()
        return self._tensors

    def _read(self) -> None:
        self._parts = parts = [*_parts(self.module)]
        self._attributes = [(type(part).forward, {**vars(part)}) for part in parts]
        state = [vars(part)[name] for part in parts for name in MODULE_TABLES]
        hooks = [vars(part)[name] for part in parts for name in MODULE_HOOKS]
        children = [children_of(part) for part in parts]
        self._tables = [*state, *hooks, *children, vars(functional)]
        self._versions = [*map(dict_version, self._tables)]
        # `move_to_end` leaves the version as it was.
        self._ordered = [table for table in (*state, *children) if type(table) is not dict]
        self._names = [*chain(*self._ordered)]
        blueprint = _blueprint(self.module)
        self.blueprint = self._known.setdefault(blueprint, blueprint)
        held = [x for table in state for x in table.values() if x is not None]
        self._tensors = held if blueprint else None
        self.has_dropout = any(type(part) is nn.Dropout and part.training for part in parts)


_class_and_attributes = attrgetter("__class__.forward", "__dict__")
