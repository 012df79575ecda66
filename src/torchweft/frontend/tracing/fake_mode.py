"""Fake tensors that work out the result of an operator once for each type of its operands.

Models repeat their layers and optimizers their updates, so most operators have been seen before.
PyTorch's own cache takes ten times as long to answer, and fifty times with symbolic sizes.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor

from torchweft.compat import private
from torchweft.compat.attributes import handle_of, is_zero_tensor
from torchweft.compat.private import FakeTensor, OpOverload
from torchweft.compat.pytree import tree_leaves
from torchweft.core.symbolic import SYMBOLIC_TYPES, first_spelling
from torchweft.frontend.tracing.aliasing import geometry
from torchweft.ir.index import dense_strides

Maker = Callable[[Sequence[Tensor]], Any]
"""Makes a result again, for other operands of the same types."""
_CONSTANTS = (bool, int, float, complex, str, type(None))
_SETTINGS = (torch.dtype, torch.device, torch.layout, torch.memory_format)


class _Unusual(Exception):
    """The result depends on more than the types of the operands, or may."""


def new_fake_mode(shape_env: Any) -> Any:
    """It is no subclass, since PyTorch looks up the rules of some operators by the mode's type."""
    mode: Any = private.FakeTensorMode(shape_env=shape_env)
    mode.dispatch = _CachingDispatch(mode)
    return mode


class _CachingDispatch:
    def __init__(self, mode: Any) -> None:
        self._mode, self._dispatch = mode, mode.dispatch
        self._makers: dict[Hashable, Maker] = {}

    def __call__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, operands = kwargs or {}, list[Tensor]()
        try:
            key = self._key(func, args, kwargs, operands)
        except _Unusual:
            return self._dispatch(func, types, args, kwargs)
        make = self._makers.get(key)
        shapeless = None if make else self._shapeless_key(func, args, kwargs, operands)
        if make := make or self._makers.get(shapeless):
            with private.on_meta_tensors(self._mode):
                return make(operands)
        # PyTorch's cache serves later traces too, but only for plain sizes.
        self._mode.cache_enabled = not any(
            isinstance(part, sympy.Basic) for part in tree_leaves(key)
        )
        result = self._dispatch(func, types, args, kwargs)
        try:
            if key == self._key(func, args, kwargs, []):
                with private.on_meta_tensors(self._mode):
                    self._makers[key] = self._maker(result, operands, set())
                    if shapeless:
                        self._makers[shapeless] = self._shapeless_maker(result, operands)
        except _Unusual:
            pass
        return result

    def _key(
        self, op: Any, args: Any, kwargs: Any, operands: list[Tensor], describe: Any = geometry
    ) -> Hashable:
        """It adds the tensors to `operands`."""
        is_own = type(op) is OpOverload and op.namespace in ("aten", "prims")
        if not is_own or torch.Tag.inplace_view in op.tags:
            raise _Unusual
        types = self._types((*args, *kwargs.values()), operands, describe)
        return op, types, tuple(kwargs), torch.get_default_dtype()

    def _shapeless_key(
        self, op: Any, args: Any, kwargs: Any, operands: Sequence[Tensor]
    ) -> Hashable:
        """A pointwise operator treats dense operands of one shape alike, whatever that shape is."""
        if torch.Tag.pointwise not in op.tags or "out" in kwargs:
            return None
        layouts = {geometry(x)[: 2 * x.dim()] for x in operands if x.dim()}
        numbers = layouts.pop() if len(layouts) == 1 else ()
        shape = numbers[: len(numbers) // 2]
        if not numbers or not all(type(n) is int for n in numbers) or min(shape) < 2:
            return None
        if numbers[len(shape) :] != dense_strides(shape):
            return None
        return self._key(op, args, kwargs, [], lambda x: (x.dim() > 0, x.dtype))

    def _shapeless_maker(self, result: Any, operands: Sequence[Tensor]) -> Maker:
        if any(result is x for x in operands):
            return self._maker(result, operands, set())
        place, mode = max(range(len(operands)), key=lambda n: operands[n].dim()), self._mode
        is_tensor = isinstance(result, Tensor)
        if not is_tensor or geometry(result)[:-3] != (*geometry(operands[place])[:-4], 0):
            raise _Unusual
        if any(x.untyped_storage() is result.untyped_storage() for x in operands):
            raise _Unusual
        dtype, device = result.dtype, result.fake_device
        return lambda operands: FakeTensor(
            mode, torch.empty(operands[place].shape, dtype=dtype, device="meta"), device
        )

    def _types(self, values: Iterable[Any], operands: list[Tensor], describe: Any) -> Hashable:
        types: list[Any] = []
        for value in values:
            if isinstance(value, _CONSTANTS + _SETTINGS + SYMBOLIC_TYPES):
                types.append((type(value), first_spelling(value)))
            elif isinstance(value, tuple | list):
                types.append(self._types(value, operands, describe))
            else:
                self._require_ordinary(value)
                operands.append(value)
                types.append((describe(value), value.fake_device))
        return tuple(types)

    def _require_ordinary(self, value: Any) -> None:
        if (
            not self._mode.is_our_fake(value)
            or value.constant is not None
            or value.layout is not torch.strided
            or value.is_conj()
            or value.is_neg()
            or is_zero_tensor(value)
        ):
            raise _Unusual

    def _maker(self, result: Any, operands: Sequence[Tensor], new_storages: set[int]) -> Maker:
        if isinstance(result, tuple | list):
            kind = list if isinstance(result, list) else tuple
            makers = [self._maker(x, operands, new_storages) for x in result]
            return lambda operands: kind([make(operands) for make in makers])
        if result is None:
            return lambda operands: None
        self._require_ordinary(result)
        mode = self._mode
        layout = result.shape, result.stride(), result.storage_offset()
        numbers, device = (*layout[0], *layout[1], layout[2]), result.fake_device
        if any(isinstance(n, torch.SymInt) and not n.node.has_hint() for n in numbers):
            raise _Unusual
        storage = handle_of(result.untyped_storage())
        sharing = [n for n, x in enumerate(operands) if handle_of(x.untyped_storage()) == storage]
        if len(sharing) > 1 or storage in new_storages:
            raise _Unusual
        if not sharing:
            new_storages.add(storage)
            example = private.lazy_clone(result)  # It computes no size.
            return lambda operands: FakeTensor(mode, private.lazy_clone(example), device)
        (place,) = sharing
        if result is operands[place]:
            return lambda operands: operands[place]
        if result.dtype != operands[place].dtype:
            raise _Unusual
        return lambda operands: FakeTensor(mode, operands[place].as_strided(*layout), device)
