"""Rows that fit one tile, times a panel. Each weight is used as it is read."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce

from hoistcheck.codegen.builder import Number, Value
from hoistcheck.codegen.instructions import FMA, Instruction
from hoistcheck.codegen.microkernel import Row, Step, microkernel
from hoistcheck.codegen.panels import PackedPanel
from hoistcheck.codegen.staging import InPlacePanel
from hoistcheck.codegen.vectors import Vectors
from hoistcheck.layouts.affine import Affine
from hoistcheck.layouts.codings import QUAD
from hoistcheck.layouts.panels import Panels

_SUMS_IN_FLIGHT = 8
_UNROLLED_PRODUCTS = 32
_MOST_UNSCALED = 32
_FRACTION_BITS, _EXPONENT_BIAS = 23, 127


def can_stream(panels: Panels) -> bool:
    """Whether these panels can be streamed. They cannot if a column ends inside a group."""
    return panels.codes.values % panels.codes.coding.rows == 0


def pieces(
    panel: PackedPanel, turn: Number, size: int
) -> Iterator[tuple[Number, Number, Number, range]]:
    """Cuts a panel's rows into pieces of this size, and yields those of one turn of a loop.

    A turn is one piece, or one group of codes if that is longer. Each piece is its number, its
    first group, the group after its last, and the quads that it has of each.
    """
    code, rows = panel.code, panel.panels.codes.coding.rows
    count, groups, quads = max(rows // size, 1), max(size // rows, 1), min(size, rows) // QUAD
    first = code.mul(turn, groups)
    for n in range(count):
        number = code.add(code.mul(turn, count), n)
        yield number, first, code.add(first, groups), range(n * quads, (n + 1) * quads)


def streamed_sums(
    panel: PackedPanel, instruction: Instruction, rows: Sequence[Row]
) -> Sequence[Value]:
    """Returns the sums of a panel's columns as vectors, for one row after another."""
    code, affine = panel.code, panel.panels.affine
    if not affine or not affine.is_exact or len(rows) > 1:
        return _widened_sums(panel, instruction, rows)
    sums, add = _scaled_sums(panel, affine, rows[0]), partial(code.apply, "arith.addf")
    # A sum that is not yet scaled may overflow where the true one does not.
    check = code.across(reduce(add, (code.apply("arith.subf", each, each) for each in sums)), add)
    with code.branch(code.first(code.compare("ord", check, check))) as (finite, overflowed):
        finite.yielded = sums
        with code.arm(overflowed):
            overflowed.yielded = _widened_sums(panel, instruction, rows, 1)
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
    count, tiles = len(sums), min(max(round(_SUMS_IN_FLIGHT / len(sums)), 1), steps_in_turn)
    spare = [code.zeros(code.lanes, instruction.word)] * (count * (tiles - 1))
    totals = microkernel(code, instruction, rows, bounds, steps, [*sums, *spare])
    add = partial(code.apply, "arith.addf" if instruction.word == "f32" else "arith.addi")
    return [reduce(add, totals[slot::count]) for slot in range(count)]


