"""Which constant values are larger than the data that they come from, and why.

A value's basis is the smallest set of tensors in its chain that it can be computed from. A value no
larger than its basis is compact. A larger one is widened if narrow data was extended, unpacked or
looked up on the way from that basis. Padding, broadcasts and products grow without widening.

A table is a large value with no basis at all, such as a causal mask.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from math import prod

from hoistcheck.analysis.stock import hoistability
from hoistcheck.analysis.stock.hoisting import Hoisting
from hoistcheck.ir.graph import Node, Op

LARGE_BYTES = 4096
"""A table or a broadcast of up to this size is not worth a decision."""

_SHORT_SUM = 8
_TRANSFORMS = ("winograd", "attention", "fft", "scan", "sort", "topk", "scf.")
_CHEAP_MATH = frozenset(f"math.{name}" for name in ("absf", "absi", "ceil", "floor", "roundeven"))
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
    uniform: bool = False
    """Whether it has one value throughout, or none, so that it takes no space."""
    costly: bool = False
    """Whether more than a few steps for each element lie between its basis and it."""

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
        uniform = not basis and _keeps_uniform(node.op, growth)
        behind = _weights_in(node, growth) or inputs or [growth[each] for each in node.op.inputs]
        costly = not compact and (_is_costly(node, narrow) or any(each.costly for each in behind))
        growth[node] = Growth(basis, basis_bytes, compact, narrow, widens, copied, uniform, costly)
    return growth


def _weights_in(node: Node, growth: Mapping[Node, Growth]) -> list[Growth]:
    """Returns the narrow inputs that are as large as an elementwise op's result.

    The result is still that weight. What only adjusts it, as a low-rank adapter does, is part of
    its format, and does not make it costly.
    """
    op = node.op
    if not op or not op.loops or not op.loops.is_elementwise:
        return []
    whole = (each for each in op.inputs if each.type.elements == node.type.elements)
    return [growth[each] for each in whole if growth[each].narrow]


def _own_basis(node: Node, size: int) -> Growth:
    return Growth(frozenset([node] if size else []), size, True, False, uniform=not size)


def _keeps_uniform(op: Op, growth: Mapping[Node, Growth]) -> bool:
    if op.name in _PADDING or any(each.name == "linalg.index" for each in op.descendants()):
        return False
    return all(growth[each].uniform for each in op.inputs if each.type.is_tensor)


def _is_costly(node: Node, narrow: bool) -> bool:
    """In a narrow weight, a short sum or a function such as `exp` is only part of its format."""
    op = node.op
    assert op
    if node.type.bytes <= LARGE_BYTES:
        return False
    if not op.loops:
        return any(word in op.name for word in _TRANSFORMS)
    shapes = zip(op.loops.dims, (each.type.sizes for each in op.operands), strict=False)
    extents = {loop: size for dims, sizes in shapes for loop, size in zip(dims, sizes, strict=True)}
    if prod(extents.get(loop, 1) for loop in op.loops.reductions) > (_SHORT_SUM if narrow else 1):
        return True
    functions = {each.name for each in op.children if each.name.startswith("math.")}
    return not narrow and not functions <= _CHEAP_MATH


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
