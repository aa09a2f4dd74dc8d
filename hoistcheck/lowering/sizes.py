"""Sizes that may be known only in a call: integer expressions in symbols.

An expression is a sum of products of atoms. An atom is a symbol, or an operation that has no such
form, such as a rounded quotient. A sum inside a product stays one atom, so that a product can be
divided again factor by factor.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache, cached_property
from itertools import count
from typing import Literal

_serials = count()

Bounds = tuple[float, float]
"""The least and the greatest value. Each is an integer or an infinity."""
Verb = Literal["sum", "floor", "min", "select", "zero", "nonnegative"]


@dataclass(frozen=True, eq=False)
class Symbol:
    """A number that a call gives: a size of an input, or else one that depends on values."""

    description: str
    bounds: Bounds = (0, math.inf)
    is_input: bool = False
    serial: int = field(default_factory=_serials.__next__)


@dataclass(frozen=True, eq=False)
class Operation:
    """Equal operations are the same object."""

    verb: Verb
    operands: tuple["Size", ...]
    serial: int = field(default_factory=_serials.__next__)


Atom = Symbol | Operation
Monomial = tuple[Atom, ...]


@dataclass(frozen=True)
class Expression:
    """A size that is not a plain number."""

    terms: tuple[tuple[Monomial, int], ...]
    constant: int = 0

    @cached_property
    def atoms(self) -> frozenset[Atom]:
        """Those inside other atoms too."""
        found = {atom for monomial, _ in self.terms for atom in monomial}
        for atom in list(found):
            for operand in atom.operands if isinstance(atom, Operation) else ():
                found.update(atoms_in(operand))
        return frozenset(found)

    def __add__(self, other: "Size") -> "Size":
        if not isinstance(other, int | Expression):
            return NotImplemented
        totals = Counter(dict(self.terms))
        totals.update(dict(_terms(other)))
        return _expression(totals, self.constant + _constant(other))

    def __mul__(self, other: "Size") -> "Size":
        if not isinstance(other, int | Expression):
            return NotImplemented
        if isinstance(other, int):
            return _expression({m: n * other for m, n in self.terms}, self.constant * other)
        (first, left), (second, right) = factors(self), factors(other)
        return _product(first * second, left + right)

    def __neg__(self) -> "Size":
        return self * -1

    def __sub__(self, other: "Size") -> "Size":
        return self + -other if isinstance(other, int | Expression) else NotImplemented

    def __rsub__(self, other: "Size") -> "Size":
        return -self + other

    def __floordiv__(self, other: "Size") -> "Size":
        return quotient(self, other)

    def __rfloordiv__(self, other: "Size") -> "Size":
        return quotient(other, self)

    def __mod__(self, other: "Size") -> "Size":
        return self - self // other * other

    def __rmod__(self, other: "Size") -> "Size":
        return other - other // self * self

    __radd__, __rmul__ = __add__, __mul__

    def __bool__(self) -> bool:
        raise TypeError("the size is known only in a call")

    def __str__(self) -> str:
        parts = [
            " * ".join([str(factor)] * (factor != 1) + [_spelled(atom) for atom in monomial])
            for monomial, factor in self.terms
        ]
        parts += [str(self.constant)] if self.constant else []
        return " + ".join(parts).replace("+ -", "- ").replace("- 1 * ", "- ")


Size = int | Expression
"""A truth value is a size too, of 0 or 1."""


def of(atom: Atom) -> Size:
    """Returns an atom as a size."""
    return _product(1, (atom,))


def new_symbol(description: str, within: Bounds = (0, math.inf), *, is_input: bool = False) -> Size:
    return of(Symbol(description, within, is_input))


def next_serial() -> int:
    """Returns a number that is below the serial of every later atom."""
    return next(_serials)


def atoms_in(size: Size) -> frozenset[Atom]:
    return frozenset() if isinstance(size, int) else size.atoms


def symbols_in(size: Size) -> list[Symbol]:
    found = (atom for atom in atoms_in(size) if isinstance(atom, Symbol))
    return sorted(found, key=_serial)


def depends_on_values(size: Size) -> bool:
    return not all(symbol.is_input for symbol in symbols_in(size))


def product(sizes: Iterable[Size]) -> Size:
    total: Size = 1
    for size in sizes:
        total = total * size
    return total


def factors(size: Size) -> tuple[int, Monomial]:
    """Returns a size as a number times some atoms."""
    if isinstance(size, int):
        return size, ()
    if len(size.terms) == 1 and not size.constant:
        return size.terms[0][1], size.terms[0][0]
    common = math.gcd(size.constant, *(factor for _, factor in size.terms))
    common = common if size.terms[0][1] > 0 else -common
    rest = _expression({m: factor // common for m, factor in size.terms}, size.constant // common)
    return common, (_operation("sum", (rest,)),)


def quotient(dividend: Size, divisor: Size) -> Size:
    """Divides, rounding down. The divisor must be positive in a valid call."""
    if isinstance(dividend, int) and isinstance(divisor, int):
        return dividend // divisor
    (top, above), (bottom, below) = factors(dividend), factors(divisor)
    shared, common = Counter(above) & Counter(below), math.gcd(top, bottom)
    over = _product(top // common, tuple((Counter(above) - shared).elements()))
    under = _product(bottom // common, tuple((Counter(below) - shared).elements()))
    # What was cancelled may be negative, as 5 - n is spelled -1 * (n - 5).
    if bounds(under)[0] >= 0 or all(bounds(of(atom))[0] >= 0 for atom in shared):
        dividend, divisor = over, under
    elif bounds(under)[1] <= 0:
        dividend, divisor = -over, -under
    if divisor == 1 or dividend == 0:
        return dividend
    if not isinstance(divisor, int) or divisor < 0:
        return of(_operation("floor", (dividend, divisor)))
    terms = dict(_terms(dividend))
    whole = _expression(
        {m: factor // divisor for m, factor in terms.items() if factor % divisor == 0},
        _constant(dividend) // divisor,
    )
    rest = dividend - whole * divisor
    low, high = bounds(rest)
    if math.isfinite(high - low) and low // divisor == high // divisor:
        return whole + int(low // divisor)
    for monomial, factor in _terms(rest):
        inner = monomial[0]
        if factor == len(monomial) == 1 and isinstance(inner, Operation) and inner.verb == "floor":
            # Two strides in a row are one division.
            first, step = inner.operands
            if isinstance(step, int) and step > 0:
                return whole + quotient(first + (rest - of(inner)) * step, step * divisor)
    return whole + of(_operation("floor", (rest, divisor)))


def rounded_up(dividend: Size, divisor: Size) -> Size:
    return quotient(dividend + divisor - 1, divisor)


def minimum(first: Size, second: Size) -> Size:
    low, high = bounds(first - second)
    if high <= 0 or _is_least_of(first, second):
        return first
    if low >= 0 or _is_least_of(second, first):
        return second
    return of(_operation("min", tuple(sorted((first, second), key=_order))))


def maximum(first: Size, second: Size) -> Size:
    result = first + second - minimum(first, second)
    facts().note_at_least(result, max(bounds(first)[0], bounds(second)[0]))
    return result


def at_least(size: Size, other: Size) -> Size:
    """Returns whether one size is at least another."""
    low, high = bounds(size - other)
    if low >= 0 or _is_least_of(other, size):
        return 1
    return 0 if high < 0 else of(_operation("nonnegative", (size - other,)))


def equal(size: Size, other: Size) -> Size:
    difference = size - other
    low, high = bounds(difference)
    if isinstance(difference, int) or low > 0 or high < 0:
        return int(difference == 0)
    return of(_operation("zero", (difference if difference.terms[0][1] > 0 else -difference,)))


def select(condition: Size, first: Size, second: Size) -> Size:
    if isinstance(condition, int) or first == second:
        return second if condition == 0 else first
    return of(_operation("select", (condition, first, second)))


def either(first: Size, second: Size) -> Size:
    return 1 - (1 - first) * (1 - second)


def bounds(size: Size) -> Bounds:
    return facts().bounds(size)


def resolved(size: Size) -> Size:
    """Returns the one spelling of all sizes that are known to be equal here."""
    return facts().resolved(size)


class Facts:
    """What the checks so far have established, at one place of a function."""

    def __init__(self, outer: "Facts | None" = None) -> None:
        self._equals: dict[Atom, Size] = dict(outer._equals) if outer else {}
        self._least: dict[object, float] = dict(outer._least) if outer else {}
        self._known: dict[Atom, Bounds] = {}

    def learn(self, condition: Size) -> None:
        """Takes a condition to hold from here on."""
        factor, atoms = factors(condition)
        for atom in atoms if factor == 1 else ():
            if isinstance(atom, Operation) and atom.verb == "zero":
                self._learn_zero(self.resolved(atom.operands[0]))
            elif isinstance(atom, Operation) and atom.verb == "nonnegative":
                self.note_at_least(atom.operands[0], 0)
        self._learn_zero(self.resolved(condition) - 1)

    def note_at_least(self, size: Size, least: float) -> None:
        if isinstance(size, Expression):
            least -= size.constant
            if least > self._least.get(size.terms, -math.inf):
                self._least[size.terms] = least
                self._known = {}

    def _learn_zero(self, size: Size) -> None:
        """Solves for the latest atom that allows it. An input's size never comes from a value."""
        for monomial, factor in sorted(_terms(size), key=lambda term: -term[0][-1].serial):
            atom = monomial[0]
            rest = _product(factor, monomial) - size
            whole = all(n % factor == 0 for n in (_constant(rest), *dict(_terms(rest)).values()))
            if len(monomial) > 1 or not whole or atom in atoms_in(rest):
                continue
            if depends_on_values(rest) and not depends_on_values(of(atom)):
                continue
            least = self.bounds(of(atom))[0]
            self._equals[atom] = (rest if factor > 0 else -rest) // abs(factor)
            self.note_at_least(self._equals[atom], least)
            return

    def resolved(self, size: Size) -> Size:
        # An atom that is rebuilt may turn out to be one that has an equal.
        for _ in range(len(self._equals) + 1):
            if self._equals.keys().isdisjoint(atoms_in(size)):
                break
            with knowing(self):
                size = substituted(size, self._equals)
        return size

    def bounds(self, size: Size) -> Bounds:
        if isinstance(size, int):
            return size, size
        low: float = 0
        high: float = 0
        for monomial, factor in size.terms:
            ends: Bounds = factor, factor
            for atom in monomial:
                ends = _times(ends, self._of_atom(atom))
            low, high = low + ends[0], high + ends[1]
        negated = tuple((monomial, -factor) for monomial, factor in size.terms)
        low = max(low, self._least.get(size.terms, low))
        high = min(high, -self._least.get(negated, -high))
        return low + size.constant, high + size.constant

    def _of_atom(self, atom: Atom) -> Bounds:
        if atom not in self._known:
            low, high = atom.bounds if isinstance(atom, Symbol) else self._of_operation(atom)
            low = max(low, self._least.get((((atom,), 1),), low))
            self._known[atom] = low, min(high, -self._least.get((((atom,), -1),), -high))
        return self._known[atom]

    def _of_operation(self, operation: Operation) -> Bounds:
        ends = [self.bounds(operand) for operand in operation.operands]
        match operation.verb, ends:
            case "sum", [inner]:
                return inner
            case "floor", [(low, high), (least, most)] if least == most > 0:
                return _floor(low, least), _floor(high, least)
            case "floor", [(low, high), _]:
                return min(low, 0), max(high, 0)
            case "min", [first, second]:
                return min(first[0], second[0]), min(first[1], second[1])
            case "select", [_, first, second]:
                return min(first[0], second[0]), max(first[1], second[1])
        return 0, 1


