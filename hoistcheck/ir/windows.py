"""Cuts from an image the part that a sliding window never reaches, where IREE needs that.

If a convolution or a pooling has one result along a dimension, IREE drops that loop. The window's
loop then indexes the image alone, and the op is invalid unless the two have the same size.
"""

from hoistcheck.ir import builder, mlir
from hoistcheck.ir.loops import Loops, read_loops
from hoistcheck.ir.mlir import Operation
from hoistcheck.ir.types import value_type
from hoistcheck.ir.walking import DISPATCHES, nested_ops

_OPAQUE = DISPATCHES | {"linalg.generic", "stream.executable", "hal.executable"}


def trim_images(module: Operation) -> None:
    structured = [op for op in nested_ops(module, _OPAQUE) if op.name.startswith("linalg.")]
    for op in structured:
        loops = read_loops(op)
        if loops and len(op.results) and any(None in dims for dims in loops.dims):
            with mlir.InsertionPoint(op), op.location:
                _trim(op, loops)


def _trim(op: Operation, loops: Loops) -> None:
    shapes = [value_type(operand.type).shape or () for operand in op.operands]
    pairs = (
        pair for each in zip(loops.dims, shapes, strict=True) for pair in zip(*each, strict=True)
    )
    extents = {loop: size for loop, size in pairs if loop is not None and size is not None}
    unit = [loop for loop, size in extents.items() if size == 1]
    for number in range(loops.inputs):
        for dim, expression in enumerate(loops.maps[number].results):
            left = _without(expression, unit)
            needed = extents.get(left.position) if isinstance(left, mlir.AffineDimExpr) else None
            if needed and loops.dims[number][dim] is None and shapes[number][dim] != needed:
                op.operands[number] = builder.extract_slice(op.operands[number], dim, 0, needed)


def _without(expression: mlir.AffineExpr, unit: list[int]) -> mlir.AffineExpr | None:
    """Returns what is left of an index when some loops are 0, or None if nothing is."""
    if isinstance(expression, mlir.AffineDimExpr):
        return None if expression.position in unit else expression
    if isinstance(expression, mlir.AffineAddExpr):
        parts = (_without(each, unit) for each in (expression.lhs, expression.rhs))
        left = [part for part in parts if part is not None]
        return expression if len(left) == 2 else next(iter(left), None)
    if isinstance(expression, mlir.AffineMulExpr) and _without(expression.lhs, unit) is None:
        return None
    return expression
