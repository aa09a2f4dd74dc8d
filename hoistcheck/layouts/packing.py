"""Chooses the panels of a weight, and then lays its data out in them with NumPy."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from hoistcheck.expr.evaluation import DTYPES, Array, Data, as_unsigned
from hoistcheck.expr.indices import Size, extent
from hoistcheck.expr.terms import (
    Buffer,
    Constant,
    LookUp,
    PushConstant,
    Term,
    Variable,
    arith,
    bits_of,
    substitute,
    subterms,
)
from hoistcheck.layouts.affine import as_affine
from hoistcheck.layouts.codings import QUAD, Coding
from hoistcheck.layouts.formats import Part, WeightFormat
from hoistcheck.layouts.matrix import Matrix
from hoistcheck.layouts.panels import MOST_LANES, Panels, Section, in_panels


@dataclass(frozen=True)
class Runs:
    """Zeros fill each run of `length` rows up to a multiple of `block`."""

    length: int
    block: int

    @property
    def padded(self) -> int:
        return self.length + -self.length % self.block

    def fill(self, values: Array) -> Array:
        """Pads [columns, rows]."""
        if self.padded == self.length:
            return values
        runs = values.reshape(len(values), -1, self.length)
        padded = np.pad(runs, [(0, 0), (0, 0), (0, self.padded - self.length)])
        return padded.reshape(len(values), -1)


_NO_RUNS = Runs(1, 1)


@dataclass(frozen=True)
class CodePacking:
    """Stores a weight's codes and side values. A kernel widens them by the model's arithmetic."""

    matrix: Matrix
    format: WeightFormat
    panels: Panels
    tables: Mapping[Buffer, Array]
    """The tables that the weight looks up."""
    runs: Runs

    @classmethod
    def of(
        cls, matrix: Matrix, found: WeightFormat, data: Data, width: int, runs: Runs | None = None
    ) -> "CodePacking":
        (_, columns, depth), runs = matrix.shape, runs or _NO_RUNS
        value, affine, tables = found.value, as_affine(found, data), dict[Buffer, Array]()
        if affine and affine.level.type == "f32" and _look_ups(affine.level):
            # A permutation looks floats up, so the table takes in the casts that follow it.
            table, last = Buffer("f32", Size(len(affine.levels))), len(affine.levels) - 1
            tables[table] = np.array(affine.levels, np.float32)
            level = LookUp(table, arith("andi", found.code, Constant.of(last, "i32")))
            value, affine = substitute(value, {affine.level: level}), replace(affine, level=level)
        copies = {p.table: replace(p.table) for p in _look_ups(value) if p.table not in tables}
        tables |= {copy: data(table) for table, copy in copies.items()}
        moved: dict[Term, Term] = {
            p: replace(p, table=copies[p.table]) for p in _look_ups(value) if p.table in copies
        }
        codes = _section(matrix, found.coding, depth // runs.length * runs.padded)
        sides = {
            name: _section(matrix, side.coding, depth // side.block, side.block)
            for name, side in found.sides.items()
        }
        panels = Panels(columns, width, codes, found.code, substitute(value, moved), sides, affine)
        return cls(matrix, found, panels, tables, runs)

    @property
    def coding(self) -> str:
        return self.format.coding.name

    def contents(self, data: Data) -> Iterator[tuple[Buffer, Array]]:
        """Yields what each of its buffers holds."""
        yield self._filled(self.panels.codes, self.format.codes, self.runs, data)
        yield from self.tables.items()
        for name, side in self.format.sides.items():
            yield self._filled(self.panels.sides[name], side, _NO_RUNS, data)

    def _filled(self, section: Section, part: Part, runs: Runs, data: Data) -> tuple[Buffer, Array]:
        def store(values: Array) -> Array:
            return part.coding.pack(runs.fill(_narrowed(part, values)))

        return _filled(self.panels, section, self.matrix.values(part.term, data, part.block, store))


@dataclass(frozen=True)
class IntegerPacking:
    """Stores an integer weight as signed bytes, in quads. The same panels serve every kernel."""

    matrix: Matrix
    panels: Panels
    centre: Array
    """What is taken from the values so that they fit bytes: one number, or one for each column."""

    @classmethod
    def of(cls, matrix: Matrix, data: Data, width: int) -> "IntegerPacking":
        values = _integers(matrix, data)
        least = np.minimum(values.min(axis=2, keepdims=True), 0)
        low, high = int(least.min()), max(int(values.max()), 0)
        side, sides = Variable("i32"), {}
        value: Term = side
        if high - low < 256:
            least = np.full(1, -128 if low >= -128 and high < 128 else low, np.int16)
            value = PushConstant.of(int(_twice(least)[0]), "i32")
        else:
            sides[side] = _section(matrix, Coding.of_type("i32"), 1)
        quads = extent(matrix.segments).factor * -(-extent(matrix.run).factor // QUAD)
        codes = _section(matrix, Coding.of_type("i32"), quads)
        quad = Variable("i32")
        panels = Panels(matrix.shape[1], width, codes, quad, quad, sides, least=value)
        return cls(matrix, panels, least + 128)

    @property
    def coding(self) -> str:
        return "i8"

    @property
    def is_centred(self) -> bool:
        """Are the bytes the weight's own values?"""
        return not self.centre.any()

    def contents(self, data: Data) -> Iterator[tuple[Buffer, Array]]:
        """Yields what each of its buffers holds. Weights of 0 fill each run up to whole quads."""
        for section in self.panels.sides.values():
            yield _filled(self.panels, section, _twice(self.centre - 128))
        values = _integers(self.matrix, data, Runs(extent(self.matrix.run).factor, QUAD))
        quads = (values - self.centre).astype(np.int8).view("<i4")
        yield _filled(self.panels, self.panels.codes, quads)


