"""Reads a packed weight inside a kernel."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from hoistcheck.codegen.builder import Number, Value
from hoistcheck.codegen.cursor import Cursor, Lanes
from hoistcheck.codegen.staging import Stage
from hoistcheck.codegen.vectors import Vectors, vector
from hoistcheck.expr.terms import Term, bits_of
from hoistcheck.layouts.panels import WORD_BITS, Panels, Section

_LINE_BYTES = 64


@dataclass(frozen=True)
class PackedPanel:
    """One panel of a packed weight, inside a kernel."""

    code: Vectors
    panels: Panels
    batch: Number
    first_column: Number
    width: Number

    def fill(self, stage: Stage) -> None:
        code, block = self.code, self.panels.block
        if block is None:
            self._fill_block(stage, 0, stage.first, stage.end)
            return
        with code.loop(code.div(stage.first, block), code.ceil_div(stage.end, block)) as loop:
            start = code.mul(loop.position, block)
            first, end = code.max(stage.first, start), code.min(stage.end, code.add(start, block))
            self._fill_block(stage, loop.position, first, end)

    def _fill_block(self, stage: Stage, block: Number, first: Number, end: Number) -> None:
        code, fields = self.code, self.panels.codes.block

        def fill(columns: Iterable[Number]) -> None:
            with code.loop(code.div(first, fields), code.ceil_div(end, fields)) as rows:
                for column in columns:
                    for place, value in enumerate(self.values(block, rows.position, column)):
                        stage.put(value, code.add(code.mul(rows.position, fields), place), column)

        if fields == 1:
            fill(range(0, stage.width, code.lanes))
            return
        with code.loop(0, stage.width, code.lanes) as columns:
            fill([columns.position])

    def prefetch(self, stage: Stage, tile: Number, tiles: int, step: Number, steps: int) -> None:
        """Asks for one tile's share of what the stage takes next, a little at each step."""
        code, codes = self.code, self.panels.codes
        share = -(-self.panels.width // (codes.block * tiles))
        start = self.start(codes, code.div(stage.end, codes.block))
        taken = code.mul(code.add(code.mul(tile, stage.steps), step), share)
        self.prefetch_run(codes, code.add(start, taken), share * steps)

    def prefetch_run(self, section: Section, offset: Number, count: int) -> None:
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

    def cursor(self, block: Number, column: Number, code: Value | None = None) -> Cursor:
        """Returns a cursor that knows the side values of one block, and maybe a code."""
        known: dict[Term, Value] = {self.panels.code: code} if code else {}
        for side, section in self.panels.sides.items():
            blocks = section.block // (self.panels.block or 1)
            row = self.code.div(block, blocks) if section.rows > 1 else 0
            known[side] = self.read(section, row, column)
        return Cursor(self.code, {}, Lanes((), 0, self.code.lanes), known)

    def values(self, block: Number, row: Number, column: Number) -> Iterator[Value]:
        """Yields the weights that one row of codes holds, in order."""
        code, fields = self.code, self.panels.codes.block
        if self.panels.in_pairs:
            yield self._pairs(row, column)
            return
        word, bits = self.read(self.panels.codes, row, column), WORD_BITS // fields
        for place in range(fields):
            found = word
            if fields > 1:
                shifted = code.with_number("arith.shrui", word, place * bits)
                found = code.with_number("arith.andi", shifted, (1 << bits) - 1)
            yield self.cursor(block, column, found).value(self.panels.value)

    def _pairs(self, row: Number, column: Number) -> Value:
        code, lanes = self.code, self.code.lanes
        both = code.bitcast(self.read(self.panels.codes, row, column), 2 * lanes, "i8")
        offsets = code.bitcast(self.cursor(0, column).value(self.panels.value), 2 * lanes, "i16")
        wide = code.apply("arith.addi", code.apply("arith.extui", both, to="i16"), offsets)
        return code.bitcast(wide, lanes, "i32")
