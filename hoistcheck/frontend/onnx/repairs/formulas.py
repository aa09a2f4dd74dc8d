"""Standard operators whose formula in IREE is wrong for some inputs or attributes.

Each function returns the results that replace a node, or None if IREE computes it correctly.
"""

import math
from collections.abc import Callable, Sequence

import onnx_ir as ir
from onnx_ir import DataType

from hoistcheck.frontend.onnx import graphs
from hoistcheck.frontend.onnx.editing import Builder
from hoistcheck.frontend.onnx.graphs import attribute, made_by, operand

_Results = Sequence[ir.Value] | None
_NEAR_ZERO = -1e-3
"""Above this, two terms of the series of log(1 - rest) are as good as float32."""
_OF_ONE_ELEMENT = {"ReduceL2": "Abs", "ReduceLogSum": "Log", "ReduceLogSumExp": "Identity"}


def rewrite(node: ir.Node, build: Builder) -> str | None:
    """Replaces such a node."""
    if node.domain or node.op_type not in _FORMULAS:
        return None
    formula, detail = _FORMULAS[node.op_type]
    if (results := formula(node, build)) is None:
        return None
    build.replace(*results)
    return f"{node.op_type} {detail}"


def rewrite_subtraction(node: ir.Node, build: Builder) -> str | None:
    """Replaces only a LogSoftmax that is spelled out, whose own nodes lose its precision."""
    return rewrite(node, build) if node.op_type == "Sub" else None


def _gemm(node: ir.Node, build: Builder) -> _Results:
    """IREE ignores alpha if there is no C."""
    alpha = attribute(node, "alpha", 1.0)
    if graphs.optional(node, 2) is not None or alpha == 1:
        return None
    product = build.op("Gemm", *node.inputs[:2], **graphs.attributes(node, without=("alpha",)))
    return [build.apply("Mul", product, alpha)]


def _gelu(node: ir.Node, build: Builder) -> _Results:
    """1 + tanh(u) cancels for a negative u, and leaves the error of IREE's approximate tanh."""
    source = operand(node, 0)
    if attribute(node, "approximate") != "tanh" or source.dtype != DataType.FLOAT:
        return None
    factor = build.apply("Add", build.apply("Mul", build.op("Mul", source, source), 0.044715), 1)
    twice = build.op("Mul", build.apply("Mul", source, math.sqrt(8 / math.pi)), factor)
    return [build.op("Mul", source, build.op("Sigmoid", twice))]


def _softplus(node: ir.Node, build: Builder) -> _Results:
    """IREE takes exp(x), which is infinite from 89 on."""
    source = operand(node, 0)
    if made_by(source, "Neg", (0, "Abs")):
        return None
    rest = build.op("Softplus", build.op("Neg", build.op("Abs", source)))
    return [build.op("Add", build.op("Relu", source), rest)]


def _normalization(node: ir.Node, build: Builder) -> _Results:
    """IREE divides a vector of zeros by its length."""
    source, readers = operand(node, 0), node.outputs[0].consumers()
    if graphs.is_private(node.outputs[0]) and graphs.is_op(readers[0], "Where"):
        return None
    result = build.op(node.op_type, source, **graphs.attributes(node))
    return [build.op("Where", build.apply("Equal", source, 0), source, result)]


def _log_softmax(node: ir.Node, build: Builder) -> _Results:
    """IREE takes log(1 + rest) for a near certainty, which is 0 if the others' share is tiny."""
    source, axis = operand(node, 0), attribute(node, "axis", -1)
    if {each.op_type for each in node.outputs[0].consumers()} == {"Exp", "Greater", "Where"}:
        return None
    if source.dtype != DataType.FLOAT or 0 in graphs.dims(source):
        return None
    rough = build.op("LogSoftmax", source, axis=axis)
    is_certain = build.apply("Greater", rough, _NEAR_ZERO)
    others = build.op("Where", is_certain, build.const(0, DataType.FLOAT), build.op("Exp", rough))
    rest = build.op("ReduceSum", others, build.const([axis]))
    series = build.op("Mul", rest, build.apply("Sub", build.apply("Mul", rest, -0.5), 1))
    return [build.op("Where", is_certain, series, rough)]


def _spelled_out_log_softmax(node: ir.Node, build: Builder) -> _Results:
    """x - log(sum(exp(x))), as ONNX defines LogSoftmax, loses the same precision."""
    source, value, chain = operand(node, 0), operand(node, 1), []
    for op_type in ("Log", "ReduceSum", "Exp"):
        if (step := value.producer()) is None or not graphs.is_op(step, op_type):
            return None
        chain.append(step)
        value = operand(step, 0)
    given = graphs.optional(chain[1], 1)
    axes = None if given is None else graphs.constant(given)
    if (
        value is not source
        or axes is None
        or axes.size != 1
        or not attribute(chain[1], "keepdims", 1)
    ):
        return None
    return [build.op("LogSoftmax", source, axis=int(axes.item()))]


