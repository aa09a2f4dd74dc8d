"""Brings QLinearConv and ConvInteger into the forms that IREE's integer convolution takes.

It has no 1-D form and no grouped 3-D form, pads both ends of an axis alike, and takes one zero
point for the weight.
"""

from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir import DataType

from hoistcheck.frontend.onnx import graphs
from hoistcheck.frontend.onnx.editing import Builder
from hoistcheck.frontend.onnx.graphs import attribute, dims, operand, optional

_WEIGHT = {"ConvInteger": 1, "QLinearConv": 3}
_BIAS = 8


def rewrite(node: ir.Node, build: Builder) -> str | None:
    """Makes one such change to a convolution."""
    if not graphs.is_op(node, *_WEIGHT):
        return None
    # With a scale for each channel, IREE convolves in floats, where every form works.
    if node.op_type == "QLinearConv" and not graphs.is_single(operand(node, 4)):
        return None
    kernel = [size for size in dims(operand(node, _WEIGHT[node.op_type])) if size is not None]
    if len(kernel) != len(dims(operand(node, 0))):
        return None
    if graphs.may_pad_unevenly(node):
        _pad_first(node, kernel[2:], build)
        return "padding moved to a Pad with the input's zero point"
    if len(kernel) == 3:
        build.replace(_as_2d(node, build))
        return "1-D convolution -> 2-D"
    if node.op_type == "ConvInteger" and not graphs.is_single(optional(node, 3)):
        build.replace(_subtract_zero_points(node, kernel, build))
        return "the weight's zero points subtracted from the result"
    if len(kernel) == 5 and attribute(node, "group", 1) > 1:
        build.replace(_by_group(node, kernel, build))
        return "grouped 3-D convolution -> one for each group"
    return None


def _pad_first(node: ir.Node, kernel: list[int], build: Builder) -> None:
    source, zero = operand(node, 0), optional(node, 2)
    if attribute(node, "auto_pad", "").startswith("SAME"):
        pads = _same_pads(node, kernel, build)
    else:
        pads = build.const(
            np.pad(np.reshape(attribute(node, "pads"), (2, -1)), ((0, 0), (2, 0))).flat
        )
    padded = build.op("Pad", source, pads, zero and build.reshape(zero, []))
    padded.shape = ir.Shape([*dims(source)[:2], *dims(padded)[2:]])
    build.set_input(node, 0, padded)
    for name in ("auto_pad", "pads"):
        node.attributes.pop(name, None)


def _same_pads(node: ir.Node, kernel: list[int], build: Builder) -> ir.Value:
    """Returns the pads that make each output size the input's over the stride, rounded up."""
    source = operand(node, 0)
    strides = np.array([1, 1, *attribute(node, "strides", [1] * len(kernel))])
    dilations = np.array([1, 1, *attribute(node, "dilations", [1] * len(kernel))])
    reach = (np.array([1, 1, *kernel]) - 1) * dilations
    step = 1 if attribute(node, "auto_pad") == "SAME_UPPER" else -1
    sizes = dims(source)
    if all(size is not None or stride == 1 for size, stride in zip(sizes, strides, strict=True)):
        total = np.maximum(reach - (np.array([size or 1 for size in sizes]) - 1) % strides, 0)
        return build.const(np.concatenate([total // 2, total - total // 2][::step]))
    rest = build.op("Mod", build.apply("Sub", build.op("Shape", source), 1), build.const(strides))
    both = build.apply("Max", build.op("Sub", build.const(reach), rest), 0)
    half = build.apply("Div", both, 2)
    return build.op("Concat", *[half, build.op("Sub", both, half)][::step], axis=0)


def _as_2d(node: ir.Node, build: Builder) -> ir.Value:
    inputs, row = list(node.inputs), build.const([2])
    for index in (0, _WEIGHT[node.op_type]):
        inputs[index] = build.op("Unsqueeze", inputs[index], row)
    attributes: dict[str, Any] = graphs.attributes(node)
    for name in attributes.keys() & {"dilations", "kernel_shape", "strides"}:
        attributes[name] = [1, *attribute(node, name)]
    if "pads" in attributes:
        attributes["pads"] = [0, attribute(node, "pads")[0]] * 2
    return build.op("Squeeze", build.op(node.op_type, *inputs, **attributes), row)


def _by_group(node: ir.Node, kernel: list[int], build: Builder) -> ir.Value:
    groups, parts = attribute(node, "group"), []
    outputs = kernel[0] // groups
    split = {0: (1, kernel[1]), _WEIGHT[node.op_type]: (0, outputs), _BIAS: (0, outputs)}
    for group in range(groups):
        inputs = list(node.inputs)
        for index, (axis, size) in split.items():
            if (whole := optional(node, index)) is not None:
                inputs[index] = build.slice(whole, axis, group * size, (group + 1) * size)
        parts.append(build.op(node.op_type, *inputs, **graphs.attributes(node, without=("group",))))
    return build.op("Concat", *parts, axis=1)


def _subtract_zero_points(node: ir.Node, kernel: list[int], build: Builder) -> ir.Value:
    """conv(x, w - z) is conv(x, w) - z * conv(x, 1)."""
    source, weight, zero = operand(node, 0), operand(node, 1), optional(node, 2)
    groups, attributes = attribute(node, "group", 1), graphs.attributes(node)
    ones = build.const(np.ones([groups, *kernel[1:]]), graphs.dtype(weight))
    sums = build.op("ConvInteger", source, ones, zero, **attributes)
    if groups > 1:
        group_of = np.arange(kernel[0]) // (kernel[0] // groups)
        sums = build.op("Gather", sums, build.const(group_of), axis=1)
    offsets = build.cast(operand(node, 3), DataType.INT32)
    offsets = build.reshape(offsets, [kernel[0], *[1] * (len(kernel) - 2)])
    whole = build.op("ConvInteger", source, weight, zero, **attributes)
    return build.op("Sub", whole, build.op("Mul", sums, offsets))
