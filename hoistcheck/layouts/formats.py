"""How a weight's stored bits give its values.

A weight's term is split where its data is narrowest. Below the split are the codes, which are
stored. Above it is whatever the model does to a code, which a kernel does again in the same way.
That may read side values that change only from block to block, such as scales and zero points.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from hoistcheck.expr.errors import UnsupportedError
from hoistcheck.expr.indices import Axes, atoms, extent
from hoistcheck.expr.ranges import Range, range_of
from hoistcheck.expr.terms import (
    Apply,
    Constant,
    Load,
    Term,
    Variable,
    bits_of,
    free_axes,
    loads_in,
    operands_of,
    resize,
    substitute,
    subterms,
)


@dataclass(frozen=True)
class Coding:
    """One way to store codes."""

    name: str
    bits: int
    stored: str
    """The type that a kernel loads. Sub-byte codes are fields of an i32."""
    low: int | None = None
    """For integers, the least code. If None, any: the codes are stored less their least."""

    @property
    def fields(self) -> int:
        return bits_of(self.stored) // self.bits


_INTEGER_CODINGS = (
    Coding("2-bit", 2, "i32"),
    Coding("4-bit", 4, "i32"),
    Coding("i8", 8, "i8", low=-128),
    Coding("u8", 8, "i8"),
    Coding("i16", 16, "i16", low=-32768),
    Coding("i32", 32, "i32", low=-(2**31)),
)
_FLOAT_CODINGS = {name: Coding(name, bits_of(name), name) for name in ("f16", "bf16", "f32")}
_EXTENSIONS = ("arith.extf", "arith.extsi", "arith.extui", "arith.sitofp", "arith.uitofp")


@dataclass(frozen=True)
class Side:
    """A value for each column and each block of rows."""

    term: Term
    block: int


@dataclass(frozen=True)
class WeightFormat:
    """A matrix of codes, and the way from a code to a weight."""

    coding: Coding
    codes: Term
    """What is stored, plus `offset`."""
    offset: int
    code: Variable
    sides: Mapping[Variable, Side]
    value: Term
    """The weight, from `code` and the `sides`."""

    def bytes(self, columns: int, depth: int) -> int:
        rows = -(-depth // self.coding.fields)
        sides = (depth // side.block * bits_of(side.term.type) for side in self.sides.values())
        return columns * (rows * bits_of(self.coding.stored) + sum(sides)) // 8


def payload_of(term: Term) -> Load:
    """Returns the load of the tensor that has the most of a weight's data."""
    if not (loads := loads_in(term)):
        raise UnsupportedError("it holds no data")
    return max(loads, key=lambda load: extent(load.offset.strides).factor)


def read_format(
    term: Term,
    columns: Axes,
    depth: Axes,
    of_load: Callable[[Load], Range | None],
    only: Term | None = None,
) -> WeightFormat:
    """Returns the format that stores the fewest bytes, or raises UnsupportedError.

    If `only` is given, that part of the term is to be the codes.
    """
    payload, whole = payload_of(term).buffer, {*atoms(columns), *atoms(depth)}
    reads = {load for load in loads_in(term) if load.buffer is payload}
    formats = []
    for codes in [only] if only else subterms(term):
        if reads.isdisjoint(subterms(term, {codes})) and free_axes(codes) == whole:
            formats += _formats(term, codes, depth, of_load)
    if not formats:
        raise UnsupportedError("no kernel reads its type")
    sizes = extent(columns).factor, extent(depth).factor
    return min(formats, key=lambda each: each.bytes(*sizes))


def _formats(
    term: Term, codes: Term, depth: Axes, of_load: Callable[[Load], Range | None]
) -> list[WeightFormat]:
    codings = [(_FLOAT_CODINGS[codes.type], 0)] if codes.type in _FLOAT_CODINGS else []
    if codes.type.startswith("i") and codes.type != "i1":
        low, high = range_of(codes, of_load)
        for coding in _INTEGER_CODINGS:
            least = low if coding.low is None else coding.low
            if least <= low and high - least < 1 << coding.bits:
                codings.append((coding, low if coding.low is None else 0))
    sides = {each: Side(each, _block(each, depth)) for each in _side_terms(term, codes)}
    givens = {each: Variable(each.type) for each in sides}
    formats = []
    for coding, offset in codings:
        if all(
            side.block == extent(depth).factor or side.block % coding.fields == 0
            for side in sides.values()
        ):
            code = Variable(coding.stored)
            value = substitute(term, {**givens, codes: _decoded(code, coding, offset, codes.type)})
            named = {givens[each]: side for each, side in sides.items()}
            formats.append(WeightFormat(coding, codes, offset, code, named, value))
    return formats


def _decoded(code: Term, coding: Coding, offset: int, type_: str) -> Term:
    if not type_.startswith("i"):
        return code
    if coding.low is not None:
        return resize(code, type_)
    wide = resize(code, "i64" if type_ == "i64" else "i32", unsigned=True)
    if offset:
        wide = Apply("arith.addi", (wide, Constant.of(offset, wide.type)), wide.type)
    return resize(wide, type_)


def _side_terms(term: Term, codes: Term) -> list[Term]:
    """Returns the largest parts that hold data but no code, each before any widening cast."""
    above = [part for part in subterms(term, {codes}) if codes in subterms(part)]
    sides = []
    for side in (each for part in above for each in operands_of(part)):
        if side is codes or side in above or isinstance(side, Constant):
            continue
        while isinstance(side, Apply) and side.name in _EXTENSIONS:
            if bits_of(side.operands[0].type) < 8:
                break
            side = side.operands[0]
        if not all(isinstance(part, Constant | Apply) for part in subterms(side)):
            sides.append(side)
    return sides


def _block(side: Term, depth: Axes) -> int:
    varying, block = free_axes(side), 1
    for axis in reversed(atoms(depth)):
        if axis in varying:
            break
        block *= axis.size.factor
    return block
