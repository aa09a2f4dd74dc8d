"""What a kernel computes for one element, as an expression. Types are MLIR's names for them."""

import struct
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache

from hoistcheck.expr.indices import Axes, Axis, Index, Size, atoms, extent

_CMPI = ("eq", "ne", "slt", "sle", "sgt", "sge", "ult", "ule", "ugt", "uge")
_CMPF = (
    *("false", "oeq", "ogt", "oge", "olt", "ole", "one", "ord"),
    *("ueq", "ugt", "uge", "ult", "ule", "une", "uno", "true"),
)


def bits_of(type_: str) -> int:
    """Returns the width of a scalar type, such as `i8`, `bf16` or `f8E4M3FN`."""
    return int(type_.lstrip("bfit").partition("E")[0])


def is_integer(type_: str) -> bool:
    return type_.startswith("i")


@dataclass(frozen=True, eq=False)
class Buffer:
    """A tensor that a kernel is given, as a flat array."""

    type: str
    size: Size


@dataclass(frozen=True, eq=False)
class Load:
    buffer: Buffer
    offset: Index

    @property
    def type(self) -> str:
        return self.buffer.type

    @property
    def is_whole(self) -> bool:
        """Does it have as many positions as its buffer has elements?"""
        return extent(self.offset.strides) == self.buffer.size


@dataclass(frozen=True, eq=False)
class Constant:
    text: str
    type: str
    number: float

    @classmethod
    def of(cls, number: int, type_: str) -> "Constant":
        return cls(str(number), type_, number)

    @classmethod
    def of_float(cls, number: float) -> "Constant":
        """Returns the nearest f32, written by its bits."""
        return cls(f"0x{struct.pack('>f', number).hex().upper()}", "f32", number)


@dataclass(frozen=True, eq=False)
class PushConstant(Constant):
    """A constant that the caller passes, so that layers which differ only in it share a kernel.

    IREE folds it back in where all calls pass the same.
    """


@dataclass(frozen=True, eq=False)
class Position:
    """An index as a number."""

    index: Index
    type: str = "i64"


@dataclass(frozen=True, eq=False)
class Argument:
    """A scalar that the caller passes."""

    type: str


@dataclass(frozen=True, eq=False)
class Variable:
    """A value that is bound later, such as a contraction's sum or a weight's code."""

    type: str


@dataclass(frozen=True, eq=False)
class Apply:
    """An op of the arith or math dialect."""

    name: str
    operands: tuple["Term", ...]
    type: str
    attributes: str = ""


@dataclass(frozen=True, eq=False)
class LookUp:
    """An entry of a small table."""

    table: Buffer
    position: "Term"

    @property
    def type(self) -> str:
        return self.table.type


@dataclass(frozen=True, eq=False)
class Padded:
    """One value where each index lies within its size, and another elsewhere."""

    bounds: tuple[tuple[Index, Size], ...]
    inside: "Term"
    outside: "Term"

    @property
    def type(self) -> str:
        return self.inside.type


@dataclass(frozen=True, eq=False)
class Reduce:
    """A start value, combined with a term at every position along some axes of its own."""

    combine: str
    axes: Axes
    body: "Term"
    start: "Term"

    @property
    def type(self) -> str:
        return self.body.type


@dataclass(frozen=True, eq=False)
class Gather:
    """A term at a computed position along each of some axes of its own."""

    axes: Axes
    positions: tuple["Term", ...]
    body: "Term"

    @property
    def type(self) -> str:
        return self.body.type


Term = Load | Constant | Position | Argument | Variable | Apply | LookUp | Padded | Reduce | Gather


def operands_of(term: Term) -> tuple[Term, ...]:
    match term:
        case Apply():
            return term.operands
        case LookUp():
            return (term.position,)
        case Padded():
            return term.inside, term.outside
        case Reduce():
            return term.body, term.start
        case Gather():
            return *term.positions, term.body
    return ()


def subterms(term: Term, seen: set[Term] | None = None) -> Iterator[Term]:
    """Yields each part of a term once, after its own parts."""
    seen = set() if seen is None else seen
    if term not in seen:
        seen.add(term)
        for operand in operands_of(term):
            yield from subterms(operand, seen)
        yield term


