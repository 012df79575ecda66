"""The key under which a trace is cached: the calls to trace, and all else that tracing reads.

Only calls into PyTorch have a key, as nothing can tell what other code would do. A function is
known by the place where PyTorch keeps it. The key also has the source of every Python function in
those places, and there is no key if anyone has put a function of their own in one.
"""

from __future__ import annotations

import builtins
import functools
import hashlib
import math
import operator
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import BuiltinFunctionType, FunctionType, GenericAlias, MethodWrapperType
from typing import Any

import torch
from torch import nn

from torchweft.caching.encoding import Encoder, NoStableName
from torchweft.caching.store import Key, key_of
from torchweft.compat import namespaces, private
from torchweft.core.options import Options
from torchweft.core.registry import registry
from torchweft.frontend.origins import Author, author_of_file, author_of_module
from torchweft.lowering.sizes import Sizes
from torchweft.targets.registry import Targets

_OWN_OPERATORS = ("aten", "prims")


def trace_key(describe: Callable[[], Any], options: Options, sizes: Sizes) -> Key | None:
    """`describe` gives the calls and their arguments. It may raise `NoStableName`."""

    def with_settings() -> Any:
        return describe(), options, Targets.local(options), _settings(), _Sources()

    return key_of(with_settings, sizes, _CodeEncoder)


def _settings() -> tuple[Any, ...]:
    is_ours = (op.namespace in _OWN_OPERATORS for op in registry().lowerings)
    if any(is_ours) or namespaces.has_replaced_formulas():
        raise NoStableName("it holds an operator of PyTorch's that has been defined anew")
    if private.function_modes() or private.dispatch_mode_count() or private.are_transforms_active():
        raise NoStableName("a mode or a transform is active")
    backends = torch.backends
    return (
        (torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.is_anomaly_enabled()),
        (torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu")),
        torch.is_autocast_cache_enabled(),
        (backends.cuda.flash_sdp_enabled(), backends.cuda.math_sdp_enabled()),
        backends.cuda.fp16_bf16_reduction_math_sdp_allowed(),
        (backends.mkldnn.enabled, backends.cudnn.enabled),
        (backends.opt_einsum.enabled, backends.opt_einsum.strategy),
        namespaces.operators_with_effects(_OWN_OPERATORS),
    )


class _Sources:
    """Stands for the Python in every place that the encoder has had to look in so far."""


class _CodeEncoder(Encoder):
    def __init__(self) -> None:
        super().__init__()
        self._places = dict(namespaces.of_functions())
        named = {x.__name__: vars(x) for x in (operator, math, builtins, nn, torch.optim)}
        self._names = {
            id(value): f"{place}.{name}"
            for place, members in (named | self._places).items()
            for name, value in members.items()
            if place in self._places or isinstance(value, type | BuiltinFunctionType)
        }

    def _composite(self, value: Any) -> Any:
        if isinstance(value, private.OpOverload | private.OpOverloadPacket):
            if not str(value).startswith(tuple(f"{x}." for x in _OWN_OPERATORS)):
                raise NoStableName(f"it holds the operator {value}")
            return ["operator", str(value)]
        return super()._composite(value)

    def _other(self, value: Any) -> Any:
        if isinstance(value, _Sources):
            return [[place, *_sources(members)] for place, members in self._places.items()]
        if isinstance(value, MethodWrapperType):  # The getter of an attribute.
            return [value.__name__, self(value.__self__)]
        if id(value) not in self._names or not (callable(value) or hasattr(value, "__get__")):
            return ["ellipsis"] if value is ... else super()._other(value)
        if isinstance(value, type) and issubclass(value, nn.Module | torch.optim.Optimizer):
            for kind in (x for x in value.__mro__ if x not in (nn.Module, object)):
                if author_of_module(kind.__module__) is Author.USER:
                    raise NoStableName(f"it holds the class {kind.__name__}")
                self._places[kind.__qualname__] = vars(kind)
                self._places[kind.__module__] = vars(sys.modules[kind.__module__])
        return ["found", self._names[id(value)]]


def _sources(members: Mapping[str, Any]) -> Iterator[Any]:
    """What tells these members from those of another PyTorch, or of one that has been patched."""
    for name, value in members.items():
        if type(value) in (bool, int, float):
            yield name, value
        elif isinstance(value, type | GenericAlias):
            continue
        elif callable(value) or isinstance(value, property | classmethod):
            identity = _identity(name, value.fget if isinstance(value, property) else value)
            yield from [(name, identity)] if identity != name else []


def _identity(name: str, function: Any) -> Any:
    if isinstance(function, FunctionType):
        code, inner = function.__code__, vars(function).get("__wrapped__")
        file = code.co_filename
        if author_of_file(file) is not Author.USER or file.endswith("/typing_extensions.py"):
            return _digest_of(file), code.co_firstlineno, inner and _identity(name, inner)
    elif inner := getattr(function, "__wrapped__", None):
        return [_identity(name, inner)]
    elif namespaces.is_native(function):
        return getattr(function, "__name__", name)
    raise NoStableName(f"it holds PyTorch's `{name}`, which has been replaced")


@functools.cache
def _digest_of(file: str) -> str:
    """Frozen modules have no file, and change only with Python's version."""
    path = Path(file)
    return hashlib.sha256(path.read_bytes()).hexdigest()[:16] if path.is_file() else file
