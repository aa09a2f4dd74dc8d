"""Puts onnxruntime's channels-last operators between two transposes.

IREE either lacks them or takes them for their channels-first namesakes.
"""

import onnx_ir as ir

from hoistcheck.frontend.onnx import graphs
from hoistcheck.frontend.onnx.editing import Builder

_POOLS = {"QLinearAveragePool": "AveragePool", "QLinearGlobalAveragePool": "GlobalAveragePool"}


def rewrite(node: ir.Node, build: Builder) -> str | None:
    """Replaces NHWC pooling and convolution with standard operators."""
    if node.domain != graphs.MICROSOFT:
        return None
    is_last = node.op_type == "NhwcMaxPool" or graphs.attribute(node, "channels_last")
    if node.op_type != "QLinearConv" and not (is_last and node.op_type in (*_POOLS, "NhwcMaxPool")):
        return None
    source = graphs.operand(node, 0)
    axes = list(range(len(graphs.dims(source))))
    attributes = graphs.attributes(node, without=("channels_last",))
    if is_last:
        source = build.transpose(source, [0, axes[-1], *axes[1:-1]])
    if node.op_type in _POOLS:
        op_type = _POOLS[node.op_type]
        real = build.op("DequantizeLinear", source, *node.inputs[1:3])
        zero = graphs.optional(node, 4) or build.const(0, graphs.dtype(source))
        pooled = build.op(op_type, real, **attributes)
        result = build.op("QuantizeLinear", pooled, graphs.operand(node, 3), zero)
    else:
        op_type = node.op_type.removeprefix("Nhwc")
        result = build.op(op_type, source, *node.inputs[1:], **attributes)
    build.replace(build.transpose(result, [0, *axes[2:], 1]) if is_last else result)
    return f"{node.op_type} -> a standard, channels-first {op_type}"
