"""Spells out GatherBlockQuantized, onnxruntime's look-up in a block-quantized table.

The rows are gathered while they are still packed, so only those that a call asks for are widened.
"""

import onnx_ir as ir
from onnx_ir import DataType

from hoistcheck.frontend.onnx import affine, graphs, packing
from hoistcheck.frontend.onnx.editing import Builder
from hoistcheck.frontend.onnx.graphs import attribute, dims, operand

_FIELDS = {2: DataType.UINT2, 4: DataType.UINT4, 8: DataType.UINT8}


def rewrite(node: ir.Node, build: Builder) -> str | None:
    """Replaces the node with Gather and arithmetic."""
    if not graphs.is_op(node, "GatherBlockQuantized", domain=graphs.MICROSOFT):
        return None
    data, indices, scale = operand(node, 0), operand(node, 1), operand(node, 2)
    zero, rank = graphs.optional(node, 3), len(dims(data))
    rows = graphs.axis_of(attribute(node, "gather_axis", 0), rank)
    axis = graphs.axis_of(attribute(node, "quantize_axis", 1), rank)
    *_, width = shape = [size or 0 for size in dims(data)]
    field = graphs.dtype(data)
    if field == DataType.UINT8:
        if (bits := attribute(node, "bits", 4)) not in _FIELDS:
            raise graphs.MalformedError(f"it has {bits}-bit elements")
        field = _FIELDS[bits]
        shape[-1] = width = width * 8 // bits
        zero = zero or build.const(1 << (bits - 1), DataType.UINT8)
    block = attribute(node, "block_size", 128) or shape[axis]

    def look_up(table: ir.Value, index: ir.Value, count: int) -> ir.Value:
        """Gathers from a table whose rows have `count` elements, packed or not."""
        if not dims(table):
            return table
        is_packed = table.dtype == DataType.UINT8
        dtype = field if is_packed else graphs.dtype(table)
        if not is_packed and dtype.bitwidth < 8:
            is_packed = rows != rank - 1 and count * dtype.bitwidth % 8 == 0
            table = (
                _as_bytes(table, build) if is_packed else packing.unpacked_constant(build, table)
            )
        if dims(table)[rows] == 1:
            index = build.apply("Mul", index, 0)
        found = build.op("Gather", table, index, axis=rows)
        return packing.unpacked(build, found, dtype, count) if is_packed else found

    blocks = indices
    if axis == rows:
        blocks = build.apply("Div", build.apply("Mod", indices, shape[rows]), block)
    scales = dims(scale)[-1] or 0
    result = affine.dequantized(
        build,
        look_up(data, indices, width),
        look_up(scale, blocks, scales),
        zero and look_up(zero, blocks, scales),
        axis=axis if axis < rows else axis + len(dims(indices)) - 1,
        block=None if axis == rows else block,
        result_type=graphs.dtype(node.outputs[0]),
    )
    build.replace(result)
    return "GatherBlockQuantized -> Gather and arithmetic"


def _as_bytes(table: ir.Value, build: Builder) -> ir.Value:
    *leading, count = (size or 0 for size in dims(table))
    return packing.as_bytes(build, table, [*leading, count * graphs.dtype(table).bitwidth // 8])
