"""Layer normalizations: without the mean ("simplified"), after a residual, and after embeddings."""

from functools import partial

import onnx_ir as ir
from onnx_ir import DataType

from hoistcheck.frontend.onnx import affine, graphs
from hoistcheck.frontend.onnx.editing import Builder
from hoistcheck.frontend.onnx.graphs import attribute, dims, dtype, operand, optional
from hoistcheck.frontend.onnx.operators.base import Call, Operator, Shape
from hoistcheck.frontend.onnx.operators.tensors import (
    counting,
    plus,
    reduced,
    size_of,
    unsqueezed,
    widened,
)

_FUSED_EPSILON = 1e-12
"""The default of the Skip and Embed forms."""


def normalized(
    build: Builder, x: ir.Value, gain: ir.Value, epsilon: float, axis: int = -1
) -> tuple[ir.Value, ir.Value]:
    """Divides by the root mean square from `axis` on. Returns that and the factor that it took."""
    rank = len(dims(x))
    axes = range(graphs.axis_of(axis, rank), rank)
    square = reduced(build, "ReduceMean", build.op("Mul", x, x), *axes)
    # IREE's Reciprocal holds an assertion for each element.
    root = build.op("Sqrt", build.apply("Add", square, epsilon))
    factor = build.op("Div", build.const(1, dtype(x)), root)
    return build.op("Mul", build.op("Mul", x, factor), build.cast(gain, dtype(x))), factor


def _standardized(
    node: ir.Node, build: Builder, x: ir.Value, gain: ir.Value, shift: ir.Value | None
) -> tuple[ir.Value, ir.Value, ir.Value]:
    """Returns the layer normalization of the last axis, its mean and its factor."""
    mean = reduced(build, "ReduceMean", x, len(dims(x)) - 1)
    epsilon = attribute(node, "epsilon", _FUSED_EPSILON)
    result, factor = normalized(build, build.op("Sub", x, mean), gain, epsilon)
    return plus(build, result, shift), mean, factor


def _simplified_shapes(call: Call) -> list[Shape]:
    shape = call.shape(0)
    kept = shape[: call.get("axis", -1)]
    return [shape, kept + [1] * (len(shape) - len(kept))]


def _simplified_dtypes(call: Call) -> list[int]:
    return [call.dtype(1), call.get("stash_type", DataType.FLOAT)]


def _simplified(node: ir.Node, build: Builder) -> list[ir.Value]:
    x, gain = widened(build, operand(node, 0)), operand(node, 1)
    epsilon, axis = attribute(node, "epsilon", 1e-5), attribute(node, "axis", -1)
    result, factor = normalized(build, x, gain, epsilon, axis)
    stash = DataType(attribute(node, "stash_type", DataType.FLOAT))
    return [build.cast(result, dtype(gain)), build.cast(factor, stash)]


def _skip_shapes(call: Call) -> list[Shape]:
    shape = call.shape(0)
    return [shape, [*shape[:-1], 1], [*shape[:-1], 1], shape]


def _skip_dtypes(call: Call) -> list[int]:
    return [call.dtype(0), DataType.FLOAT, DataType.FLOAT, call.dtype(0)]


def _skip(node: ir.Node, build: Builder, *, simplified: bool) -> list[ir.Value]:
    x, gain, bias = operand(node, 0), operand(node, 2), optional(node, 3 if simplified else 4)
    total = plus(build, plus(build, widened(build, x), operand(node, 1)), bias)
    if simplified:
        result, factor = normalized(build, total, gain, attribute(node, "epsilon", _FUSED_EPSILON))
        mean = build.apply("Mul", factor, 0)
    else:
        result, mean, factor = _standardized(node, build, total, gain, optional(node, 3))
    statistics = [build.cast(each, DataType.FLOAT) for each in (mean, factor)]
    return [build.cast(result, dtype(x)), *statistics, build.cast(total, dtype(x))]


def _embed_shapes(call: Call) -> list[Shape]:
    shape = [*call.shape(0), call.shape(2)[1]]
    return [shape, shape[:1], shape]


def _embed_dtypes(call: Call, *, real: int) -> list[int]:
    return [call.dtype(real), DataType.INT32, call.dtype(real)]


def _embed(node: ir.Node, build: Builder, *, quantized: bool) -> list[ir.Value]:
    """Inputs 2 to 6 are the three tables, the gain and the shift."""
    words, segments = operand(node, 0), optional(node, 1)

    def real(index: int, rows: ir.Value | None = None) -> ir.Value:
        value = operand(node, index)
        if rows is not None:
            value = build.op("Gather", value, rows)
        if not quantized:
            return widened(build, value)
        scale, zero = operand(node, index + 6), optional(node, index + 11)
        return affine.dequantized(
            build, value, scale, zero, axis=0, block=0, result_type=DataType.FLOAT
        )

    positions = None if quantized else optional(node, 8)
    if positions is None:
        positions = unsqueezed(build, counting(build, size_of(build, words, 1)), 0)
    total = build.op("Add", real(2, words), real(3, positions))
    if segments is not None:
        total = build.op("Add", total, real(4, segments))
    result, _, _ = _standardized(node, build, total, real(5), real(6))
    mask = optional(node, 7) or build.apply("Mul", words, 0)
    kept = build.cast(build.apply("Equal", mask, 1), DataType.INT32)
    lengths = build.op("ReduceSum", kept, build.const([1]), keepdims=0)
    result_type = dtype(operand(node, 8 if quantized else 2))
    return [build.cast(result, result_type), lengths, build.cast(total, result_type)]


OPERATORS = {
    "EmbedLayerNormalization": Operator(
        partial(_embed, quantized=False), _embed_shapes, partial(_embed_dtypes, real=2)
    ),
    "QEmbedLayerNormalization": Operator(
        partial(_embed, quantized=True), _embed_shapes, partial(_embed_dtypes, real=8)
    ),
    "SimplifiedLayerNormalization": Operator(_simplified, _simplified_shapes, _simplified_dtypes),
    "SkipLayerNormalization": Operator(
        partial(_skip, simplified=False), _skip_shapes, _skip_dtypes
    ),
    "SkipSimplifiedLayerNormalization": Operator(
        partial(_skip, simplified=True), _skip_shapes, _skip_dtypes
    ),
}
