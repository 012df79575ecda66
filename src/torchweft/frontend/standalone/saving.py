"""`step.save`: a trace, one program, and a live step that goes on with the same arithmetic."""

from __future__ import annotations

import contextlib
import os
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from torchweft.compat import private
from torchweft.core.errors import SavedStepError, Unsavable, Untraceable
from torchweft.core.graph import exact_copy
from torchweft.core.options import Options
from torchweft.frontend.snapshot import trees
from torchweft.frontend.standalone import forms
from torchweft.frontend.standalone.last_call import LastCall
from torchweft.frontend.standalone.trace import StepTrace, Subject, trace_step
from torchweft.frontend.standalone.writer import Writer
from torchweft.frontend.tape.session import Session
from torchweft.saving import folder as folders
from torchweft.saving.assembly import require_plain
from torchweft.saving.entries import Window


def save(
    folder: str | os.PathLike[str],
    step: Callable[..., Any],
    owners: Sequence[Any],
    live: Session,
    last_call: LastCall,
    given: tuple[Any, Any],
    call_live: Callable[[Any, Any], Any],
) -> None:
    try:
        if last_call.structure is None:
            raise Unsavable("it has not run yet. Call it once, so that its optimizer has its state")
        if live.has_reducer:
            raise Unsavable("it uses DistributedDataParallel")
        if private.has_function_mode(Session):
            raise Unsavable("`save` is called inside a compiled step or `training()`")
        with last_call.modes():
            subject = Subject(step, owners, *_arguments(last_call, *given), last_call)
            writer = Writer(_trace(subject, live.paths.options))
            folders.write(writer.contents(), Path(folder).expanduser())
            if not live.cuts:
                with last_call.unchanged():
                    _warm_up(live, call_live, subject, 1 if writer.has_branches else 2)
    except (Unsavable, Untraceable) as cause:
        raise SavedStepError(f"Cannot save the step: {cause}.") from cause.__cause__


def _arguments(last_call: LastCall, args: Any, kwargs: Any) -> tuple[Any, list[Any]]:
    """Their structure and copies of their leaves."""
    structure, leaves = trees.flatten((args, kwargs))
    if not leaves:
        structure, leaves = last_call.structure, last_call.leaves()
    for leaf, path in zip(leaves, forms.argument_paths(structure), strict=True):
        if isinstance(leaf, Tensor):
            require_plain(leaf, path)
            if Window(0, leaf.shape, leaf.stride()).may_overlap:
                raise Unsavable(f"the elements of {path} overlap. Pass it `.contiguous()`")
            if leaf.requires_grad:
                raise Unsavable(f"{path} requires a gradient. Set that inside the step")
    return structure, [exact_copy(x) if isinstance(x, Tensor) else x for x in leaves]


def _trace(subject: Subject, options: Options) -> StepTrace:
    stance = private.keep_dynamo_out()
    try:
        # The step's own calls have shown the warnings.
        with warnings.catch_warnings(action="ignore"), private.quiet_fake_tensors():
            with contextlib.suppress(Unsavable):
                return trace_step(subject, options)
            with private.compiling():  # Libraries then leave out their looks at a tensor's values.
                return trace_step(subject, options)
    finally:
        private.let_dynamo_in(stance)


def _warm_up(live: Session, call: Callable[..., Any], subject: Subject, count: int) -> None:
    """Calls the live step and undoes that, so that its next call runs as one program too.

    PyTorch runs a path that is new to the live step, and rounds and draws otherwise than Weft.
    """
    live.defers_everything = True
    live.paths.unroll()
    try:
        with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
            for _ in range(count):  # It may raise, as its data is made up.
                call(*trees.unflatten(subject.structure, iter(subject.leaves)))
    finally:
        subject.snapshot.undo({})
        if live.cuts:  # It reads its batch, which costs no cut while that work runs at once.
            live.defers_everything = False
            live.cuts.clear()
