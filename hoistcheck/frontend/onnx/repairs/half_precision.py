"""Operators that add up float16 or bfloat16 values.

IREE keeps such a sum in the same type. In float16, 2048 + 1 is then 2048, and the square of 256 is
infinite, so the mean of a long row can be off by a quarter.
"""

import onnx_ir as ir
from onnx_ir import DataType

from hoistcheck.frontend.onnx import graphs
from hoistcheck.frontend.onnx.editing import Builder

_SUMS = (
    *("AveragePool", "GlobalAveragePool", "GlobalLpPool", "LpPool"),
    *("CumSum", "LogSoftmax", "LpNormalization", "LRN", "MeanVarianceNormalization"),
    *("ReduceL1", "ReduceL2", "ReduceLogSum", "ReduceLogSumExp", "ReduceMean", "ReduceProd"),
    *("ReduceSum", "ReduceSumSquare"),
)
_LARGEST_FLOAT16 = 65504


def rewrite(node: ir.Node, build: Builder) -> str | None:
    """Replaces such a node."""
    if node.domain or node.op_type not in (*_SUMS, "Softmax"):
        return None
    source = graphs.operand(node, 0)
    if source.dtype not in (DataType.FLOAT16, DataType.BFLOAT16):
        return None
    if node.op_type == "Softmax" and _sum_is_finite(node):
        build.replace(_softmax(build, source, graphs.attribute(node, "axis", -1)))
        return "Softmax -> its definition"
    wide = build.cast(source, DataType.FLOAT)
    result = build.op(node.op_type, wide, *node.inputs[1:], **graphs.attributes(node))
    build.replace(build.cast(result, graphs.dtype(source)))
    return f"{node.op_type} computed in float32"


def _sum_is_finite(softmax: ir.Node) -> bool:
    """Each of its terms is at most 1."""
    sizes = graphs.dims(graphs.operand(softmax, 0))
    length = sizes[graphs.attribute(softmax, "axis", -1)]
    return length is not None and length <= _LARGEST_FLOAT16 and 0 not in sizes


def _softmax(build: Builder, source: ir.Value, axis: int) -> ir.Value:
    """Rounds after the steps where ONNX's definition does. IREE rounds after others."""
    axes = build.const([axis])
    if build.session.opset < 18:
        top = build.op("ReduceMax", source, axes=[axis])
    else:
        top = build.op("ReduceMax", source, axes)
    powers = build.op("Exp", build.op("Sub", source, top))
    return build.op("Div", powers, build.op("ReduceSum", powers, axes))
