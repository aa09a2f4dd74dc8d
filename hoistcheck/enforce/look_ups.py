"""Look-ups in a weight that is packed, as in an embedding that is tied to the output layer.

A table whose rows are the weight's columns holds the same data as the panels, in another order. So
each look-up can find its element in the panels, and the table need not be stored. The table is
either the weight itself, or a root that one section of the panels holds bit for bit.
"""

from collections.abc import Callable
from functools import cache, partial

from hoistcheck.enforce.packed_weights import PackedWeights
from hoistcheck.expr.terms import Constant, Term, Variable, arith, bits_of, buffers_in, resize
from hoistcheck.fusion.launches import Launch
from hoistcheck.ir import builder, mlir
from hoistcheck.ir.barriers import is_barrier
from hoistcheck.ir.graph import Node
from hoistcheck.ir.mlir import Operation, Value
from hoistcheck.ir.types import shape_of
from hoistcheck.layouts.formats import payload_of
from hoistcheck.layouts.packing import CodePacking, flipped_bits
from hoistcheck.layouts.panels import Panels, Section
from hoistcheck.lifting.views import RESHAPES
from hoistcheck.methods import emit_scalar

_Element = Callable[[Term, Term], Term]
"""Returns a table's element, from the weight's column and the position along that."""


def redirect_look_ups(launch: Launch, weights: PackedWeights) -> None:
    """Makes the look-ups in a kernel's weight read its panels."""
    packing, weight = launch.packing, launch.request.weight if launch.request else None
    if not weight or not isinstance(packing, CodePacking):
        return
    constants, found, panels = weight.constants, packing.format, packing.panels
    for read in weight.look_ups:
        table = _Table(read.node, panels.columns, panels.looked_up, weights)
        for look_up in read.look_ups:
            table.replace(look_up.handle)
    if not weight.roots_looked_up:
        return
    data, roots = cache(constants.data), constants.expressions.roots
    sides = ((side, panels.sides[name]) for name, side in found.sides.items())
    for part, section in ((found.codes, panels.codes), *sides):
        buffer = payload_of(part.term).buffer
        root = roots.get(constants.tensors.nodes[buffer])
        flipped = flipped_bits(data(buffer), buffer.type, packing.matrix, part, data)
        if root and flipped is not None:
            element = partial(_of_root, panels, section, buffer.type, flipped)
            for node in (node for node, each in roots.items() if each is root):
                _Table(node, panels.columns, element, weights).redirect(node.value)


def _of_root(
    panels: Panels, section: Section, type_: str, flipped: int, column: Term, along: Term
) -> Term:
    """Joins the values of a section that one element of its root holds."""
    bits, width = section.coding.bits, bits_of(type_)
    found = panels.stored_at(section, column, along)
    if section.coding.has_fields:
        found, first = (
            Constant.of(0, "i32"),
            arith("muli", along, Constant.of(width // bits, "i64")),
        )
        for n in range(width // bits):
            field = panels.stored_at(section, column, arith("addi", first, Constant.of(n, "i64")))
            field = arith("andi", field, Constant.of((1 << bits) - 1, "i32"))
            found = arith("ori", found, arith("shli", field, Constant.of(n * bits, "i32")))
        found = resize(found, type_)
    signed = flipped - (flipped >> width - 1 << width)
    return arith("xori", found, Constant.of(signed, type_)) if flipped else found


class _Table:
    """A tensor that a packed weight can stand in for."""

    def __init__(self, node: Node, columns: int, element: _Element, weights: PackedWeights) -> None:
        self._flat, self._weights = Variable("i64"), weights
        length = Constant.of(node.type.elements // columns, "i64")
        self._term = element(arith("divui", self._flat, length), arith("remui", self._flat, length))

    def redirect(self, value: Value) -> None:
        """Makes each `tensor.extract` of the tensor, or of a view of it, read the panels."""
        for user in dict.fromkeys(use.owner.operation for use in value.uses):
            if user.name == "tensor.extract":
                self.replace(user)
            elif user.name in RESHAPES or is_barrier(user):
                self.redirect(user.result)
            else:
                continue
            if not any(True for _ in user.result.uses):
                user.erase()

    def replace(self, look_up: Operation) -> None:
        """Leaves a `tensor.extract` without uses."""
        outer = look_up
        while outer.parent and outer.parent.name.startswith("linalg."):
            outer = outer.parent
        with look_up.location, mlir.InsertionPoint(outer):
            buffers = dict.fromkeys(buffers_in(self._term))
            known: emit_scalar.Known = {each: self._weights.load(each) for each in buffers}
        with look_up.location, mlir.InsertionPoint(look_up):
            table, *position = look_up.operands
            flat = builder.index(0)
            for size, part in zip(shape_of(table), position, strict=True):
                flat = builder.arithmetic("mul", flat, builder.index(size))
                flat = builder.arithmetic("add", flat, part)
            known[self._flat] = builder.from_index(flat, mlir.Type.parse("i64"))
            look_up.result.replace_all_uses_with(emit_scalar.evaluate(self._term, known))
