"""Chooses the panels of a weight, and then lays its data out in them with NumPy."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from hoistcheck.expr.evaluation import DTYPES, Array, Data, as_unsigned, evaluate
from hoistcheck.expr.indices import Size, extent
from hoistcheck.expr.terms import (
    Apply,
    Buffer,
    LookUp,
    PushConstant,
    Term,
    Variable,
    bits_of,
    substitute,
    subterms,
)
from hoistcheck.layouts.formats import WeightFormat
from hoistcheck.layouts.matrix import Matrix
from hoistcheck.layouts.panels import (
    LARGEST_OFFSET,
    MOST_LANES,
    Linear,
    Panels,
    Section,
    in_panels,
    in_words,
)

_LARGEST_SCALE = 2.0**80


@dataclass(frozen=True)
class CodePacking:
    """Stores a weight's codes and side values. A kernel widens them by the model's arithmetic."""

    matrix: Matrix
    format: WeightFormat
    panels: Panels
    tables: Mapping[Buffer, Buffer]
    """The copy of each table that the weight looks up."""

    @classmethod
    def of(cls, matrix: Matrix, found: WeightFormat, data: Data, width: int) -> "CodePacking":
        _, columns, depth = matrix.shape
        look_ups = [part for part in subterms(found.value) if isinstance(part, LookUp)]
        tables = {part.table: replace(part.table) for part in look_ups}
        value = substitute(found.value, {p: replace(p, table=tables[p.table]) for p in look_ups})
        fields = found.coding.fields
        codes = _section(matrix, found.coding.stored, -(-depth // fields), fields)
        sides = {
            name: _section(matrix, name.type, depth // side.block, side.block)
            for name, side in found.sides.items()
        }
        linear = _linear(matrix, found, data) if found.coding.bits == 4 else None
        panels = Panels(columns, width, codes, found.code, value, sides, linear)
        return cls(matrix, found, panels, tables)

    @property
    def coding(self) -> str:
        return self.format.coding.name

    def contents(self, data: Data) -> Iterator[tuple[Buffer, Array]]:
        """Yields what each of its buffers holds."""
        panels, coding = self.panels, self.format.coding
        codes = codes_of(self.matrix, self.format, data)
        if coding.fields > 1:
            codes = in_words(codes.view(np.uint8), coding.bits)
        yield _filled(panels, panels.codes, codes)
        yield from ((copy, data(table)) for table, copy in self.tables.items())
        for name, side in self.format.sides.items():
            values = self.matrix.values(side.term, data, side.block)
            yield _filled(panels, panels.sides[name], values)


@dataclass(frozen=True)
class IntegerPacking:
    """Stores an integer weight's values as bytes, with those that a lane takes side by side."""

    matrix: Matrix
    panels: Panels
    group: int
    """How many integers make a word."""
    least: Array
    """What is taken from each column's values, so that they fit bytes."""

    @classmethod
    def of(cls, matrix: Matrix, data: Data, width: int, *, quads: bool) -> "IntegerPacking":
        """A word has four integers if `quads` allows and they are signed bytes, and else two."""
        values = _integers(matrix, data)
        least = np.minimum(values.min(axis=2, keepdims=True), 0)
        low, high = int(least.min()), max(int(values.max()), 0)
        group = 4 if quads and low >= -128 and high < 128 else 2
        rows = extent(matrix.segments).factor * -(-extent(matrix.run).factor // group)
        code = Variable(f"i{8 * group}")
        value: Term = code
        sides = {}
        if group == 4:
            least = np.zeros(1, np.int16)
        elif high - low < 256:
            least = np.full(1, low, np.int16)
            value = PushConstant.of(int(_twice(least)[0]), "i32")
        else:
            value = Variable("i32")
            sides[value] = _section(matrix, "i32", 1)
        codes = _section(matrix, code.type, rows)
        panels = Panels(matrix.shape[1], width, codes, code, value, sides, in_pairs=group == 2)
        return cls(matrix, panels, group, least)

    @property
    def coding(self) -> str:
        return "i8" if self.group == 4 else "u8"

    def contents(self, data: Data) -> Iterator[tuple[Buffer, Array]]:
        """Yields what each of its buffers holds. Zeros fill each run up to whole words."""
        for section in self.panels.sides.values():
            yield _filled(self.panels, section, _twice(self.least))
        batch, columns, _ = self.matrix.shape
        run = extent(self.matrix.run).factor
        runs = _integers(self.matrix, data).reshape(batch, columns, -1, run)
        values = np.pad(runs, [(0, 0)] * 3 + [(0, -run % self.group)]).reshape(batch, columns, -1)
        words = in_words((values - self.least).astype(np.uint8), 8, 8 * self.group)
        yield _filled(self.panels, self.panels.codes, words)


Packing = CodePacking | IntegerPacking


def codes_of(matrix: Matrix, found: WeightFormat, data: Data) -> Array:
    """Returns [batch, columns, depth] of what is stored for each element."""
    dtype = DTYPES["i8" if found.coding.fields > 1 else found.coding.stored]

    def narrow(values: Array) -> Array:
        stored = values.astype(dtype, copy=False)
        return stored - np.asarray(found.offset).astype(dtype) if found.offset else stored

    return matrix.values(found.codes, data, store=narrow)


def flipped_bits(table: Array, type_: str, stored: Array, bits: int) -> int | None:
    """Returns the bits in which each of a table's elements differs from what is stored.

    `stored` is [batch, columns, rows] of fields of `bits`. Returns None unless the table holds
    those fields in that order, and a kernel's word holds whole elements of it.
    """
    width = bits_of(type_)
    whole = width == bits if bits >= 8 else bits <= width <= 32 and type_.startswith("i")
    if not whole or table.size * width != stored.size * bits:
        return None
    if stored.shape[0] != 1 or stored.shape[2] * bits % width:
        return None
    elements = as_unsigned(table, type_).reshape(-1)
    fields = stored.reshape(len(elements), -1).view(f"u{stored.itemsize}")
    joined = fields[:, 0].astype(elements.dtype)
    for place in range(1, fields.shape[1]):
        joined |= fields[:, place].astype(elements.dtype) << place * bits
    flipped = elements ^ joined
    return int(flipped[0]) if np.all(flipped == flipped[0]) else None


def _section(matrix: Matrix, type_: str, rows: int, block: int = 1) -> Section:
    """A few zeros let a last vector be read whole."""
    batch, columns, _ = matrix.shape
    return Section(Buffer(type_, Size(batch * columns * rows + -columns % MOST_LANES)), rows, block)


def _filled(panels: Panels, section: Section, values: Array) -> tuple[Buffer, Array]:
    return section.buffer, in_panels(values, panels.width, section.buffer.size.factor)


def _integers(matrix: Matrix, data: Data) -> Array:
    return matrix.values(matrix.term, data, store=lambda each: each.astype(np.int16))


def _twice(halves: Array) -> Array:
    return np.repeat(halves, 2, axis=-1).view(np.int32)


def _linear(matrix: Matrix, found: WeightFormat, data: Data) -> Linear | None:
    """Tries every code on the weight's own side values."""
    value, code = found.value, found.code
    if not isinstance(value, Apply) or value.name != "arith.mulf":
        return None
    centred, scale = sorted(value.operands, key=lambda each: code not in subterms(each))
    blocks = {side.block for side in found.sides.values()} - {matrix.shape[2]}
    looks_up = any(isinstance(part, LookUp) for part in subterms(value))
    if code in subterms(scale) or len(blocks) > 1 or looks_up:
        return None
    sides: dict[Term, Array] = {
        name: matrix.values(side.term, data, side.block) for name, side in found.sides.items()
    }

    def at(term: Term, number: int) -> Array:
        return evaluate(term, (), data, sides | {code: np.asarray(number, np.int32)})

    centre = at(centred, 0)
    exact = all(np.array_equal(at(centred, n), centre + n) for n in range(1, 16))
    small = np.all(np.abs(centre) <= LARGEST_OFFSET - 15) and np.all(centre % 1 == 0)
    if exact and small and np.all(np.abs(at(scale, 0)) <= _LARGEST_SCALE):
        return Linear(centred, scale)
    return None