_facts: ContextVar[Facts] = ContextVar("facts")


def facts() -> Facts:
    return _facts.get(None) or Facts()


@contextmanager
def knowing(known: Facts) -> Iterator[Facts]:
    """Within this context, expressions are simplified by these facts."""
    token = _facts.set(known)
    try:
        yield known
    finally:
        _facts.reset(token)


def substituted(size: Size, replacements: Mapping[Atom, Size]) -> Size:
    """Returns a size with some of its atoms replaced."""

    @cache
    def of_atom(atom: Atom) -> Size:
        if atom in replacements or isinstance(atom, Symbol):
            return replacements.get(atom, of(atom))
        return _REBUILD[atom.verb](*map(whole, atom.operands))

    def whole(size: Size) -> Size:
        if replacements.keys().isdisjoint(atoms_in(size)):
            return size
        terms = (factor * product(map(of_atom, monomial)) for monomial, factor in _terms(size))
        return sum(terms, _constant(size))

    return whole(size)


_REBUILD: dict[Verb, Callable[..., Size]] = {
    "sum": lambda inner: inner,
    "floor": lambda dividend, divisor: 0 if divisor == 0 else quotient(dividend, divisor),
    "min": minimum,
    "select": select,
    "zero": lambda size: equal(size, 0),
    "nonnegative": lambda size: at_least(size, 0),
}


