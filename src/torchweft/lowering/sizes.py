"""From the graph's sympy expressions to the IR's polynomials, and back."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import sympy

from torchweft.compat.private import Max, QuietShapeEnv, ValueRanges, int_oo, set_range
from torchweft.ir import index as ix
from torchweft.ir.index import Shape, Size

_UNKNOWN_HINT, _OUT_OF = 1024, "_of_"
Facts = Mapping[sympy.Symbol, tuple[Any, Any, Any]]
"""The least, the greatest and the example's value of each symbol, or None where it is unknown."""


class Sizes:
    def __init__(self, shape_env: Any) -> None:
        self._env = shape_env

    @classmethod
    def knowing(cls, facts: Facts) -> Sizes:
        """Away from a trace, from what `facts` gave there."""
        env = QuietShapeEnv()
        for symbol, (least, most, hint) in facts.items():
            infinity = int_oo if symbol.is_integer else sympy.oo
            bounds = -infinity if least is None else least, infinity if most is None else most
            set_range(env, symbol, ValueRanges(*bounds))
            if hint is not None:
                env.backed_var_to_val[symbol] = sympy.sympify(hint)
        return cls(env)

    def facts(self, symbols: Iterable[sympy.Symbol] | None = None) -> Facts:
        """By default, of every symbol."""

        def plain(number: Any) -> Any:
            if getattr(number, "is_Integer", False):
                return int(number)
            return float(number) if getattr(number, "is_Float", False) else None

        hints, traced = self._env.backed_var_to_val, self._env.var_to_range
        symbols = traced if symbols is None else filter(traced.__contains__, symbols)
        bounds = {symbol: self._env.bound_sympy(symbol) for symbol in symbols}
        return {s: (plain(x.lower), plain(x.upper), plain(hints.get(s))) for s, x in bounds.items()}

    def _least(self, number: Any) -> int | None:
        if not number.free_symbols <= self._env.var_to_range.keys():  # It has a count.
            return 1 if number.is_positive else None
        lower = self._env.bound_sympy(number).lower
        return int(lower) if lower.is_Integer and lower >= 0 else None

    def size(self, number: Any) -> Size:
        """What is not a polynomial becomes one more symbol, which the host evaluates."""
        if isinstance(number, int | ix.Polynomial):
            return number
        if number.is_Integer:
            return int(number)
        if number.is_Add:
            return ix.total(map(self.size, number.args))
        if number.is_Mul and all(factor.is_integer for factor in number.args):
            return ix.product(map(self.size, number.args))
        if number.is_Pow and number.exp.is_Integer and number.exp > 0:
            return ix.product([self.size(number.base)] * int(number.exp))
        name = str(number) if number.is_Symbol else f"[{number}]"
        least, hint = self._least(number), self.hint(number)
        return ix.Symbol(name, least, hint, number, self._is_unbacked(number)).index

    def new_count(self, number: int, most: Size) -> Size:
        """A symbol that the program itself binds. Its name holds all that is known of it."""
        name = f"rows{number}{_OUT_OF}{ix.hint(most)}"
        return self.size(sympy.Symbol(name, integer=True, positive=True))

    def shape(self, numbers: Sequence[Any]) -> Shape:
        return tuple(map(self.size, numbers))

    def hint(self, number: Any) -> int:
        if isinstance(number, int):
            return number
        known = self._env.backed_var_to_val
        hints = {s: known.get(s, _guess(s)) for s in number.free_symbols}
        return int(number.xreplace(hints))

    def depends_on_data(self, size: Size) -> bool:
        return self._is_unbacked(source(size))

    def _is_unbacked(self, number: Any) -> bool:
        symbols = getattr(number, "free_symbols", ())
        return any(symbol not in self._env.backed_var_to_val for symbol in symbols)

    def holds(self, condition: Any) -> bool:
        """Whether it is true in the example call. False where that depends on data."""
        with self._env.suppress_guards():
            return bool(self._env.evaluate_expr(condition, fallback_value=False))

    def guard(self, conditions: Iterable[Any]) -> None:
        """A call for which one of them comes out otherwise is compiled anew."""
        for condition in conditions:
            self._env.evaluate_expr(condition, fallback_value=False)

    def at_least_zero(self, size: Size) -> Size:
        if isinstance(size, int):
            return max(size, 0)
        return size if ix.is_nonnegative(size) else self.size(Max(0, source(size)))


def _guess(symbol: sympy.Symbol) -> sympy.Integer:
    """Schedules are chosen for a list that has every row."""
    return sympy.Integer(symbol.name.partition(_OUT_OF)[2] or _UNKNOWN_HINT)


def source(size: Size) -> Any:
    """The size as a number or a sympy expression."""
    return ix.evaluate(size, lambda symbol: symbol.source)
