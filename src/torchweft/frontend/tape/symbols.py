"""The numbers of a path that have varied, as symbols, and the test that others fit those."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import sympy

from torchweft.core.symbolic import Values, evaluator, first_spelling
from torchweft.frontend.tape.entries import Entry, Numbers
from torchweft.frontend.tape.scalars import Scalars


class Symbols:
    """Numbers that have been equal at each sight share a symbol, as a size and its `view` do."""

    def __init__(self, scalars: Scalars) -> None:
        self._scalars = scalars
        self._shared: dict[Any, Any] = {}
        self.made: list[Any] = []

    def of(self, entry: Entry, numbers: Numbers, fixed: bool = False) -> Numbers:
        """With `fixed`, only an optimizer's settings become symbols."""
        result = list(numbers)
        if entry.is_update:
            origin = "a setting of the optimizer"
            return [self._new(self._scalars.symbol(number, origin)) for number in numbers]
        if fixed or not entry.varying:
            return result
        at = entry.argument_count
        for rank in (kind.layout for kind in entry.kinds if isinstance(kind.layout, int)):
            self._layout(entry, result, at, rank)
            at += 2 * rank
        for n in filter(entry.varying.__contains__, range(entry.argument_count)):
            result[n] = self._symbol(entry, n, numbers[n], is_size=False)
        return result

    def _layout(self, entry: Entry, numbers: Numbers, at: int, rank: int) -> None:
        """A stride is a product of sizes where it can be, so that a dense tensor stays dense."""
        shape, strides = numbers[at : at + rank], numbers[at + rank : at + 2 * rank]
        spans: dict[int, Any] = {1: 1}
        for dim in sorted(range(rank), key=lambda dim: (strides[dim], shape[dim] != 1, -dim)):
            size, stride = at + dim, at + rank + dim
            if size in entry.varying and shape[dim] > 1:
                numbers[size] = self._symbol(entry, size, shape[dim], is_size=True)
            if strides[dim] in spans:
                numbers[stride] = spans[strides[dim]]
            elif stride in entry.varying and strides[dim] > 1:
                numbers[stride] = self._symbol(entry, stride, strides[dim], is_size=True)
            if shape[dim] > 1 and strides[dim]:
                spans[strides[dim] * shape[dim]] = numbers[stride] * numbers[size]

    def _symbol(self, entry: Entry, place: int, number: Any, is_size: bool) -> Any:
        first = entry.first_numbers[place]
        history, origin = (type(number), first, number), f"a number at {entry.line}"
        # Sizes that have never varied may be equal by chance.
        if history in self._shared and not (is_size and first == number):
            return self._shared[history]
        make = self._scalars.size if type(number) is int and number > 1 else self._scalars.symbol
        symbol = self._new(make(number, origin))
        self._shared.setdefault(history, symbol)
        return symbol

    def _new(self, symbol: Any) -> Any:
        self.made.append(symbol)
        return symbol


class Pattern:
    """Reads the values of symbols from concrete numbers, and checks the rest against them."""

    def __init__(self, numbers: Sequence[Any], bound: set[str]) -> None:
        """`bound` names the symbols that earlier patterns read. This one's are added to it."""
        exprs = [*map(first_spelling, numbers)]
        self.places: dict[str, int] = {}
        for place, expr in enumerate(exprs):
            if isinstance(expr, sympy.Symbol) and expr.name not in bound:
                bound.add(expr.name)
                self.places[expr.name] = place
        self._expected = evaluator(exprs)

    def fits(self, numbers: Sequence[Any], values: Values) -> bool:
        for name, place in self.places.items():
            values[name] = numbers[place]
        return self._expected(values) == tuple(numbers)
