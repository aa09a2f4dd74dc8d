"""Turns a QuantizeLinear that IREE cannot take into Div, Round, Add, Clip and Cast.

IREE's own handles 8-bit and signed 16-bit integers, per tensor or per axis. Those stay as they
are. It also takes 8-bit floats, but does not saturate them, so an outlier would become NaN.
"""

import onnx_ir as ir
from onnx_ir import DataType

from hoistcheck.frontend.onnx import affine, graphs
from hoistcheck.frontend.onnx.editing import Builder

IN_RANGE = "hoistcheck.in_range"
"""Marks a value that holds only whole numbers of the type that it is about to be cast to."""


def rewrite(node: ir.Node, build: Builder) -> str | None:
    """Replaces such a node."""
    if not graphs.is_op(node, "QuantizeLinear") or _is_native(node, build.session.opset):
        return None
    target, block = graphs.dtype(node.outputs[0]), graphs.attribute(node, "block_size", 0)

    def formula(real: ir.Value, scale: ir.Value, zero: ir.Value | None = None) -> ir.Value:
        steps = build.op("Div", real, scale)
        steps = build.op("Round", steps) if target.is_integer() else steps
        return steps if zero is None else build.op("Add", steps, zero)

    inputs = [graphs.operand(node, 0), graphs.operand(node, 1)]
    if not graphs.is_zero(graphs.optional(node, 2)):
        inputs.append(graphs.operand(node, 2))
    reals = [build.cast(value, DataType.FLOAT) for value in inputs]
    steps = affine.apply(build, formula, reals, graphs.attribute(node, "axis", 1), block)
    if target.is_integer():
        steps = build.apply("Clip", steps, target.min, target.max)
        steps.meta[IN_RANGE] = True
    saturate = graphs.attribute(node, "saturate") if target in graphs.FLOAT8_LIMITS else None
    build.replace(build.op("Cast", steps, to=int(target), saturate=saturate))
    blocks = f" in blocks of {block}" if block else ""
    return f"QuantizeLinear to {graphs.type_name(target)}{blocks} -> arithmetic"


def _is_native(node: ir.Node, opset: int) -> bool:
    """The opset matters for a node that came from onnxruntime's domain."""
    source, scale = graphs.operand(node, 0), graphs.operand(node, 1)
    if graphs.attribute(node, "block_size") or DataType.INT32 in (source.dtype, scale.dtype):
        return False
    if scale.dtype == DataType.FLOAT8E8M0 or (scale.dtype != DataType.FLOAT and opset < 19):
        return False
    target = node.outputs[0].dtype
    return target in graphs.BYTES or (target == DataType.INT16 and opset >= 21)
