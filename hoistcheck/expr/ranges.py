"""The values that an integer term can take, whatever its tensors hold."""

from collections.abc import Callable

from hoistcheck.expr.terms import (
    Apply,
    Constant,
    Gather,
    Load,
    Padded,
    Term,
    bits_of,
    is_integer,
    subterms,
)

Range = tuple[int, int]
"""The least and the greatest value, read as signed."""


def full_range(type_: str) -> Range:
    half = 1 << bits_of(type_) - 1
    return -half, half - 1


def range_of(term: Term, of_load: Callable[[Load], Range | None] = lambda _: None) -> Range:
    """`of_load` may know more of a tensor than its type."""
    return _ranges(term, of_load)[term]


def wraps(term: Term) -> bool:
    """Could the last op of an integer term overflow its type?"""
    found, (low, high) = _range(term, _ranges(term, lambda _: None)), full_range(term.type)
    return not found or found[0] < low or found[1] > high


def _ranges(term: Term, of_load: Callable[[Load], Range | None]) -> dict[Term, Range]:
    ranges: dict[Term, Range] = {}
    for part in subterms(term):
        if not is_integer(part.type):
            continue
        low, high = full_range(part.type)
        found = of_load(part) if isinstance(part, Load) else _range(part, ranges)
        ranges[part] = found if found and low <= found[0] and found[1] <= high else (low, high)
    return ranges


def _range(term: Term, ranges: dict[Term, Range]) -> Range | None:
    """Returns the range if nothing wraps."""
    if isinstance(term, Constant):
        return int(term.number), int(term.number)
    if isinstance(term, Gather):
        return ranges[term.body]
    if isinstance(term, Padded):
        ends = (*ranges[term.inside], *ranges[term.outside])
        return min(ends), max(ends)
    if not isinstance(term, Apply) or not all(each in ranges for each in term.operands):
        return None
    (low, high), *rest = (ranges[each] for each in term.operands)
    unsigned = (low, high) if low >= 0 else (0, (1 << bits_of(term.operands[0].type)) - 1)
    match term.name.removeprefix("arith."), rest:
        case "extsi" | "trunci", _:
            return low, high
        case "extui", _:
            return unsigned
        case "addi", [(a, b)]:
            return low + a, high + b
        case "subi", [(a, b)]:
            return low - b, high - a
        case "muli", [other]:
            products = [x * y for x in (low, high) for y in other]
            return min(products), max(products)
        case "andi", [other]:
            masks = [top for bottom, top in ((low, high), other) if bottom >= 0]
            return (0, min(masks)) if masks else None
        case "xori" | "ori", [(a, b)] if low >= 0 and a >= 0:
            return 0, (1 << max(high, b).bit_length()) - 1
        case "shli", [(a, b)] if low >= 0 and 0 <= a <= b < 64:
            return low << a, high << b
        case "shrui", [(a, _)] if a >= 0:
            return 0, unsigned[1] >> a
        case "shrsi", [(a, _)] if a >= 0:
            return min(low >> a, 0), max(high >> a, 0)
        case "remui", [(a, b)] if a > 0:
            return 0, b - 1
        case "divui", [(a, _)] if a > 0:
            return 0, unsigned[1] // a
        case "select", [(a, b), (c, d)]:
            return min(a, c), max(b, d)
    return None
