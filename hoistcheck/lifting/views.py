"""Ops that only move elements, and where each element of their result comes from."""

from collections.abc import Callable, Mapping

from hoistcheck.expr.errors import UnsupportedError
from hoistcheck.expr.indices import Index, Indices, flatten, unflatten
from hoistcheck.ir import mlir
from hoistcheck.ir.graph import Node, Op
from hoistcheck.lifting.shapes import SAME_DATA, Shapes, integers, reassociation

RESHAPES = frozenset(
    {"tensor.expand_shape", "tensor.collapse_shape", "tensor.reshape", "flow.tensor.reshape"}
)


def is_view(op: Op) -> bool:
    if op.name in ("tensor.pad", "tensor.extract_slice"):
        return len(op.operands) == 1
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


def unsliced(op: Op, indices: Indices) -> Indices:
    """A slice may drop dimensions of size 1, whose index is 0 wherever they were."""
    long = (
        index for index, size in zip(indices, op.results[0].type.sizes, strict=True) if size != 1
    )
    parts = zip(
        *(integers(op, f"static_{name}") for name in ("offsets", "sizes", "strides")), strict=True
    )
    return tuple((Index() if size == 1 else next(long)) * step + at for at, size, step in parts)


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
