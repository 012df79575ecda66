"""From the graph's sympy expressions to the IR's polynomials, and back."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import sympy

from torchweft.compat.private import Max, ShapeEnv, ValueRanges, int_oo
from torchweft.ir import index as ix
from torchweft.ir.index import Shape, Size

_UNKNOWN_HINT = 1024


class Sizes:
    def __init__(self, shape_env: Any) -> None:
        self._env = shape_env

    @classmethod
    def knowing(cls, facts: Mapping[sympy.Symbol, tuple[int | None, int | None]]) -> Sizes:
        """Away from a trace, from what `facts` gave there."""
        env = ShapeEnv()
        for symbol, (least, hint) in facts.items():
            if least is not None:
                env.var_to_range[symbol] = ValueRanges(least, int_oo)
            if hint is not None:
                env.add_backed_var_to_val(symbol, hint)
        return cls(env)

    def facts(self, symbols: Iterable[sympy.Symbol]) -> dict[Any, tuple[int | None, int | None]]:
        """The least value and the example's value of each integer, where they are known."""
        return {
            s: (self._least(s), self.hint(s) if s in self._env.backed_var_to_val else None)
            for s in symbols
            if s.is_integer
        }

    def _least(self, number: Any) -> int | None:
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
        return ix.Symbol(name, self._least(number), self.hint(number), number).index

    def shape(self, numbers: Sequence[Any]) -> Shape:
        return tuple(map(self.size, numbers))

    def hint(self, number: Any) -> int:
        if isinstance(number, int):
            return number
        known = self._env.backed_var_to_val
        hints = {s: known.get(s, sympy.Integer(_UNKNOWN_HINT)) for s in number.free_symbols}
        return int(number.xreplace(hints))

    def depends_on_data(self, size: Size) -> bool:
        symbols = getattr(source(size), "free_symbols", ())
        return any(symbol not in self._env.backed_var_to_val for symbol in symbols)

    def guard_at_most(self, size: Size, limit: Size) -> bool:
        """Whether `size <= limit`. A call that would answer otherwise is compiled anew."""
        room = limit - size
        if isinstance(room, int) or ix.is_nonnegative(room):
            return ix.is_nonnegative(room)
        return bool(self._env.evaluate_expr(sympy.Ge(source(room), 0), fallback_value=False))

    def at_least_zero(self, size: Size) -> Size:
        if isinstance(size, int):
            return max(size, 0)
        return size if ix.is_nonnegative(size) else self.size(Max(0, source(size)))


def source(size: Size) -> Any:
    """The size as a number or a sympy expression."""
    return ix.evaluate(size, lambda symbol: symbol.source)
