"""What a session remembers: the tree of entries, and the programs for the tapes that end in it."""

from __future__ import annotations

import contextlib
import itertools
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from torchweft.compat import private
from torchweft.core.collector import collecting_nothing
from torchweft.core.errors import Untraceable
from torchweft.core.interrupts import PostponedInterrupts
from torchweft.core.options import Options
from torchweft.core.records import Compilation, Remark
from torchweft.core.registry import registry
from torchweft.core.symbolic import Values
from torchweft.frontend.origins import own_line, remark_here
from torchweft.frontend.tape import gradients
from torchweft.frontend.tape.entries import Entry, Guide, Key, Numbers, Outcome, Sight
from torchweft.frontend.tape.forecast import Forecast
from torchweft.frontend.tape.lengths import Lengths, Member
from torchweft.frontend.tape.modes import INFERENCE, clean_slate
from torchweft.frontend.tape.observation import HEAVY
from torchweft.frontend.tape.program import Program
from torchweft.frontend.tape.trace import Call, EntryFails, NeedsCut
from torchweft.frontend.tracing.watches import Overwritten

MOST_WHOLE_PROGRAMS = 16
"""Of those that hold a backward or an optimizer's step."""
MOST_PROGRAMS = 64
_MOST_SPARE_ENTRIES = 20_000
"""On paths that have no program."""
_MOST_ENTRIES_OF_LENGTHS = 200_000
"""On paths that share the program of another length. Past that, they are spare."""
_MOST_SIGHTS, _MOST_FORECASTS = 8, 6
"""For each ending."""


@dataclass(eq=False)
class _Ending:
    """The tapes that end at one entry."""

    work: int
    programs: list[Program] = field(default_factory=list)
    sights: deque[Guide] = field(default_factory=deque)
    forecasts: list[Guide] = field(default_factory=list)
    forecasts_tried: int = 0
    misses: int = 0
    """The sights that PyTorch has run since the last forecast."""
    specialised: list[int] = field(default_factory=list)
    """The places of the numbers that vary but that no program can take as inputs."""
    seen: deque[Any] = field(default_factory=lambda: deque(maxlen=_MOST_SIGHTS))
    """The latest values of those."""
    has_failed: bool = False
    is_spare: bool = True


