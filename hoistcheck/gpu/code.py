"""Emits the scalar ops of one kernel. An op that is already in scope is not made again."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from math import gcd
from typing import Any, Literal, TypeVar, cast

from hoistcheck.ir import builder, mlir
from hoistcheck.ir.mlir import Attribute, Block, Operation, Type, Value

_Made = TypeVar("_Made")
Predicate = Literal["eq", "ne", "slt", "sle", "sgt", "sge", "ult", "ule", "ugt", "uge"]
PREDICATES = ("eq", "ne", "slt", "sle", "sgt", "sge", "ult", "ule", "ugt", "uge")


class UnservedError(Exception):
    """A dispatch holds something for which no kernel can be written. It names that thing."""


@dataclass(frozen=True)
class Index:
    """A constant plus multiples of values. Neighbours differ only in the constant."""

    constant: int = 0
    terms: tuple[tuple[int, int], ...] = ()
    """Each value's number in its `Code`, and its factor."""

    @property
    def known(self) -> int | None:
        return None if self.terms else self.constant

    def __add__(self, other: "Index | int") -> "Index":
        if isinstance(other, int):
            return Index(self.constant + other, self.terms)
        factors = dict(self.terms)
        for number, factor in other.terms:
            factors[number] = factors.get(number, 0) + factor
        terms = sorted(each for each in factors.items() if each[1])
        return Index(self.constant + other.constant, tuple(terms))

    def __mul__(self, scale: int) -> "Index":
        terms = tuple((number, factor * scale) for number, factor in self.terms if scale)
        return Index(self.constant * scale, terms)


Point = tuple[Index, ...]


