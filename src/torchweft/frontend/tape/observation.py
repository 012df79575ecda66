"""Runs a call in PyTorch at its first sight, to learn whether and how it can be deferred."""

from __future__ import annotations

import time
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchweft.compat import private, schemas
from torchweft.compat.attributes import base_of, handle_of
from torchweft.core.devices import HOST, has_target
from torchweft.core.graph import is_plain
from torchweft.core.registry import registry
from torchweft.frontend import recurrent
from torchweft.frontend.tape import functions
from torchweft.frontend.tape.entries import Outcome, Result
from torchweft.frontend.tape.operands import Obstacle, Slots, is_shared
from torchweft.frontend.tracing import loops
from torchweft.frontend.tracing.recorder import tensors_in

aten = torch.ops.aten
HEAVY = 16
"""The least work for which a program of its own pays."""
_PRODUCTS = ("mm", "mv", "convolution", "attention", "rnn")
_CHECKED = ("index", "embedding", "gather", "scatter", "take", "nll_loss", "binary_cross_entropy")
# These read the values of an operand in C++, where no operator shows it.
_READ_SIZES = ("_pack_padded_sequence", "_pad_packed_sequence", "ctc_loss", "tensor_split")


def address_of(tensor: Tensor) -> int:
    """The same for every view of one storage."""
    return handle_of(tensor.untyped_storage())


def _depends_on_data(op: Any, args: Sequence[Any]) -> bool:
    if op is aten.index.Tensor:
        return any(x is not None and x.dtype in (torch.bool, torch.uint8) for x in args[1])
    return torch.Tag.dynamic_output_shape in op.tags or torch.Tag.data_dependent_output in op.tags


def _has_sparse_gradient(op: Any, args: Any, kwargs: Any) -> bool:
    named = schemas.by_name(op, args, kwargs)
    return named.get("sparse") is True or named.get("sparse_grad") is True


def _is_ordinary(tensor: Tensor) -> bool:
    is_lazy = tensor.is_conj() or tensor.is_neg() or torch.nn.parameter.is_lazy(tensor)
    has_own_python = (
        type(tensor) is not Tensor
        and type(tensor).__torch_function__ is not torch.nn.Parameter.__torch_function__
    )
    return is_plain(tensor) and has_target(tensor.device) and not (is_lazy or has_own_python)


def require_deferrable(func: Any, args: Sequence[Any], operands: Sequence[Tensor]) -> None:
    name = functions.name_of(func)
    if not functions.is_pytorchs(func):
        raise Obstacle(f"`{name}` runs in PyTorch")
    if odd := [x for x in operands if not _is_ordinary(x)]:
        kind = f"{type(odd[0]).__name__} on {odd[0].device}, {odd[0].layout}"
        raise Obstacle(f"`{name}` takes a tensor that Weft leaves to PyTorch ({kind})")
    reads_sizes = name in _READ_SIZES and any(not x.is_floating_point() for x in operands[1:])
    is_packed = func in recurrent.CELLS and recurrent.step_count(args) is None
    if reads_sizes or (is_packed and not loops.can_hold(args[0])):
        raise Obstacle(f"`{name}` takes sizes from the values of a tensor")


