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
from hoistcheck.expr.terms import Buffer, Load, Term, Variable, substitute

WORD_BITS = 32
MOST_LANES = 16
"""The widest vector that may read a panel. A panel's width is a multiple of its reader's."""
LARGEST_OFFSET = 255
"""How far a `Linear` weight's centred codes may be from zero."""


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

    def element(self, rows: Axes, columns: Axes) -> Term:
        """Returns an element of a single panel of whole codes, such as a depthwise filter."""
        loads: dict[Term, Term] = {
            side: Load(section.buffer, Index.over(columns)) for side, section in self.sides.items()
        }
        loads[self.code] = Load(self.codes.buffer, Index.over(rows + columns))
        return substitute(self.value, loads)


def in_panels(matrices: Array, width: int, length: int) -> Array:
    """Lays out an array of [batch, columns, rows], and fills it up to a length with zeros."""
    batch, columns, rows = matrices.shape
    whole = columns - columns % width
    packed = np.zeros(length, matrices.dtype)
    each = packed[: matrices.size].reshape(batch, -1)
    panels = matrices[:, :whole].reshape(batch, -1, width, rows)
    each[:, : whole * rows] = panels.transpose(0, 1, 3, 2).reshape(batch, -1)
    each[:, whole * rows :] = matrices[:, whole:].transpose(0, 2, 1).reshape(batch, -1)
    return packed


def in_words(fields: Array, bits: int, word_bits: int = WORD_BITS) -> Array:
    """Joins neighbouring fields of [batch, columns, rows] into little-endian words."""
    if missing := -fields.shape[-1] % (word_bits // bits):
        fields = np.pad(fields, [(0, 0), (0, 0), (0, missing)])
    per_byte = 8 // bits
    joined = fields[..., ::per_byte].copy()
    for place in range(1, per_byte):
        joined |= fields[..., place::per_byte] << (place * bits)
    return joined.view(f"<i{word_bits // 8}")