class Code:
    """The ops of one function, which go to the current insertion point."""

    def __init__(self) -> None:
        self.i1, self.i32, self.i64 = (mlir.IntegerType.get_signless(n) for n in (1, 32, 64))
        self.f32, self.index_type = mlir.Type.parse("f32"), mlir.IndexType.get()
        self.known: dict[Hashable, Any] = {}
        """What has been made in the blocks that are open, by any key."""
        self._values: list[Value] = []
        self._indices: dict[Value, Index] = {}

    def once(self, key: Hashable, make: Callable[[], _Made]) -> _Made:
        if key not in self.known:
            self.known[key] = make()
        return cast(_Made, self.known[key])

    @contextmanager
    def inside(self, block: Block) -> Iterator[None]:
        outer = self.known
        self.known = dict(outer)
        with mlir.InsertionPoint(block):
            yield
        self.known = outer

    def op(self, name: str, type_: Type, *operands: Value, **attributes: Attribute) -> Value:
        key = name, type_, operands, *attributes.items()
        return self.once(key, lambda: builder.create(name, type_, *operands, **attributes))

    def number(self, number: float, type_: Type) -> Value:
        if isinstance(type_, mlir.FloatType):
            return self.op("arith.constant", type_, value=mlir.FloatAttr.get(type_, number))
        return self.op("arith.constant", type_, value=mlir.IntegerAttr.get(type_, int(number)))

    def binary(self, verb: str, left: Value, right: Value | int) -> Value:
        other = self.number(right, left.type) if isinstance(right, int) else right
        return self.op(f"arith.{verb}", left.type, left, other)

    def compare(self, predicate: Predicate, left: Value, right: Value | int) -> Value:
        other = self.number(right, left.type) if isinstance(right, int) else right
        kind = mlir.IntegerAttr.get(self.i64, PREDICATES.index(predicate))
        return self.op("arith.cmpi", self.i1, left, other, predicate=kind)

    def select(self, condition: Value, yes: Value | int, no: Value) -> Value:
        first = self.number(yes, no.type) if isinstance(yes, int) else yes
        return self.op("arith.select", no.type, condition, first, no)

    def loop(
        self,
        bounds: Sequence[Value],
        start: Sequence[Value],
        step: Callable[[Value, Sequence[Value]], Sequence[Value]],
    ) -> list[Value]:
        """Returns the last state of a loop. `bounds` has its start, end and stride."""
        types, halves = [each.type for each in start], self.halves(start)
        held = [each.type for each in halves]
        op = Operation.create("scf.for", held, [*bounds, *halves], regions=1)
        block = op.regions[0].blocks.append(bounds[0].type, *held)
        with self.inside(block):
            counter, *state = block.arguments
            following = step(counter, self.joined(state, types))
            Operation.create("scf.yield", operands=self.halves(following))
        return self.joined(op.results, types)

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        op = Operation.create("scf.if", operands=[condition], regions=2)
        with self.inside(op.regions[0].blocks.append()):
            yield
            Operation.create("scf.yield")

    def halves(self, values: Sequence[Value]) -> list[Value]:
        """Splits each i64 in two. Where IREE emulates that type, no loop or branch can carry it."""
        parts = []
        for value in values:
            if value.type == self.i64:
                high = self.binary("shrui", value, 32)
                parts += [self.op("arith.trunci", self.i32, each) for each in (value, high)]
            else:
                parts.append(value)
        return parts

    def halved(self, types: Sequence[Type]) -> list[Type]:
        """Returns the types that `halves` gives."""
        return [part for each in types for part in ([self.i32] * 2 if each == self.i64 else [each])]

    def joined(self, halves: Sequence[Value], types: Sequence[Type]) -> list[Value]:
        """Undoes `halves`."""
        parts, values = iter(halves), []
        for type_ in types:
            if type_ == self.i64:
                low, high = (self.op("arith.extui", type_, next(parts)) for _ in range(2))
                values.append(self.binary("ori", low, self.binary("shli", high, 32)))
            else:
                values.append(next(parts))
        return values

    def index(self, value: Value) -> Index:
        if value not in self._indices:
            self._indices[value] = Index(0, ((len(self._values), 1),))
            self._values.append(value)
        return self._indices[value]

    def value(self, index: Index) -> Value:
        parts = [
            self._values[number]
            if factor == 1
            else self.binary("muli", self._values[number], factor)
            for number, factor in index.terms
        ]
        if index.constant or not parts:
            parts.append(self.number(index.constant, self.index_type))
        total = parts[0]
        for part in parts[1:]:
            total = self.binary("addi", total, part)
        self._indices.setdefault(total, index)
        return total

    def product(self, *factors: Index) -> Index:
        total = Index(1)
        for each in factors:
            if each.known is not None:
                total *= each.known
            elif total.known is not None:
                total = each * total.known
            else:
                (left, first), (right, second) = _factored(total), _factored(each)
                value = self.binary("muli", self.value(left), self.value(right))
                total = self.index(value) * (first * second)
        return total

    def divide(self, index: Index, size: Index) -> tuple[Index, Index]:
        """Returns the quotient and remainder of an index that is not negative."""
        if size.known is None:
            left, right = self.value(index), self.value(size)
            quotient = self.binary("divui", left, right)
            return self.index(quotient), self.index(self.binary("remui", left, right))
        divisor = max(size.known, 1)
        common = gcd(divisor, *(factor for _, factor in index.terms))
        terms = tuple((number, factor // common) for number, factor in index.terms)
        coarse, fine = Index(index.constant // common, terms), index.constant % common
        if common == divisor:
            return coarse, Index(fine)
        whole, rest = (
            self.index(self.binary(verb, self.value(coarse), divisor // common))
            for verb in ("divui", "remui")
        )
        return whole, rest * common + fine

    def least(self, first: Index, second: Index) -> Index:
        if first.known is not None and second.known is not None:
            return Index(min(first.known, second.known))
        return self.index(self.binary("minsi", self.value(first), self.value(second)))

    def pieces(self, size: Index, piece: int) -> Index:
        """Returns how many pieces it takes to cover a size."""
        return self.divide(size + (piece - 1), Index(piece))[0]

    def flattened(self, point: Sequence[Index], sizes: Sequence[Index]) -> Index:
        """Returns a point's place in row-major order."""
        place = Index()
        for index, size in zip(point, sizes, strict=True):
            place = self.product(place, size) + index
        return place

    def unflattened(self, place: Index, sizes: Sequence[Index]) -> Point:
        """Undoes `flattened`."""
        point = []
        for size in sizes[:0:-1]:
            place, index = self.divide(place, size)
            point.append(index)
        if sizes:
            point.append(Index() if sizes[0].known == 1 else place)
        return tuple(point[::-1])


def _factored(index: Index) -> tuple[Index, int]:
    common = gcd(index.constant, *(factor for _, factor in index.terms))
    terms = tuple((number, factor // common) for number, factor in index.terms)
    return Index(index.constant // common, terms), common