def free_axes(term: Term) -> set[Axis]:
    """Returns the atoms along which a term varies."""
    free: dict[Term, set[Axis]] = {}
    for part in subterms(term):
        axes = free[part] = {axis for operand in operands_of(part) for axis in free[operand]}
        if isinstance(part, Load):
            axes.update(part.offset.strides)
        elif isinstance(part, Position):
            axes.update(part.index.strides)
        elif isinstance(part, Padded):
            axes.update(axis for index, _ in part.bounds for axis in index.strides)
        elif isinstance(part, Reduce | Gather):
            axes.difference_update(atoms(part.axes))
    return free[term]


def is_same_along(one: Term, axes: Axes, other: Term, other_axes: Axes) -> bool:
    """Is one term at each position along some axes what another is along its own?

    Two dynamic sizes that a valid program makes equal may still be spelled differently.
    """
    own, others = atoms(axes), atoms(other_axes)
    if [axis.size.static for axis in own] != [axis.size.static for axis in others]:
        return False
    renamed = dict(zip(own, others, strict=True))

    def same_index(a: Index, b: Index) -> bool:
        strides = {renamed.get(axis, axis): step for axis, step in a.strides.items()}
        alike = a.offsets == b.offsets and strides == b.strides
        return alike and a.strides.keys().isdisjoint(others)

    @cache
    def same(a: Term, b: Term) -> bool:
        if a is b:
            return free_axes(a).isdisjoint(own + others)
        if isinstance(a, Apply) and isinstance(b, Apply):
            alike = (a.name, a.type, a.attributes) == (b.name, b.type, b.attributes)
            return alike and all(map(same, a.operands, b.operands))
        if isinstance(a, Load) and isinstance(b, Load):
            return a.buffer is b.buffer and same_index(a.offset, b.offset)
        if isinstance(a, Position) and isinstance(b, Position):
            return same_index(a.index, b.index)
        if isinstance(a, LookUp) and isinstance(b, LookUp):
            return a.table is b.table and same(a.position, b.position)
        if isinstance(a, Constant) and isinstance(b, Constant):
            return (a.text, a.type) == (b.text, b.type)
        return False

    return same(one, other)


def loads_in(term: Term) -> list[Load]:
    return [part for part in subterms(term) if isinstance(part, Load)]


def buffers_in(term: Term) -> list[Buffer]:
    parts = (part for part in subterms(term) if isinstance(part, Load | LookUp))
    return [part.buffer if isinstance(part, Load) else part.table for part in parts]


def substitute(term: Term, replacements: Mapping[Term, Term]) -> Term:
    """Returns a term with some of its parts replaced."""
    done = dict(replacements)
    for part in subterms(term, set(replacements)):
        match part:
            case Apply():
                done[part] = replace(part, operands=tuple(done[each] for each in part.operands))
            case LookUp():
                done[part] = replace(part, position=done[part.position])
            case Padded():
                done[part] = replace(part, inside=done[part.inside], outside=done[part.outside])
            case Reduce():
                done[part] = replace(part, body=done[part.body], start=done[part.start])
            case Gather():
                positions = tuple(done[each] for each in part.positions)
                done[part] = replace(part, positions=positions, body=done[part.body])
            case _:
                done[part] = part
    return done[term]


def arith(verb: str, *operands: Term) -> Apply:
    """Returns an op of the arith dialect whose result has the type of its last operand."""
    return Apply(f"arith.{verb}", operands, operands[-1].type)


def compare(predicate: str, left: Term, right: Term) -> Apply:
    """`predicate` is MLIR's name for it, such as `slt` for integers or `ogt` for floats."""
    name, predicates = ("cmpi", _CMPI) if is_integer(left.type) else ("cmpf", _CMPF)
    attributes = f"predicate = {predicates.index(predicate)} : i64"
    return Apply(f"arith.{name}", (left, right), "i1", attributes)


def resize(term: Term, type_: str, *, unsigned: bool = False) -> Term:
    """Returns an integer in another width."""
    if term.type == type_:
        return term
    if bits_of(type_) < bits_of(term.type):
        return Apply("arith.trunci", (term,), type_)
    return Apply("arith.extui" if unsigned else "arith.extsi", (term,), type_)
