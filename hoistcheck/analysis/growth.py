"""Which constant values are larger than the data that they come from, and why.

A value's basis is the smallest set of tensors in its chain that it can be computed from. A value no
larger than its basis is compact. A larger one is widened if narrow data was extended, unpacked or
looked up on the way from that basis. Padding, broadcasts and products grow without widening.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from hoistcheck.analysis.stock import hoistability
from hoistcheck.analysis.stock.hoisting import Hoisting
from hoistcheck.ir.graph import Node, Op

_UNPACKING = frozenset(
    f"arith.{name}"
    for name in ("shrui", "shrsi", "andi", "divui", "divsi", "floordivsi", "remui", "remsi")
)
_LOOK_UPS = frozenset({"tensor.extract", "tensor.gather", "iree_linalg_ext.gather"})
_PADDING = frozenset({"tensor.concat", "tensor.insert_slice", "tensor.pad"})
_VIEWS = hoistability.RESHAPES | {
    "flow.tensor.bitcast",
    "iree_tensor_ext.bitcast",
    "tensor.extract_slice",
}


@dataclass(frozen=True, slots=True)
class Growth:
    """How one constant value relates to its data."""

    basis: frozenset[Node]
    basis_bytes: int
    compact: bool
    narrow: bool
    """Whether it still holds no more than narrow data that was widened or unpacked."""
    widens: bool = False
    """Whether its own op does that."""
    copied: bool = False
    """Whether nothing but copying and padding lies between its basis and it."""

    @property
    def widened(self) -> bool:
        return self.narrow and not self.compact

    @property
    def is_cut(self) -> bool:
        """Can a chain be cut here? One half of an unpacked tensor is compact, but both are not."""
        return self.compact and not self.narrow


def trace_growth(hoisting: Hoisting, data_bytes: Mapping[Node, int]) -> dict[Node, Growth]:
    """Returns the growth of each constant value. `data_bytes` has the roots that take space."""
    growth = {root: _own_basis(root, data_bytes.get(root, 0)) for root in hoisting.roots}
    for node in hoisting.constants:
        assert node.op
        inputs = [growth[each] for each in node.op.inputs if growth[each].basis]
        widest = max(inputs, key=lambda each: len(each.basis), default=None)
        basis, basis_bytes = (widest.basis, widest.basis_bytes) if widest else (frozenset(), 0)
        if added := frozenset().union(*(g.basis - basis for g in inputs if g.basis is not basis)):
            basis, basis_bytes = basis | added, basis_bytes + sum(n.type.bytes for n in added)
        size = node.type.bytes
        if size < basis_bytes and not _is_part(node.op, inputs):
            growth[node] = _own_basis(node, size)
            continue
        compact = size <= basis_bytes
        unpacks = _unpacks(node.op, growth)
        widens = unpacks or _extends(node, growth)
        inherited = any(each.narrow for each in inputs)
        narrow = bool(basis) and (widens or inherited)
        if compact and not unpacks and not _is_part(node.op, inputs):
            narrow = False
        copied = _copies(node.op) and all(each.compact or each.copied for each in inputs)
        growth[node] = Growth(basis, basis_bytes, compact, narrow, widens, copied)
    return growth


def _own_basis(node: Node, size: int) -> Growth:
    return Growth(frozenset([node] if size else []), size, compact=True, narrow=False)


def _is_part(op: Op, inputs: list[Growth]) -> bool:
    """Is this a view of narrow data, or more work on one half of an unpacked tensor?"""
    halves = any(each.narrow and each.compact for each in inputs)
    if op.loops:
        return halves and not op.loops.reductions
    return op.name in _VIEWS and any(each.narrow for each in inputs)


def _copies(op: Op) -> bool:
    return op.name in _VIEWS or op.name in _PADDING or bool(op.loops and op.loops.copies)


def _data_inputs(op: Op, growth: Mapping[Node, Growth]) -> list[Node]:
    return [node for node in op.inputs if node.type.is_tensor and growth[node].basis]


def _extends(node: Node, growth: Mapping[Node, Growth]) -> bool:
    """Are its elements wider than those of its data, or looked up in a table?"""
    op = node.op
    assert op
    data = _data_inputs(op, growth)
    if op.name in _VIEWS or not data:
        return False
    if op.name in _LOOK_UPS or any(nested.name in _LOOK_UPS for nested in op.descendants()):
        return True
    most = max(each.type.elements for each in data)
    return any(e.type.elements == most and e.type.bits < node.type.bits for e in data)


def _unpacks(op: Op, growth: Mapping[Node, Growth]) -> bool:
    """Does it take bit fields out of integer data?"""
    fields = op.name in _UNPACKING or any(child.name in _UNPACKING for child in op.children)
    return fields and any(node.type.element.startswith("i") for node in _data_inputs(op, growth))


def is_view(op: Op) -> bool:
    """Does this op show the data of its first operand in another shape, at no cost?"""
    return op.name in _VIEWS or hoistability.is_broadcast(op)