class Observation(private.DispatchMode):
    """`takes_any_operator` defers even one whose implementation may be the user's Python."""

    def __init__(self, slots: Slots, operands: Sequence[Tensor], takes_any_operator: bool) -> None:
        super().__init__()
        self._slots, self._takes_any_operator = slots, takes_any_operator
        self._before = [(x, _geometry(x), x.requires_grad, x.grad_fn) for x in operands]
        self.written: set[int] = set()
        self.obstacle: str | None = None
        self.draws = self.checks = False
        self.work, self.seconds, self._generator = 0, 0.0, HOST

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, had_drawn = kwargs or {}, self.draws
        if not isinstance(op, private.OpOverload) or not self._is_known(op):
            self.obstacle = (
                f"`{op.name()}` is not PyTorch's own operator, so it runs where it is called. "
                "Use torchweft.register_lowering or register_effect"
            )
        elif _depends_on_data(op, args):
            self.obstacle = "a size or a number depends on the values in a tensor. Use a mask"
        elif _has_sparse_gradient(op, args, kwargs):
            self.obstacle = "its gradient is sparse"
        else:
            written = schemas.written_tensors(op, args, kwargs)
            self.written.update(address_of(x) for x in written if is_plain(x))
            is_seeded = torch.Tag.nondeterministic_seeded in op.tags
            self.draws |= is_seeded and schemas.is_effect(op, args, kwargs)
            self.checks |= any(word in op.name() for word in _CHECKED)
            is_heavy = op.namespace != "aten" or any(word in op.name() for word in _PRODUCTS)
            self.work += HEAVY if is_heavy else not op.is_view
        started = time.perf_counter()
        result = op(*args, **kwargs)
        self.seconds += time.perf_counter() - started
        if self.draws > had_drawn:
            self._generator = str(tensors_in(result)[0].device)
        return result

    def _is_known(self, op: Any) -> bool:
        is_declared = op in registry().lowerings or private.declared_effect(op) is not None
        is_own = op.namespace in ("aten", "prims", "prim", "profiler")
        return is_own or is_declared or self._takes_any_operator

    def outcome(self, returned: Any) -> Outcome:
        """Gives the new results their slots."""
        items = returned if isinstance(returned, tuple | list) else [returned]
        if self.obstacle:
            raise Obstacle(self.obstacle)
        if not all(x is None or (isinstance(x, Tensor) and _is_ordinary(x)) for x in items):
            raise Obstacle("its result is not a dense tensor")
        copied = {*map(address_of, self._slots.steadied)}
        if not copied.isdisjoint(map(address_of, tensors_in(items))):
            raise Obstacle("its result shares memory with NumPy or a file. Give it a clone")
        differentiates, leaves = self._changes_to_operands()
        slots, results = self._slots, []
        for item in tensors_in(items):
            if id(item) not in slots.by_id:
                leaves += [len(slots.tensors)] if item.requires_grad and item.is_leaf else []
                results.append(Result(item.dtype, item.device, item.requires_grad, item.is_leaf))
                slots.tensors.append(None)
                slots.hold_weakly(len(slots.tensors) - 1, item)
        return Outcome(
            type(returned) if items is returned else None,
            tuple(None if x is None else slots.by_id[id(x)] for x in items),
            tuple(results),
            self.inputs_written(),
            tuple(differentiates),
            tuple(leaves),
            self.draws,
            self.checks,
            work=min(self.work, HEAVY),  # The length of a recurrence must not show in it.
            generator=self._generator,
        )

    def inputs_written(self) -> tuple[int, ...]:
        inputs = enumerate(self._slots.tensors if self.written else ())
        return tuple(
            n for n, x in inputs if isinstance(x, Tensor) and address_of(x) in self.written
        )

    def _changes_to_operands(self) -> tuple[list[int], list[int]]:
        slots, changed, leaves = self._slots, set(), []
        for tensor, geometry, required_grad, node in self._before:
            is_detached = tensor.grad_fn is None and node is not None
            if _geometry(tensor) != geometry or is_detached or required_grad > tensor.requires_grad:
                raise Obstacle("it changes the shape or the history of a tensor in place")
            if tensor.requires_grad > required_grad:
                slot = slots.by_id[id(tensor)]
                if tensor.is_leaf and type(slots.tensors[slot]) is not weakref.ref:
                    raise Obstacle("it makes a tensor that is already in use need a gradient")
                if type(slots.tensors[slot]) is not weakref.ref and is_shared(tensor):
                    raise Obstacle("it gives a history to a tensor that has views. Use `cat`")
                leaves += [slot] if tensor.is_leaf else []
                changed.add(slot)
                base = tensor if base_of(tensor) is None else base_of(tensor)
                for other in () if tensor.is_leaf else [*slots.by_id.values()]:
                    if (x := slots.at(other)) is not None and (x is base or base_of(x) is base):
                        changed.add(other)
        return sorted(changed), leaves


def _geometry(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.storage_offset(), address_of(tensor)