@cache
def _operation(verb: Verb, operands: tuple[Size, ...]) -> Operation:
    return Operation(verb, operands)


def _serial(atom: Atom) -> int:
    return atom.serial


def _terms(size: Size) -> tuple[tuple[Monomial, int], ...]:
    return () if isinstance(size, int) else size.terms


def _constant(size: Size) -> int:
    return size if isinstance(size, int) else size.constant


def _order(size: Size) -> tuple[list[tuple[list[int], int]], int]:
    return [(list(map(_serial, m)), factor) for m, factor in _terms(size)], _constant(size)


def _expression(terms: Mapping[Monomial, int], constant: int) -> Size:
    kept = [(monomial, factor) for monomial, factor in terms.items() if factor]
    kept.sort(key=lambda term: list(map(_serial, term[0])))
    return Expression(tuple(kept), constant) if kept else constant


def _product(factor: int, atoms: Monomial) -> Size:
    if not atoms:
        return factor
    if len(atoms) == 1 and isinstance(atoms[0], Operation) and atoms[0].verb == "sum":
        return atoms[0].operands[0] * factor
    return _expression({tuple(sorted(atoms, key=_serial)): factor}, 0)


def _is_least_of(size: Size, other: Size) -> bool:
    """Whether a size is a minimum, one of whose operands is at most the other size."""
    match _terms(size):
        case [((Operation(verb="min", operands=operands),), 1)]:
            return any(bounds(each + _constant(size) - other)[1] <= 0 for each in operands)
    return False


def _times(first: Bounds, second: Bounds) -> Bounds:
    corners = [0 if 0 in (a, b) else a * b for a in first for b in second]
    return min(corners), max(corners)


def _floor(number: float, divisor: float) -> float:
    return number // divisor if math.isfinite(number) else number


def _spelled(atom: Atom) -> str:
    if isinstance(atom, Symbol):
        return atom.description
    if len(of(atom).atoms) > _MOST_SPELLED:  # type: ignore[union-attr]
        return "a computed size"
    return _SPELLINGS[atom.verb].format(*atom.operands)


_MOST_SPELLED = 8
_SPELLINGS = {
    "sum": "({})",
    "floor": "floor(({}) / {})",
    "min": "min({}, {})",
    "select": "({1} if {0} else {2})",
    "zero": "({} == 0)",
    "nonnegative": "({} >= 0)",
}
