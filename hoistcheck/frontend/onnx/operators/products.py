"""Products into which onnxruntime's optimizer has fused transposes, a factor or an activation."""

from collections.abc import Sequence

import onnx_ir as ir

from hoistcheck.frontend.onnx import graphs
from hoistcheck.frontend.onnx.editing import Builder
from hoistcheck.frontend.onnx.graphs import attribute, attributes, operand, optional
from hoistcheck.frontend.onnx.operators.base import Call, Operator, Shape, shape_like
from hoistcheck.frontend.onnx.operators.tensors import plus, scaled

CONVOLUTION = ("auto_pad", "dilations", "group", "kernel_shape", "pads", "strides")
GEMM_PARAMETERS = ("activation_alpha", "activation_beta", "activation_gamma")
_PARAMETERS = ("alpha", "beta", "gamma")


def _order(rank: int, transposed: int, batch_transposed: int) -> list[int]:
    """A batch transpose takes the rows from the first axis. Vectors are never transposed."""
    order = list(range(rank))
    if batch_transposed and rank > 2:
        order = [*order[1:-1], 0, order[-1]]
    if transposed and rank > 1:
        order[-2:] = order[-1], order[-2]
    return order


def _matmul_shapes(call: Call) -> list[Shape]:
    shapes = []
    for index, side in enumerate("AB"):
        shape = call.shape(index)
        order = _order(len(shape), call.get(f"trans{side}"), call.get(f"transBatch{side}"))
        shapes.append([shape[axis] for axis in order])
    return [shape_like("MatMul", shapes)]


def _matmul(node: ir.Node, build: Builder) -> list[ir.Value]:
    factors = []
    for index, side in enumerate("AB"):
        value = operand(node, index)
        flags = attribute(node, f"trans{side}"), attribute(node, f"transBatch{side}")
        factors.append(build.transpose(value, _order(len(graphs.dims(value)), *flags)))
    return [scaled(build, build.op("MatMul", *factors), attribute(node, "alpha", 1))]


def _gemm_shapes(call: Call) -> list[Shape]:
    flags = {name: call.get(name) for name in ("transA", "transB")}
    return [shape_like("Gemm", [call.shape(0), call.shape(1)], **flags)]


def _gemm(node: ir.Node, build: Builder) -> list[ir.Value]:
    own = attributes(node, without=("activation", *GEMM_PARAMETERS))
    parameters = [attribute(node, name) for name in GEMM_PARAMETERS]
    return [_activated(node, build, build.op("Gemm", *node.inputs, **own), parameters)]


def _convolution_shapes(call: Call) -> list[Shape]:
    window = {name: call.get(name) for name in CONVOLUTION}
    return [shape_like("Conv", [call.shape(0), call.shape(1)], **window)]


def _convolution(node: ir.Node, build: Builder) -> list[ir.Value]:
    own = attributes(node, without=("activation", "activation_params"))
    result = plus(build, build.op("Conv", *filter(None, node.inputs[:3]), **own), optional(node, 3))
    return [_activated(node, build, result, attribute(node, "activation_params", ()))]


def _activated(
    node: ir.Node, build: Builder, value: ir.Value, parameters: Sequence[float | None]
) -> ir.Value:
    name = attribute(node, "activation")
    named = {key: n for key, n in zip(_PARAMETERS, parameters, strict=False) if n is not None}
    if not name:
        return value
    if name == "Clip":
        return build.apply("Clip", value, *named.values())
    if name == "ScaledTanh":
        inner = build.op("Tanh", scaled(build, value, named.get("beta", 1)))
        return scaled(build, inner, named.get("alpha", 1))
    if name == "ParametricSoftplus":
        inner = build.op("Softplus", scaled(build, value, named.get("beta", 1)))
        return scaled(build, inner, named.get("alpha", 1))
    return build.op(name, value, **named)


OPERATORS = {
    "FusedConv": Operator(_convolution, _convolution_shapes),
    "FusedGemm": Operator(_gemm, _gemm_shapes),
    "FusedMatMul": Operator(_matmul, _matmul_shapes),
    "TransposeMatMul": Operator(_matmul, _matmul_shapes),
}
