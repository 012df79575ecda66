"""The public functions."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from torchweft.compat import private
from torchweft.compat.attributes import overload_of, schema_of
from torchweft.compat.settings import optimize
from torchweft.compat.wrapper import keep_names
from torchweft.core.options import Options, TapeOptions
from torchweft.core.records import Compilation, Trace
from torchweft.core.registry import registry
from torchweft.frontend.dynamo import in_place
from torchweft.frontend.dynamo.scope import ScopedBackend, under_autocast
from torchweft.frontend.tape.step import CompiledStep
from torchweft.frontend.tape.training import Training
from torchweft.report.check import compare
from torchweft.report.check.verdict import Verdict
from torchweft.report.report import Report
from torchweft.saving.loaded import LoadedStep

F = TypeVar("F", bound=Callable[..., Any])
_RECORDS = "_weft_backend"


def compile(
    fn_or_module: Any, *, dynamic: bool | None = None, fullgraph: bool = False, **options: Any
) -> Any:
    """`torch.compile(backend="weft")` that remembers what it compiled, for `explain`."""
    if not callable(fn_or_module):
        raise TypeError(f"expected a function or a module, not a {type(fn_or_module).__name__}")
    parsed = Options.parse(options)
    name = getattr(fn_or_module, "__name__", type(fn_or_module).__name__)
    backend = ScopedBackend(dataclasses.replace(parsed, precision=None), name)
    compiled = optimize(backend, nopython=fullgraph, dynamic=dynamic)(fn_or_module)
    if compiled is fn_or_module:  # TORCHDYNAMO_DISABLE is set.
        backend.warn_if_nothing_was_compiled()
    if parsed.autocast_type:
        compiled = under_autocast(compiled, parsed.autocast_type)
    if isinstance(compiled, torch.nn.Module) and compiled is not fn_or_module:
        keep_names(compiled, fn_or_module)
        # A copy, or a module that was saved and loaded, is compiled afresh in the same way.
        again = functools.partial(compile, dynamic=dynamic, fullgraph=fullgraph, **options)
        vars(compiled)["__reduce_ex__"] = lambda protocol: (again, (fn_or_module,))
    vars(compiled)[_RECORDS] = backend
    return compiled


def compile_step(
    step: Callable[..., Any],
    *state: Any,
    fullgraph: bool = False,
    dynamic: bool | None = None,
    **options: Any,
) -> CompiledStep:
    """Runs the step's Python on every call, and its tensor work as compiled programs.

    `state` lists the modules and optimizers that the step trains. They stay the user's own.
    """
    if not callable(step):
        raise TypeError(f"the step must be callable, not a {type(step).__name__}")
    for owner in state:
        if not isinstance(owner, torch.nn.Module | torch.optim.Optimizer | torch.Tensor):
            raise TypeError(
                f"expected modules and optimizers after the step, not a {type(owner).__name__}"
            )
    return CompiledStep(step, state, Options.parse(options), TapeOptions(fullgraph, dynamic))


def training(*, fullgraph: bool = False, dynamic: bool | None = None, **options: Any) -> Training:
    """A context in which any training loop on this thread is compiled, whoever wrote it.

    It takes the options of `compile_step`. Give what it yields to `explain`.
    """
    return Training(Options.parse(options), TapeOptions(fullgraph, dynamic))


def load_step(folder: str | os.PathLike[str]) -> LoadedStep:
    """The step that `step.save(folder)` wrote, ready to go on. It runs the folder's native code."""
    return LoadedStep(folder)


def _compilations(compiled: Any) -> list[Compilation]:
    if isinstance(compiled, CompiledStep | Training):
        return compiled._session.paths.compilations
    backend = getattr(compiled, _RECORDS, None)
    if backend is None and in_place.is_compiled(compiled):
        return in_place.compilations_of(compiled)
    if backend is None:
        raise TypeError(
            f"{type(compiled).__name__} did not come from torchweft.compile, compile_step or "
            'training, and is no module on which compile(backend="weft") was called. '
            "For what torch.compile compiled, call explain() with no argument."
        )
    return backend.compilations


def explain(compiled: Any = None) -> Report:
    """What Weft made of `compiled`, or with no argument, of everything in this process."""
    if compiled is None:
        return Report(registry().compilations)
    if isinstance(compiled, CompiledStep | Training):
        session, call = compiled._session, compiled if callable(compiled) else None
        gain = session.ledger.gain(session.paths)
        return Report(session.paths.compilations, call, cuts=session.cuts, gain=gain)
    graph_breaks = getattr(getattr(compiled, _RECORDS, None), "graph_breaks", ())
    return Report(_compilations(compiled), compiled, graph_breaks)


def check(compiled: Any, /, *args: Any, **kwargs: Any) -> Verdict:
    """Runs one call in Weft, in eager and in float64, and undoes all that it changes.

    The verdict names the first kernel and line that diverge or make a NaN. A function from
    `compile` is also differentiated.
    """
    if isinstance(compiled, Training):
        raise TypeError("check needs a call to repeat. Give it the step from compile_step.")
    _compilations(compiled)
    return compare.check(compiled, args, kwargs)


def last_traces(compiled: Any) -> list[Trace]:
    """Each stage of the forward that was compiled last, from the captured graph to the C."""
    compilations = _compilations(compiled)
    return list(compilations[-1].forward.in_full().traces) if compilations else []


def last_backward_traces(compiled: Any) -> list[Trace]:
    """Each stage of the backward that was compiled last. One is compiled when it first runs."""
    backwards = [
        graph for compilation in _compilations(compiled) for graph in compilation.backwards
    ]
    return list(backwards[-1].in_full().traces) if backwards else []


def _overload(op: Any) -> private.OpOverload:
    if isinstance(op, private.OpOverloadPacket) and op.overloads() == ["default"]:
        return op.default
    op = overload_of(op)
    if not isinstance(op, private.OpOverload):
        raise TypeError(
            f"expected one operator, such as torch.ops.library.name.default, not {op!r}"
        )
    return op


def _require_no_alias(op: private.OpOverload, role: str) -> None:
    schema = schema_of(op)
    if any(value.alias_info for value in (*schema.arguments, *schema.returns)):
        raise ValueError(f"{op} writes to or aliases an argument, so it cannot {role}")


def register_effect(op: Any) -> None:
    """Declares that `op` has an effect: it runs exactly once per call, in program order."""
    overload = _overload(op)
    _require_no_alias(overload, "be an ordered effect")
    if private.declared_effect(overload) is None:
        private.declare_effect(overload, torch.library.EffectType.ORDERED)


def register_lowering(op: Any) -> Callable[[F], F]:
    """A decorator for a function that computes `op` from other operators, which Weft then fuses.

    It gets the operator's arguments, and may return `NotImplemented` to leave a case to PyTorch.
    Gradients still come from the operator's own formula.
    """
    overload = _overload(op)
    _require_no_alias(overload, "be given a lowering")

    def register(lowering: F) -> F:
        registry().lowerings[overload] = lowering
        return lowering

    return register
