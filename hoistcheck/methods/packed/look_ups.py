"""Look-ups in a weight that is packed, as in an embedding that is tied to the output layer.

A table whose rows are the weight's columns holds the same bits as the panels, in another order. So
each look-up can find its element in the panels, and the table need not be stored.
"""

from dataclasses import dataclass

import numpy as np

from hoistcheck.expr.evaluation import Array, as_unsigned
from hoistcheck.expr.terms import bits_of
from hoistcheck.ir import builder, mlir
from hoistcheck.ir.barriers import is_barrier
from hoistcheck.ir.graph import Node
from hoistcheck.ir.mlir import Operation, Value
from hoistcheck.ir.types import shape_of
from hoistcheck.kernels.panels import Panels, Section
from hoistcheck.lifting.views import RESHAPES
from hoistcheck.methods.packed.packing import Store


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


@dataclass(frozen=True)
class Table:
    """A root that one section of a packed weight can stand in for."""

    root: Node
    panels: Panels
    section: Section
    flipped: int

    def redirect(self, store: Store) -> None:
        """Makes each `tensor.extract` of the root read the panels instead."""
        self._redirect(self.root.value, store)

    def _redirect(self, value: Value, store: Store) -> None:
        for user in dict.fromkeys(use.owner.operation for use in value.uses):
            if user.name == "tensor.extract":
                self._replace(user, store)
            elif user.name in RESHAPES or is_barrier(user):
                self._redirect(user.result, store)
            else:
                continue
            if not any(True for _ in user.result.uses):
                user.erase()

    def _replace(self, look_up: Operation, store: Store) -> None:
        outer = look_up
        while outer.parent and outer.parent.name.startswith("linalg."):
            outer = outer.parent
        with look_up.location:
            with mlir.InsertionPoint(outer):
                packed = store.load(self.section.buffer)
            with mlir.InsertionPoint(look_up):
                table, *position = look_up.operands
                flat = builder.index(0)
                for size, part in zip(shape_of(table), position, strict=True):
                    flat = builder.arithmetic("add", _times(flat, size), part)
                look_up.result.replace_all_uses_with(self._element(packed, flat))

    def _element(self, packed: Value, flat: Value) -> Value:
        type_, panels = self.root.type, self.panels
        per_word = bits_of(self.section.buffer.type) // type_.bits
        column, along = _divided(flat, type_.elements // panels.columns)
        row, place = _divided(along, per_word)
        panel, lane = _divided(column, panels.width)
        first = _times(panel, panels.width)
        left = builder.arithmetic("sub", builder.index(panels.columns), first)
        width = builder.unsigned_op("minui", left, builder.index(panels.width))
        offset = builder.arithmetic("add", builder.arithmetic("mul", row, width), lane)
        offset = builder.arithmetic("add", _times(first, self.section.rows), offset)
        word, element = builder.extract(packed, [offset]), mlir.Type.parse(type_.element)
        if per_word > 1:
            shift = builder.from_index(_times(place, type_.bits), word.type)
            word = builder.convert(builder.unsigned_op("shrui", word, shift), element)
        if self.flipped:
            signed = self.flipped - (self.flipped >> type_.bits - 1 << type_.bits)
            word = builder.unsigned_op("xori", word, builder.integer(signed, element))
        return word


def _times(value: Value, number: int) -> Value:
    return builder.arithmetic("mul", value, builder.index(number))


def _divided(value: Value, number: int) -> tuple[Value, Value]:
    divisor = builder.index(number)
    return builder.unsigned_op("divui", value, divisor), builder.unsigned_op(
        "remui", value, divisor
    )
