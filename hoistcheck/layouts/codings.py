"""The ways to store the values of one column: whole, or as fields of 32-bit words.

A dot instruction takes a quad: a word whose four bytes are four neighbouring rows. So fields are
laid out for shifts and masks to give quads. Each of a word's four bytes starts a stream of bits of
its own, which goes on in the same byte of the next word, and row `4 * n + b` is field `n` of stream
`b`. A group is the fewest words that end with a field.
"""

from dataclasses import dataclass
from math import gcd

import numpy as np

from hoistcheck.expr.evaluation import Array
from hoistcheck.expr.terms import bits_of

QUAD = 4
EACH_BYTE = 0x01010101
"""Times a byte, it gives a word of four of them."""


@dataclass(frozen=True)
class Coding:
    """One way to store values."""

    name: str
    bits: int
    stored: str
    """The type that a kernel loads."""
    low: int | None = None
    """For integers, the least value. If None, any: the values are stored less their least."""

    @classmethod
    def of_fields(cls, bits: int) -> "Coding":
        return cls(f"{bits}-bit", bits, "i32")

    @classmethod
    def of_type(cls, type_: str) -> "Coding":
        """Returns the coding that stores any value of a type as it is."""
        bits = bits_of(type_)
        return cls(type_, bits, type_, -(1 << bits - 1))

    @property
    def has_fields(self) -> bool:
        return self.bits < bits_of(self.stored)

    @property
    def rows(self) -> int:
        """The values in a group."""
        return QUAD * 8 // gcd(self.bits, 8) if self.has_fields else 1

    @property
    def words(self) -> int:
        """The stored elements in a group."""
        return self.bits // gcd(self.bits, 8) if self.has_fields else 1

    @property
    def straddles(self) -> bool:
        """Do some fields go on in the next word?"""
        return self.words > 1

    def length(self, rows: int) -> int:
        """Returns the stored elements that hold so many values."""
        if not self.has_fields:
            return rows
        return -(-(-(-rows // QUAD) * self.bits) // 8)

    def place(self, quad: int) -> tuple[int, int]:
        """Returns the word in which a quad starts, and its first bit in each byte of that."""
        return divmod(quad * self.bits, 8)

    def pack(self, values: Array) -> Array:
        """Returns what is stored for [..., rows] of values, which are bytes if it has fields."""
        if not self.has_fields:
            return values
        *outer, rows = values.shape
        if rows % self.rows:
            values = np.pad(values, [*[(0, 0)] * len(outer), (0, -rows % self.rows)])
        quads = np.ascontiguousarray(values).view("<u4").reshape(*outer, -1, self.rows // QUAD)
        words = np.zeros((*quads.shape[:-1], self.words), "<u4")
        for quad in range(quads.shape[-1]):
            (word, shift), fields = self.place(quad), quads[..., quad]
            if shift + self.bits > 8:
                words[..., word + 1] |= fields >> 8 - shift & (0xFF >> 8 - shift) * EACH_BYTE
                fields = fields & (0xFF >> shift) * EACH_BYTE
            words[..., word] |= fields << shift
        return words.reshape(*outer, -1)[..., : self.length(rows)].view("<i4")


_NARROW = tuple(map(Coding.of_fields, (2, 3, 4, 5, 6)))
BYTES = Coding.of_fields(8)
FIELD_CODINGS = (*_NARROW, BYTES)
"""Those that a dot instruction can read."""
INTEGER_CODINGS = (
    *_NARROW,
    Coding.of_type("i8"),
    Coding("u8", 8, "i8"),
    *map(Coding.of_type, ("i16", "i32")),
)
"""Of two that take as many bytes, the first is preferred."""
