"""Spells out a Resize whose scales may not give whole sizes.

IREE finds its coordinates from the ratio of the sizes, which have been rounded down, and not from
the scales. Here each axis is resized in turn, as a weighted sum of gathered neighbours.
"""

import onnx_ir as ir
from onnx_ir import DataType

from hoistcheck.frontend.onnx import graphs
from hoistcheck.frontend.onnx.editing import Builder
from hoistcheck.frontend.onnx.graphs import attribute, dims, operand, optional

_TRANSFORMS = ("asymmetric", "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel")


def rewrite(node: ir.Node, build: Builder) -> str | None:
    """Replaces such a node."""
    if not graphs.is_op(node, "Resize") or not _may_round_sizes(node):
        return None
    if _transform(node) not in _TRANSFORMS or not graphs.dtype(node.outputs[0]).is_floating_point():
        return None
    if any(attribute(node, name) for name in ("antialias", "axes", "exclude_outside")):
        return None
    result, scales = operand(node, 0), operand(node, 2)
    known = graphs.constant(scales)
    for axis, count in enumerate(dims(node.outputs[0])):
        if known is None or known[axis] != 1:
            scale = build.op("Gather", scales, build.const(axis))
            result = _along(node, build, result, axis, scale, count)
    build.replace(result)
    return "Resize -> sums of gathered neighbours"


def cause(node: ir.Node) -> str | None:
    """Says why a Resize that was not repaired must be refused, if it must."""
    if attribute(node, "keep_aspect_ratio_policy", "stretch") != "stretch":
        return "IREE ignores keep_aspect_ratio_policy"
    # With aligned corners, ONNX and onnxruntime disagree on such scales. IREE follows onnxruntime.
    is_given = _may_round_sizes(node) and graphs.is_given(operand(node, 2))
    return (
        "IREE misreads scales that give no whole size, and these are an input" if is_given else None
    )


def _transform(node: ir.Node) -> str:
    return str(attribute(node, "coordinate_transformation_mode", "half_pixel"))


def _may_round_sizes(node: ir.Node) -> bool:
    scales = optional(node, 2)
    if scales is None or optional(node, 3) is not None:
        return False
    known = graphs.constant(scales)
    if known is None:
        return True
    pairs = zip(known.tolist(), dims(operand(node, 0)), strict=False)
    return any(scale * (size or 1) % 1 for scale, size in pairs)


def _along(
    node: ir.Node, build: Builder, source: ir.Value, axis: int, scale: ir.Value, count: int | None
) -> ir.Value:
    found = build.size(source, axis)
    size = build.const(found) if isinstance(found, int) else found
    position = _positions(node, build, build.cast(size, DataType.FLOAT), scale, count)
    shape, last = dims(source), build.apply("Sub", size, 1)
    shape[axis] = count

    def neighbour(place: ir.Value) -> ir.Value:
        index = build.op("Clip", build.cast(place, DataType.INT64), build.const(0), last)
        gathered = build.op("Gather", source, index, axis=axis)
        gathered.shape = ir.Shape(shape)
        return gathered

    mode = attribute(node, "mode", "nearest")
    if mode == "nearest":
        return neighbour(_nearest(node, build, position))
    below, terms = build.op("Floor", position), []
    for offset in (0, 1) if mode == "linear" else (-1, 0, 1, 2):
        place = build.apply("Add", below, offset)
        distance = build.op("Abs", build.op("Sub", position, place))
        weight = build.cast(_weight(node, build, distance, offset), graphs.dtype(source))
        if after := len(shape) - axis - 1:
            weight = build.op("Unsqueeze", weight, build.const(range(1, after + 1)))
        terms.append(build.op("Mul", neighbour(place), weight))
    return build.op("Sum", *terms)


def _positions(
    node: ir.Node, build: Builder, size: ir.Value, scale: ir.Value, count: int | None
) -> ir.Value:
    """Returns where in the input each element of the result lies."""
    exact = build.op("Mul", size, scale)
    whole = build.op("Floor", exact) if count is None else build.const(count, DataType.FLOAT)
    end = build.cast(whole, DataType.INT64) if count is None else build.const(count)
    index = build.cast(build.op("Range", build.const(0), end, build.const(1)), DataType.FLOAT)
    if (transform := _transform(node)) == "asymmetric":
        return build.op("Div", index, scale)
    position = build.apply("Sub", build.op("Div", build.apply("Add", index, 0.5), scale), 0.5)
    if transform == "half_pixel_symmetric":
        lost = build.op("Div", build.op("Sub", exact, whole), scale)
        return build.op("Add", position, build.apply("Mul", lost, 0.5))
    if transform == "pytorch_half_pixel":
        return build.op("Where", build.apply("Greater", whole, 1), position, index)
    return position


def _nearest(node: ir.Node, build: Builder, position: ir.Value) -> ir.Value:
    match attribute(node, "nearest_mode", "round_prefer_floor"):
        case "floor":
            return build.op("Floor", position)
        case "ceil":
            return build.op("Ceil", position)
        case "round_prefer_ceil":
            return build.op("Floor", build.apply("Add", position, 0.5))
    return build.op("Ceil", build.apply("Sub", position, 0.5))


def _weight(node: ir.Node, build: Builder, distance: ir.Value, offset: int) -> ir.Value:
    """The weight is a polynomial in the distance: a line, or a piece of Keys' cubic."""
    a = attribute(node, "cubic_coeff_a", -0.75)
    if attribute(node, "mode") == "linear":
        first, *rest = -1.0, 1.0
    elif offset in (0, 1):
        first, *rest = a + 2, -(a + 3), 0.0, 1.0
    else:
        first, *rest = a, -5 * a, 8 * a, -4 * a
    weight = build.const(first, DataType.FLOAT)
    for coefficient in rest:
        weight = build.apply("Add", build.op("Mul", weight, distance), coefficient)
    return weight
