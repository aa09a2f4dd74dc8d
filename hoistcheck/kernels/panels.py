"""The packed layout of a weight, and the code that reads it.

A matrix of `depth` rows is cut into panels of `width` columns, and each panel is stored row after
row, so that a kernel reads one run of bytes. The last panel is as narrow as the columns that are
left. The codes and each of the side tensors (scales, zero points) are laid out in this way.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hoistcheck.expr.terms import Buffer, Term, Variable, bits_of
from hoistcheck.kernels.code import Number, Value
from hoistcheck.kernels.points import Lanes, Point
from hoistcheck.kernels.vectors import Vectors, vector

WORD_BITS = 32


def in_panels(matrices: NDArray[Any], width: int, lanes: int) -> NDArray[Any]:
    """Lays out an array of [batch, rows, columns]. A few zeros let a last vector be read whole."""
    batch, rows, columns = matrices.shape
    whole = columns - columns % width
    packed = np.zeros(matrices.size + -columns % lanes, matrices.dtype)
    each = packed[: matrices.size].reshape(batch, -1)
    panels = matrices[:, :, :whole].reshape(batch, rows, -1, width)
    each[:, : whole * rows] = panels.transpose(0, 2, 1, 3).reshape(batch, -1)
    each[:, whole * rows :] = matrices[:, :, whole:].reshape(batch, -1)
    return packed


def in_words(fields: NDArray[np.uint8], bits: int, word_bits: int = WORD_BITS) -> NDArray[Any]:
    """Joins neighbouring rows of [batch, rows, columns] into little-endian words."""
    by_column = fields.transpose(0, 2, 1)
    if missing := -by_column.shape[-1] % (word_bits // bits):
        by_column = np.pad(by_column, [(0, 0), (0, 0), (0, missing)])
    per_byte = 8 // bits
    joined = by_column[..., ::per_byte].copy()
    for place in range(1, per_byte):
        joined |= by_column[..., place::per_byte] << (place * bits)
    return joined.view(f"<i{word_bits // 8}").transpose(0, 2, 1)


@dataclass(frozen=True)
class Section:
    """One tensor in panels."""

    buffer: Buffer
    rows: int
    block: int = 1
    """How many of the weight's rows share one of its own."""


@dataclass(frozen=True)
class Linear:
    """A weight that is `centred * scale` in f32, where `centred` is its code plus an integer."""

    centred: Term
    scale: Term


@dataclass(frozen=True)
class Panels:
    """A packed weight. `value` gives an element, from its code and its side values."""

    columns: int
    width: int
    codes: Section
    code: Variable
    value: Term
    sides: Mapping[Variable, Section] = field(default_factory=dict)
    linear: Linear | None = None
    in_pairs: bool = False
    """Whether a code is two unsigned bytes. `value` then has, twice over, what to add to them."""

    @property
    def block(self) -> int | None:
        """How many rows share all their side values, unless all do."""
        return min((side.block for side in self.sides.values() if side.rows > 1), default=None)

    @property
    def bytes_per_row(self) -> float:
        return self.width * bits_of(self.codes.buffer.type) / 8 / self.codes.block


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
        code, lanes = self.code, self.code.machine.lanes
        if self.panels.columns % self.panels.width:
            column = code.min(column, code.mul(code.div(code.add(self.width, -1), lanes), lanes))
        offset = code.add(self.start(section, row), column)
        return code.read(code.signature[section.buffer], offset, vector(lanes, section.buffer.type))

    def point(self, block: Number, column: Number, code: Value | None = None) -> Point:
        """Returns a point that knows the side values of one block, and maybe a code."""
        known: dict[Term, Value] = {self.panels.code: code} if code else {}
        for side, section in self.panels.sides.items():
            blocks = section.block // (self.panels.block or 1)
            row = self.code.div(block, blocks) if section.rows > 1 else 0
            known[side] = self.read(section, row, column)
        return Point(self.code, {}, Lanes((), 0, self.code.machine.lanes), known)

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
            yield self.point(block, column, found).value(self.panels.value)

    def _pairs(self, row: Number, column: Number) -> Value:
        code, lanes = self.code, self.code.machine.lanes
        both = code.bitcast(self.read(self.panels.codes, row, column), 2 * lanes, "i8")
        offsets = code.bitcast(self.point(0, column).value(self.panels.value), 2 * lanes, "i16")
        wide = code.apply("arith.addi", code.apply("arith.extui", both, to="i16"), offsets)
        return code.bitcast(wide, lanes, "i32")
