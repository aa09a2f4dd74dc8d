"""Rows that fit one tile, times a panel. Each weight is used as it is read."""

import struct
from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce

from hoistcheck.codegen.builder import Number, Value
from hoistcheck.codegen.instructions import FMA, Instruction
from hoistcheck.codegen.microkernel import Row, Step, microkernel
from hoistcheck.codegen.panels import PackedPanel
from hoistcheck.codegen.staging import InPlacePanel
from hoistcheck.codegen.vectors import Vectors
from hoistcheck.expr.terms import bits_of
from hoistcheck.layouts.panels import Linear, Panels

_AHEAD_BYTES = 6144
_SUMS_IN_FLIGHT = 8
_UNROLLED_PRODUCTS = 32
_NIBBLES = 8
_MOST_WORDS = 4
# The last bit of this float is worth 1.
_BASE = 2.0**23
(_BASE_BITS,) = struct.unpack("<i", struct.pack("<f", _BASE))


def can_stream(panels: Panels, depth: int) -> bool:
    """Whether these panels can be streamed. They cannot if a row ends inside a word."""
    return depth % (panels.block or panels.codes.block) == 0


def streamed_sums(
    panel: PackedPanel, instruction: Instruction, rows: Sequence[Row], depth: int
) -> Sequence[Value]:
    """Returns the sums of a panel's columns as vectors, for one row after another."""
    code, linear = panel.code, panel.panels.linear
    if not linear or len(rows) > 1:
        return _widened_sums(panel, instruction, rows, depth)
    sums, add = _nibble_sums(panel, linear, rows[0], depth), partial(code.apply, "arith.addf")
    # A sum that is not yet scaled may overflow where the true one does not.
    check = code.across(reduce(add, (code.apply("arith.subf", each, each) for each in sums)), add)
    with code.branch(code.first(code.compare("ord", check, check))) as (finite, overflowed):
        finite.yielded = sums
        with code.arm(overflowed):
            overflowed.yielded = _widened_sums(panel, instruction, rows, depth, _NIBBLES)
    return finite.results


