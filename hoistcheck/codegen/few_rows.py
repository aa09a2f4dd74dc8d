"""Rows that fit one tile, times a packed weight. Each weight is used as it is read."""

import struct
from collections.abc import Callable, Sequence
from functools import partial

from hoistcheck.codegen.builder import Number, Value
from hoistcheck.codegen.instruction_sets import Dot
from hoistcheck.codegen.panels import Panel
from hoistcheck.codegen.vectors import vector
from hoistcheck.expr.terms import bits_of
from hoistcheck.layouts.panels import LARGEST_OFFSET, Linear, Panels

Input = Callable[[Number], Value]
"""Returns one element of a row, or a word of its integers, in every lane."""

_AHEAD_BYTES = 2048
_LINE_BYTES = 64
_SUMS_IN_FLIGHT = 8
_UNROLLED_PRODUCTS = 32
_NIBBLES = 8
_MOST_WORDS = 4


def suits_few_rows(panels: Panels, depth: int) -> bool:
    """A word that is only partly used would read past the end of a row."""
    return depth % (panels.block or panels.codes.block) == 0


def row_sums(panel: Panel, depth: int, inputs: Sequence[Input], dot: Dot | None) -> Sequence[Value]:
    """Returns the sums of a panel's columns as vectors, for one input row after another."""
    code, panels = panel.code, panel.panels
    columns = range(0, panels.width, code.isa.lanes)
    zeros = code.zeros(code.isa.lanes, "i32" if dot else "f32")
    multiply_add = partial(code.dot, dot) if dot else code.fma
    fields, block = panels.codes.block, panels.block or depth
    if panels.linear and fields == _NIBBLES and len(inputs) == 1:
        words = max(n for n in range(1, _MOST_WORDS + 1) if block // fields % n == 0)
        with code.loop(0, depth // fields, words, [zeros] * len(columns)) as loop:
            _prefetch(panel, loop.position, words)
            loop.yielded = _add_nibbles(
                panel, panels.linear, loop.position, words, inputs[0], loop.carried
            )
        return loop.results
    count = len(inputs) * len(columns)
    sets = max(_SUMS_IN_FLIGHT // count, 1)
    most = max(_UNROLLED_PRODUCTS // (count * fields), 1)
    rows = max(n for n in (1, 2, 4) if n <= most and block // fields % n == 0)
    sets = min(sets, rows * fields)
    with code.loop(0, depth // fields, rows, [zeros] * (count * sets)) as loop:
        _prefetch(panel, loop.position, rows)
        totals = list(loop.carried)
        for step in range(rows):
            row, block_index = (
                code.add(loop.position, step),
                code.div(loop.position, block // fields),
            )
            by_column = [panel.values(block_index, row, column) for column in columns]
            for place, weights in enumerate(zip(*by_column, strict=True)):
                for number, input_at in enumerate(inputs):
                    factor = input_at(code.add(code.mul(row, fields), place))
                    first = (step * fields + place) % sets * count + number * len(columns)
                    for slot, weight in enumerate(weights, first):
                        totals[slot] = multiply_add(factor, weight, totals[slot])
        loop.yielded = totals
    totals = list(loop.results)
    add = "arith.addi" if dot else "arith.addf"
    for slot in range(count, len(totals)):
        totals[slot % count] = code.apply(add, totals[slot % count], totals[slot])
    return totals[:count]


def _prefetch(panel: Panel, row: Number, rows: int) -> None:
    codes = panel.panels.codes
    size = bits_of(codes.buffer.type) // 8
    for line in range(0, rows * panel.panels.width * size, _LINE_BYTES):
        offset = panel.code.add(panel.start(codes, row), (_AHEAD_BYTES + line) // size)
        panel.code.prefetch(panel.code.signature[codes.buffer], offset)


def _add_nibbles(
    panel: Panel,
    linear: Linear,
    row: Number,
    words: int,
    input_at: Input,
    totals: Sequence[Value],
) -> list[Value]:
    """Adds the products of some words of 4-bit codes, with the scale moved past their sum.

    A code is masked into the fraction of a float, so one subtraction centres it, exactly. Its unit
    is so small that the sum cannot exceed the largest input, and so cannot overflow. The four codes
    of a half word have units 16 times apart, and each place has a sum of its own.
    """
    code, lanes = panel.code, panel.code.isa.lanes
    floats = vector(lanes, "f32")
    unit = 2.0**-12 / (_MOST_WORDS * _NIBBLES * (LARGEST_OFFSET + 1))
    base = unit * 2**23
    (base_bits,) = struct.unpack("<i", struct.pack("<f", base))

    def constant(number: float) -> Value:
        return code.splat(f"0x{struct.pack('>f', number).hex()}", floats)

    block = code.div(row, (panel.panels.block or 0) // _NIBBLES) if panel.panels.block else 0
    columns = range(0, panel.panels.width, lanes)
    sides = [panel.cursor(block, column, code.zeros(lanes, "i32")) for column in columns]
    biases = [
        code.fma(each.value(linear.centred), constant(-unit * 16**place), constant(base))
        for each in sides
        for place in range(4)
    ]
    zeros = [code.zeros(lanes, "f32")] * len(biases)
    # Unrolled, or taken column by column, this loop would spill most of its registers.
    with code.loop(row, code.add(row, words), carried=zeros) as loop:
        sums = loop.yielded = list(loop.carried)
        read = [panel.read(panel.panels.codes, loop.position, column) for column in columns]
        for half, (name, number) in enumerate((("arith.andi", 0xFFFF), ("arith.shrui", 16))):
            halves = [code.with_number(name, word, number) for word in read]
            halves = [code.with_number("arith.ori", each, base_bits) for each in halves]
            for place in range(4):
                factor = input_at(code.add(code.mul(loop.position, _NIBBLES), half * 4 + place))
                for slot, each in zip(range(place, len(sums), 4), halves, strict=True):
                    masked = code.with_number("arith.andi", each, base_bits | 15 << 4 * place)
                    centred = code.apply(
                        "arith.subf", code.bitcast(masked, lanes, "f32"), biases[slot]
                    )
                    sums[slot] = code.fma(factor, centred, sums[slot])
    found = []
    for number, (side, total) in enumerate(zip(sides, totals, strict=True)):
        *smaller, joined = loop.results[4 * number : 4 * number + 4]
        for place, each in enumerate(smaller):
            joined = code.fma(each, constant(16 ** (3 - place)), joined)
        scale = code.apply("arith.mulf", side.value(linear.scale), constant(1 / unit / 16**3))
        found.append(code.fma(joined, scale, total))
    return found
