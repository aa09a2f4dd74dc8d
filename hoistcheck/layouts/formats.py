"""How a weight's stored bits give its values.

A weight's term is split where its data is narrowest. Below the split are the codes, which are
stored. Above it is whatever the model does to a code, which a kernel does again in the same way.
That may read side values that change only from block to block, such as scales and zero points.
These are split in the same way, so a scale that is itself quantized stays so.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from math import inf

from hoistcheck.expr.computable import IN_MEMORY, VECTOR_OPS
from hoistcheck.expr.errors import UnsupportedError
from hoistcheck.expr.indices import Axes, atoms, extent
from hoistcheck.expr.ranges import Range, range_of
from hoistcheck.expr.terms import (
    Apply,
    Constant,
    Load,
    Term,
    Variable,
    arith,
    bits_of,
    free_axes,
    is_integer,
    loads_in,
    operands_of,
    resize,
    substitute,
    subterms,
)
from hoistcheck.layouts.codings import INTEGER_CODINGS, QUAD, Coding

RangeOfLoad = Callable[[Load], Range | None]
_FLOATS = ("f16", "bf16", "f32")


@dataclass(frozen=True)
class Part:
    """A subterm that is stored, with a value for each column and each block of rows."""

    term: Term
    coding: Coding
    offset: int = 0
    """What is stored is the term less this."""
    block: int = 1

    def bytes(self, depth: int) -> int:
        """Returns what one column takes."""
        return self.coding.length(depth // self.block) * bits_of(self.coding.stored) // 8

    def decoded(self, stored: Term) -> Term:
        """Returns the term, from what is stored. A field may have any bits above its own."""
        coding, type_ = self.coding, self.term.type
        if not is_integer(type_):
            return stored
        if coding.low is not None:
            return resize(stored, type_)
        if coding.has_fields:
            stored = arith("andi", stored, Constant.of((1 << coding.bits) - 1, "i32"))
        wide = resize(stored, "i64" if type_ == "i64" else "i32", unsigned=True)
        if self.offset:
            wide = arith("addi", wide, Constant.of(self.offset, wide.type))
        return resize(wide, type_)


@dataclass(frozen=True)
class WeightFormat:
    """A matrix of codes, and the way from a code to a weight."""

    codes: Part
    code: Variable
    sides: Mapping[Variable, Part]
    value: Term
    """The weight, from `code` and the `sides` as they are stored."""

    @property
    def coding(self) -> Coding:
        return self.codes.coding

    def bytes(self, columns: int, depth: int) -> int:
        return columns * sum(part.bytes(depth) for part in (self.codes, *self.sides.values()))


def payload_of(term: Term) -> Load:
    """Returns the load of the tensor that has the most of a weight's data."""
    if not (loads := loads_in(term)):
        raise UnsupportedError("it holds no data")
    return max(loads, key=lambda load: extent(load.offset.strides).factor)


def read_format(
    term: Term,
    columns: Axes,
    depth: Axes,
    of_load: RangeOfLoad,
    only: Term | None = None,
    codings: Sequence[Coding] = INTEGER_CODINGS,
) -> WeightFormat:
    """Returns the format that stores the fewest bytes, or raises UnsupportedError.

    If `only` is given, that part of the term is to be the codes. `codings` are for integer codes.
    """
    payload, whole = payload_of(term).buffer, {*atoms(columns), *atoms(depth)}
    reads = {load for load in loads_in(term) if load.buffer is payload}
    sides, formats = _Sides(depth, of_load), list[WeightFormat]()
    for codes in [only] if only else subterms(term):
        if reads.isdisjoint(subterms(term, {codes})) and free_axes(codes) == whole:
            formats += _formats(term, codes, sides, _parts(codes, codings, of_load))
    if not formats:
        raise UnsupportedError("no kernel reads its type")
    return min(formats, key=lambda each: each.bytes(1, extent(depth).factor))


def _parts(term: Term, codings: Sequence[Coding], of_load: RangeOfLoad) -> list[Part]:
    """Returns the ways to store a term."""
    if term.type in _FLOATS:
        return [Part(term, Coding.of_type(term.type))]
    if not is_integer(term.type) or term.type == "i1":
        return []
    (low, high), parts = range_of(term, of_load), []
    for coding in codings:
        least = low if coding.low is None else coding.low
        if least <= low and high - least < 1 << coding.bits:
            parts.append(Part(term, coding, low if coding.low is None else 0))
    return parts


class _Sides:
    """Finds the least that must be stored of a term that has no code in it."""

    def __init__(self, depth: Axes, of_load: RangeOfLoad) -> None:
        self._axes, self.depth, self._of_load = depth, extent(depth).factor, of_load
        self.parts = cache(self._cheapest)

    def _cheapest(self, term: Term) -> tuple[Part, ...] | None:
        if all(isinstance(part, Constant | Apply) for part in subterms(term)):
            return ()
        whole = _parts(term, INTEGER_CODINGS, self._of_load)
        if term.type in IN_MEMORY:
            whole.append(Part(term, Coding.of_type(term.type)))
        block = self._block(term)
        ways: list[tuple[Part, ...] | None] = [
            (Part(term, each.coding, each.offset, block),) for each in whole
        ]
        # Of two that take as many bytes, a kernel reads whole elements sooner than fields.
        ways.sort(key=lambda way: bool(way and way[0].coding.has_fields))
        if isinstance(term, Apply) and term.name in VECTOR_OPS:
            ways.append(self.all_parts(term.operands))
        return min(ways, key=self._bytes, default=None)

    def all_parts(self, terms: Sequence[Term]) -> tuple[Part, ...] | None:
        found = [self.parts(each) for each in terms]
        if None in found:
            return None
        return tuple(dict.fromkeys(part for parts in found for part in parts or ()))

    def _bytes(self, parts: tuple[Part, ...] | None) -> float:
        return inf if parts is None else sum(part.bytes(self.depth) for part in parts)

    def _block(self, term: Term) -> int:
        varying, block = free_axes(term), 1
        for axis in reversed(atoms(self._axes)):
            if axis in varying:
                break
            block *= axis.size.factor
        return block


def _formats(term: Term, codes: Term, sides: _Sides, ways: list[Part]) -> Iterator[WeightFormat]:
    above = [part for part in subterms(term, {codes}) if codes in subterms(part)]
    beside = [o for part in above for o in operands_of(part) if o is not codes and o not in above]
    if not ways or (parts := sides.all_parts(beside)) is None:
        return
    named = {Variable(part.coding.stored): part for part in parts}
    blocks = {part.block for part in parts} - {sides.depth}
    for way in ways:
        rows, code = way.coding.rows, Variable(way.coding.stored)
        if all(block % rows == 0 or rows % block == block % QUAD == 0 for block in blocks):
            stored = {part.term: part.decoded(name) for name, part in (named | {code: way}).items()}
            yield WeightFormat(way, code, named, substitute(term, stored))
