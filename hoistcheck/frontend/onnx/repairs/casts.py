"""Reaches by another way the element types that IREE's Cast lacks or gets wrong.

It stops at 127 on the way from a float to uint8, cannot widen an 8-bit float to 16 bits, and has
no Cast to 16-bit integers or 8-bit floats, though its CastLike has all of those but uint16.
That does not saturate, and gives 0 for a number that rounds up to the smallest normal 8-bit float.
"""

import ml_dtypes
import numpy as np
import onnx_ir as ir
from onnx_ir import DataType

from hoistcheck.frontend.onnx import graphs
from hoistcheck.frontend.onnx.editing import Builder
from hoistcheck.frontend.onnx.repairs.quantize import IN_RANGE


def rewrite(node: ir.Node, build: Builder) -> str | None:
    """Replaces such a Cast."""
    if not graphs.is_op(node, "Cast", "CastLike"):
        return None
    source = graphs.operand(node, 0)
    start, target = graphs.dtype(source), graphs.dtype(node.outputs[0])
    if target == DataType.UINT8 and start.is_floating_point():
        result, way = build.cast(build.cast(source, DataType.INT32), target), "through int32"
    elif target == DataType.UINT16 != start:
        result, way = _to_uint16(node, build), "held in 32 bits"
    elif target in (DataType.INT16, *graphs.FLOAT8_LIMITS) and target != start:
        if _is_repaired(node):
            return None
        result, way = _cast_like(node, build), "as CastLike"
    elif start in graphs.FLOAT8_LIMITS and target not in (start, DataType.FLOAT):
        result, way = build.cast(build.cast(source, DataType.FLOAT), target), "through float"
    else:
        return None
    build.replace(result)
    return f"{graphs.type_name(start)} to {graphs.type_name(target)} {way}"


def _is_repaired(node: ir.Node) -> bool:
    if node.op_type != "CastLike":
        return False
    if node.outputs[0].dtype == DataType.INT16:
        return True
    rounding = graphs.made_by(graphs.operand(node, 0), "Where", (1, "Mul"), (0, "Round"))
    return rounding and graphs.attribute(node, "saturate") == 0


def _cast_like(node: ir.Node, build: Builder) -> ir.Value:
    source, target = graphs.operand(node, 0), graphs.dtype(node.outputs[0])
    if target not in graphs.FLOAT8_LIMITS:
        return build.op("CastLike", source, build.const(0, target))
    real, limits = build.cast(source, DataType.FLOAT), ml_dtypes.finfo(target.numpy())
    magnitude, step = build.op("Abs", real), limits.smallest_subnormal
    subnormal = build.apply("Mul", build.op("Round", build.apply("Div", real, step)), step)
    if graphs.attribute(node, "saturate", 1):
        # Clip alone would make a number of NaN.
        clipped = build.apply("Clip", real, limits.min, limits.max)
        real = build.op("Where", build.apply("Greater", magnitude, limits.max), clipped, real)
    is_subnormal = build.apply("Less", magnitude, limits.smallest_normal)
    real = build.op("Where", is_subnormal, subnormal, real)
    return build.op("CastLike", real, build.const(0, target), saturate=0)


def _to_uint16(node: ir.Node, build: Builder) -> ir.Value:
    """Casts that read the result get its number. Anything else gets it from two tables."""
    number, result = graphs.operand(node, 0), node.outputs[0]
    if not number.meta.get(IN_RANGE):
        number = build.apply("Mod", build.cast(number, DataType.INT32), 1 << 16)
    for user in result.consumers():
        if graphs.is_op(user, "Cast"):
            user.replace_input_with(0, number)
    number = build.cast(number, DataType.INT32)
    high, low = (
        build.op("Gather", build.const(np.arange(256) * weight, DataType.UINT16), index)
        for weight, index in (
            (256, build.apply("Div", number, 256)),
            (1, build.apply("Mod", number, 256)),
        )
    )
    return build.op("Add", high, low)
