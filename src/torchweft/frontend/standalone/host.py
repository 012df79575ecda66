"""The arithmetic of a saved step's host: that of its Python and of its optimizers, in C."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from torchweft.core.errors import Unsavable
from torchweft.frontend.origins import warn_user
from torchweft.frontend.standalone.numbers import (
    LOSES_TRACK,
    Arithmetic,
    Condition,
    StandIn,
    kind_of,
)
from torchweft.frontend.standalone.program import SavedProgram
from torchweft.saving import formulas
from torchweft.saving.assembly import Assembly
from torchweft.saving.formulas import Number

_LEFT = (
    "{} left the range in which it takes the branch that was saved. "
    "Only the live step can compile itself anew"
)


class Host:
    def __init__(self, assembly: Assembly, arithmetic: Arithmetic) -> None:
        self._assembly, self._arithmetic = assembly, arithmetic
        self.sources: dict[str, int] = {}
        """The entry of each input among the stand-ins, by its name."""
        self.arguments: set[int] = set()
        """The entries that a call is given."""

    def number(self, value: Any) -> Number:
        if isinstance(value, StandIn):
            return Number(self._assembly.symbols[value.name].text, type(value.value))
        return formulas.constant(kind_of(value)(value))

    def bind(self, number: StandIn, entry: int) -> None:
        self._assembly.define(number.name, self._assembly.read(entry))
        self.sources[number.name] = entry

    def compute(self, is_late: bool) -> None:
        """In Python's order, so that a test still comes before the division that it protects."""
        assembly = self._assembly
        for step in self._arithmetic.steps:
            if isinstance(step, Condition):
                if not is_late:
                    self.assume(step.number)
            elif step.is_late == is_late:
                assembly.define(step.name, assembly.number(step.text))

    def assume(self, number: StandIn) -> None:
        condition = f"{self.number(number)} == {self.number(number.value)}"
        self._assembly.require(condition, _LEFT.format(self._arithmetic.subject(number)))

    def prepare(self, program: SavedProgram, entry_of: Callable[[int], int]) -> None:
        """Gives the program's symbols their values. `entry_of` takes the slot of an input."""
        assembly = self._assembly
        for name, number in program.symbols.items():
            assembly.symbols[name] = self.number(program.values[name] if number is None else number)
        for name, slots in program.items:
            first, *others = map(entry_of, slots)
            assembly.define(name, assembly.read(first))
            for other in others:
                pair = " and ".join(assembly.entries[n].name for n in (first, other))
                condition = f"{assembly.read(other)} == {assembly.read(first)}"
                assembly.require(condition, f"{pair} differ")
        for name, rounding, (expr,) in program.scalars.derived:
            dtype = str(rounding.args[0]).removeprefix("torch.")  # type: ignore[attr-defined]
            assembly.define(name, formulas.call(dtype, [assembly.number(expr)]))
        for fact, subject in program.scalars.conditions():
            assembly.require(assembly.number(fact), _LEFT.format(subject))

    def check(self, program: SavedProgram, counted: Mapping[int, Any], changed: set[int]) -> None:
        """`counted` has the next value of some entries, and the step changes all of `changed`."""
        subject = self._arithmetic.subject

        def follows(number: StandIn, entries: set[int]) -> bool:
            return not entries.isdisjoint(map(self.sources.get, number.roots))

        for name in sorted({*self._assembly.values.read, *program.sizes}):
            if (number := program.symbols.get(name)) is not None:
                follower = f"a size or a position in a tensor follows {subject(number)}"
                if follows(number, changed):
                    raise Unsavable(f"{follower}, which the step changes. Index with a tensor")
                condition = f"{self.number(number)} == {self.number(number.value)}"
                self._assembly.require(condition, f"{follower}, which must stay as it was saved")
        for entry, number in program.compiled_in:
            if follows(number, changed):
                raise Unsavable(
                    f"{entry.line}: this call is compiled for one value of {subject(number)}, "
                    "which the step changes. Compute with it on a tensor"
                )
        conditions = [step for step in self._arithmetic.steps if isinstance(step, Condition)]
        for number, line, is_branch in conditions:
            if not is_branch and follows(number, changed | self.arguments):
                raise Unsavable(f"{line}: {LOSES_TRACK.format(subject(number))}")
        counters = {name: counted[n] for name, n in self.sources.items() if n in counted}
        tested = {
            root
            for number, _, _ in conditions
            if not self._rises(number.outgrown, counters)
            for root in number.roots
            if root in counters and self._assembly.symbols[root].kind is int
        }
        for path in sorted(map(self._arithmetic.paths.__getitem__, tested)):
            warn_user(
                f"The step branches on {path}, which it changes. The saved step has only the "
                "branch of the next call, and raises when it comes to another"
            )

    def _rises(self, name: str | None, counters: Mapping[str, Any]) -> bool:
        new = counters.get(name or "")
        if not isinstance(new, StandIn) or new.count != name:
            return False
        return new.value > self._assembly.state[self.sources[new.count or ""]].item()
