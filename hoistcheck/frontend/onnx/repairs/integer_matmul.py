"""Brings integer matrix products into the forms that IREE computes correctly, still in integers.

IREE's QLinearMatMul is right for two matrices. With batches it fails, or mishandles zero points.
Its MatMulInteger takes unsigned inputs for signed ones when neither has a zero point, and cannot
multiply a vector by a batch of matrices.
"""

import onnx_ir as ir
from onnx_ir import DataType

from hoistcheck.frontend.onnx import graphs
from hoistcheck.frontend.onnx.editing import Builder
from hoistcheck.frontend.onnx.graphs import MICROSOFT, dims, is_single, operand, optional

_Quantized = tuple[ir.Value, ir.Value, ir.Value | None]


def rewrite(node: ir.Node, build: Builder) -> str | None:
    """Repairs a MatMulInteger, or replaces a fused form with one."""
    if graphs.is_op(node, "MatMulInteger"):
        return _lift_vector(node, build) or _spell_out_zero_point(node, build)
    if graphs.is_op(node, "QLinearMatMul") and not _is_native(node):
        left = operand(node, 0), _by_row(operand(node, 1), build), optional(node, 2)
        product = _product(left, _input(node, 3, 4, 5), build)
        scale = build.cast(operand(node, 6), DataType.FLOAT)
        build.replace(build.op("QuantizeLinear", product, scale, operand(node, 7)))
    elif graphs.is_op(node, "MatMulIntegerToFloat", domain=MICROSOFT):
        # onnxruntime broadcasts this left scale against the result, so a vector goes by column.
        product = _product(_input(node, 0, 2, 4), _input(node, 1, 3, 5), build)
        build.replace(_finish(node, product, optional(node, 6), build))
    elif graphs.is_op(node, "DynamicQuantizeMatMul", domain=MICROSOFT):
        steps, scale, zero = build.results("DynamicQuantizeLinear", 3, operand(node, 0))
        product = _product((steps, scale, zero), _input(node, 1, 2, 3), build)
        build.replace(_finish(node, product, optional(node, 4), build))
    else:
        return None
    return f"{node.op_type} -> MatMulInteger and its scales"


def _is_native(node: ir.Node) -> bool:
    left, right = dims(operand(node, 0)), dims(operand(node, 3))
    if not (is_single(operand(node, 1)) and is_single(operand(node, 2))):
        return False
    if len(left) == len(right) == 2:
        return not is_single(operand(node, 4)) or is_single(operand(node, 5))
    same_batch = len(left) == len(right) == 3 and left[0] is not None and left[0] == right[0]
    return same_batch and graphs.is_zero(operand(node, 2)) and graphs.is_zero(operand(node, 5))


def _lift_vector(node: ir.Node, build: Builder) -> str | None:
    left, right, *zeros = operand(node, 0), operand(node, 1), *node.inputs[2:]
    ranks = len(dims(left)), len(dims(right))
    if min(ranks) != 1 or max(ranks) < 3:
        return None
    if ranks[0] == 1:
        left, axis = build.op("Unsqueeze", left, build.const([0])), -2
    else:
        right, axis = build.op("Unsqueeze", right, build.const([1])), -1
    product = build.op("MatMulInteger", left, right, *zeros)
    build.replace(build.op("Squeeze", product, build.const([axis])))
    return "a vector made a matrix"


def _spell_out_zero_point(node: ir.Node, build: Builder) -> str | None:
    left, zero = operand(node, 0), optional(node, 2)
    is_unsigned = DataType.UINT8 in (left.dtype, operand(node, 1).dtype)
    if is_unsigned and zero is None and optional(node, 3) is None:
        build.set_input(node, 2, build.const(0, graphs.dtype(left)))
        return "a zero point of 0 spelled out"
    if zero is not None and (column := _by_row(zero, build)) is not zero:
        build.set_input(node, 2, column)
        return "the zero point of each row made a column"
    return None


def _by_row(parameter: ir.Value, build: Builder) -> ir.Value:
    """A vector that goes with the left input has an element for each row."""
    if len(dims(parameter)) != 1 or is_single(parameter):
        return parameter
    return build.op("Unsqueeze", parameter, build.const([1]))


def _input(node: ir.Node, data: int, scale: int, zero: int) -> _Quantized:
    return operand(node, data), operand(node, scale), optional(node, zero)


def _product(left: _Quantized, right: _Quantized, build: Builder) -> ir.Value:
    sums = build.op("MatMulInteger", left[0], right[0], left[2], right[2])
    scales = left[1], right[1]
    step = build.op("Mul", *(build.cast(scale, DataType.FLOAT) for scale in scales))
    return build.op("Mul", build.cast(sums, DataType.FLOAT), step)


def _finish(node: ir.Node, product: ir.Value, bias: ir.Value | None, build: Builder) -> ir.Value:
    result = build.cast(product, graphs.dtype(node.outputs[0]))
    return result if bias is None else build.op("Add", result, bias)
