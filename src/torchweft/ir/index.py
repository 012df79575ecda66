"""Sizes and indices: integer polynomials over atoms, always in a normal form.

A constant is a plain `int`, so static sizes cost nothing. A size holds only `Symbol`s; an index
may hold any atom. Two indices that compare equal are equal; the converse is best effort.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias, TypeVar

T = TypeVar("T")
Index: TypeAlias = "int | Polynomial"
Size: TypeAlias = "int | Polynomial"
Shape: TypeAlias = "tuple[Size, ...]"
Monomial: TypeAlias = "tuple[Atom, ...]"


class Atom:
    """A factor of a monomial. Unless it says otherwise, it lies in `range(extent)`."""

    extent: Size

    @property
    def operands(self) -> tuple[Index, ...]:
        return ()

    @property
    def bounds(self) -> tuple[Size, Size] | None:
        return 0, self.extent - 1

    @property
    def index(self) -> Polynomial:
        return Polynomial({(self,): 1})

    def rebuilt(self, *operands: Index) -> Index:
        return self.index


@dataclass(frozen=True)
class Symbol(Atom):
    """An integer known at run time. The host computes it from `source`."""

    name: str
    least: int | None = field(compare=False)
    hint: int = field(compare=False)
    source: Any = field(compare=False)
    depends_on_data: bool = field(default=False, compare=False)
    """If so, its `hint` is only a guess."""

    @property
    def bounds(self) -> tuple[Size, Size]:
        return self.index, self.index

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class Axis(Atom):
    """The counter of the loop at `position`, outermost first."""

    position: int
    extent: Size

    def __str__(self) -> str:
        return f"i{self.position}"


@dataclass(frozen=True, eq=False)
class Trip(Atom):
    """The counter of a loop around whole kernels. Each such loop has its own."""

    extent: Size

    def __str__(self) -> str:
        return "trip"


@dataclass(frozen=True)
class _Operation(Atom):
    inner: Index
    extent: Size

    @property
    def operands(self) -> tuple[Index, ...]:
        return (self.inner,)


class Quotient(_Operation):
    """`inner // extent`."""

    @property
    def bounds(self) -> tuple[Size, Size] | None:
        known = bounds(self.inner)
        if known is None or not is_nonnegative(known[0]):
            return None
        greatest = floordiv(known[1], self.extent)
        return 0, (greatest if is_size(greatest) else known[1])

    def rebuilt(self, *operands: Index) -> Index:
        return floordiv(operands[0], self.extent)

    def __str__(self) -> str:
        return f"(({self.inner}) // ({self.extent}))"


class Remainder(_Operation):
    """`inner % extent`."""

    def rebuilt(self, *operands: Index) -> Index:
        return modulo(operands[0], self.extent)

    def __str__(self) -> str:
        return f"(({self.inner}) % ({self.extent}))"


class Masked(_Operation):
    """`inner` where it lies in `range(extent)`. Elsewhere a load at it gives zero."""

    def rebuilt(self, *operands: Index) -> Index:
        return masked(operands[0], self.extent)

    def __str__(self) -> str:
        return f"masked({self.inner}, {self.extent})"


class Polynomial:
    """Compiling is mostly arithmetic on these, so each remembers what it has been asked."""

    __slots__ = ("_atoms", "_hash", "answers", "terms")

    def __init__(self, terms: dict[Monomial, int]) -> None:
        self.terms = terms
        self.answers: dict[Hashable, Any] | None = None
        self._hash: int | None = None
        self._atoms: tuple[Atom, ...] | None = None

    @property
    def atoms(self) -> tuple[Atom, ...]:
        if self._atoms is None:
            found: list[Atom] = []
            for monomial in self.terms:
                for atom in monomial:
                    found.append(atom)
                    for operand in atom.operands:
                        found += atoms(operand)
            self._atoms = tuple(found)
        return self._atoms

    def __hash__(self) -> int:
        if self._hash is None:
            self._hash = hash(frozenset(self.terms.items()))
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Polynomial) and self.terms == other.terms

    def __add__(self, other: Index) -> Index:
        return _collect(terms(other), self.terms) if other else self

    def __mul__(self, other: Index) -> Index:
        if not isinstance(other, Polynomial):
            if other in (0, 1):
                return self if other else 0
            return Polynomial({monomial: x * other for monomial, x in self.terms.items()})
        return _collect(
            (tuple(sorted(a + b, key=_factor_order)) if a and b else a + b, x * y)
            for a, x in self.terms.items()
            for b, y in other.terms.items()
        )

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Index:
        return self * -1

    def __sub__(self, other: Index) -> Index:
        return self + -other

    def __rsub__(self, other: Index) -> Index:
        return -self + other

    def __repr__(self) -> str:
        return show(self, str)


def remembered(question: Callable[..., T], index: Index, *details: Hashable) -> T:
    """`question(index, *details)`. The nests of repeated layers share their indices."""
    if not isinstance(index, Polynomial):
        return question(index, *details)
    answers = index.answers = index.answers or {}
    if (key := (question, details)) not in answers:
        answers[key] = question(index, *details)
    return answers[key]


def _factor_order(atom: Atom) -> tuple[bool, str]:
    return not isinstance(atom, Symbol), str(atom)


def _collect(
    pairs: Iterable[tuple[Monomial, int]], start: dict[Monomial, int] | None = None
) -> Index:
    summed = start.copy() if start else {}
    for monomial, factor in pairs:
        summed[monomial] = summed.get(monomial, 0) + factor
    if 0 in summed.values():
        summed = {monomial: factor for monomial, factor in summed.items() if factor}
    return Polynomial(summed) if any(summed) else summed.get((), 0)


def terms(index: Index) -> Iterable[tuple[Monomial, int]]:
    if isinstance(index, Polynomial):
        return index.terms.items()
    return [((), index)] if index else []


def show(index: Index, show_atom: Callable[[Atom], str]) -> str:
    parts = (
        "*".join([*([str(factor)] if factor != 1 or not atoms else []), *map(show_atom, atoms)])
        for atoms, factor in terms(index)
    )
    return " + ".join(parts).replace("+ -", "- ") or "0"


def atoms(index: Index) -> tuple[Atom, ...]:
    """Every atom, nested ones included."""
    return index.atoms if isinstance(index, Polynomial) else ()


def replace(index: Index, rule: Callable[[Atom], Index]) -> Index:
    """Put `rule(atom)` in the place of each top-level atom."""
    if isinstance(index, int):
        return index
    return total([product(map(rule, monomial), factor) for monomial, factor in index.terms.items()])


def product(factors: Iterable[Index], start: Index = 1) -> Index:
    return math.prod(factors, start=start)


def total(parts: Iterable[Index]) -> Index:
    present = [part for part in parts if part]
    if len(present) == 1:
        return present[0]
    return _collect([pair for part in present for pair in terms(part)])


def axes(extents: Sequence[Size], first: int = 0) -> tuple[Index, ...]:
    """One loop counter for each extent; a loop of one step counts nothing."""
    return tuple(0 if e == 1 else Axis(first + i, e).index for i, e in enumerate(extents))


def is_size(index: Index) -> bool:
    return all(isinstance(atom, Symbol) for atom in atoms(index))


def evaluate(size: Size, value: Callable[[Any], int]) -> int:
    if isinstance(size, int):
        return size
    return sum(factor * math.prod(map(value, atoms)) for atoms, factor in size.terms.items())


def value_at(size: Size, known: Mapping[Any, int] | None) -> int:
    """The size where the symbols have these values, or those of the example call."""

    def value(atom: Atom) -> int:
        if isinstance(atom, Symbol):
            return atom.hint if known is None else known[atom]
        assert isinstance(atom, Quotient)
        return value_at(atom.inner, known) // value_at(atom.extent, known)

    return evaluate(size, value)


def hint(size: Size) -> int:
    """The size in the example call. It may steer a choice, never a result."""
    return size if isinstance(size, int) else value_at(size, None)


def is_nonnegative(size: Size) -> bool:
    """Whether `size >= 0` is certain."""
    if isinstance(size, int):
        return size >= 0
    least = {s: s.least if isinstance(s, Symbol) else None for s in atoms(size)}
    if None in least.values():
        return False
    shifted = replace(size, lambda symbol: symbol.index + (least[symbol] or 0))
    return all(factor >= 0 for _, factor in terms(shifted))


def bounds(index: Index) -> tuple[Size, Size] | None:
    """The least and the greatest value, or None where they are not known."""
    low: Size = 0
    high: Size = 0
    for monomial, factor in terms(index):
        least: Size = factor
        greatest: Size = factor
        varies = not all(isinstance(atom, Symbol) for atom in monomial)
        for atom in monomial:
            known = atom.bounds
            if known is None or (varies and not is_nonnegative(known[0])):
                return None
            least, greatest = least * known[0], greatest * known[1]
        if factor < 0:
            least, greatest = greatest, least
        low, high = low + least, high + greatest
    return low, high


def is_within(index: Index, extent: Size) -> bool:
    """Whether `0 <= index < extent` is certain."""
    known = bounds(index)
    return known is not None and is_nonnegative(known[0]) and is_nonnegative(extent - 1 - known[1])


def _without(monomial: Monomial, factors: Monomial) -> Monomial | None:
    rest = list(monomial)
    for factor in factors:
        if factor not in rest:
            return None
        rest.remove(factor)
    return tuple(rest)


def _split(index: Index, divisor: Size) -> tuple[Index, Index]:
    """`(q, r)` with `index == q * divisor + r`, where `q` takes every term that it can."""
    if isinstance(index, int) and isinstance(divisor, int):
        return divmod(index, divisor)
    (lead, scale), *others = sorted(terms(divisor), key=lambda term: -len(term[0]))
    quotient = _collect(
        (rest, factor // scale)
        for monomial, factor in terms(index)
        if (rest := _without(monomial, lead)) is not None and (factor % scale == 0 or not monomial)
    )
    remainder = index - quotient * divisor
    if others and len(list(terms(remainder))) > len(list(terms(index))):
        return 0, index
    return quotient, remainder


def exact_quotient(size: Index, divisor: Size) -> Index | None:
    if divisor == 0:
        return None
    quotient, remainder = _split(size, divisor)
    return quotient if remainder == 0 else None


def gcd(a: Size, b: Size) -> Size:
    """A common divisor: the greatest where both are single terms."""
    if isinstance(a, int) and isinstance(b, int):
        return math.gcd(a, b)
    for small, large in ((a, b), (b, a)):
        if exact_quotient(large, small) is not None:
            return small
    monomials, factors = zip(*terms(a), *terms(b), strict=True)
    common = Counter(monomials[0])
    for monomial in monomials:
        common &= Counter(monomial)
    return product([math.gcd(*factors), *(atom.index for atom in common.elements())])


def sole_atom(index: Index) -> Atom | None:
    match list(terms(index)):
        case [((atom,), 1)]:
            return atom
    return None


def floordiv(index: Index, divisor: Size) -> Index:
    if divisor == 0:
        return 0  # Only loops of no steps divide by an empty extent.
    quotient, rest = _split(index, divisor)
    if rest == 0 or is_within(rest, divisor):
        return quotient
    if is_within(rest + divisor, divisor):
        return quotient - 1
    if isinstance(nested := sole_atom(rest), Quotient):
        return quotient + floordiv(nested.inner, nested.extent * divisor)
    # In (8*i + j) // 32 with j < 8, j cannot carry: the result is i // 4.
    for monomial, factor in terms(rest):
        step = product([abs(factor), *(a.index for a in monomial if isinstance(a, Symbol))])
        if step != 1 and (fewer := exact_quotient(divisor, step)) is not None:
            coarse, fine = _split(rest, step)
            if is_within(fine, step):
                return quotient + floordiv(coarse, fewer)
    return quotient + Quotient(rest, divisor).index


def modulo(index: Index, divisor: Size) -> Index:
    if divisor == 0:
        return 0
    rest = _split(index, divisor)[1]
    quotient = floordiv(rest, divisor)
    if is_size(quotient):
        return rest - quotient * divisor
    return Remainder(rest, divisor).index


def without_remainders(index: Index) -> Index:
    """Spell `x % d` as `x - x // d * d`, so that the pieces of a reshaped index join again."""

    def spelled(atom: Atom) -> Index:
        if not isinstance(atom, Remainder):
            return atom.index
        return without_remainders(atom.inner) - floordiv(atom.inner, atom.extent) * atom.extent

    return replace(index, spelled) if Remainder in map(type, atoms(index)) else index


def masked(index: Index, extent: Size) -> Index:
    return index if is_within(index, extent) else Masked(index, extent).index


def coefficient(index: Index, atom: Atom) -> Index:
    """What multiplies `atom` at the top level of `index`."""
    return _collect(
        (rest, factor)
        for monomial, factor in terms(index)
        if (rest := _without(monomial, (atom,))) is not None
    )


def unmasked(index: Index) -> Index:
    if Masked not in map(type, atoms(index)):
        return index
    return replace(index, lambda a: unmasked(a.inner) if isinstance(a, Masked) else a.index)


def span(shape: Sequence[Size], strides: Sequence[Size]) -> Size:
    """How many elements lie from a strided tensor's first to its last."""
    return 0 if 0 in shape else 1 + total((n - 1) * s for n, s in zip(shape, strides, strict=True))


def may_overlap(shape: Sequence[Size], strides: Sequence[Size]) -> bool:
    """False only if, in the example call, each element of a strided tensor has its own place."""
    reach = 0
    for stride, size in sorted(zip(map(abs, map(hint, strides)), map(hint, shape), strict=True)):
        if size > 1 and stride <= reach:
            return True
        reach += stride * max(size - 1, 0)
    return False


def flat_offset(coordinates: Sequence[Index], strides: Sequence[Size]) -> Index:
    return without_remainders(total(c * s for c, s in zip(coordinates, strides, strict=True)))


def dense_strides(shape: Sequence[Size], order: Sequence[int] | None = None) -> Shape:
    """Strides with no gaps; `order` lists the dimensions from the slowest to the fastest."""
    strides: list[Size] = [1] * len(shape)
    step: Size = 1
    for dim in reversed(range(len(shape)) if order is None else order):
        strides[dim], step = step, step * shape[dim]
    return tuple(strides)


def unravel(position: Index, shape: Sequence[Size]) -> tuple[Index, ...]:
    """The row-major coordinates of `position`."""
    quotients = [floordiv(position, stride) for stride in dense_strides(shape)]
    return (*quotients[:1], *map(modulo, quotients[1:], shape[1:]))