def in_place_sums(
    panel: InPlacePanel,
    rows: Sequence[Row],
    bounds: tuple[Number, Number],
    sums: Sequence[Value],
    ahead: tuple[int, int],
) -> Sequence[Value]:
    """Adds the products of an operand in f32 to a tile's sums, between two steps of the depth."""
    code, span = panel.code, panel.operand.span(panel.code.lanes)
    columns = range(0, len(sums) // len(rows) * code.lanes, code.lanes)

    def steps(first: Value) -> Iterator[Step]:
        values = zip(*(panel.read(first, column, ahead) for column in columns), strict=True)
        return ((code.add(first, n), weights) for n, weights in enumerate(values))

    return _in_turns(code, FMA, rows, (*bounds, span), steps, sums, span)


def _in_turns(
    code: Vectors,
    instruction: Instruction,
    rows: Sequence[Row],
    bounds: tuple[Number, Number, int],
    steps: Callable[[Value], Iterator[Step]],
    sums: Sequence[Value],
    steps_in_turn: int,
) -> Sequence[Value]:
    """Runs the microkernel on enough tiles to keep the multipliers busy, and adds these up."""
    count, tiles = len(sums), min(max(_SUMS_IN_FLIGHT // len(sums), 1), steps_in_turn)
    spare = [code.zeros(code.lanes, instruction.word)] * (count * (tiles - 1))
    totals = microkernel(code, instruction, rows, bounds, steps, [*sums, *spare])
    add = partial(code.apply, "arith.addf" if instruction.word == "f32" else "arith.addi")
    return [reduce(add, totals[slot::count]) for slot in range(count)]


def _widened_sums(
    panel: PackedPanel,
    instruction: Instruction,
    rows: Sequence[Row],
    depth: int,
    unrolled: int = _UNROLLED_PRODUCTS,
) -> Sequence[Value]:
    code, panels = panel.code, panel.panels
    columns = range(0, panels.width, code.lanes)
    fields, count = panels.codes.block, len(rows) * len(columns)
    per_block = (panels.block or depth) // fields
    most = max(unrolled // (count * fields), 1)
    words = max(n for n in (1, 2, 4) if n <= most and not per_block % n)

    def steps(first: Value) -> Iterator[Step]:
        _prefetch(panel, first, words)
        for word in (code.add(first, n) for n in range(words)):
            values = (panel.values(code.div(first, per_block), word, each) for each in columns)
            for place, weights in enumerate(zip(*values, strict=True)):
                yield code.add(code.mul(word, fields), place), weights

    zeros = [code.zeros(code.lanes, instruction.word)] * count
    bounds = 0, depth // fields, words
    return _in_turns(code, instruction, rows, bounds, steps, zeros, words * fields)


def _prefetch(panel: PackedPanel, row: Number, rows: int) -> None:
    """Asks for some later rows of codes, and for their side values."""
    code, codes, width = panel.code, panel.panels.codes, panel.panels.width
    later = code.add(row, -(-_AHEAD_BYTES * 8 // (width * bits_of(codes.buffer.type))))
    panel.prefetch_run(codes, panel.start(codes, later), rows * width)
    for side in panel.panels.sides.values():
        if side.rows > 1:
            block = code.div(later, side.block // codes.block)
            panel.prefetch_run(side, panel.start(side, block), width)


def _nibble_sums(panel: PackedPanel, linear: Linear, row: Row, depth: int) -> Sequence[Value]:
    """Sums the products of a few words of 4-bit codes at a time, and then scales that sum.

    A code is masked into the fraction of a float, so one subtraction centres it, exactly. The four
    codes of a half word have units 16 times apart, and each place has a tile of its own. No unit is
    below 1, so a product underflows only if its input does.
    """
    code, lanes = panel.code, panel.code.lanes
    columns = range(0, panel.panels.width, lanes)
    per_block = (panel.panels.block or depth) // _NIBBLES
    words = max(n for n in range(1, _MOST_WORDS + 1) if per_block % n == 0)
    zeros = [code.zeros(lanes, "f32")] * len(columns)

    def steps(word: Value) -> Iterator[Step]:
        read = [panel.read(panel.panels.codes, word, column) for column in columns]
        for half, (name, number) in enumerate((("arith.andi", 0xFFFF), ("arith.shrui", 16))):
            halves = [code.with_number(name, each, number) for each in read]
            halves = [code.with_number("arith.ori", each, _BASE_BITS) for each in halves]
            for place in range(4):
                step = code.add(code.mul(word, _NIBBLES), half * 4 + place)
                yield step, list(map(partial(centred, place), halves, centres))

    def centred(place: int, half: Value, centre: Value) -> Value:
        masked = code.with_number("arith.andi", half, _BASE_BITS | 15 << 4 * place)
        bias = code.fma(centre, code.floats(-(16**place)), code.floats(_BASE))
        return code.apply("arith.subf", code.bitcast(masked, lanes, "f32"), bias)

    with code.loop(0, depth // _NIBBLES, words, zeros) as loop:
        _prefetch(panel, loop.position, words)
        block = code.div(loop.position, per_block)
        sides = [panel.cursor(block, column, code.zeros(lanes, "i32")) for column in columns]
        centres = [side.value(linear.centred) for side in sides]
        # Unrolled, or taken column by column, this loop would spill most of its registers.
        bounds = loop.position, code.add(loop.position, words), 1
        sums = microkernel(code, FMA, [row], bounds, steps, zeros * 4)
        totals = loop.yielded = list(loop.carried)
        for number, side in enumerate(sides):
            joined, *larger = sums[number :: len(columns)]
            for place, each in enumerate(larger, 1):
                joined = code.fma(each, code.floats(16.0**-place), joined)
            totals[number] = code.fma(joined, side.value(linear.scale), totals[number])
    return loop.results
