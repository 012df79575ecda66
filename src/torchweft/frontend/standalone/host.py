"""The arithmetic of a saved step's host: that of its Python and of its optimizers, in C."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import sympy
from torch.fx import Node

from torchweft.core.errors import Unsavable
from torchweft.core.symbolic import first_spelling, frozen
from torchweft.frontend.origins import warn_user
from torchweft.frontend.standalone.numbers import LOSES_TRACK, Condition, NumberProxy, kind_of
from torchweft.frontend.standalone.trace import StepTrace
from torchweft.saving import formulas
from torchweft.saving.assembly import Assembly
from torchweft.saving.formulas import Number

_LEFT = (
    "{} left the range in which it takes the branch that was saved. "
    "Only the live step can compile itself anew"
)


class Host:
    def __init__(self, assembly: Assembly, trace: StepTrace) -> None:
        self._assembly, self._arithmetic, self._scalars = assembly, trace.arithmetic, trace.scalars
        self._taken = {first_spelling(x[1]).name: x for x in trace.calls.symbols.values()}
        """By the name of a symbol: its proxy, itself, and the line that first takes it."""
        self._rounded: dict[str, Any] = {
            name: (call, of) for name, call, of in trace.scalars.derived
        }
        self._conditions = [x for x in trace.arithmetic.steps if isinstance(x, Condition)]
        self._follows: dict[str, set[int]] = {}
        """The entries that each input among the proxies, and each symbol, is computed from."""
        self.sources: dict[str, int] = {}
        """The entry of each input among the proxies, by its name."""
        self.arguments: set[int] = set()
        """The entries that a call is given."""
        hints = trace.scalars.shape_env.backed_var_to_val
        assembly.values.update({x.name: (int if x.is_integer else float)(hints[x]) for x in hints})

    def number(self, value: Any) -> Number:
        if isinstance(value, NumberProxy):
            return Number(self._assembly.symbols[value.name].text, type(value.value))
        return formulas.constant(kind_of(value)(value))

    def bind(self, name: str, entry: int) -> None:
        self._assembly.define(name, self._assembly.read(entry))
        self.sources[name], self._follows[name] = entry, {entry}

    def before_the_program(self, entries: Mapping[Node, int]) -> None:
        assembly = self._assembly
        for name, nodes in self._scalars.items:
            first, *others = map(entries.__getitem__, nodes)
            self.bind(name, first)
            for other in others:
                pair = " and ".join(assembly.entries[n].name for n in (first, other))
                condition = f"{assembly.read(other)} == {assembly.read(first)}"
                assembly.require(condition, f"{pair} differ")
        # In Python's order, so that a test still comes before the division that it protects.
        for step in self._arithmetic.steps:
            if isinstance(step, Condition):
                self.assume(step.number)
            elif not step.is_late:
                if step.call is None:
                    self._follows[step.name] = self._define_symbols(step.formula)
                assembly.define(step.name, assembly.number(step.formula))
        for symbol in self._scalars.shape_env.backed_var_to_val:
            self._define_symbols(symbol)
        for fact in self._scalars.facts():
            assembly.require(assembly.number(fact), _LEFT.format(self._scalars.subject_of(fact)))

    def after_the_program(self) -> None:
        for step in self._arithmetic.steps:
            if isinstance(step, NumberProxy) and step.is_late:
                self._assembly.define(step.name, self._assembly.number(step.formula))

    def _define_symbols(self, expr: Any) -> set[int]:
        """Gives the entries that the expression follows."""
        assembly, names = self._assembly, sorted(x.name for x in sympy.sympify(expr).free_symbols)
        for name in (name for name in names if name not in self._follows):
            if name in self._taken:
                assembly.symbols[name] = self.number(self._taken[name][0])
                self._follows[name] = self._entries_of(self._taken[name][0])
            else:
                rounding, (inner,) = self._rounded[name]
                self._follows[name] = self._define_symbols(inner)
                dtype = str(rounding.args[0]).removeprefix("torch.")
                assembly.define(name, formulas.call(dtype, [assembly.number(inner)]))
        return set().union(*map(self._follows.__getitem__, names))

    def _entries_of(self, number: NumberProxy) -> set[int]:
        return set().union(*map(self._follows.__getitem__, number.roots))

    def assume(self, number: NumberProxy) -> None:
        condition = f"{self.number(number)} == {self.number(number.value)}"
        self._assembly.require(condition, _LEFT.format(self._arithmetic.subject(number)))

    def check(self, changed: set[int]) -> None:
        """Refuses what is compiled for one value of an entry that the step changes."""
        assembly, subject = self._assembly, self._arithmetic.subject
        for name, value in assembly.values.read.items():
            paths = sorted(f"`{assembly.entries[n].name}`" for n in self._follows[name])
            follower = f"a size or a position in a tensor follows {' or '.join(paths)}"
            if self._follows[name] & changed:
                raise Unsavable(f"{follower}, which the step changes. Index with a tensor")
            condition = f"{assembly.symbols[name]} == {self.number(value)}"
            assembly.require(condition, f"{follower}, which must stay as it was saved")
        for name, (number, symbol, line) in self._taken.items():
            if self._follows[name] & changed and not isinstance(frozen(symbol), sympy.Basic):
                raise Unsavable(
                    f"{line}: this call is compiled for one value of {subject(number)}, "
                    "which the step changes. Compute with it on a tensor"
                )
        for number, line, is_branch in self._conditions:
            if not is_branch and self._entries_of(number) & (changed | self.arguments):
                raise Unsavable(f"{line}: {LOSES_TRACK.format(subject(number))}")

    def warn_of_branches(self, counted: Mapping[int, Any]) -> bool:
        """`counted` has the next value of each number that the step replaces.

        Says whether later calls may take another branch.
        """
        counters = {name: counted[n] for name, n in self.sources.items() if n in counted}
        tested = {
            root
            for number, _, _ in self._conditions
            if not self._rises(number.outgrown, counters)
            for root in number.roots
            if root in counters and self._assembly.symbols[root].kind is int
        }
        for path in sorted(map(self._arithmetic.paths.__getitem__, tested)):
            warn_user(
                f"The step branches on {path}, which it changes. The saved step has only the "
                "branch of the next call, and raises when it comes to another"
            )
        return bool(tested) or any(x.roots - {*self.sources} for x, _, _ in self._conditions)

    def _rises(self, name: str | None, counters: Mapping[str, Any]) -> bool:
        new = counters.get(name or "")
        if not isinstance(new, NumberProxy) or new.count != name:
            return False
        return new.value > self._assembly.state[self.sources[new.count or ""]].item()
