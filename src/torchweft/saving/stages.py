"""The stages of a manifest as a plan, so that the one executor runs a loaded step too.

Each entry is a buffer and an input. The kernels and the host's arithmetic are in the folder's
library, so this adds one kind of step: a call of `weft_stage`.
"""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchweft.compat.pytree import tree_map_only
from torchweft.core.errors import SavedStepError
from torchweft.core.graph import OnCopies
from torchweft.core.symbolic import Values
from torchweft.ir import plan
from torchweft.runtime import openmp, operators
from torchweft.runtime.executable import Executable
from torchweft.runtime.frame import INPUT_ADDRESSES, Action, Frame, Loader
from torchweft.saving import codec
from torchweft.saving.entries import Entry, Role
from torchweft.targets.buffers import type_name
from torchweft.targets.calls import planned_argument

Drawing = Callable[[], contextlib.AbstractContextManager[None]]

# Of support/stages.h.
_MESSAGE_BYTES = 1024
_FAULTS = {1: IndexError, 2: RuntimeError}


@dataclass(frozen=True)
class _NativeStage:
    number: int
    moved: tuple[int, ...]
    """The entries that have got a new tensor since the stage before."""
    takes: tuple[int, ...]
    """The entries for the numbers that the call before it returned."""
    gives: tuple[int, ...]
    """Those of the numbers that the call after it needs."""


def call_native(function: Any, *arguments: Any) -> None:
    message = ctypes.create_string_buffer(_MESSAGE_BYTES)
    if failure := function(*arguments, message):
        text = message.value.decode(errors="replace")
        if failure in _FAULTS:
            raise _FAULTS[failure](text)
        raise SavedStepError(f"The saved step cannot run: {text}.")


def executable_for(steps: plan.Plan, library: ctypes.CDLL) -> Executable:
    """It takes a tensor or None for each entry, and a C array of their addresses."""

    def load(stage: _NativeStage, loader: Loader) -> Action:
        def run(frame: Frame, values: Values) -> None:
            addresses = frame[INPUT_ADDRESSES]
            for n in stage.moved:
                addresses[n] = frame[n].data_ptr()
            for n in stage.takes:
                frame[n].fill_(values[_symbol(n)])
            threads = (ctypes.c_int64 * 3)(*openmp.entry_points(), torch.get_num_threads())
            call_native(library.weft_stage, stage.number, addresses, threads)
            for n in stage.gives:
                values[_symbol(n)] = frame[n].item()

        return run

    return Executable(steps, {_NativeStage: load})


def plan_of(stages: Sequence[Any], entries: Sequence[Entry], drawing: Drawing) -> plan.Plan:
    """Its outputs are the results. A call that may draw random numbers runs inside `drawing()`."""
    tensors = tuple(plan.View(n, entry.shape, entry.strides) for n, entry in enumerate(entries))
    steps: list[Any] = []
    fates: list[Any] = []
    for number, stage in enumerate(stages):
        returned, takes = (
            tuple(x[kind] for x in fates if x and kind in x) for kind in ("tensor", "number")
        )
        numbers, allocates = list[int](), tuple(stage["allocates"])
        calls = [_call(stage["call"], entries, numbers, drawing)] if stage["call"] else []
        fates = stage["call"]["results"] if calls else []
        steps += [plan.Allocate(allocates)] if allocates else []
        steps += [_NativeStage(number, allocates + returned, takes, tuple(numbers)), *calls]
        steps += [plan.Free(tuple(stage["frees"]))] if stage["frees"] else []
    buffers = tuple(
        plan.Buffer(x.name, type_name(x.dtype), width, x.bytes // width, "cpu")
        for x in entries
        for width in [x.dtype.itemsize]
    )
    outputs = tuple(view for view in tensors if entries[view.buffer].role is Role.RESULT)
    return plan.Plan(buffers, tensors, len(entries), tuple(steps), outputs)


def _symbol(entry: int) -> str:
    return f"entry{entry}"


def _call(
    call: Mapping[str, Any], entries: Sequence[Entry], numbers: list[int], drawing: Drawing
) -> plan.Call:
    """Adds the entries of the numbers that it takes to `numbers`."""

    def whole(n: int) -> plan.View:
        return plan.View(n, entries[n].shape, entries[n].strides)

    def window(w: Mapping[str, Any]) -> plan.View:
        return plan.View(w["entry"], tuple(w["shape"]), tuple(w["strides"]), w["offset"])

    def number(n: int) -> plan.Number:
        numbers.append(n)
        return plan.Number(_symbol(n))

    passed = codec.decode(call["arguments"], {"tensor": whole, "window": window, "number": number})
    results, bindings = [], []
    for position, fate in enumerate(call["results"]):
        for kind, n in (fate or {}).items():
            if kind == "number":
                bindings.append(plan.Binding(_symbol(n), position, "float"))
            else:
                dtype = type_name(entries[n].dtype)
                results.append(plan.Result(position, whole(n), dtype, kind == "opaque"))
    op = plan.Live(_operator(call, drawing if call["may_draw"] else contextlib.nullcontext))
    arguments, keywords = planned_argument(passed, iter(()))
    return plan.Call(call["operator"], "?", op, arguments, keywords, (*results,), (*bindings,))


def _operator(call: Mapping[str, Any], context: Drawing) -> Callable[..., Any]:
    if (found := operators.find(call["operator"])) is None:
        raise SavedStepError(
            f"The saved step calls {call['operator']}, which is not registered in this process. "
            "Import the library that defines it, then load the step."
        )
    op = OnCopies(found, tuple(call["on_copies_of"])) if "on_copies_of" in call else found

    def run(*args: Any, **kwargs: Any) -> Any:
        with context():  # The library copies results as they lie in memory.
            return tree_map_only(Tensor, Tensor.resolve_conj, op(*args, **kwargs))

    return run
