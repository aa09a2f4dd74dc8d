"""The kernel that rounds a layer's input to 8 bits, a block of neighbouring channels at a time.

Each block becomes a record of 32-bit words: its codes in quads, the f32 that they are multiples of,
and their sum. The largest magnitude in a block gets the largest code, so nothing saturates. A NaN
or an infinity becomes the block's scale, and so reaches every result that reads the block.
"""

from dataclasses import dataclass
from functools import partial, reduce
from math import gcd

from hoistcheck.codegen.builder import Builder, Number, Value
from hoistcheck.codegen.cursor import Cursor, Lanes
from hoistcheck.codegen.executable import GROUP, Executable, make_executable
from hoistcheck.codegen.instruction_sets import InstructionSet
from hoistcheck.codegen.vectors import Vectors
from hoistcheck.expr.indices import Axes, extent
from hoistcheck.expr.terms import Buffer, Term
from hoistcheck.layouts.codings import QUAD

LARGEST_CODE = 127
_ELEMENTS_PER_GROUP = 16384
_LEAST_BITS = 9 << 23
"""2^-118, of which a 254th is still a normal float."""
_INFINITY_BITS = 0xFF << 23
_MAGIC_BITS = 0x4B400000
"""1.5 * 2^23. Its last bit is worth 1, so adding it rounds, and leaves a code in the last byte."""


@dataclass(frozen=True)
class Blocks:
    """The form of a rounded input."""

    size: int
    lifts: bool = False
    """Whether a block without negative values gets twice the steps, as suits a ReLU's results.

    Its code for 0 is then -127, and its record ends in a word of ones, where others have zeros.
    """

    @property
    def quads(self) -> int:
        return self.size // QUAD

    @property
    def words(self) -> int:
        """The length of a record."""
        return self.quads + (3 if self.lifts else 2)

    def count(self, channels: int) -> int:
        """Returns the blocks of so many channels. Zeros fill the last."""
        return -(-channels // self.size)


@dataclass(frozen=True)
class Rounding:
    """Rounds an f32 term along `channels`, for each position along `rows`."""

    isa: InstructionSet
    term: Term
    rows: Axes
    channels: Axes
    blocks: Blocks
    output: Buffer

    def executable(self, name: str) -> Executable:
        code, channels = Vectors(self.isa), extent(self.channels).factor
        step, rows = max(_ELEMENTS_PER_GROUP // channels, 1), extent(self.rows)
        first = code.mul(GROUP, step)
        with (
            code.loop(first, code.min(code.add(first, step), code.size(rows))) as row,
            code.loop(0, self.blocks.count(channels)) as block,
        ):
            number = code.add(code.mul(row.position, self.blocks.count(channels)), block.position)
            start = code.mul(number, self.blocks.words)
            self._write(code, self._values(code, row.position, block.position), start)

        def groups(counting: Builder) -> Number:
            return counting.ceil_div(counting.size(rows), step)

        return make_executable(name, code, [self.output], groups)

    @property
    def _lanes(self) -> int:
        return gcd(self.blocks.size, self.isa.lanes)

    def _values(self, code: Vectors, row: Number, block: Number) -> list[Value]:
        channels, count, values = extent(self.channels).factor, self._lanes, []
        for offset in range(0, self.blocks.size, count):
            start = read = code.add(code.mul(block, self.blocks.size), offset)
            if channels % self.blocks.size:
                read = code.min(start, (channels - 1) // count * count)
            lanes = Lanes.within(code, self.channels, read, count)
            value = Cursor(code, {self.rows: row}, lanes).value(self.term)
            if channels % self.blocks.size:
                exists = code.mask(code.sub(channels, start), count)
                value = code.select(exists, value, code.zeros(count, "f32"))
            values.append(value)
        return values

    def _write(self, code: Vectors, values: list[Value], start: Number) -> None:
        output, count = code.signature[self.output], self._lanes

        def across(verb: str, vectors: list[Value]) -> Value:
            combine = partial(code.apply, f"arith.{verb}")
            return code.across(reduce(combine, vectors), combine)

        def spread(value: Value) -> Value:
            return code.broadcast(code.first(value), count)

        # As integers, the magnitudes keep their order, and a NaN is above all of them.
        bits = [code.bitcast(each, count, "i32") for each in values]
        largest = across("maxsi", [code.with_number("arith.andi", b, 0x7FFFFFFF) for b in bits])
        largest = code.with_number("arith.maxsi", largest, _LEAST_BITS)
        finite = code.bitcast(
            code.with_number("arith.minsi", largest, _INFINITY_BITS - 1), 1, "f32"
        )
        is_lifted = code.zeros(1, "i32")
        if self.blocks.lifts:
            has_sign = code.with_number("arith.shrsi", across("ori", bits), 31)
            is_lifted = code.with_number("arith.xori", has_sign, -1)
        lift = code.with_number("arith.andi", is_lifted, LARGEST_CODE)
        steps = code.apply(
            "arith.sitofp", code.with_number("arith.addi", lift, LARGEST_CODE), to="f32"
        )
        zero = code.apply("arith.subi", code.splat(_MAGIC_BITS, lift.type), lift)
        factor, magic = (
            spread(code.apply("arith.divf", steps, finite)),
            spread(code.bitcast(zero, 1, "f32")),
        )
        codes = []
        for number, value in enumerate(values):
            found = code.bitcast(code.fma(value, factor, magic), count, "i32")
            # Only an infinity or a NaN is outside this range.
            found = code.with_number("arith.maxsi", found, _MAGIC_BITS - LARGEST_CODE)
            codes.append(code.with_number("arith.minsi", found, _MAGIC_BITS + LARGEST_CODE))
            quads = code.bitcast(
                code.apply("arith.trunci", codes[-1], to="i8"), count // QUAD, "i32"
            )
            code.store(quads, output, code.add(start, number * count // QUAD))
        scale = code.apply("arith.divf", code.bitcast(largest, 1, "f32"), steps)
        zeros = code.with_number("arith.muli", zero, self.blocks.size)
        total = code.apply("arith.subi", across("addi", codes), zeros)
        words = code.bitcast(scale, 1, "i32"), total, is_lifted
        for place, word in zip(range(self.blocks.quads, self.blocks.words), words, strict=False):
            code.store_scalar(code.first(word), output, code.add(start, place))
