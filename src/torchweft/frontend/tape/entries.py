"""One call on a tape. Tapes that begin alike share their first entries, so entries form a tree."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch

from torchweft.core.records import Remark
from torchweft.core.symbolic import Values
from torchweft.frontend.tape.modes import Modes
from torchweft.frontend.tape.operands import History, Kind, Layout, filled, slots_in
from torchweft.frontend.tape.optimizers import Update

Key = tuple[Any, Modes, tuple[Any, ...], tuple[str, ...], tuple[tuple[Any, ...], ...]]
"""The function, its modes, a template of all its arguments, the names of the last of those, and
the `Kind` of each tensor that the call is the first to use."""
Numbers = list[Any]
"""Those among a call's arguments, and then the shape and the strides of each of its new inputs."""


class Result(NamedTuple):
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool
    is_leaf: bool


class Outcome(NamedTuple):
    """What a call did when PyTorch ran it, sizes aside."""

    container: type | None = None
    """The type of the sequence that it returns, or None for a single value."""
    returns: tuple[int | None, ...] = (None,)
    """A slot, old or new, for each item of that."""
    results: tuple[Result, ...] = ()
    """The tensors in the new slots."""
    writes: tuple[int, ...] = ()
    """The inputs of the tape whose memory it changes."""
    differentiates: tuple[int, ...] = ()
    """The tensors that needed no gradient before it, and do now."""
    leaves: tuple[int, ...] = ()
    """The tensors that a backward gives a `grad` from now on."""
    draws: bool = False
    checks: bool = False
    """Whether it raises for some values, such as an index out of range."""
    saves: bool = False
    """Whether it saves a tensor through a checkpoint."""
    work: int = 0
    """A rough count of its operators, in which a product counts for many."""
    generator: str = "cpu"
    """The device on which it draws."""


class Guide(Protocol):
    """Knows the sizes of the results along one path, for some values of the path's numbers."""

    entries: Sequence[Entry]

    def predict(self, position: int, numbers: Numbers, values: Values) -> Sequence[Layout] | None:
        """It is asked about each position in turn. `values` is its own, for one tape."""


@dataclass(eq=False)
class Entry:
    key: Key
    outcome: Outcome
    parent: Entry | None = field(repr=False)
    line: str
    first_numbers: Numbers
    varying: set[int] = field(default_factory=set)
    """The places among its numbers that have had another value since."""
    cut_after: Remark | None = None
    """Set if the tape must run straight after this call."""
    remarks: dict[str, Remark] = field(default_factory=dict)
    """For each cause of a cut after it, where the user's code was."""
    children: dict[Key, list[Entry]] = field(default_factory=dict)
    obstacles: dict[Key, str] = field(default_factory=dict)
    """The calls that have come next and could not be deferred."""
    guides: list[Guide] = field(default_factory=list)
    reads: int = 0
    """In how many steps in a row its result was postponed, and then read after all."""

    def __post_init__(self) -> None:
        self.func, self.modes = self.key[:2]
        self.is_update = isinstance(self.func, Update)
        """An optimizer's step, whose settings are inputs from the start and decide no size."""
        self.kinds = [Kind(*kind) for kind in self.key[4]]
        parent, start = self.parent, self.parent.end if self.parent else 0
        self.inputs = range(start, start + len(self.kinds))
        self.results = range(self.inputs.stop, self.inputs.stop + len(self.outcome.results))
        self.end: int = self.results.stop
        made_before = parent.in_all_results.stop if parent else 0
        self.in_all_results: slice = slice(made_before, made_before + len(self.results))
        # These are the slots of the whole path so far, as `Outcome` has them for one call.
        outcome, new = self.outcome, self.inputs
        self.written: frozenset[int] = parent.written if parent else frozenset()
        if not self.written.issuperset(outcome.writes):
            self.written = self.written.union(outcome.writes)
        self.rewired: tuple[int, ...] = (parent.rewired if parent else ()) + outcome.differentiates
        self.leaves: tuple[int, ...] = (parent.leaves if parent else ()) + outcome.leaves
        made = tuple(slot for slot in outcome.leaves if slot not in new)
        self.made_leaves: tuple[int, ...] = (parent.made_leaves if parent else ()) + made

    def note(self, numbers: Numbers, sizes_vary: bool) -> None:
        """Of another sight."""
        for place, (first, number) in enumerate(zip(self.first_numbers, numbers, strict=True)):
            if first != number and (sizes_vary or type(number) is float):
                self.varying.add(place)

    @functools.cached_property
    def all_results(self) -> list[int]:
        slots: list[int] = []
        entry: Entry | None = self
        while entry:
            slots += reversed(entry.results)
            entry = entry.parent
        return slots[::-1]

    @classmethod
    def root(cls) -> Entry:
        modes = True, False, False, torch.float32, True, None
        return cls((None, modes, (), (), ()), Outcome(), None, "?", [])

    @property
    def operands(self) -> Iterator[int]:
        return slots_in(self.key[2])

    @property
    def argument_count(self) -> int:
        """How many of its numbers are arguments."""
        ranks = (kind.layout for kind in self.kinds if isinstance(kind.layout, int))
        return len(self.first_numbers) - 2 * sum(ranks)

    @property
    def is_differentiable(self) -> bool:
        """Whether it is the first to use a weight that autograd follows."""
        trained = (k.requires_grad and k.history is History.NONE for k in self.kinds)
        return any(trained) and any(result.requires_grad for result in self.outcome.results)

    def layouts(self, numbers: Numbers) -> Iterator[Layout]:
        """Of its new inputs."""
        at = self.argument_count
        for rank in (kind.layout for kind in self.kinds):
            if isinstance(rank, int):
                yield numbers[at : at + rank], numbers[at + rank : at + 2 * rank]
                at += 2 * rank
            else:
                yield rank

    def arguments(self, tensors: Any, numbers: Numbers) -> tuple[list[Any], dict[str, Any]]:
        values, names = filled(self.key[2], tensors, iter(numbers)), self.key[3]
        count = len(values) - len(names)
        return values[:count], dict(zip(names, values[count:], strict=True))

    @functools.cached_property
    def returned(self) -> Callable[[Sequence[Any]], Any]:
        """Picks what the call returns from the tensors of the tape."""
        container, slots = self.outcome[:2]
        if container is None:
            return (lambda tensors: None) if slots[0] is None else operator.itemgetter(slots[0])
        if None in slots:
            return lambda tensors: container([None if n is None else tensors[n] for n in slots])
        return lambda tensors: container([*map(tensors.__getitem__, slots)])  # type: ignore[arg-type]

    def store(self, returned: Any, tensors: Any) -> None:
        """The reverse of `returned`."""
        items = [returned] if self.outcome.container is None else returned
        for slot, item in zip(self.outcome.returns, items, strict=True):
            if slot is not None:
                tensors[slot] = item


@dataclass(eq=False)
class Sight:
    """The guide for the very numbers that a path had when PyTorch ran it."""

    entries: Sequence[Entry]
    numbers: Sequence[Numbers]
    layouts: Sequence[Sequence[Layout]]

    def predict(self, position: int, numbers: Numbers, values: Values) -> Sequence[Layout] | None:
        is_same = numbers == self.numbers[position] or self.entries[position].is_update
        return self.layouts[position] if is_same else None