class Paths:
    """`complain` hears of each tape that is left to PyTorch for good."""

    def __init__(
        self, options: Options, dynamic: bool | None, complain: Callable[[Remark], None]
    ) -> None:
        self.options, self._dynamic, self._complain = options, dynamic, complain
        self.compilations: list[Compilation] = []
        self._seconds = 0.0
        self.draws_nothing = options.eager_random
        """Whether its entries were recorded with PyTorch drawing all the random numbers."""
        self._whole_programs, self._finds_loops = 0, True
        self.forget()

    def seconds(self) -> tuple[float, float]:
        """Those spent so far on compiling, and in backwards that PyTorch's engine has called."""
        compiling, in_backward = self._seconds, 0.0
        for compilation in self.compilations:
            if compilation.backwards:  # Each is compiled when it first runs.
                late = sum(sum(graph.seconds.values()) for graph in compilation.backwards)
                compiling += late
                in_backward += compilation.seconds_in_backward - late
        return compiling, in_backward

    def forget(self) -> None:
        self.root = Entry.root()
        self._endings: dict[Entry, _Ending] = {}
        self._spare_entries = self._entries_of_lengths = 0
        self._lengths = Lengths()

    def unroll(self) -> None:
        """From now on a Python loop is compiled call by call, as it is in a saved step."""
        was_finding, self._finds_loops = self._finds_loops, False
        for ending in self._endings.values() if was_finding else ():
            ending.programs = [program for program in ending.programs if not program.has_loops]

    def extend(self, last: Entry, key: Key, outcome: Outcome, numbers: Numbers, line: str) -> Entry:
        """The entry for a call that PyTorch has just run."""
        siblings = last.children.setdefault(key, [])
        entry = next((x for x in siblings if x.outcome == outcome), None)
        if entry is None:
            siblings.append(entry := Entry(key, outcome, last, line, numbers))
            self._spare_entries += 1
        entry.note(numbers, sizes_vary=self._dynamic is not False)
        return entry

    def note(self, sight: Sight, is_whole: bool) -> None:
        """A tape that PyTorch ran while it was recorded. `is_whole` if it is all of a step."""
        ending = self._ending(sight.entries)
        ending.seen.append(self._specialised(ending, [*itertools.chain(*sight.numbers)]))
        ending.sights.append(self._offer(sight))
        if len(ending.sights) > _MOST_SIGHTS:
            self._withdraw(ending.sights.popleft())
        ending.misses += 1
        if not ending.programs and self._is_wanted(ending, is_whole):
            self._share_programs(ending, sight.entries, sight.numbers)
        if self._dynamic:
            _vary_sizes(sight)
        is_due = ending.misses > (not self._dynamic) and ending.forecasts_tried < _MOST_FORECASTS
        varies = any(entry.varying and not entry.is_update for entry in sight.entries)
        if (
            is_due
            and varies
            and self._is_wanted(ending, is_whole)
            and not self._is_full(sight.entries)
        ):
            ending.misses, ending.forecasts_tried = 0, ending.forecasts_tried + 1
            # Without one, only the numbers of a sight are deferred.
            with contextlib.suppress(Exception), self._compiling(), PostponedInterrupts():
                ending.forecasts.append(self._offer(Forecast(sight)))
        if self._spare_entries > _MOST_SPARE_ENTRIES:
            self._prune()

    def program(self, call: Call, is_whole: bool) -> tuple[Program, Values] | None:
        """None for a tape that PyTorch is to run. It is compiled at its second sight."""
        ending = self._endings.get(call.entries[-1]) or self._ending(call.entries)
        numbers = [*itertools.chain.from_iterable(call.numbers)]
        if found := _bound(ending.programs, call, numbers):
            return found
        if (specialised := self._specialised(ending, numbers)) not in ending.seen:
            ending.seen.append(specialised)
            return None
        if not self._is_wanted(ending, is_whole):
            return None
        member = self._share_programs(ending, call.entries, call.numbers)
        if found := member and _bound(ending.programs, call, numbers):
            return found
        if limit := self._is_full(call.entries):
            self._complain(remark_here(f"a new path runs in PyTorch, as {limit}"))
            return None
        call = call._replace(finds_loops=self._finds_loops)
        with self._compiling(call.entries[0].modes[INFERENCE]):
            made = member and self._compile_family(ending, call._replace(member=member), numbers)
            made = made or self._compile(ending, call, numbers)
        return _bound([made], call, numbers) if made else None

    def is_new_length(self, last: Entry) -> bool:
        """Whether the tape has had one sight, and has another length's program for its next."""
        ending = self._endings.get(last)
        return ending is not None and len(ending.sights) == 1 and not ending.is_spare

    def _share_programs(
        self, ending: _Ending, entries: Sequence[Entry], numbers: Sequence[Numbers]
    ) -> Member | None:
        """Gives the ending those of the tapes that differ from this one only in length."""
        may_fold = self._finds_loops and self._dynamic is not False
        if member := self._lengths.note(entries, numbers) if may_fold else None:
            known = {program.function for program in ending.programs}
            new = (x for x in member.family.programs if x.function not in known)
            ending.programs += filter(None, (x.for_length(entries, member.folding) for x in new))
            if ending.programs and not known:
                self._entries_of_lengths += len(entries)
                ending.is_spare = self._entries_of_lengths > _MOST_ENTRIES_OF_LENGTHS
        return member

    def is_worth_compiling(self, last: Entry) -> bool:
        return last in self._endings and self._endings[last].work >= HEAVY

    def _ending(self, entries: Sequence[Entry]) -> _Ending:
        if entries[-1] not in self._endings:
            self._endings[entries[-1]] = _Ending(sum(entry.outcome.work for entry in entries))
        return self._endings[entries[-1]]

    @staticmethod
    def _specialised(ending: _Ending, numbers: Numbers) -> Numbers:
        return [numbers[place] for place in ending.specialised]

    @staticmethod
    def _is_wanted(ending: _Ending, is_whole: bool) -> bool:
        return not ending.has_failed and ending.work >= (1 if is_whole else HEAVY)

    def _is_full(self, entries: Sequence[Entry]) -> str | None:
        if len(self.compilations) >= MOST_PROGRAMS:
            return f"there are {MOST_PROGRAMS} programs already"
        if _is_whole(entries) and self._whole_programs >= MOST_WHOLE_PROGRAMS:
            return f"there are {MOST_WHOLE_PROGRAMS} programs with a backward or an update already"
        return None

    @contextlib.contextmanager
    def _compiling(self, is_inference: bool = False) -> Iterator[None]:
        started = time.perf_counter()
        try:
            with (
                private.quiet_fake_tensors(),
                collecting_nothing(),
                clean_slate(),
                torch.set_grad_enabled(not is_inference),
            ):
                yield
        finally:
            self._seconds += time.perf_counter() - started

    def _compile_family(self, ending: _Ending, call: Call, numbers: Numbers) -> Program | None:
        """A program for any length. If there can be none, each length gets its own."""
        assert call.member
        (family, folding), cause = call.member, "a Python loop has another number of turns"
        if not {*folding.slots}.issuperset(call.live):
            return None
        try:
            cause = ending.programs[-1].why_not(call, numbers) if ending.programs else cause
            program = self._new_program(call, cause, fixed=False)
        except Untraceable:
            family.has_failed = True
            return None
        family.programs.append(program)
        return self._keep(program, ending)

    def _new_program(self, call: Call, cause: str, fixed: bool) -> Program:
        compilation = Compilation(cause, line=own_line(call.entries[0].line))
        try:
            with compilation.forward.compiling(f"the step at {compilation.line}"):
                return Program(call, self.options, compilation, fixed)
        except Overwritten:
            if call.member or not call.finds_loops:
                raise
        return self._new_program(call._replace(finds_loops=False), cause, fixed)

    def _keep(self, program: Program, ending: _Ending) -> Program:
        ending.programs.append(program)
        ending.is_spare = False
        self._whole_programs += _is_whole(program.entries)
        self.compilations.append(program.compilation)
        registry().compilations.append(program.compilation)
        return program

    def _compile(self, ending: _Ending, call: Call, numbers: Numbers) -> Program | None:
        cause = self._cause(ending, call, numbers)
        if ending.programs and not set(ending.programs[-1].outputs).issuperset(call.live):
            live = {*call.live, *ending.programs[-1].outputs}
            call = call._replace(live=live)
        varying = [
            start + place
            for entry, start in zip(
                call.entries, itertools.accumulate(map(len, call.numbers), initial=0), strict=False
            )
            for place in entry.varying
            if not entry.is_update
        ]
        for fixed in (False, True) if varying else (False,):
            try:
                program = self._new_program(call, cause, fixed)
                break
            except Untraceable as error:
                failure = error
        else:
            self._learn_from(failure, ending, call.entries)
            return None
        ending.specialised = sorted(
            {*ending.specialised, *(varying if fixed else program.specialised)}
        )
        ending.seen.append(self._specialised(ending, numbers))
        return self._keep(program, ending)

    def _cause(self, ending: _Ending, call: Call, numbers: Numbers) -> str:
        if ending.programs:
            return ending.programs[-1].why_not(call, numbers)
        compiled = {x for e in self._endings.values() for p in e.programs for x in p.entries}
        if call.entries[0] not in compiled:
            return "the second sight of its calls"
        fork = next((entry for entry in call.entries if entry not in compiled), None)
        return f"its calls differ from earlier ones at {fork.line}" if fork else "it is cut sooner"

    def _learn_from(self, failure: Untraceable, ending: _Ending, entries: Sequence[Entry]) -> None:
        """Later tapes are cut round the call at fault, so that the rest of them is compiled."""
        if isinstance(failure, NeedsCut) and failure.entries[0] is not entries[-1]:
            for entry in failure.entries:
                entry.cut_after = Remark(entry.line, str(failure))
        elif isinstance(failure, EntryFails):
            self.exclude(failure.entry, f"Weft cannot trace this call: {failure}")
        else:
            ending.has_failed = True
            self._complain(remark_here(f"a path runs in PyTorch, because {failure}"))

    def exclude(self, entry: Entry, cause: str) -> None:
        """From now on PyTorch runs the call."""
        assert entry.parent
        entry.parent.obstacles[entry.key] = cause
        for guide in [*entry.guides]:
            self._withdraw(guide)

    @staticmethod
    def _offer(guide: Guide) -> Guide:
        for entry in guide.entries:
            entry.guides.insert(0, guide)
        return guide

    @staticmethod
    def _withdraw(guide: Guide) -> None:
        """A tape that still follows it finds that it leads nowhere."""
        for entry in guide.entries:
            entry.guides.remove(guide)
        guide.entries = ()

    def _prune(self) -> None:
        """Forgets every path that has no program."""
        for last, ending in [*self._endings.items()]:
            if ending.is_spare:
                del self._endings[last]
                for guide in (*ending.sights, *ending.forecasts):
                    self._withdraw(guide)
        waiting = [self.root]
        while waiting:
            entry = waiting.pop()
            led = {key: [x for x in own if x.guides] for key, own in entry.children.items()}
            entry.children = {key: own for key, own in led.items() if own}
            waiting += itertools.chain(*entry.children.values())
        self._spare_entries = 0


def _bound(
    programs: Sequence[Program], call: Call, numbers: Numbers
) -> tuple[Program, Values] | None:
    for program in programs:
        if (values := program.bind(call, numbers)) is not None:
            return program, values
    return None


def _is_whole(entries: Sequence[Entry]) -> bool:
    return any(entry.is_update or entry.func is gradients.of_leaves for entry in entries)


def _vary_sizes(sight: Sight) -> None:
    """For `dynamic=True`: each size of an input, and each argument that equals one."""
    sizes: set[int] = set()
    for entry, numbers in zip(sight.entries, sight.numbers, strict=True):
        count = entry.argument_count
        for kind, (shape, _) in zip(entry.kinds, entry.layouts(numbers), strict=True):
            sizes.update(size for size in shape if size > 1 and isinstance(kind.layout, int))
        entry.varying.update(range(count, len(numbers)))
        entry.varying.update(
            n for n in range(count) if type(numbers[n]) is int and numbers[n] in sizes
        )