Packing = CodePacking | IntegerPacking


def flipped_bits(table: Array, type_: str, matrix: Matrix, part: Part, data: Data) -> int | None:
    """Returns the bits in which each of a table's elements differs from what is stored of a part.

    Returns None unless each element is some neighbouring values of the part, in the part's order.
    """
    (batch, columns, depth), width, bits = matrix.shape, bits_of(type_), part.coding.bits
    rows = depth // part.block
    holds_fields = type_.startswith("i") and part.coding.has_fields and width % bits == 0
    if batch != 1 or not (width == bits or holds_fields) or rows * bits % width:
        return None
    if table.size * width != columns * rows * bits:
        return None
    stored = matrix.values(part.term, data, part.block, lambda each: _narrowed(part, each))
    elements = as_unsigned(table, type_).reshape(-1)
    fields = stored.reshape(len(elements), -1).view(f"u{stored.itemsize}")
    joined = fields[:, 0].astype(elements.dtype)
    for place in range(1, fields.shape[1]):
        joined |= fields[:, place].astype(elements.dtype) << place * bits
    flipped = elements ^ joined
    return int(flipped[0]) if np.all(flipped == flipped[0]) else None


def _narrowed(part: Part, values: Array) -> Array:
    """Returns what is stored of some values. A field takes a byte."""
    dtype = DTYPES["i8" if part.coding.has_fields else part.coding.stored]
    stored = values.astype(dtype, copy=False)
    return stored - np.asarray(part.offset).astype(dtype) if part.offset else stored


def _look_ups(term: Term) -> list[LookUp]:
    return [part for part in subterms(term) if isinstance(part, LookUp)]


def _section(matrix: Matrix, coding: Coding, values: int, block: int = 1) -> Section:
    """A few zeros let a last vector be read whole."""
    batch, columns, _ = matrix.shape
    length = batch * columns * coding.length(values) + -columns % MOST_LANES
    return Section(Buffer(coding.stored, Size(length)), coding, values, block)


def _filled(panels: Panels, section: Section, values: Array) -> tuple[Buffer, Array]:
    return section.buffer, in_panels(values, panels.width, section.buffer.size.factor)


def _integers(matrix: Matrix, data: Data, runs: Runs = _NO_RUNS) -> Array:
    return matrix.values(matrix.term, data, store=lambda each: runs.fill(each.astype(np.int16)))


def _twice(halves: Array) -> Array:
    return np.repeat(halves, 2, axis=-1).view(np.int32)
