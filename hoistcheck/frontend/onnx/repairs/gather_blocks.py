"""Spells out GatherBlockQuantized, onnxruntime's look-up in a block-quantized table.

The rows are gathered while they are still packed, so only those that a call asks for are widened.
A tied embedding is the exception. It is written as the product that shares it is, so that the
policy sees one weight with two uses and can give it one layout.
"""

import numpy as np
import onnx_ir as ir
from onnx_ir import DataType

from hoistcheck.frontend.onnx import affine, graphs, packing
from hoistcheck.frontend.onnx.editing import Builder
from hoistcheck.frontend.onnx.graphs import attribute, dims, operand
from hoistcheck.frontend.onnx.operators.tensors import fixed_size, unsqueezed


def rewrite(node: ir.Node, build: Builder) -> str | None:
    """Replaces the node with Gather and arithmetic. An index outside the table gives zeros."""
    if not graphs.is_op(node, "GatherBlockQuantized", domain=graphs.MICROSOFT):
        return None
    data, indices = operand(node, 0), operand(node, 1)
    rank = len(dims(data))
    rows = graphs.axis_of(attribute(node, "gather_axis", 0), rank)
    count = _unpacked_shape(node)[rows]
    inside = build.op(
        "And", build.apply("GreaterOrEqual", indices, -count), build.apply("Less", indices, count)
    )
    indices = build.apply("Clip", indices, -count, count - 1)
    if _is_tied(data):
        result = build.op("Gather", _dequantized(node, build, rows, None), indices, axis=rows)
    else:
        result = _dequantized(node, build, rows, indices)
    if after := rank - rows - 1:
        inside = unsqueezed(build, inside, *range(-after, 0))
    build.replace(build.op("Where", inside, result, build.const(0, graphs.dtype(result))))
    return "GatherBlockQuantized -> Gather and arithmetic"


def _unpacked_shape(node: ir.Node) -> list[int]:
    data = operand(node, 0)
    shape = [fixed_size(data, axis) for axis in range(len(dims(data)))]
    if data.dtype == DataType.UINT8:
        shape[-1] *= 8 // packing.field_type(attribute(node, "bits", 4)).bitwidth
    return shape


def _is_tied(table: ir.Value) -> bool:
    """Whether anything but look-ups reads the constant, of which `table` may be a Reshape."""
    producer = table.producer()
    root = operand(producer, 0) if producer and graphs.is_op(producer, "Reshape") else table
    readers = (node for node in root.consumers() if node is not producer)
    return any(node.op_type not in ("GatherBlockQuantized", "Gather") for node in readers)


def _dequantized(node: ir.Node, build: Builder, rows: int, indices: ir.Value | None) -> ir.Value:
    """Returns the entries at `indices`, or without those the whole table."""
    data, scale, zero = operand(node, 0), operand(node, 2), graphs.optional(node, 3)
    shape, bits = _unpacked_shape(node), attribute(node, "bits", 4)
    axis = graphs.axis_of(attribute(node, "quantize_axis", 1), len(shape))
    block: int | None = attribute(node, "block_size", 128) or shape[axis]
    if data.dtype == DataType.UINT8:
        zero = zero or build.const(1 << (bits - 1), DataType.UINT8)

    def look_up(table: ir.Value, index: ir.Value | None, count: int) -> ir.Value:
        """Gathers from a table whose rows have `count` elements, packed or not."""
        if not dims(table):
            return table
        is_packed = table.dtype == DataType.UINT8
        dtype = packing.field_type(bits) if is_packed else graphs.dtype(table)
        if dtype in graphs.FLOAT8_LIMITS and graphs.constant_tensor(table) is not None:
            return _float8(build, gathered(_as_bytes(table, build), index), dtype)
        if dtype in graphs.FLOAT8_LIMITS:
            table = build.cast(table, DataType.FLOAT)
        elif not is_packed and dtype.bitwidth < 8:
            is_packed = rows != len(shape) - 1 and count * dtype.bitwidth % 8 == 0
            table = (
                _as_bytes(table, build) if is_packed else packing.unpacked_constant(build, table)
            )
        found = gathered(table, index)
        return packing.unpacked(build, found, dtype, count) if is_packed else found

    def gathered(table: ir.Value, index: ir.Value | None) -> ir.Value:
        if index is None:
            return table
        if dims(table)[rows] == 1:
            index = build.apply("Mul", index, 0)
        return build.op("Gather", table, index, axis=rows)

    blocks = indices
    if indices is not None and axis == rows:
        blocks = build.apply("Div", build.apply("Mod", indices, shape[rows]), block or 1)
        block = None
    elif indices is not None and axis > rows:
        axis += len(dims(indices)) - 1
    scales = fixed_size(scale, -1) if dims(scale) else 1
    return affine.dequantized(
        build,
        look_up(data, indices, shape[-1]),
        look_up(scale, blocks, scales),
        zero and look_up(zero, blocks, scales),
        axis=axis,
        block=block,
        result_type=graphs.dtype(node.outputs[0]),
    )


def _as_bytes(table: ir.Value, build: Builder) -> ir.Value:
    *leading, count = (size or 0 for size in dims(table))
    return packing.as_bytes(build, table, [*leading, count * graphs.dtype(table).bitwidth // 8])


def _float8(build: Builder, codes: ir.Value, dtype: DataType) -> ir.Value:
    """ONNX's Gather takes no float8, so its bytes are gathered and then looked up."""
    values = build.const(np.arange(256, dtype=np.uint8).view(dtype.numpy()), DataType.FLOAT)
    return build.op("Gather", values, build.cast(codes, DataType.INT32))
