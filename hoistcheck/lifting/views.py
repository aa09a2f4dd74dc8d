"""Ops that only move elements, and where each element of their result comes from."""

from collections.abc import Callable, Mapping
from typing import TypeGuard

from hoistcheck.expr.errors import UnsupportedError
from hoistcheck.expr.indices import ZERO, Index, Indices, Size, extent, flatten, unflatten
from hoistcheck.ir import mlir
from hoistcheck.ir.graph import Node, Op
from hoistcheck.lifting.shapes import SAME_DATA, Shapes, integers, reassociation

RESHAPES = frozenset(
    {"tensor.expand_shape", "tensor.collapse_shape", "tensor.reshape", "flow.tensor.reshape"}
)
_MOST_JOINED = 8


def is_view(op: Op) -> bool:
    if op.name == "tensor.pad":
        return len(op.operands) == 1
    if op.name == "tensor.extract_slice":
        return min(integers(op, "static_strides"), default=1) > 0
    if op.name == "linalg.pack":
        source, result = op.operands[0].type, op.results[0].type
        return source.is_static and result.is_static and source.elements == result.elements
    if op.loops:
        return op.loops.copies and len(op.results) == 1
    return (op.name in RESHAPES or op.name in SAME_DATA) and op.operands[0].type.is_tensor


def behind_reshapes(node: Node, stop: Callable[[Node], bool] = lambda _: False) -> Node:
    """Returns the first tensor with the same elements in the same order."""
    while not stop(node) and node.op and (node.op.name in RESHAPES or node.op.name in SAME_DATA):
        if not node.op.operands[0].type.is_tensor:
            break
        node = node.op.operands[0]
    return node


def indices_at(affine_map: mlir.AffineMap, along: Mapping[int, Index]) -> Indices:
    """Returns the element of an operand that some positions along the loops select."""

    def index(expression: mlir.AffineExpr) -> Index:
        if isinstance(expression, mlir.AffineDimExpr):
            return along[expression.position]
        if isinstance(expression, mlir.AffineConstantExpr):
            return Index() + expression.value
        if isinstance(expression, mlir.AffineAddExpr):
            return index(expression.lhs) + index(expression.rhs)
        if isinstance(expression, mlir.AffineMulExpr) and isinstance(
            expression.rhs, mlir.AffineConstantExpr
        ):
            return index(expression.lhs) * expression.rhs.value
        raise UnsupportedError("it divides one of its indices")

    return tuple(map(index, affine_map.results))


def is_insertion(op: Op | None) -> TypeGuard[Op]:
    return bool(
        op and op.name == "tensor.insert_slice" and {*integers(op, "static_strides")} == {1}
    )


def joined_by(op: Op) -> list[Op]:
    """Returns the insertions of a concatenation that ends with this op, if it is one."""
    steps: list[Op] = []
    step: Op | None = op
    while is_insertion(step) and len(steps) < _MOST_JOINED:
        steps.insert(0, step)
        step = step.operands[1].op
    goes_on = any(is_insertion(e) and e.operands[1].op is op for e in op.results[0].users)
    return steps if step and step.name == "tensor.empty" and not goes_on else []


def unsliced(op: Op, indices: Indices, shapes: Shapes) -> Indices:
    """Returns where an element of a slice lies in the whole."""
    own = {dim: indices[place] for place, dim in whole_dims(op, op.results[0]).items()}
    wholes, found = shapes.of(op.operands[0]), []
    for dim, (at, size) in enumerate(shapes.spans(op)):
        index = own.get(dim, Index()) * integers(op, "static_strides")[dim]
        found.append(index if size == wholes[dim] else shifted(index, at, wholes[dim]))
    return tuple(found)


def whole_dims(op: Op, part: Node) -> dict[int, int]:
    """Maps a slice's dimensions to the whole's. It may drop those of size 1, which are left out."""
    own, whole = (
        [dim for dim, size in enumerate(shape) if size != 1]
        for shape in (part.type.shape or (), integers(op, "static_sizes"))
    )
    return dict(zip(own, whole, strict=True))


def shifted(index: Index, by: Size, whole: Size) -> Index:
    """Returns a position in a part of a dimension as one in the whole."""
    # Even an offset of 0 keeps a reshape from taking a dynamic axis for the whole one.
    is_dynamic = whole.symbols or extent(index.strides).symbols
    return index + Index(offsets=(by,)) if by != ZERO or is_dynamic else index


def unpacked(op: Op, indices: Indices) -> Indices:
    """A pack permutes the dimensions, and cuts tiles out of some."""
    rank, sizes = len(op.operands[0].type.sizes), op.results[0].type.sizes
    order = integers(op, "outer_dims_perm") if "outer_dims_perm" in op.handle.attributes else []
    found = [indices[order.index(dim) if order else dim] for dim in range(rank)]
    for tile, dim in enumerate(integers(op, "inner_dims_pos"), rank):
        found[dim] = found[dim] * sizes[tile] + indices[tile]
    return tuple(found)


def unreshaped(op: Op, indices: Indices, shapes: Shapes) -> Indices | None:
    """Returns the indices of the same element in a reshape's source."""
    before, after = shapes.of(op.operands[0]), shapes.of(op.results[0])
    if op.name in SAME_DATA:
        return indices
    if op.name == "tensor.expand_shape":
        return tuple(
            flatten([indices[dim] for dim in group], [after[dim] for dim in group])
            for group in reassociation(op)
        )
    if op.name != "tensor.collapse_shape" or not indices:
        return unflatten(flatten(indices, after), before)
    found: list[Index] = []
    for index, group in zip(indices, reassociation(op), strict=True):
        if (parts := unflatten(index, [before[dim] for dim in group])) is None:
            return None
        found += parts
    return tuple(found)
