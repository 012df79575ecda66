"""`step.save`: dry runs, one program, and a live step that goes on with the same one."""

from __future__ import annotations

import contextlib
import itertools
import os
import warnings
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from torchweft.compat import private
from torchweft.core.errors import SavedStepError, Unsavable, Untraceable
from torchweft.core.graph import exact_copy
from torchweft.core.options import Options
from torchweft.frontend.snapshot import trees
from torchweft.frontend.standalone import forms
from torchweft.frontend.standalone.dry_run import DryRun, Subject
from torchweft.frontend.standalone.last_call import LastCall
from torchweft.frontend.standalone.program import SavedProgram
from torchweft.frontend.standalone.writer import Writer
from torchweft.frontend.tape.entries import Sight
from torchweft.frontend.tape.program import EntryFails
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
) -> None:
    try:
        if last_call.structure is None:
            raise Unsavable("it has not run yet. Call it once, so that its optimizer has its state")
        if live.has_reducer:
            raise Unsavable("it uses DistributedDataParallel")
        if private.has_function_mode(Session):
            raise Unsavable("`save` is called inside a compiled step or `training()`")
        with last_call.modes():
            structure, leaves, varying = _arguments(last_call, *given)
            plain, run, is_as_live = _dry_runs(
                (step, owners, structure, leaves), live.paths.options, varying
            )
            numbers = [entry.first_numbers for entry in run.session.tape.entries]
            is_new = is_as_live and _show(live, plain, run)
            writer = Writer(run)
            program = SavedProgram(run.session, numbers, writer.live)
            contents = writer.contents(program)
        folders.write(contents, Path(folder).expanduser())
        live.defers_everything |= is_new
    except EntryFails as cause:
        raise SavedStepError(f"Cannot save the step: {cause.entry.line}: {cause}.") from cause
    except (Unsavable, Untraceable) as cause:
        raise SavedStepError(f"Cannot save the step: {cause}.") from cause.__cause__


def _arguments(last_call: LastCall, args: Any, kwargs: Any) -> tuple[Any, list[Any], set[int]]:
    """Their structure, their leaves, and the places of the numbers that vary."""
    structure, leaves = trees.flatten_call(args, kwargs)
    if not leaves:
        structure, leaves = last_call.structure, last_call.leaves()
    for leaf, path in zip(leaves, forms.argument_paths(structure), strict=True):
        if isinstance(leaf, Tensor):
            require_plain(leaf, path)
            if Window(0, leaf.shape, leaf.stride()).may_overlap:
                raise Unsavable(f"the elements of {path} overlap. Pass it `.contiguous()`")
            if leaf.requires_grad:
                raise Unsavable(f"{path} requires a gradient. Set that inside the step")
    copies = [exact_copy(x) if isinstance(x, Tensor) else x for x in leaves]
    return structure, copies, last_call.varying_with(structure, leaves)


def _dry_runs(
    call: tuple[Any, ...], options: Options, varying: Collection[int]
) -> tuple[DryRun, DryRun, bool]:
    """Without stand-ins and with them, and whether the live step can make the same tape."""

    def both() -> tuple[DryRun, DryRun]:
        subject = Subject(*call)
        plain, run = DryRun(subject, options), DryRun(subject, options, varying)
        while overlooked := run.overlooked():
            subject.assigned |= overlooked
            run = DryRun(subject, options, varying)
        run.require_alike(plain)
        return plain, run

    stance = private.keep_dynamo_out()
    try:
        with warnings.catch_warnings(action="ignore"):  # The step's own calls have shown them.
            with contextlib.suppress(Unsavable):
                plain, run = both()
                optimizers = {*map(id, run.subject.snapshot.optimizers)}
                is_whole = optimizers <= {*map(id, run.subject.owners)}
                return plain, run, is_whole and not plain.session.would_be_cut
            with private.compiling():  # Libraries then leave out their looks at a tensor's values.
                return *both(), False
    finally:
        private.let_dynamo_in(stance)


def _show(live: Session, plain: DryRun, run: DryRun) -> bool:
    """Lets the live step see the tape, so that its next call is compiled, with the same inputs.

    Says whether the tape is new to it, as it is if the step runs some of those calls at once.
    """
    if not plain.entries or live.has_given_up:
        return False
    plain.session.tape.run(may_compile=False, is_whole=True, is_last=False)
    (sight,) = plain.entries[-1].guides
    assert isinstance(sight, Sight)
    entries, is_new = [live.paths.root], False
    for x in plain.entries:
        is_new |= x.key not in entries[-1].children
        entries.append(live.paths.extend(entries[-1], x.key, x.outcome, x.first_numbers, x.line))
    twins = dict(zip(run.entries, entries[1:], strict=True))
    followed = [(twins[x], place) for x, place in run.session.stand_ins if not x.is_update]
    for entry, place in followed:
        entry.varying.add(place)
    symbols = live.paths.symbols_for(entries[-1], [*itertools.chain(*sight.numbers)])
    if symbols is None or any(place not in symbols[entry] for entry, place in followed):
        symbols = {entry: entry.varying for entry in entries}
        for _ in range(2 if followed else 1):  # A second sight makes it expect other numbers.
            live.paths.note(Sight(entries[1:], sight.numbers, sight.layouts), is_whole=True)
    for own, twin in twins.items():
        own.first_numbers, own.varying = twin.first_numbers, set(symbols[twin])
    return is_new