def _widened_sums(
    panel: PackedPanel,
    instruction: Instruction,
    rows: Sequence[Row],
    unrolled: int = _UNROLLED_PRODUCTS,
) -> Sequence[Value]:
    code, panels, in_span = panel.code, panel.panels, panel.groups_in_span
    columns = range(0, panels.width, code.lanes)
    in_group, count = panels.group_steps, len(rows) * len(columns)
    most = max(unrolled // (count * in_group), 1)
    groups = max(n for n in (1, 2, 4) if n <= most and not in_span % n)

    def steps(first: Value) -> Iterator[Step]:
        panel.prefetch_ahead(first, groups)
        for group in (code.add(first, n) for n in range(groups)):
            values = (panel.values(code.div(first, in_span), group, each) for each in columns)
            for place, weights in enumerate(zip(*values, strict=True)):
                yield code.add(code.mul(group, in_group), place), weights

    zeros = [code.zeros(code.lanes, instruction.word)] * count
    bounds = 0, panels.codes.values // panels.codes.coding.rows, groups
    return _in_turns(code, instruction, rows, bounds, steps, zeros, groups * in_group)


def _scaled_sums(panel: PackedPanel, affine: Affine, row: Row) -> Sequence[Value]:
    """Sums the products of some levels at a time, and then scales that sum.

    An offset is added times the sum of the inputs. The levels are then taken from their middle, so
    that the two sums do not cancel.
    """
    code, panels, coding = panel.code, panel.panels, panel.panels.codes.coding
    columns, shared = range(0, panels.width, code.lanes), panels.block or panels.codes.values
    sizes = range(coding.rows, _MOST_UNSCALED + 1, coding.rows)
    size = max((each for each in sizes if shared % each == 0), default=shared)
    middle = (min(affine.levels) + max(affine.levels) + 1) // 2 if affine.offset else 0
    ones = [code.floats(1)] if affine.offset else []

    def steps(zeros: list[Value], quads: range, group: Value) -> Iterator[Step]:
        for quad in quads:
            levels = (
                _levels(panel, group, quad, *each) for each in zip(columns, zeros, strict=True)
            )
            for place, weights in enumerate(zip(*levels, strict=True), quad * QUAD):
                yield code.add(code.mul(group, coding.rows), place), [*weights, *ones]

    turns = panels.codes.values // max(size, coding.rows)
    with code.loop(0, turns, carried=[code.floats(0)] * len(columns)) as loop:
        totals = loop.yielded = list(loop.carried)
        groups = max(size // coding.rows, 1)
        panel.prefetch_ahead(code.mul(loop.position, groups), groups)
        for piece, first, end, quads in pieces(panel, loop.position, size):
            sides = [panel.cursor(code.div(piece, shared // size), column) for column in columns]
            zeros = [code.floats(middle)] * len(columns)
            if affine.zero:
                zeros = [code.apply("arith.addf", s.value(affine.zero), zeros[0]) for s in sides]
            # Unrolled, or taken column by column, this loop would spill most of its registers.
            starts = [code.floats(0)] * (len(columns) + len(ones))
            each = partial(steps, zeros, quads)
            sums = _in_turns(code, FMA, [row], (first, end, 1), each, starts, QUAD)
            for n, side in enumerate(sides):
                scale = side.value(affine.scale) if affine.scale else code.floats(1)
                totals[n] = code.fma(sums[n], scale, totals[n])
                if affine.offset:
                    offset = code.fma(code.floats(middle), scale, side.value(affine.offset))
                    totals[n] = code.fma(sums[-1], offset, totals[n])
    return loop.results


def _levels(
    panel: PackedPanel, group: Number, quad: int, column: int, zero: Value
) -> Iterator[Value]:
    """Yields the levels of a quad less a zero point, as floats.

    Where a level is its code plus a number, the code is masked into the fraction of a float whose
    exponent makes its last bit worth 1. One subtraction then gives the level, exactly.
    """
    code, affine, bits = panel.code, panel.panels.affine, panel.panels.codes.coding.bits
    word, shift = panel.quad(group, quad, column)
    assert affine
    if affine.is_linear:
        word = code.apply("arith.xori", word, code.each_byte(affine.flipped << shift))
    for first in range(shift, 32, 8):
        if not affine.is_linear:
            found = code.with_number("arith.shrui", word, first)
            level = panel.cursor(0, column, found).value(affine.level)
            yield code.apply("arith.subf", level, zero)
            continue
        half = code.with_number("arith.shrui", word, first // 16 * 16)
        half = code.with_number("arith.ori", half, 0xFF << _FRACTION_BITS)
        power = _FRACTION_BITS - first % 16
        mask = _EXPONENT_BIAS + power << _FRACTION_BITS | (1 << bits) - 1 << first % 16
        masked = code.bitcast(code.with_number("arith.andi", half, mask), code.lanes, "f32")
        bias = code.apply("arith.addf", zero, code.floats(2**power - min(affine.levels)))
        yield code.apply("arith.subf", masked, bias)
