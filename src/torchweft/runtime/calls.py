"""The steps that PyTorch runs: operators, and transfers between devices."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchweft.compat.private import below_autograd, disable_autocast
from torchweft.compat.pytree import tree_leaves
from torchweft.core import drivers
from torchweft.core.devices import HOST
from torchweft.core.errors import PlanError, WrongResult
from torchweft.core.graph import OnCopies, TensorType, with_strides
from torchweft.core.symbolic import Values
from torchweft.ir import formulas
from torchweft.ir.plan import (
    Binding,
    Call,
    Constant,
    Keywords,
    Live,
    Number,
    Result,
    Transfer,
    View,
)
from torchweft.runtime import operators
from torchweft.runtime.frame import Action, Frame, Loader, Reader


def load_call(step: Call, loader: Loader) -> Action:
    op = _operator(step)
    arguments, keywords = _reader(step.arguments, loader), _reader(step.keywords, loader)
    takers = [(x.view.buffer, x.position, _taker(x, step.name, loader)) for x in step.results]

    def call(frame: Frame, values: Values) -> None:
        with below_autograd(), disable_autocast():  # The graph already holds what these would add.
            result = op(*arguments(frame, values), **keywords(frame, values))
            leaves = [result] if isinstance(result, Tensor) else tree_leaves(result)
            for binding in step.bindings:
                values[binding.symbol] = _revealed(binding, leaves[binding.position])
            for number, position, take in takers:
                frame[number] = take(leaves[position], values)

    return call


def _operator(step: Call) -> Callable[..., Any]:
    named = step.operator
    op = named.value if isinstance(named, Live) else operators.find(named)
    if op is None:
        raise PlanError(
            f"The plan calls {named}, which is not registered in this process. "
            "Import the library that defines it first."
        )
    return op if step.copied is None else OnCopies(op, step.copied)


def _reader(argument: Any, loader: Loader) -> Reader:
    match argument:
        case View():
            return loader.reader(argument)
        case Number(formula):
            evaluate = formulas.evaluator(formula)
            return lambda frame, values: evaluate(values)
        case Keywords(items):
            named = [(name, _reader(item, loader)) for name, item in items]
            return lambda frame, values: {name: read(frame, values) for name, read in named}
        case tuple():
            readers = [_reader(item, loader) for item in argument]
            return lambda frame, values: [read(frame, values) for read in readers]
        case Constant():
            argument = operators.value_of(argument)
        case Live():
            argument = argument.value
    return lambda frame, values: argument


def _revealed(binding: Binding, leaf: Any) -> Any:
    if binding.part in ("size", "stride"):
        return getattr(leaf, binding.part)(binding.dim)
    return int(leaf) if binding.part == "int" else leaf


def _taker(result: Result, name: str, loader: Loader) -> Callable[[Any, Values], Any]:
    """Gives the tensor in the layout that the kernels were compiled for."""
    if result.is_opaque:
        return lambda tensor, values: tensor
    view, dtype = result.view, getattr(torch, result.dtype)
    device = torch.device(loader.plan.buffers[view.buffer].device)
    layout, on_host = formulas.evaluator((view.shape, view.strides)), device.type == HOST

    def take(tensor: Tensor | None, values: Values) -> Tensor:
        shape, strides = layout(values)
        if tensor is None:  # Some backward operators are traced with results that nobody asked for.
            tensor = torch.zeros((), dtype=dtype, device=device).expand(shape)
        elif tensor.shape != shape or tensor.dtype != dtype or (on_host and not tensor.is_cpu):
            found = f"{name} returned {TensorType.of(tensor)}"
            expected = str(TensorType(view.shape, view.strides, dtype, device))
            error = WrongResult(
                f"{found}, but its fake implementation promised {expected}. "
                "Correct the function given to register_fake."
            )
            error.found, error.expected = found, expected
            raise error
        return with_strides(tensor, strides)

    return take


def load_transfer(step: Transfer, loader: Loader) -> Action:
    driver, operands = drivers.for_device(step.accelerator), [*map(loader.reader, step.operands)]

    def results(dense: Tensor, wait: Callable[[], None] | None = None) -> Sequence[Any]:
        if wait:
            wait()
            return [dense]
        flat = dense.as_strided((dense.numel(),), (1,))
        sent = (driver.upload(flat),) if step.kind == "upload" else driver.start_download(flat)
        return [sent[0].as_strided(dense.shape, dense.stride()), *sent[1:]]

    def transfer(frame: Frame, values: Values) -> None:
        with below_autograd(), disable_autocast():
            made = results(*[read(frame, values) for read in operands])
        for number, result in zip(step.results, made, strict=True):
            frame[number] = result

    return transfer
