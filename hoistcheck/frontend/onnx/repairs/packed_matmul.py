"""Spells out the products with packed weights that IREE lacks.

Those are MatMulBnb4, and MatMulNBits with a group index for each row, as GPTQ's activation order
gives. Any other MatMulNBits stays as it is.
"""

import onnx_ir as ir
from onnx_ir import DataType

from hoistcheck.frontend.onnx import affine, graphs, packing
from hoistcheck.frontend.onnx.editing import Builder
from hoistcheck.frontend.onnx.graphs import MICROSOFT, attribute, operand, optional

_FIELDS = {2: DataType.UINT2, 4: DataType.UINT4, 8: DataType.UINT8}
# What the 16 codes of bitsandbytes' FP4 and NF4 types stand for, as parts of a block's maximum.
_FP4 = [sign * size / 12 for sign in (1, -1) for size in (0, 0.0625, 8, 12, 4, 6, 2, 3)]
_NF4 = [
    *(-1.0, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.09105004, 0.0),
    *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0),
]


def rewrite(node: ir.Node, build: Builder) -> str | None:
    """Replaces such a node with arithmetic and a MatMul."""
    is_grouped = graphs.is_op(node, "MatMulNBits", domain=MICROSOFT) and optional(node, 4)
    if not (is_grouped or graphs.is_op(node, "MatMulBnb4", domain=MICROSOFT)):
        return None
    rows, columns, block = (attribute(node, name, 0) for name in ("N", "K", "block_size"))
    if min(rows, columns, block) < 1:
        raise graphs.MalformedError("it needs N, K and block_size")
    weight = (_grouped if is_grouped else _bitsandbytes)(node, build, rows, columns, block)
    if attribute(node, "transB", 1):
        weight = build.transpose(weight, [1, 0])
    result, bias = build.op("MatMul", operand(node, 0), weight), optional(node, 5)
    build.replace(result if bias is None else build.op("Add", result, bias))
    return f"{node.op_type} -> arithmetic and MatMul"


def _grouped(node: ir.Node, build: Builder, rows: int, columns: int, block: int) -> ir.Value:
    bits, count = attribute(node, "bits", 4), -(-columns // block)
    if bits not in _FIELDS:
        raise graphs.MalformedError(f"it has {bits}-bit elements")

    def table(value: ir.Value, width: int) -> ir.Value:
        value = build.reshape(value, [rows, -1])
        if value.dtype != DataType.UINT8:
            return value
        return packing.unpacked(build, value, _FIELDS[bits], width)

    def by_column(value: ir.Value) -> ir.Value:
        groups = build.slice(operand(node, 4), 0, 0, columns)
        return build.op("Gather", table(value, count), groups, axis=1)

    zero = optional(node, 3)
    return affine.dequantized(
        build,
        table(operand(node, 1), columns),
        by_column(operand(node, 2)),
        build.const(1 << (bits - 1), DataType.UINT8) if zero is None else by_column(zero),
        axis=1,
        block=None,
        result_type=graphs.dtype(operand(node, 0)),
    )


def _bitsandbytes(node: ir.Node, build: Builder, rows: int, columns: int, block: int) -> ir.Value:
    """Its blocks run through the flattened weight, and a byte's high field comes first."""
    real = graphs.dtype(operand(node, 0))
    codes = packing.unpacked(
        build, operand(node, 1), DataType.UINT4, rows * columns, high_first=True
    )
    parts = build.const(_NF4 if attribute(node, "quant_type") else _FP4, real)
    weight, scale = build.op("Gather", parts, build.cast(codes, DataType.INT32)), operand(node, 2)
    weight = affine.dequantized(build, weight, scale, None, axis=0, block=block, result_type=real)
    return build.reshape(weight, [rows, columns])
