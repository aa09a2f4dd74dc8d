"""Spells out the products with packed weights: MatMulBnb4, and most forms of MatMulNBits.

IREE has one form of MatMulNBits, which stays as it is.
"""

import onnx_ir as ir
from onnx_ir import DataType

from hoistcheck.frontend.onnx import affine, graphs, packing
from hoistcheck.frontend.onnx.editing import Builder
from hoistcheck.frontend.onnx.graphs import MICROSOFT, attribute, operand, optional
from hoistcheck.frontend.onnx.operators.tensors import fixed_size, plus, with_last_size

# What the 16 codes of bitsandbytes' FP4 and NF4 types stand for, as parts of a block's maximum.
FP4 = [sign * size / 12 for sign in (1, -1) for size in (0, 0.0625, 8, 12, 4, 6, 2, 3)]
NF4 = [
    *(-1.0, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.09105004, 0.0),
    *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0),
]


def rewrite(node: ir.Node, build: Builder) -> str | None:
    """Replaces such a node with arithmetic and a MatMul."""
    if not graphs.is_op(node, "MatMulNBits", "MatMulBnb4", domain=MICROSOFT):
        return None
    rows, columns, block = (attribute(node, name, 0) for name in ("N", "K", "block_size"))
    if min(rows, columns, block) < 1:
        raise graphs.MalformedError("it needs N, K and block_size")
    is_bitsandbytes = node.op_type == "MatMulBnb4"
    if _suits_iree(node):
        return None
    weight = (_bitsandbytes if is_bitsandbytes else _blocked)(node, build, rows, columns, block)
    if attribute(node, "transB", 1):
        weight = build.transpose(weight, [1, 0])
    x = with_last_size(build, operand(node, 0), fixed_size(weight, 0))
    build.replace(plus(build, build.op("MatMul", x, weight), optional(node, 5)))
    return f"{node.op_type} -> arithmetic and MatMul"


def _has_whole_blocks(node: ir.Node) -> bool:
    return (
        graphs.is_op(node, "MatMulNBits", domain=MICROSOFT)
        and attribute(node, "bits", 4) in (2, 4, 8)
        and attribute(node, "K") % attribute(node, "block_size") == 0
        and operand(node, 0).dtype == operand(node, 2).dtype
        and optional(node, 4) is None
        and not attribute(node, "weight_prepacked")
    )


def _suits_iree(node: ir.Node) -> bool:
    """IREE makes a 4-bit copy of the weight, so one that a look-up shares would be stored twice."""
    if not _has_whole_blocks(node):
        return False
    x, weight, zero = operand(node, 0), operand(node, 1), optional(node, 3)
    return (
        attribute(node, "bits", 4) == 4
        and len(graphs.dims(x)) == len(graphs.dims(weight)) == 3
        and None not in graphs.dims(x)
        and graphs.is_private(weight)
        and (zero is None or zero.dtype == DataType.UINT8)
        and optional(node, 5) is None
    )


def _blocked(node: ir.Node, build: Builder, rows: int, columns: int, block: int) -> ir.Value:
    """With a group index, as GPTQ's activation order gives, each column names its own block."""
    if attribute(node, "weight_prepacked"):
        raise graphs.UnsupportedError(
            f"node {node.name!r} has its weight in a CUDA layout. Export the model for the CPU."
        )
    bits, count, groups = attribute(node, "bits", 4), -(-columns // block), optional(node, 4)
    field = packing.field_type(bits)

    def table(value: ir.Value, width: int) -> ir.Value:
        value = build.reshape(value, [rows, -1])
        if value.dtype != DataType.UINT8:
            return value
        return packing.unpacked(build, value, field, width)

    def parameter(value: ir.Value) -> ir.Value:
        if groups is None:
            return table(value, count)
        return build.op("Gather", table(value, count), build.slice(groups, 0, 0, columns), axis=1)

    zero = optional(node, 3)
    return affine.dequantized(
        build,
        table(operand(node, 1), columns),
        parameter(operand(node, 2)),
        build.const(1 << (bits - 1), DataType.UINT8) if zero is None else parameter(zero),
        axis=1,
        block=block if groups is None else None,
        result_type=graphs.dtype(operand(node, 0)),
    )


def _bitsandbytes(node: ir.Node, build: Builder, rows: int, columns: int, block: int) -> ir.Value:
    """Its blocks run through the flattened weight, and a byte's high field comes first."""
    real = graphs.dtype(operand(node, 0))
    codes = packing.unpacked(
        build, operand(node, 1), DataType.UINT4, rows * columns, high_first=True
    )
    parts = build.const(NF4 if attribute(node, "quant_type") else FP4, real)
    weight, scale = build.op("Gather", parts, build.cast(codes, DataType.INT32)), operand(node, 2)
    weight = affine.dequantized(build, weight, scale, None, axis=0, block=block, result_type=real)
    return build.reshape(weight, [rows, columns])
