"""What the trips of a Python loop read or write one by one, as one tensor with a dimension more."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchweft.core.symbolic import frozen
from torchweft.frontend.tape.entries import Entry
from torchweft.frontend.tape.repetitions import Column

JOINERS, UNBINDS = (torch.stack, torch.cat), (torch.unbind, Tensor.unbind)
INDEXERS = ("__getitem__", "__setitem__")
_INTEGERS = (int, torch.SymInt)


class NotALoop(Exception):
    """The calls must be traced one by one."""


def stacked(pieces: Sequence[Tensor]) -> Tensor:
    """Weights are no sequence: a copy of every layer's would cost more than a loop saves."""
    forms = {(*map(frozen, x.shape), x.dtype, x.device, x.requires_grad) for x in pieces}
    is_plain = len(forms) == 1 and is_row_major(pieces[1].shape, pieces[1].stride())
    if not is_plain or any(x.is_leaf and x.requires_grad for x in pieces):
        raise NotALoop
    return torch.stack([*pieces])


def is_row_major(shape: Sequence[Any], strides: Sequence[Any]) -> bool:
    steps = [step for size, step in zip(shape, strides, strict=True) if size != 1]
    return steps == sorted(steps, reverse=True)


def run_of(places: Sequence[Any]) -> tuple[int, bool] | None:
    """If they are neighbours in order: the one nearest to zero, and whether they run backwards."""
    if int not in map(type, places):
        return None
    places = [*map(int, places)]  # Among plain ones, a symbol is one that equals a size by chance.
    if min(places) < 0 <= max(places):
        return None
    run = [*range(min(places), min(places) + len(places))]
    return (min(run, key=abs), places != run) if places in (run, run[::-1]) else None


def along(whole: Tensor, dim: int, places: Sequence[Any], trips: Any) -> tuple[Tensor, bool] | None:
    """A view with those places of `dim` as its first dimension, and whether they run backwards.

    `trips` counts the places, and may be symbolic.
    """
    if (run := run_of(places)) is None:
        return None
    start = run[0] if run[0] >= 0 else whole.shape[dim] + run[0] + 1 - trips
    return whole.narrow(dim, start, trips).movedim(dim, 0), run[1]


def indexed(whole: Tensor, indices: Sequence[Any], trips: Any) -> tuple[Tensor, bool] | None:
    """As `along`, for `whole[index]` with plain indices in which one integer moves."""
    rows = [index if isinstance(index, tuple) else (index,) for index in indices]
    columns = [*zip(*rows, strict=True)]
    moving = [n for n, column in enumerate(columns) if len({*map(repr, column)}) > 1]
    is_plain = all(x is None or x is ... or type(x) in (*_INTEGERS, slice) for x in rows[0])
    if len(moving) != 1 or not is_plain:
        return None
    before, after = rows[0][: moving[0]], rows[0][moving[0] + 1 :]
    kept = [sum(type(x) not in _INTEGERS for x in side) for side in (before, after)]
    dim = -1 - kept[1] if ... in before else kept[0]
    return along(whole[(*before, slice(None), *after)], dim, columns[moving[0]], trips)


def place_in(entry: Entry, column: Column) -> tuple[int, bool] | None:
    """If the call joins all of the column: where that starts in its list, and whether reversed."""
    template = entry.key[2]
    if entry.func not in JOINERS or entry.key[3] not in ((), ("dim",)):
        return None
    listed = template[0][1:] if type(template[0]) is tuple else ()
    for is_reversed, run in enumerate((column, column[::-1])):
        start = listed.index(run[0]) if run[0] in listed else 0
        if listed[start : start + len(run)] == run and sum(map({*run}.__contains__, listed)) == len(
            run
        ):
            return start, bool(is_reversed)
    return None


def joined(join: Any, stack: Tensor, place: slice, pieces: Sequence[Any], dim: int = 0) -> Tensor:
    """`join(pieces, dim)`, where those at `place` are the slices of `stack`."""
    before, after = pieces[: place.start], pieces[place.stop :]
    if join is torch.stack:
        middle = stack.movedim(0, dim)
        before, after = ([x.unsqueeze(dim) for x in side] for side in (before, after))
    else:
        dim %= stack.dim() - 1
        middle = stack.movedim(0, dim).flatten(dim, dim + 1)
    whole = torch.cat([*before, middle, *after], dim) if before or after else middle
    return whole.clone(memory_format=torch.contiguous_format)
