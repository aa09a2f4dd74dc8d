"""Reads a packed weight inside a kernel."""

from collections.abc import Iterator
from dataclasses import dataclass

from hoistcheck.codegen.builder import Number, Value
from hoistcheck.codegen.cursor import Cursor, Lanes
from hoistcheck.codegen.vectors import Vectors, vector
from hoistcheck.expr.terms import Term
from hoistcheck.layouts.panels import WORD_BITS, Panels, Section


@dataclass(frozen=True)
class Panel:
    """One panel of a packed weight, inside a kernel."""

    code: Vectors
    panels: Panels
    batch: Number
    first_column: Number
    width: Number

    def start(self, section: Section, row: Number) -> Number:
        """Returns the offset of one of a section's rows."""
        code = self.code
        column = code.add(code.mul(self.batch, self.panels.columns), self.first_column)
        return code.add(code.mul(column, section.rows), code.mul(row, self.width))

    def read(self, section: Section, row: Number, column: Number) -> Value:
        """Reads a vector. Lanes past a narrow panel's end hold other elements."""
        code, lanes = self.code, self.code.isa.lanes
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
        return Cursor(self.code, {}, Lanes((), 0, self.code.isa.lanes), known)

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
        code, lanes = self.code, self.code.isa.lanes
        both = code.bitcast(self.read(self.panels.codes, row, column), 2 * lanes, "i8")
        offsets = code.bitcast(self.cursor(0, column).value(self.panels.value), 2 * lanes, "i16")
        wide = code.apply("arith.addi", code.apply("arith.extui", both, to="i16"), offsets)
        return code.bitcast(wide, lanes, "i32")
