"""Spells out a quantized operator as DequantizeLinear, the float operator, QuantizeLinear.

This is for those that IREE lacks or miscomputes. QLinearConcat always goes, so that each input's
requantization can fuse with its producer.
"""

from collections.abc import Callable

import onnx_ir as ir
from onnx_ir import DataType

from hoistcheck.frontend.onnx import graphs
from hoistcheck.frontend.onnx.editing import Builder
from hoistcheck.frontend.onnx.graphs import MICROSOFT, attribute, operand, optional

# IREE takes these as they are, if no zero point is left out. Each has its quantized inputs.
_NATIVE = {
    "QLinearAdd": (0, 3),
    "QLinearAveragePool": (0,),
    "QLinearGlobalAveragePool": (0,),
    "QLinearLeakyRelu": (0,),
    "QLinearMul": (0, 3),
    "QLinearSigmoid": (0,),
}


def rewrite(node: ir.Node, build: Builder) -> str | None:
    """Decomposes an operator that needs it."""
    if node.domain == MICROSOFT and node.op_type in _LACKING:
        build.replace(_LACKING[node.op_type](node, build))
    elif graphs.is_op(node, *_NATIVE, domain=MICROSOFT) and _relies_on_defaults(node):
        build.replace(_plain(node, build))
    elif graphs.is_op(node, "QLinearConv") and _is_miscomputed(node):
        build.replace(_conv(node, build))
    elif graphs.is_op(node, "QLinearMatMul") and _has_float8(node):
        product = build.op("MatMul", _real(node, 0, build, -2), _real(node, 3, build, -1))
        build.replace(_quantized(node, 6, product, build))
    else:
        return None
    return f"{node.op_type} -> DequantizeLinear and float operators"


def _relies_on_defaults(node: ir.Node) -> bool:
    """IREE needs every zero point, and has another default for a leaky ReLU's slope."""
    count = _NATIVE[node.op_type][-1] + 5
    return any(optional(node, index) is None for index in range(count)) or (
        node.op_type == "QLinearLeakyRelu" and "alpha" not in node.attributes
    )


def _is_miscomputed(node: ir.Node) -> bool:
    """With a scale for each channel, IREE adds the bias without scaling it."""
    if graphs.is_single(operand(node, 4)):
        return not graphs.is_single(operand(node, 5))
    return optional(node, 8) is not None


def _has_float8(node: ir.Node) -> bool:
    return any(operand(node, index).dtype in graphs.FLOAT8_LIMITS for index in (0, 3, 7))


def _real(node: ir.Node, index: int, build: Builder, axis: int = 1) -> ir.Value:
    """Dequantizes the input at `index`, which its scale and zero point follow."""
    source, zero = operand(node, index), optional(node, index + 2)
    scale = build.cast(operand(node, index + 1), DataType.FLOAT)
    if graphs.is_single(scale) and graphs.is_single(zero):
        return build.op("DequantizeLinear", source, scale, zero)
    if zero is not None and graphs.dims(zero) != graphs.dims(scale):
        scale, zero = (
            build.op("Expand", a, build.op("Shape", b)) for a, b in ((scale, zero), (zero, scale))
        )
    return build.op("DequantizeLinear", source, scale, zero, axis=axis)


def _quantized(node: ir.Node, index: int, real: ir.Value, build: Builder) -> ir.Value:
    """Quantizes a result with the scale at `index` and the zero point after it."""
    zero = optional(node, index + 1) or build.const(0, graphs.dtype(node.outputs[0]))
    return build.op("QuantizeLinear", real, build.cast(operand(node, index), DataType.FLOAT), zero)


def _bias(node: ir.Node, index: int, build: Builder) -> ir.Value | None:
    """An int32 bias counts in steps of the input's scale times the weight's."""
    bias = optional(node, index)
    if bias is None:
        return None
    step = build.op("Mul", operand(node, 1), operand(node, 4))
    return build.op("Mul", build.cast(bias, DataType.FLOAT), step)


def _plain(node: ir.Node, build: Builder) -> ir.Value:
    indices = _NATIVE[node.op_type]
    attributes = graphs.attributes(node, without=("channels_last",))
    if node.op_type == "QLinearLeakyRelu":
        attributes.setdefault("alpha", 0.01)
    inputs = [_real(node, index, build) for index in indices]
    result = build.op(node.op_type.removeprefix("QLinear"), *inputs, **attributes)
    return _quantized(node, indices[-1] + 3, result, build)


def _conv(node: ir.Node, build: Builder) -> ir.Value:
    inputs = _real(node, 0, build), _real(node, 3, build, axis=0), _bias(node, 8, build)
    return _quantized(node, 6, build.op("Conv", *inputs, **graphs.attributes(node)), build)


def _gemm(node: ir.Node, build: Builder) -> ir.Value:
    columns = 0 if attribute(node, "transB") else 1
    inputs = _real(node, 0, build), _real(node, 3, build, columns), _bias(node, 6, build)
    result = build.op("Gemm", *inputs, **graphs.attributes(node), beta=attribute(node, "alpha"))
    return result if optional(node, 7) is None else _quantized(node, 7, result, build)


def _concat(node: ir.Node, build: Builder) -> ir.Value:
    inputs = [_real(node, index, build) for index in range(2, len(node.inputs), 3)]
    return _quantized(node, 0, build.op("Concat", *inputs, **graphs.attributes(node)), build)


def _where(node: ir.Node, build: Builder) -> ir.Value:
    result = build.op("Where", operand(node, 0), _real(node, 1, build), _real(node, 4, build))
    return _quantized(node, 7, result, build)


def _mean(node: ir.Node, build: Builder) -> ir.Value:
    real, axes = _real(node, 0, build), attribute(node, "axes")
    keep = attribute(node, "keepdims", 1)
    if build.session.opset >= 18:
        result = build.op("ReduceMean", real, build.const(axes) if axes else None, keepdims=keep)
    else:
        result = build.op("ReduceMean", real, axes=axes, keepdims=keep)
    return _quantized(node, 3, result, build)


def _softmax(node: ir.Node, build: Builder) -> ir.Value:
    real = _real(node, 0, build)
    rank = len(graphs.dims(real))
    axis = graphs.axis_of(attribute(node, "axis", -1), rank)
    if attribute(node, "opset", 13) >= 13 or axis == rank - 1:
        return _quantized(node, 3, build.op("Softmax", real, axis=axis), build)
    # Before opset 13, a softmax ran over all the axes from `axis` on.
    flat = build.op("Softmax", build.op("Flatten", real, axis=axis), axis=1)
    result = build.op("Reshape", flat, build.op("Shape", real))
    result.shape = real.shape
    return _quantized(node, 3, result, build)


_LACKING: dict[str, Callable[[ir.Node, Builder], ir.Value]] = {
    "QGemm": _gemm,
    "QLinearConcat": _concat,
    "QLinearReduceMean": _mean,
    "QLinearSoftmax": _softmax,
    "QLinearWhere": _where,
}
