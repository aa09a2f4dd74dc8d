"""Tries sizes on many calls at once, to see what they can come to.

A sample proves nothing. So what is concluded from it must still be checked in the call.
"""

from collections.abc import Sequence
from functools import cache, reduce

import numpy as np

from hoistcheck.lowering import sizes
from hoistcheck.lowering.elements import Array
from hoistcheck.lowering.sizes import Atom, Size, Symbol

_SAMPLES = 4096
_MOST_BITS = 17


def samples(wanted: Sequence[Size]) -> list[Array]:
    """Returns each size's value in the same calls, in which small numbers are the most common."""
    symbols = dict.fromkeys(symbol for size in wanted for symbol in sizes.symbols_in(size))
    drawn = {symbol: _draw(number, symbol) for number, symbol in enumerate(symbols)}

    @cache
    def of_atom(atom: Atom) -> Array:
        if isinstance(atom, Symbol):
            return drawn[atom]
        first, *others = map(of_size, atom.operands)
        match atom.verb:
            case "floor":
                return first // np.maximum(others[0], 1)
            case "min":
                return np.asarray(np.minimum(first, others[0]))
            case "select":
                return np.where(first, *others)
            case "zero":
                return np.asarray(first == 0, np.int64)
            case "nonnegative":
                return np.asarray(first >= 0, np.int64)
        return first

    def of_size(size: Size) -> Array:
        if isinstance(size, int):
            return np.full(_SAMPLES, size)
        terms = (n * reduce(np.multiply, map(of_atom, monomial)) for monomial, n in size.terms)
        return np.asarray(sum(terms, size.constant))

    return list(map(of_size, wanted))


def _draw(number: int, symbol: Symbol) -> Array:
    random = np.random.default_rng(number)
    values = (2 ** (_MOST_BITS * random.random(_SAMPLES) ** 2 + 0.01)).astype(np.int64)
    values[random.random(_SAMPLES) < 0.1] = 0
    low, high = sizes.bounds(sizes.of(symbol))
    if low < 0:
        values[random.random(_SAMPLES) < 0.2] *= -1
    return np.clip(values + int(max(low, 0)), int(max(low, -(2**31))), int(min(high, 2**31)))
