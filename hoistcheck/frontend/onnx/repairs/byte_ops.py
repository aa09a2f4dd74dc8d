"""Computes in floats the standard operators that IREE gets wrong on 8-bit tensors.

Quantizers leave these in place between quantized operators. IREE compares unsigned bytes as if
they were signed, fills a pool's uneven padding with 0, and cannot interpolate integers. Floats hold
every byte exactly.
"""

import onnx_ir as ir
from onnx_ir import DataType

from hoistcheck.frontend.onnx import graphs
from hoistcheck.frontend.onnx.editing import Builder


def rewrite(node: ir.Node, build: Builder) -> str | None:
    """Puts such an operator between two casts."""
    if not graphs.is_op(node, "Clip", "MaxPool", "Resize") or len(node.outputs) != 1:
        return None
    source = graphs.operand(node, 0)
    if source.dtype not in graphs.BYTES or not _is_miscomputed(node):
        return None
    inputs = [
        build.cast(value, DataType.FLOAT) if value and value.dtype == source.dtype else value
        for value in node.inputs
    ]
    result = build.op(node.op_type, *inputs, **graphs.attributes(node))
    result.shape = node.outputs[0].shape
    build.replace(build.cast(result, graphs.dtype(source)))
    return f"{node.op_type} of {graphs.type_name(source.dtype)} computed in floats"


def _is_miscomputed(node: ir.Node) -> bool:
    if node.op_type == "Resize":
        return bool(graphs.attribute(node, "mode") == "linear")
    return graphs.operand(node, 0).dtype == DataType.UINT8 or graphs.may_pad_unevenly(node)
