"""Gathers the tensors and numbers of one call, if they are like those of a trace."""

from __future__ import annotations

import contextlib
import itertools
import operator
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch import Tensor

from torchweft.capture.step.guards import Guards, SlotReader
from torchweft.capture.step.scalars import C_TYPES, is_number
from torchweft.capture.step.stand_ins import Varying
from torchweft.capture.step.state import Slot, State, is_same
from torchweft.capture.step.trace import StepTrace
from torchweft.core import graph as aten_graph
from torchweft.core import private
from torchweft.core.devices import HOST
from torchweft.core.symbolic import Values, all_of, evaluator


def _is_symbolic(number: Any) -> bool:
    return isinstance(number, sympy.Basic)


def _replaceable(state: State, varying: Varying) -> list[list[Slot]]:
    """The slots of each tensor that another like it may replace. Any other must stay itself."""
    pinned = {id(slot.holder) for slot in state.slots} | state.in_tuples
    holders = defaultdict(list)
    for slot in state.slots:
        if isinstance(slot.value, Tensor) and id(slot.value) not in pinned:
            holders[id(slot.value)].append(slot)
    return [
        slots
        for slots in holders.values()
        if len(slots) == 1 or any(slot.identity in varying.slots for slot in slots)
    ]


def _guard(tensors: list[Tensor], layouts: list[Any]) -> Any:
    """Each layout has the shape and then the strides, with None for what may vary."""
    return private.TensorGuards(
        *tensors,
        dynamic_dims_sizes=[layout[: len(layout) // 2] for layout in layouts],
        dynamic_dims_strides=[layout[len(layout) // 2 :] for layout in layouts],
    )


class Inputs:
    def __init__(self, trace: StepTrace, leaves: Sequence[Any]) -> None:
        self._sort_leaves(trace, leaves)
        replaceable = _replaceable(trace.state, trace.varying)
        self._fetch = SlotReader([slots[0] for slots in replaceable])
        self._twins = [(slots[0], twin) for slots in replaceable for twin in slots[1:]]
        self._guard_tensors(trace, leaves)
        self._prepare_numbers(trace)
        passing = {*itertools.chain(*replaceable), *trace.stand_ins.followed}
        # The guards of the tensors see to these, and faster.
        flags = [s for s in trace.state.slots if s.is_attribute and s.key == "requires_grad"]
        flags = [slot for slot in flags if isinstance(slot.holder, Tensor)]
        self._guards = Guards(trace.state, {*passing, *trace.stand_ins.symbols, *flags})
        self._settings = private.GlobalStateGuard()
        for slot in passing:
            slot.value = None  # A gradient from before the trace must not be kept alive.

    def _sort_leaves(self, trace: StepTrace, leaves: Sequence[Any]) -> None:
        self._tensor_leaves = [n for n, leaf in enumerate(leaves) if isinstance(leaf, Tensor)]
        self._symbols = dict(enumerate(trace.argument_symbols))
        self._symbolic_leaves = [
            (n, numbers) for n, numbers in self._symbols.items() if any(map(_is_symbolic, numbers))
        ]
        self._constant_leaves = [
            (n, leaf)
            for n, leaf in enumerate(leaves)
            if n not in self._tensor_leaves and n not in dict(self._symbolic_leaves)
        ]

    def _guard_tensors(self, trace: StepTrace, leaves: Sequence[Any]) -> None:
        state = trace.state
        fetched = [slot.value for slot in self._fetch.slots]
        replaceable = set(map(id, fetched))
        self._fixed = [
            tensor for tensor, _ in state.tensors.values() if id(tensor) not in replaceable
        ]
        arguments = [leaves[n] for n in self._tensor_leaves]
        tensors = [*arguments, *self._fixed, *fetched]
        self._paths = [f"argument {n}" for n in self._tensor_leaves] + [
            state.tensors[id(t)][1] for t in tensors[len(arguments) :]
        ]
        layouts: list[Any] = [
            [None if _is_symbolic(x) else x for x in self._symbols[n]] for n in self._tensor_leaves
        ]
        layouts += [[*tensor.shape, *tensor.stride()] for tensor in tensors[len(arguments) :]]
        # One guard refuses a tensor that it meets twice, and any argument may be such a tensor.
        spans = [*(slice(n, n + 1) for n in range(len(arguments))), slice(len(arguments), None)]
        self._tensor_guards = [(at, _guard(tensors[at], layouts[at])) for at in spans]
        places = {id(tensor): n for n, tensor in enumerate(tensors) if n >= len(arguments)}
        self._graph_inputs = [*range(len(arguments)), *(places[id(t)] for t in trace.state_tensors)]

    def _prepare_numbers(self, trace: StepTrace) -> None:
        self._read_numbers = SlotReader(list(trace.stand_ins.symbols))
        self._slot_symbols = [trace.stand_ins.symbols[slot] for slot in self._read_numbers.slots]
        self._last_numbers: tuple[list[Any], Values] = [object()] * len(self._slot_symbols), {}
        placeholders = {node: n for n, node in enumerate(aten_graph.placeholders(trace.graph))}
        self._items, self._gpu_items = [], []
        for name, nodes in trace.scalars.items:
            kind, places = nodes[0].meta["type"], [placeholders[node] for node in nodes]
            if kind.device.type == HOST:
                self._items.append((name, C_TYPES[kind.dtype].from_address, places))
            else:
                self._gpu_items.append((name, places))
        self._derived = [(name, f, evaluator(exprs)) for name, f, exprs in trace.scalars.derived]
        self._expected = evaluator([numbers for _, numbers in self._symbolic_leaves])
        self._facts = trace.scalars.conditions()
        self._conditions = all_of([fact for fact, _ in self._facts])

    def __call__(self, leaves: Sequence[Any]) -> tuple[list[Tensor], list[int], Values] | None:
        """The graph's inputs, their addresses and the symbols' values; None after a change."""
        for n, constant in self._constant_leaves:
            if not is_same(constant, leaves[n]):
                return None
        if not (self._settings.check() and self._guards.hold()):
            return None
        tensors = self._tensors(leaves)
        for at, guard in self._tensor_guards:
            if not guard.check(*tensors[at]):
                return None
        if self._twins and self._parted():
            return None
        inputs = [*map(tensors.__getitem__, self._graph_inputs)]
        addresses = [*map(Tensor.data_ptr, inputs)]
        try:
            values = self._values(leaves, inputs, addresses)
            if values is not None and self._conditions(values):
                return inputs, addresses, values
        except (ArithmeticError, ValueError):
            pass  # A formula on a branch that this call does not take.
        return None

    def _values(
        self, leaves: Sequence[Any], inputs: list[Tensor], addresses: list[int]
    ) -> Values | None:
        if (known := self._slot_values()) is None:
            return None
        values = known.copy()
        if self._symbolic_leaves and not self._bind_arguments(leaves, values):
            return None
        for name, read, places in self._items:
            values[name] = value = read(addresses[places[0]]).value
            for n in places[1:]:
                if read(addresses[n]).value != value:
                    return None
        for name, places in self._gpu_items:  # The counters of a fused optimizer. This waits.
            values[name], *others = torch.stack([inputs[n].reshape(()) for n in places]).tolist()
            if any(other != values[name] for other in others):
                return None
        for name, function, arguments in self._derived:
            values[name] = function(*arguments(values))
        return values

    def _parted(self) -> list[str]:
        return [
            f"{b.path} is no longer {a.path}" for a, b in self._twins if a.read() is not b.read()
        ]

    def _tensors(self, leaves: Sequence[Any]) -> list[Any]:
        return [*map(leaves.__getitem__, self._tensor_leaves), *self._fixed, *self._fetch()]

    def _slot_values(self) -> Values | None:
        held, (before, values) = self._read_numbers(), self._last_numbers
        if all(map(operator.is_, held, before)):
            return values
        values = {}
        for value, symbols in zip(held, self._slot_symbols, strict=True):
            numbers = value if type(value) is tuple else [value]
            if len(numbers) != len(symbols) or not all(
                map(_bind, symbols, numbers, [values] * len(symbols))
            ):
                return None
        self._last_numbers = held, values
        return values

    def _bind_arguments(self, leaves: Sequence[Any], values: Values) -> bool:
        found = []
        for n, symbols in self._symbolic_leaves:
            leaf = leaves[n]
            found.append((*leaf.shape, *leaf.stride()) if n in self._tensor_leaves else (leaf,))
            if not all(
                _bind(s, x, values)
                for s, x in zip(symbols, found[-1], strict=True)
                if isinstance(s, sympy.Symbol)
            ):
                return False
        return self._expected(values) == tuple(found)

    def explain_miss(self, leaves: Sequence[Any], varying: Varying) -> list[str]:
        """What has changed. Each number and size among it is added to `varying`."""
        causes = [] if self._settings.check() else ["a global setting of PyTorch changed"]
        for n, constant in self._constant_leaves:
            if not is_same(constant, leaves[n]):
                causes.append(f"argument {n} changed")
                varying.numbers.update([n] if is_number(constant) and is_number(leaves[n]) else [])
        for change in self._guards.changes():
            causes.append(f"{change.path if isinstance(change, Slot) else change} changed")
            if isinstance(change, Slot) and change.value is not None:
                varying.add([change])
        for n in self._tensor_leaves:
            if isinstance(leaves[n], Tensor) and 2 * leaves[n].dim() == len(self._symbols[n]):
                sizes = enumerate(zip(leaves[n].shape, self._symbols[n], strict=False))
                varying.dims.setdefault(n, set()).update(d for d, (new, old) in sizes if new != old)
        tensors = self._tensors(leaves)
        causes += self._parted() + [
            f"{path} is no longer a tensor"
            for path, t in zip(self._paths, tensors, strict=True)
            if not isinstance(t, Tensor)
        ]
        if not causes:
            verdicts = (
                guard.check_verbose(*tensors[at], tensor_check_names=self._paths[at])
                for at, guard in self._tensor_guards
            )
            failure = next((str(verdict) for verdict in verdicts if verdict is not True), None)
            causes.append(failure or self._unmet(leaves, tensors))
        return list(dict.fromkeys(causes))

    def _unmet(self, leaves: Sequence[Any], tensors: list[Tensor]) -> str:
        with contextlib.suppress(ArithmeticError, ValueError):
            inputs = [tensors[n] for n in self._graph_inputs]
            values = self._values(leaves, inputs, [*map(Tensor.data_ptr, inputs)])
            if values is None:
                return "the type of a number, a stride or an optimizer's count changed"
            for fact, subject in self._facts:
                if not all_of([fact])(values):
                    return f"{subject} left the range that was traced"
        return "a number left the range that was traced"


def _bind(symbol: Any, number: Any, values: Values) -> bool:
    if not is_number(number) or (symbol.is_integer and not isinstance(number, int)):
        return False
    values[symbol.name] = number if symbol.is_integer else float(number)
    return True
