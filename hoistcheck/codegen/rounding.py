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
from hoistcheck.codegen.vectors import Vectors, shape_of
from hoistcheck.expr.indices import Axes, extent
from hoistcheck.expr.terms import Buffer, Term
from hoistcheck.layouts.codings import QUAD

LARGEST_CODE = 127
SWITCH_SCOPE, SWITCH_FLOATS = "hoistcheck_switches", 16
"""A switch is a parameter of this scope: one f32, repeated so that it can be mapped."""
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
    switch: Buffer | None = None
    """With one, the output is f32: what the codes stand for, or if the switch is 0 the term."""

    def executable(self, name: str) -> Executable:
        code, channels = Vectors(self.isa), extent(self.channels).factor
        step, rows = max(_ELEMENTS_PER_GROUP // channels, 1), extent(self.rows)
        first = code.mul(GROUP, step)
        with (
            code.loop(first, code.min(code.add(first, step), code.size(rows))) as row,
            code.loop(0, self.blocks.count(channels)) as block,
        ):
            number = code.add(code.mul(row.position, self.blocks.count(channels)), block.position)
            write = self._simulate if self.switch else self._write
            write(code, self._values(code, row.position, block.position), number)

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

    def _write(self, code: Vectors, values: list[Value], block: Number) -> None:
        output, count = code.signature[self.output], self._lanes
        start, grid = code.mul(block, self.blocks.words), _Grid.of(code, values, self.blocks.lifts)
        codes = [grid.code_of(value) for value in values]
        for number, each in enumerate(codes):
            quads = code.bitcast(code.apply("arith.trunci", each, to="i8"), count // QUAD, "i32")
            code.store(quads, output, code.add(start, number * count // QUAD))
        zeros = code.with_number("arith.muli", grid.zero, self.blocks.size)
        total = code.apply("arith.subi", _across(code, "addi", codes), zeros)
        words = code.bitcast(grid.scale, 1, "i32"), total, grid.is_lifted
        for place, word in zip(range(self.blocks.quads, self.blocks.words), words, strict=False):
            code.store_scalar(code.first(word), output, code.add(start, place))

    def _simulate(self, code: Vectors, values: list[Value], block: Number) -> None:
        assert self.switch
        grid, count = _Grid.of(code, values, self.blocks.lifts), self._lanes
        switch = code.broadcast(code.read_scalar(code.signature[self.switch], 0, "f32"), count)
        is_off = code.compare("oeq", switch, code.floats(0, count))
        for number, value in enumerate(values):
            steps = code.apply("arith.subi", grid.code_of(value), _spread(code, grid.zero, count))
            steps = code.apply("arith.sitofp", steps, to="f32")
            rounded = code.apply("arith.mulf", steps, _spread(code, grid.scale, count))
            offset = code.add(code.mul(block, self.blocks.size), number * count)
            code.store(code.select(is_off, value, rounded), code.signature[self.output], offset)


@dataclass(frozen=True)
class _Grid:
    """The steps to which one block is rounded. Each value is a vector of one lane."""

    code: Vectors
    scale: Value
    factor: Value
    """The scale's inverse, which is finite."""
    zero: Value
    """What `code_of` gives for 0."""
    is_lifted: Value

    @classmethod
    def of(cls, code: Vectors, values: list[Value], lifts: bool) -> "_Grid":
        # As integers, the magnitudes keep their order, and a NaN is above all of them.
        bits = [code.bitcast(each, shape_of(each)[0], "i32") for each in values]
        magnitudes = [code.with_number("arith.andi", each, 0x7FFFFFFF) for each in bits]
        largest = code.with_number("arith.maxsi", _across(code, "maxsi", magnitudes), _LEAST_BITS)
        finite = code.with_number("arith.minsi", largest, _INFINITY_BITS - 1)
        is_lifted = code.zeros(1, "i32")
        if lifts:
            has_sign = code.with_number("arith.shrsi", _across(code, "ori", bits), 31)
            is_lifted = code.with_number("arith.xori", has_sign, -1)
        lift = code.with_number("arith.andi", is_lifted, LARGEST_CODE)
        steps = code.with_number("arith.addi", lift, LARGEST_CODE)
        steps = code.apply("arith.sitofp", steps, to="f32")
        scale = code.apply("arith.divf", code.bitcast(largest, 1, "f32"), steps)
        factor = code.apply("arith.divf", steps, code.bitcast(finite, 1, "f32"))
        zero = code.apply("arith.subi", code.splat(_MAGIC_BITS, lift.type), lift)
        return cls(code, scale, factor, zero, is_lifted)

    def code_of(self, value: Value) -> Value:
        """Returns words whose last byte is the code."""
        code, count = self.code, shape_of(value)[0]
        magic = _spread(code, code.bitcast(self.zero, 1, "f32"), count)
        found = code.fma(value, _spread(code, self.factor, count), magic)
        # Only an infinity or a NaN is outside this range.
        least, most = _MAGIC_BITS - LARGEST_CODE, _MAGIC_BITS + LARGEST_CODE
        found = code.with_number("arith.maxsi", code.bitcast(found, count, "i32"), least)
        return code.with_number("arith.minsi", found, most)


def _across(code: Vectors, verb: str, vectors: list[Value]) -> Value:
    combine = partial(code.apply, f"arith.{verb}")
    return code.across(reduce(combine, vectors), combine)


def _spread(code: Vectors, value: Value, lanes: int) -> Value:
    return code.broadcast(code.first(value), lanes)
