"""Repairs the pools that IREE gets wrong.

It fails on an AveragePool with one window that does not reach the end. And it numbers each
channel's elements from 0 in MaxPool's and MaxUnpool's indices, where ONNX numbers the whole tensor.
"""

import math

import onnx_ir as ir

from hoistcheck.frontend.onnx import graphs
from hoistcheck.frontend.onnx.editing import Builder
from hoistcheck.frontend.onnx.graphs import attribute, dims, operand


def rewrite(node: ir.Node, build: Builder) -> str | None:
    """Repairs one fault of a pool."""
    if graphs.is_op(node, "AveragePool") and (rests := _left_over(node)):
        build.replace(_trimmed(node, rests, build))
        return "what no window reaches cut off"
    if graphs.is_op(node, "MaxPool") and _gives_raw_indices(node) and cause(node) is None:
        build.replace(*_with_whole_indices(node, build))
        return "indices counted through the whole tensor"
    if graphs.is_op(node, "MaxUnpool") and len(node.inputs) == 2:
        build.replace(_scattered(node, build))
        return "MaxUnpool -> ScatterElements"
    return None


def cause(node: ir.Node) -> str | None:
    """Says why a MaxPool's indices cannot be repaired, if they cannot."""
    if _gives_raw_indices(node) and graphs.may_pad_unevenly(node):
        return "IREE counts uneven padding in the indices"
    if _gives_raw_indices(node) and attribute(node, "storage_order"):
        return "IREE lacks indices in column-major order"
    return None


def _left_over(node: ir.Node) -> list[int] | None:
    """Returns how much of each padded axis no window reaches, if a lone window leaves any."""
    sizes, counts = dims(operand(node, 0))[2:], dims(node.outputs[0])[2:]
    kernel, rank = attribute(node, "kernel_shape", ()), len(sizes)
    if len(kernel) != rank or str(attribute(node, "auto_pad")).startswith("SAME"):
        return None
    strides, dilations = (attribute(node, name, [1] * rank) for name in ("strides", "dilations"))
    pads, rests = attribute(node, "pads", [0] * 2 * rank), []
    for axis, (size, count) in enumerate(zip(sizes, counts, strict=True)):
        if size is None or count is None:
            return None
        reach = (count - 1) * strides[axis] + (kernel[axis] - 1) * dilations[axis] + 1
        rests.append(size + pads[axis] + pads[rank + axis] - reach)
    is_lone = any(count == 1 and rest for count, rest in zip(counts, rests, strict=True))
    return rests if is_lone and min(rests) >= 0 else None


def _trimmed(node: ir.Node, rests: list[int], build: Builder) -> ir.Value:
    source, rank = operand(node, 0), len(rests)
    pads = list(attribute(node, "pads", [0] * 2 * rank))
    for axis, rest in enumerate(rests):
        unpadded = min(rest, pads[rank + axis])
        pads[rank + axis] -= unpadded
        source = build.slice(source, axis + 2, 0, (dims(source)[axis + 2] or 0) - rest + unpadded)
    attributes = graphs.attributes(node, without=("auto_pad", "ceil_mode", "pads"))
    return build.op("AveragePool", source, pads=pads, **attributes)


def _gives_raw_indices(node: ir.Node) -> bool:
    if len(node.outputs) < 2 or not graphs.is_used(indices := node.outputs[1]):
        return False
    return not (graphs.is_private(indices) and graphs.is_op(indices.consumers()[0], "Mod"))


def _with_whole_indices(node: ir.Node, build: Builder) -> tuple[ir.Value, ir.Value]:
    """The remainder is the index within a channel, however the pool has counted."""
    source = operand(node, 0)
    values, indices = build.results("MaxPool", 2, source, **graphs.attributes(node))
    batch, channels, *space = (
        _scalar(build, build.size(source, axis)) for axis in range(len(dims(source)))
    )
    area = _product(build, space)
    planes = build.op("Range", build.const(0), _product(build, [batch, channels]), build.const(1))
    shape = [build.reshape(size, [1]) for size in (batch, channels)] + [
        build.const([1] * len(space))
    ]
    starts = build.op("Reshape", build.op("Mul", planes, area), build.op("Concat", *shape, axis=0))
    starts.shape = ir.Shape([*dims(source)[:2], *[1] * len(space)])
    return values, build.op("Add", build.op("Mod", indices, area), starts)


def _scattered(node: ir.Node, build: Builder) -> ir.Value:
    values, indices = (build.reshape(operand(node, index), [-1]) for index in (0, 1))
    source, kernel = operand(node, 0), attribute(node, "kernel_shape", ())
    rank = len(kernel)
    strides, pads = attribute(node, "strides", [1] * rank), attribute(node, "pads", [0] * 2 * rank)
    sizes = [build.size(source, axis) for axis in range(rank + 2)]
    for axis, size in enumerate(sizes[2:]):
        rest = kernel[axis] - strides[axis] - pads[axis] - pads[rank + axis]
        if isinstance(size, int):
            sizes[axis + 2] = size * strides[axis] + rest
        else:
            sizes[axis + 2] = build.apply("Add", build.apply("Mul", size, strides[axis]), rest)
    empty = build.zeros(sizes, graphs.dtype(source))
    filled = build.op("ScatterElements", build.reshape(empty, [-1]), indices, values)
    return build.op("Reshape", filled, build.op("Shape", empty))


def _scalar(build: Builder, size: int | ir.Value) -> ir.Value:
    return build.const(size) if isinstance(size, int) else size


def _product(build: Builder, sizes: list[ir.Value]) -> ir.Value:
    known = [graphs.constant(size) for size in sizes]
    result = build.const(math.prod(int(each) for each in known if each is not None))
    for size, number in zip(sizes, known, strict=True):
        result = result if number is not None else build.op("Mul", result, size)
    return result
