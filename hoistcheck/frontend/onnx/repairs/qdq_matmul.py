"""Lets IREE see that a MatMul of two DequantizeLinear nodes can be done in integers.

IREE turns such a product into an integer one, unless it has had to put a reshape between the two
ops. It does for an input of four dimensions or more, and for a batch of 1 that something else reads
too, as a residual connection does. So the integers are made a matrix before they are dequantized.
"""

import onnx_ir as ir

from hoistcheck.frontend.onnx import graphs
from hoistcheck.frontend.onnx.editing import Builder
from hoistcheck.frontend.onnx.graphs import dims, operand


def rewrite(node: ir.Node, build: Builder) -> str | None:
    """Replaces such a MatMul with one of two matrices."""
    if not graphs.is_op(node, "MatMul"):
        return None
    left, right = operand(node, 0), operand(node, 1)
    dequantize, shape = _of_bytes(left), dims(left)
    if not dequantize or not _of_bytes(right) or len(shape) < 3 or len(dims(right)) != 2:
        return None
    is_hidden = len(shape) > 3 or (1 in shape and not graphs.is_private(left))
    if not is_hidden or not graphs.is_single(operand(dequantize, 1)):
        return None
    steps, *grid = dequantize.inputs
    rows = build.op("Flatten", steps, axis=len(shape) - 1)
    attributes = graphs.attributes(dequantize, without=("axis",))
    product = build.op("MatMul", build.op("DequantizeLinear", rows, *grid, **attributes), right)
    outer, columns = build.op("Shape", steps, end=-1), build.op("Shape", right, start=1)
    sizes = build.op("Concat", outer, columns, axis=0)
    build.replace(build.op("Reshape", product, sizes, allowzero=1))
    return "the integers made a matrix"


def _of_bytes(value: ir.Value) -> ir.Node | None:
    """Returns the node that dequantizes 8-bit integers into `value`, unless it goes by blocks."""
    node = value.producer()
    if not node or not graphs.is_op(node, "DequantizeLinear"):
        return None
    plain = operand(node, 0).dtype in graphs.BYTES and not graphs.attribute(node, "block_size")
    return node if plain else None