def _suppression(node: ir.Node, build: Builder) -> _Results:
    """A box may be given by either pair of opposite corners, but IREE takes the lower one first."""
    boxes = operand(node, 0)
    if attribute(node, "center_point_box") or made_by(boxes, "Concat", (0, "Min")):
        return None
    corners = build.slice(boxes, 2, 0, 2), build.slice(boxes, 2, 2, 4)
    boxes = build.op("Concat", build.op("Min", *corners), build.op("Max", *corners), axis=2)
    return [build.op(node.op_type, boxes, *node.inputs[1:])]


def _pad(node: ir.Node, build: Builder) -> _Results:
    """A negative pad crops. Given one at run time, IREE writes outside its buffer."""
    source, pads, axes = operand(node, 0), operand(node, 1), graphs.optional(node, 3)
    count = (graphs.dims(pads)[0] or 0) // 2
    if (
        not graphs.is_given(pads)
        or graphs.is_given(axes)
        or attribute(node, "mode", "constant") != "constant"
    ):
        return None
    padded = build.op("Pad", source, build.apply("Max", pads, 0), *node.inputs[2:])
    axes = build.const(range(count)) if axes is None else build.cast(axes, DataType.INT64)
    crops = build.apply("Min", pads, 0)
    sizes = build.op("Gather", build.op("Shape", padded), axes)
    starts = build.op("Neg", build.slice(crops, 0, 0, count))
    ends = build.op("Add", sizes, build.slice(crops, 0, count, 2 * count))
    return [build.op("Slice", padded, starts, ends, axes)]


def _single_elements(node: ir.Node, build: Builder) -> _Results:
    """If a reduction keeps its input's shape, IREE leaves out the step that follows the sum."""
    source = operand(node, 0)
    sizes = graphs.dims(source)
    if None in sizes or sizes != graphs.dims(node.outputs[0]):
        return None
    return [build.op(_OF_ONE_ELEMENT[node.op_type], source)]


def _log_sum_exp(node: ir.Node, build: Builder) -> _Results:
    """The same overflow as in Softplus."""
    if results := _single_elements(node, build):
        return results
    source, axes, attributes = operand(node, 0), node.inputs[1:], graphs.attributes(node)
    if made_by(source, "Sub", (1, "Where")) or not graphs.dtype(source).is_floating_point():
        return None
    if 0 in graphs.dims(source) or any(v and graphs.constant(v) is None for v in axes):
        return None

    def shift(keepdims: int) -> ir.Value:
        top = build.op("ReduceMax", source, *axes, **attributes | {"keepdims": keepdims})
        is_finite = build.apply("Less", build.op("Abs", top), float("inf"))
        return build.op("Where", is_finite, top, build.const(0, graphs.dtype(source)))

    rest = build.op(node.op_type, build.op("Sub", source, shift(1)), *axes, **attributes)
    return [build.op("Add", rest, shift(attribute(node, "keepdims", 1)))]


def _dynamic_quantize(node: ir.Node, build: Builder) -> _Results:
    """For an input of zeros IREE gives a scale of 0, not 1. To dequantize, either will do."""
    scale = node.outputs[1]
    readers = scale.consumers()
    only_dequantizes = all(
        graphs.is_op(each, "DequantizeLinear")
        or (graphs.is_op(each, "Mul") and not each.outputs[0].is_graph_output())
        for each in readers
    )
    if not scale.is_graph_output() and (
        only_dequantizes or {each.op_type for each in readers} == {"Equal", "Where"}
    ):
        return None
    steps, scale, zero = build.results(node.op_type, 3, operand(node, 0))
    one = build.const(1, graphs.dtype(scale))
    return [steps, build.op("Where", build.apply("Equal", scale, 0), one, scale), zero]


_FORMULAS: dict[str, tuple[Callable[[ir.Node, Builder], _Results], str]] = {
    "DynamicQuantizeLinear": (_dynamic_quantize, "given a scale of 1 for an input of zeros"),
    "Gelu": (_gelu, "with a Sigmoid in place of its Tanh"),
    "Gemm": (_gemm, "multiplied by alpha"),
    "LpNormalization": (_normalization, "kept from dividing 0 by 0"),
    "LogSoftmax": (_log_softmax, "made precise near 0"),
    "NonMaxSuppression": (_suppression, "given each box's lower corner first"),
    "Pad": (_pad, "given a Slice for its negative pads"),
    "ReduceL2": (_single_elements, "of single elements -> Abs"),
    "ReduceLogSum": (_single_elements, "of single elements -> Log"),
    "ReduceLogSumExp": (_log_sum_exp, "kept from overflowing"),
    "Softplus": (_softplus, "kept from overflowing"),
    "Sub": (_spelled_out_log_softmax, "of a logarithm of summed exponentials -> LogSoftmax"),
}
