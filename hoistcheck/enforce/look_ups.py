"""Look-ups in a weight that is packed, as in an embedding that is tied to the output layer.

A table whose rows are the weight's columns holds the same bits as the panels, in another order. So
each look-up can find its element in the panels, and the table need not be stored.
"""

from dataclasses import dataclass
from functools import cache

from hoistcheck.enforce.packed_weights import PackedWeights
from hoistcheck.expr.terms import bits_of
from hoistcheck.fusion.launches import Launch
from hoistcheck.ir import builder, mlir
from hoistcheck.ir.barriers import is_barrier
from hoistcheck.ir.graph import Node
from hoistcheck.ir.mlir import Operation, Value
from hoistcheck.ir.types import shape_of
from hoistcheck.layouts.formats import payload_of
from hoistcheck.layouts.packing import CodePacking, codes_of, flipped_bits
from hoistcheck.layouts.panels import Panels, Section
from hoistcheck.lifting.views import RESHAPES


def redirect_look_ups(launch: Launch, weights: PackedWeights) -> None:
    """Makes the look-ups in a kernel's weight read its panels."""
    packing, weight = launch.packing, launch.request.weight if launch.request else None
    if not weight or not weight.looked_up or not isinstance(packing, CodePacking):
        return
    constants, found, panels = weight.constants, packing.format, packing.panels
    data, roots = cache(constants.data), constants.expressions.roots
    parts = [(found.codes, panels.codes, codes_of(packing.matrix, found, data), found.coding.bits)]
    for name, side in found.sides.items():
        values = packing.matrix.values(side.term, data, side.block)
        parts.append((side.term, panels.sides[name], values, bits_of(name.type)))
    for term, section, stored, bits in parts:
        buffer = payload_of(term).buffer
        root = roots.get(constants.tensors.nodes[buffer])
        flipped = flipped_bits(data(buffer), buffer.type, stored, bits)
        if root and flipped is not None:
            for node in (node for node, each in roots.items() if each is root):
                _Table(node, panels, section, flipped, weights).redirect(node.value)


@dataclass(frozen=True)
class _Table:
    """A root that one section of a packed weight can stand in for."""

    root: Node
    panels: Panels
    section: Section
    flipped: int
    weights: PackedWeights

    def redirect(self, value: Value) -> None:
        """Makes each `tensor.extract` of the root, or of a view of it, read the panels instead."""
        for user in dict.fromkeys(use.owner.operation for use in value.uses):
            if user.name == "tensor.extract":
                self._replace(user)
            elif user.name in RESHAPES or is_barrier(user):
                self.redirect(user.result)
            else:
                continue
            if not any(True for _ in user.result.uses):
                user.erase()

    def _replace(self, look_up: Operation) -> None:
        outer = look_up
        while outer.parent and outer.parent.name.startswith("linalg."):
            outer = outer.parent
        with look_up.location:
            with mlir.InsertionPoint(outer):
                packed = self.weights.load(self.section.buffer)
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
    quotient = builder.unsigned_op("divui", value, divisor)
    return quotient, builder.unsigned_op("remui", value, divisor)
