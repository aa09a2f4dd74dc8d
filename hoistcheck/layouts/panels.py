"""The layout of a packed weight.

A matrix is cut into panels of `width` columns, and each panel is stored row after row, so that a
kernel reads one run of bytes. The last panel is as narrow as the columns that are left. The codes
and each of the side tensors (scales, zero points) are laid out in this way, each in a section.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from hoistcheck.expr.evaluation import Array
from hoistcheck.expr.indices import Axes, Index
from hoistcheck.expr.terms import (
    Buffer,
    Constant,
    Load,
    LookUp,
    Term,
    Variable,
    arith,
    resize,
    substitute,
)
from hoistcheck.layouts.affine import Affine
from hoistcheck.layouts.codings import QUAD, Coding

MOST_LANES = 16
"""The widest vector that may read a panel. A panel's width is a multiple of its reader's."""


@dataclass(frozen=True)
class Section:
    """One tensor in panels."""

    buffer: Buffer
    coding: Coding
    values: int
    """How many a column has."""
    block: int = 1
    """How many of the weight's rows share one."""

    @property
    def rows(self) -> int:
        """The stored elements of a column."""
        return self.coding.length(self.values)


@dataclass(frozen=True)
class Panels:
    """A packed weight. `value` gives an element, from its code and its side values."""

    columns: int
    width: int
    codes: Section
    code: Variable
    value: Term
    sides: Mapping[Variable, Section] = field(default_factory=dict)
    affine: Affine | None = None
    least: Term | None = None
    """For quads of integers, the value of the byte -128, in both halves of an i32."""
    in_pairs: bool = False
    """Whether such a quad is read as two pairs of i16."""

    @property
    def block(self) -> int | None:
        """How many rows share all their side values, unless all do."""
        return min((side.block for side in self.sides.values() if side.values > 1), default=None)

    @property
    def group_steps(self) -> int:
        """How many of a kernel's steps a group of codes holds."""
        return 2 if self.in_pairs else self.codes.coding.rows

    def element(self, rows: Axes, columns: Axes) -> Term:
        """Returns an element of a single panel of whole codes, such as a depthwise filter."""
        loads: dict[Term, Term] = {
            side: Load(section.buffer, Index.over(columns)) for side, section in self.sides.items()
        }
        loads[self.code] = Load(self.codes.buffer, Index.over(rows + columns))
        return substitute(self.value, loads)

    def looked_up(self, column: Term, row: Term) -> Term:
        """Returns any one element. Its column and row are i64."""
        sections = {self.code: self.codes, **self.sides}
        stored: dict[Term, Term] = {
            name: self.stored_at(each, column, _with("divui", row, each.block))
            for name, each in sections.items()
        }
        return substitute(self.value, stored)

    def stored_at(self, section: Section, column: Term, number: Term) -> Term:
        """Returns one of the values of a column. A field has other bits above its own."""
        lane, coding = _with("remui", column, self.width), section.coding
        first = arith("subi", column, lane)
        width = _with("minui", arith("subi", _number(self.columns), first), self.width)
        start = arith("addi", _with("muli", first, section.rows), lane)

        def element(row: Term) -> Term:
            return LookUp(section.buffer, arith("addi", start, arith("muli", row, width)))

        if not coding.has_fields:
            return element(number)
        bit = _with("muli", _with("divui", number, QUAD), coding.bits)
        stream = resize(_with("muli", _with("remui", number, QUAD), 8), "i32")
        word = _with("divui", bit, 8)
        found = _with("andi", arith("shrui", element(word), stream), 0xFF)
        if coding.straddles:
            later = element(_with("minui", _with("addi", word, 1), section.rows - 1))
            found = arith("ori", found, _with("shli", arith("shrui", later, stream), 8))
        return arith("shrui", found, resize(_with("remui", bit, 8), "i32"))


def _number(number: int) -> Term:
    return Constant.of(number, "i64")


def _with(verb: str, term: Term, number: int) -> Term:
    return arith(verb, term, Constant.of(number, term.type))


def in_panels(matrices: Array, width: int, length: int) -> Array:
    """Lays out an array of [batch, columns, rows], and fills it up to a length with zeros."""
    batch, columns, rows = matrices.shape
    whole = columns - columns % width
    packed = np.zeros(length, matrices.dtype)
    for each, matrix in zip(packed[: matrices.size].reshape(batch, -1), matrices, strict=True):
        panels = matrix[:whole].reshape(-1, width, rows).transpose(0, 2, 1)
        each[: whole * rows].reshape(panels.shape)[:] = panels
        each[whole * rows :] = matrix[whole:].T.reshape(-1)
    return packed
