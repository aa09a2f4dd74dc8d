"""Turns a DequantizeLinear that IREE cannot take into Cast, Sub and Mul.

IREE's own handles signed 8-, 16- and 32-bit and unsigned 8-bit integers, per tensor or per axis,
and 8-bit floats with one float32 scale. Those stay as they are.
"""

import onnx_ir as ir
from onnx_ir import DataType

from hoistcheck.frontend.onnx import affine, graphs
from hoistcheck.frontend.onnx.editing import Builder


def rewrite(node: ir.Node, build: Builder) -> str | None:
    """Replaces such a node."""
    if not graphs.is_op(node, "DequantizeLinear") or _is_native(node, build.session.opset):
        return None
    source, block = graphs.operand(node, 0), graphs.attribute(node, "block_size", 0)
    result = affine.dequantized(
        build,
        source,
        graphs.operand(node, 1),
        graphs.optional(node, 2),
        axis=graphs.attribute(node, "axis", 1),
        block=block,
        result_type=graphs.dtype(node.outputs[0]),
    )
    build.replace(result)
    blocks = f" in blocks of {block}" if block else ""
    return f"DequantizeLinear of {graphs.type_name(source.dtype)}{blocks} -> arithmetic"


def _is_native(node: ir.Node, opset: int) -> bool:
    """The opset matters for a node that came from onnxruntime's domain."""
    source, scale = graphs.operand(node, 0), graphs.operand(node, 1)
    if graphs.attribute(node, "block_size") or scale.dtype == DataType.FLOAT8E8M0:
        return False
    if scale.dtype != DataType.FLOAT and opset < 19:
        return False
    if source.dtype in graphs.FLOAT8_LIMITS:
        is_float = scale.dtype == node.outputs[0].dtype == DataType.FLOAT
        return is_float and opset >= 19 and not graphs.dims(scale)
    if source.dtype == DataType.INT16:
        return opset >= 21
    return source.dtype in (*graphs.BYTES, DataType.INT32)
