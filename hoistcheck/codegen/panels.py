"""Reads a packed weight inside a kernel."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from hoistcheck.codegen.builder import Number, Value
from hoistcheck.codegen.cursor import Cursor, Lanes
from hoistcheck.codegen.staging import Stage
from hoistcheck.codegen.vectors import Vectors, vector
from hoistcheck.expr.terms import Term, bits_of
from hoistcheck.layouts.codings import QUAD
from hoistcheck.layouts.panels import Panels, Section

_LINE_BYTES = 64
_AHEAD_BYTES = 6144


@dataclass(frozen=True)
class PackedPanel:
    """One panel of a packed weight, inside a kernel.

    Its depth is taken in spans. A span is a block, or a group of codes if that is longer.
    """

    code: Vectors
    panels: Panels
    batch: Number
    first_column: Number
    width: Number
    fold: int = 1
    """How many of its rows a row of the stage holds, lane beside lane."""

    @property
    def groups_in_span(self) -> int:
        panels = self.panels
        groups = -(-panels.codes.values // panels.codes.coding.rows)
        return -(-panels.block // panels.codes.coding.rows) if panels.block else groups

    def block_at(self, span: Number, place: int) -> Number:
        """Returns the number of the block that a step of one of a span's groups is in."""
        block, steps = self.panels.block, self.panels.group_steps
        if not block or block >= steps:
            return span if block else 0
        return self.code.add(self.code.mul(span, steps // block), place // block)

    def fill(self, stage: Stage) -> None:
        code, steps = self.code, self.groups_in_span * self.panels.group_steps
        if self.fold > 1:
            self._fill_folded(stage)
            return
        if self.panels.block is None:
            self._fill_span(stage, 0, stage.first, stage.end)
            return
        with code.loop(code.div(stage.first, steps), code.ceil_div(stage.end, steps)) as loop:
            start = code.mul(loop.position, steps)
            first, end = code.max(stage.first, start), code.min(stage.end, code.add(start, steps))
            self._fill_span(stage, loop.position, first, end)

    def _fill_folded(self, stage: Stage) -> None:
        code, lanes = self.code, self.code.lanes
        with code.loop(stage.first, stage.end) as loop:
            rows = [code.add(code.mul(loop.position, self.fold), n) for n in range(self.fold)]
            for start in range(0, stage.width, lanes * self.fold):
                vectors = [next(self.values(0, row, start // self.fold)) for row in rows]
                places = range(start, stage.width, lanes)
                for place, value in zip(places, code.interleaved(vectors), strict=False):
                    stage.put(value, loop.position, place)

    def _fill_span(self, stage: Stage, span: Number, first: Number, end: Number) -> None:
        code, steps = self.code, self.panels.group_steps

        def fill(columns: Iterable[Number]) -> None:
            with code.loop(code.div(first, steps), code.ceil_div(end, steps)) as groups:
                for column in columns:
                    for place, value in enumerate(self.values(span, groups.position, column)):
                        stage.put(value, code.add(code.mul(groups.position, steps), place), column)

        if not self.panels.codes.coding.has_fields:
            fill(range(0, stage.width, code.lanes))
            return
        with code.loop(0, stage.width, code.lanes) as columns:
            fill([columns.position])

    def prefetch(self, stage: Stage, tile: Number, tiles: int, step: Number, steps: int) -> None:
        """Asks for one tile's share of what the stage takes next, a little at each step."""
        code = self.code
        turn = code.add(code.mul(tile, stage.steps), step)
        self.prefetch_share(stage.end, self.panels.group_steps, tiles, turn, steps)

    def prefetch_share(
        self, first: Number, group_steps: int, tiles: int, turn: Number, turns: int
    ) -> None:
        """Asks for the codes from a step on. Each turn gets a step's codes over the tiles."""
        code, codes = self.code, self.panels.codes
        share = -(-self.panels.width * codes.coding.words // (group_steps * tiles))
        start = self.start(codes, code.mul(code.div(first, group_steps), codes.coding.words))
        self._prefetch_run(codes, code.add(start, code.mul(turn, share)), share * turns)

    def prefetch_ahead(self, group: Number, groups: int) -> None:
        """For a panel that is streamed: asks for some later groups, and for their side values."""
        code, codes, width = self.code, self.panels.codes, self.panels.width
        coding = codes.coding
        later = code.add(group, -(-_AHEAD_BYTES * 8 // (width * coding.bits * coding.rows)))
        start = self.start(codes, code.mul(later, coding.words))
        self._prefetch_run(codes, start, groups * coding.words * width)
        for side in (each for each in self.panels.sides.values() if each.values > 1):
            # The elements that a side has for these groups, rounded up.
            count = -(-groups * coding.rows * width * side.rows // codes.values)
            taken = code.div(code.mul(later, coding.rows * width * side.rows), codes.values)
            self._prefetch_run(side, code.add(self.start(side, 0), taken), count)

    def _prefetch_run(self, section: Section, offset: Number, count: int) -> None:
        for line in range(0, count, _LINE_BYTES * 8 // bits_of(section.buffer.type)):
            self.code.prefetch(self.code.signature[section.buffer], self.code.add(offset, line))

    def start(self, section: Section, row: Number) -> Number:
        """Returns the offset of one of a section's rows."""
        code = self.code
        column = code.add(code.mul(self.batch, self.panels.columns), self.first_column)
        return code.add(code.mul(column, section.rows), code.mul(row, self.width))

    def read(self, section: Section, row: Number, column: Number) -> Value:
        """Reads a vector. Lanes past a narrow panel's end hold other elements."""
        code, lanes = self.code, self.code.lanes
        if self.panels.columns % self.panels.width:
            column = code.min(column, code.mul(code.div(code.add(self.width, -1), lanes), lanes))
        offset = code.add(self.start(section, row), column)
        return code.read(code.signature[section.buffer], offset, vector(lanes, section.buffer.type))

    def quad(self, group: Number, number: int, column: Number) -> tuple[Value, int]:
        """Returns a word with one of a group's quads, and the first bit of that in each byte."""
        code, codes = self.code, self.panels.codes
        (word, shift), coding = codes.coding.place(number), codes.coding

        def read(word: int) -> Value:
            row = code.add(code.mul(group, coding.words), word)
            is_whole = codes.rows % coding.words == 0
            return self.read(codes, row if is_whole else code.min(row, codes.rows - 1), column)

        if shift + coding.bits <= 8:
            return read(word), shift
        low = code.with_number("arith.shrui", read(word), shift)
        high = code.with_number("arith.shli", read(word + 1), 8 - shift)
        return code.merged(code.each_byte(0xFF >> shift), low, high), 0

    def cursor(self, block: Number, column: Number, code: Value | None = None) -> Cursor:
        """Returns a cursor that knows the side values of one block, and maybe a code."""
        known: dict[Term, Value] = {self.panels.code: code} if code else {}
        for side, section in self.panels.sides.items():
            blocks = section.block // (self.panels.block or 1)
            number = self.code.div(block, blocks) if section.values > 1 else 0
            known[side] = self._side(section, number, column)
        return Cursor(self.code, {}, Lanes((), 0, self.code.lanes), known)

    def _side(self, section: Section, number: Number, column: Number) -> Value:
        code, coding = self.code, section.coding
        if not coding.has_fields:
            return self.read(section, number, column)

        def words(number: Number) -> Value:
            return code.broadcast(code.cast(number, "i32"), code.lanes)

        bit = code.mul(code.div(number, QUAD), coding.bits)
        stream, word, shift = (
            code.mul(code.rem(number, QUAD), 8),
            code.div(bit, 8),
            code.rem(bit, 8),
        )
        first = self.read(section, word, column)
        low = code.apply("arith.shrui", first, words(code.add(stream, shift)))
        if not coding.straddles:
            return low
        later = self.read(section, code.min(code.add(word, 1), section.rows - 1), column)
        # The same byte of the next word is rotated to where this one ends.
        by = words(code.add(stream, shift, 24))
        high = code.apply("llvm.intr.fshr", later, later, by)
        return code.merged(words(code.shift_right(0xFF, shift)), low, high)

    def values(self, span: Number, group: Number, column: Number) -> Iterator[Value]:
        """Yields the weights that one group of codes holds, in order."""
        code, panels = self.code, self.panels
        if panels.in_pairs:
            yield from self._pairs(group, column)
            return
        for place in range(panels.group_steps):
            if panels.codes.coding.has_fields:
                quad, shift = self.quad(group, place // QUAD, column)
                found = code.with_number("arith.shrui", quad, shift + place % QUAD * 8)
            else:
                found = self.read(panels.codes, group, column)
            yield self.cursor(self.block_at(span, place), column, found).value(panels.value)

    def _pairs(self, row: Number, column: Number) -> Iterator[Value]:
        code, lanes = self.code, self.code.lanes
        quads = code.apply(
            "arith.xori", self.read(self.panels.codes, row, column), code.each_byte(128)
        )
        unsigned, zeros = code.bitcast(quads, QUAD * lanes, "i8"), code.zeros(QUAD * lanes, "i8")
        assert self.panels.least
        least = code.bitcast(self.cursor(0, column).value(self.panels.least), 2 * lanes, "i16")
        for first in (0, 2):
            picked = (QUAD * lane + first + n for lane in range(lanes) for n in (0, 1))
            order = [each for byte in picked for each in (byte, QUAD * lanes)]
            pair = code.bitcast(code.shuffle(unsigned, zeros, order), 2 * lanes, "i16")
            yield code.bitcast(code.apply("arith.addi", pair, least), lanes, "i32")
