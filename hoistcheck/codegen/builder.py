"""Writes MLIR text. An op without effects is written once, in the outermost loop that it needs."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count

from hoistcheck.expr.indices import Size, Symbol
from hoistcheck.expr.terms import Argument, Buffer, PushConstant


@dataclass(frozen=True)
class Value:
    """An SSA value."""

    name: str
    type: str = "index"
    depth: int = 0
    """How many regions lie around its definition."""

    def __str__(self) -> str:
        return self.name


Number = int | Value
"""An index, which is folded while it is known."""

Operand = Buffer | Symbol | Argument | PushConstant


def memref(buffer: Buffer) -> str:
    """IREE packs tensors into shared buffers, so a binding has an offset."""
    return f"memref<?x{buffer.type}, strided<[1], offset: ?>>"


class Signature:
    """What a kernel takes, in the order of first use. So equal kernels have equal text."""

    def __init__(self) -> None:
        self.values: dict[Operand, Value] = {}
        self.serials = count()

    def __getitem__(self, operand: Operand) -> Value:
        if operand not in self.values:
            type_ = "index" if isinstance(operand, Symbol) else operand.type
            type_ = memref(operand) if isinstance(operand, Buffer) else type_
            self.values[operand] = Value(f"%in{len(self.values)}", type_)
        return self.values[operand]


@dataclass
class Region:
    """The body of a loop or of a branch."""

    position: Value = Value("")
    carried: Sequence[Value] = ()
    yielded: Sequence[Value] = ()
    results: Sequence[Value] = ()
    conditional: bool = False
    lines: list[str] = field(default_factory=list)
    known: dict[str, Value] = field(default_factory=dict)


class Builder:
    """The ops of one function."""

    def __init__(self, signature: Signature) -> None:
        self.signature = signature
        self._regions = [Region()]
        self._splits: dict[Number, tuple[Number, int]] = {}

    def __str__(self) -> str:
        return "\n".join(self._regions[0].lines)

    def pure(self, type_: str, text: str, *operands: Value, reads: bool = False) -> Value:
        """Writes an op that depends only on `operands`. One that `reads` stays in its branch."""
        depth = max((operand.depth for operand in operands), default=0)
        if reads:
            branches = (n for n, region in enumerate(self._regions) if region.conditional)
            depth = max(depth, *branches, 0)
        region = self._regions[depth]
        if text not in region.known:
            region.known[text] = self._fresh(type_, depth)
            region.lines.append(f"{region.known[text]} = {text}")
        return region.known[text]

    def here(self, type_: str, text: str) -> Value:
        """Writes an op in the current region."""
        value = self._fresh(type_, len(self._regions) - 1)
        self.effect(f"{value} = {text}")
        return value

    def stack(self, element: str, count: int) -> Value:
        """Returns a new buffer. The op's short form differs between releases of IREE."""
        buffer = self._fresh(f"memref<{count}x{element}>", 0)
        properties = "alignment = 64 : i64, operandSegmentSizes = array<i32: 0, 0>"
        text = f'{buffer} = "memref.alloca"() <{{{properties}}}> : () -> {buffer.type}'
        self._regions[0].lines.append(text)
        return buffer

    def effect(self, text: str) -> None:
        self._regions[-1].lines.append(text)

    @contextmanager
    def loop(
        self, start: Number, end: Number, step: Number = 1, carried: Sequence[Value] = ()
    ) -> Iterator[Region]:
        """Writes an `scf.for`. The block sets the region's `yielded`, and then it has `results`."""
        bounds = f"{self.index(start)} to {self.index(end)} step {self.index(step)}"
        depth = len(self._regions)
        region = Region(self._fresh("index", depth), [self._fresh(v.type, depth) for v in carried])
        yield from self._entered(region)
        header = f"scf.for {region.position} = {bounds}"
        if carried:
            pairs = zip(region.carried, carried, strict=True)
            header += f" iter_args({', '.join(f'{inner} = {outer}' for inner, outer in pairs)})"
        self._close(header, [region])

    @contextmanager
    def branch(self, condition: Value) -> Iterator[tuple[Region, Region]]:
        """Writes an `scf.if`. The block fills each of the two regions through `arm`."""
        arms = Region(conditional=True), Region(conditional=True)
        yield arms
        self._close(f"scf.if {condition}", arms)

    @contextmanager
    def arm(self, region: Region) -> Iterator[Region]:
        yield from self._entered(region)

    def _entered(self, region: Region) -> Iterator[Region]:
        self._regions.append(region)
        yield region
        self._regions.pop()

    def _close(self, header: str, regions: Sequence[Region]) -> None:
        first = regions[0]
        first.results = [self._fresh(v.type, len(self._regions) - 1) for v in first.yielded]
        types = ", ".join(value.type for value in first.results)
        if first.results:
            header = f"{', '.join(map(str, first.results))} = {header} -> ({types})"
            for region in regions:
                region.lines.append(f"scf.yield {', '.join(map(str, region.yielded))} : {types}")
        bodies = ["\n".join(["{", *region.lines, "}"]) for region in regions]
        self.effect(f"{header} {' else '.join(bodies)}")

    def _fresh(self, type_: str, depth: int) -> Value:
        return Value(f"%v{next(self.signature.serials)}", type_, depth)

    def index(self, number: Number) -> Value:
        if isinstance(number, Value):
            return number
        return self.pure("index", f"arith.constant {number} : index")

    def size(self, size: Size) -> Number:
        total: Number = size.factor
        for symbol in size.symbols:
            total = self.mul(total, self.signature[symbol])
        return total

    def add(self, *numbers: Number) -> Number:
        """Adds the outer terms first, so that their sum leaves the inner loops."""
        constant = sum(number for number in numbers if isinstance(number, int))
        values = [number for number in numbers if isinstance(number, Value)]
        total: Number = constant
        for value in sorted(values, key=lambda value: value.depth):
            total = value if total == 0 else self._binary("addi", total, value)
        if constant and len(values) == 1:
            self._splits[total] = values[0], constant
        return total

    def split(self, number: Number) -> tuple[Number, int]:
        """Returns a value and a constant whose sum is the number."""
        return self._splits.get(number, (number, 0))

    def sub(self, left: Number, right: Number) -> Number:
        if isinstance(right, int):
            return self.add(left, -right)
        return self._binary("subi", left, right)

    def mul(self, left: Number, right: Number) -> Number:
        if isinstance(left, int) and isinstance(right, int):
            return left * right
        if 0 in (left, right):
            return 0
        return left if right == 1 else right if left == 1 else self._binary("muli", left, right)

    def div(self, left: Number, right: Number) -> Number:
        if isinstance(left, int) and isinstance(right, int):
            return left // max(right, 1)
        return left if right == 1 or left == 0 else self._divide("divui", left, right)

    def ceil_div(self, left: Number, right: Number) -> Number:
        return self.div(self.add(left, right, -1), right)

    def rem(self, left: Number, right: Number) -> Number:
        if isinstance(left, int) and isinstance(right, int):
            return left % max(right, 1)
        return 0 if right == 1 or left == 0 else self._divide("remui", left, right)

    def shift_right(self, left: Number, right: Number) -> Number:
        if isinstance(left, int) and isinstance(right, int):
            return left >> right
        return self._binary("shrui", left, right)

    def min(self, left: Number, right: Number) -> Number:
        if isinstance(left, int) and isinstance(right, int):
            return min(left, right)
        return self._binary("minsi", left, right)

    def max(self, left: Number, right: Number) -> Number:
        if isinstance(left, int) and isinstance(right, int):
            return max(left, right)
        return self._binary("maxsi", left, right)

    def below(self, left: Number, right: Number) -> Value:
        """Compares without sign, so that a negative number is below nothing."""
        a, b = self.index(left), self.index(right)
        return self.pure("i1", f"arith.cmpi ult, {a}, {b} : index", a, b)

    def both(self, left: Value, right: Value) -> Value:
        return self.pure("i1", f"arith.andi {left}, {right} : i1", left, right)

    def _divide(self, verb: str, left: Number, right: Number) -> Value:
        """A size may be 0. Nothing then uses the result, but the op may stand outside its loop."""
        return self._binary(verb, left, self.max(right, 1))

    def cast(self, number: Number, type_: str = "index") -> Value:
        """Converts an index to an integer, or back."""
        value = self.index(number)
        return self.pure(type_, f"arith.index_cast {value} : {value.type} to {type_}", value)

    def _binary(self, verb: str, left: Number, right: Number) -> Value:
        a, b = self.index(left), self.index(right)
        return self.pure("index", f"arith.{verb} {a}, {b} : index", a, b)
