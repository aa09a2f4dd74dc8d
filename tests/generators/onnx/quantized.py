"""Generators of the operators on quantized integers and packed weights."""

import numpy as np

from tests.frontend.onnx.support import TYPES
from tests.generators.onnx.drawing import generates
from tests.generators.onnx.indexing import indices_into
from tests.generators.onnx.layers import channels, matmul_shapes, sums_of, window
from tests.generators.onnx.pointwise import FLOAT8


def _grid(draw, shape, is_standard):
    """Returns the shape of some scales, and the attributes that say how they line up."""
    if not shape or 0 in shape or draw.opset < 13 or draw.chance(0.35):
        return [], {}
    axis = draw.axis(len(shape))
    if not is_standard or draw.opset < 21 or draw.chance():
        return [shape[axis]], {"axis": axis}
    block, sides = draw.pick(2, 3, 16), list(shape)
    sides[axis] = -(-shape[axis] // block)
    return sides, {"axis": axis, "block_size": block}


def _code_kind(draw, is_standard, *others):
    late = ("s16", "u16", "s4", "u4", *(FLOAT8 if is_standard else ()))
    return draw.pick("s8", "u8", *others) if draw.opset < 21 or draw.chance() else draw.pick(*late)


def _side(draw, array):
    return draw.given(array, 0.8 if array.dtype.isbuiltin == 1 else 1)


@generates("DequantizeLinear", "com.microsoft.DequantizeLinear")
def dequantize(draw):
    is_standard = draw.row == draw.op_type
    kind, shape = (
        _code_kind(draw, is_standard, "s32"),
        draw.pick(draw.shape(), [draw.between(1, 9), draw.between(30, 70)]),
    )
    sides, attributes = _grid(draw, shape, is_standard and kind not in FLOAT8)
    real = (
        "f16" if is_standard and draw.opset >= 19 and kind != "s32" and draw.chance(0.25) else "f32"
    )
    codes = (
        draw.hostile(kind, shape, specials=False) if kind in FLOAT8 else draw.hostile(kind, shape)
    )
    zero = draw.hostile(kind, sides) if kind not in (*FLOAT8, "s32") and draw.chance(0.7) else None
    scale = (draw.rng.uniform(0.01, 0.9, sides) * draw.pick(1, 1, -1)).astype(TYPES[real])
    x = draw.given(codes, 0.5 if codes.dtype.isbuiltin == 1 else 1)
    draw.emit(x, _side(draw, scale), None if zero is None else _side(draw, zero), **attributes)


@generates("QuantizeLinear", "com.microsoft.QuantizeLinear")
def quantize(draw):
    is_standard = draw.row == draw.op_type
    kind, shape = _code_kind(draw, is_standard), draw.shape(least=1)
    sides, attributes = _grid(draw, shape, is_standard and kind not in FLOAT8)
    scale = np.asarray(draw.rng.choice([0.5, 0.25, 1, 0.013, 3.7], sides), np.float32)
    # What onnxruntime makes of NaN, or of a quotient past 32 bits, differs among its kernels.
    x = np.clip(draw.hostile("f32", shape, specials=False), -1e6, 1e6)
    zero = np.zeros(sides, TYPES[kind]) if kind in FLOAT8 else draw.hostile(kind, sides)
    attributes |= {"saturate": draw.between(0, 1)} if kind in FLOAT8 else {}
    given = (
        draw.given(x),
        _side(draw, scale),
        _side(draw, zero) if kind != "u8" or draw.chance(0.8) else None,
    )
    found = draw.op(
        draw.op_type, *given, domain="" if is_standard else "com.microsoft", **attributes
    )
    draw.output(
        found
        if TYPES[kind] in (np.int8, np.uint8, np.int16, np.uint16)
        else draw.op("Cast", found, to=1)
    )


@generates("DynamicQuantizeLinear")
def quantize_dynamically(draw):
    x = draw.tame("f32", draw.shape(least=1)) * np.float32(draw.pick(1, 1e-20, 1e20, 0))
    draw.tolerance.steps = 1
    draw.emit(draw.given(draw.pick(x, x, np.abs(x), -np.abs(x))), count=3)


def codes(draw, kind, shape, constant=0.1):
    return draw.given(draw.hostile(kind, shape), constant)


def kernel(draw, kind, shape, constant=0.8):
    """Without VNNI, onnxruntime's products of unsigned and signed bytes saturate at 16 bits."""
    return draw.given(draw.hostile(kind, shape) // TYPES[kind](1 + (kind == "s8")), constant)


def grid(draw, kind, sides=(), around=0.03):
    """Returns a scale and a zero point."""
    scale = draw.given(
        draw.rng.uniform(around / 2, around * 2, sides).astype(np.float32), 0.85, fixed=True
    )
    zero = draw.rng.integers(-20, 20, sides) * draw.between(0, 1) + 128 * (kind == "u8")
    return scale, draw.given(np.asarray(zero, TYPES[kind]), 0.85, fixed=True)


def byte_kinds(draw):
    draw.tolerance.steps = 1
    return draw.pick(("u8", "u8"), ("u8", "s8"), ("s8", "s8"))


@generates(
    "MatMulInteger",
    "QLinearMatMul",
    "com.microsoft.MatMulIntegerToFloat",
    "com.microsoft.DynamicQuantizeMatMul",
)
def integer_matmul(draw):
    (left, right, depth), (ours, theirs) = matmul_shapes(draw, 1), byte_kinds(draw)
    right = right if len(right) > 1 or draw.op_type == "MatMulInteger" else [depth, 3]
    sides = [right[-1]] if len(right) == 2 and draw.chance() else []
    b, (b_scale, b_zero) = kernel(draw, theirs, right), grid(draw, theirs, sides, 0.01)
    sums_of(draw, 100 * depth)
    bias = (
        draw.given(draw.tame("f32", right[-1:]), 0.7)
        if "Float" in draw.op_type or "Dyn" in draw.op_type
        else None
    )
    if draw.op_type == "DynamicQuantizeMatMul":
        draw.emit(draw.given(draw.tame("f32", left)), b, b_scale, b_zero, bias)
        return
    a, (a_scale, a_zero) = codes(draw, ours, left), grid(draw, ours)
    if draw.op_type == "MatMulInteger":
        draw.tolerance.steps = 0
        draw.emit(a, b, *(zero if draw.chance(0.7) else None for zero in (a_zero, b_zero)))
    elif draw.op_type == "QLinearMatMul":
        draw.emit(
            a, a_scale, a_zero, b, b_scale, b_zero, *grid(draw, ours, around=0.1 * depth**0.5)
        )
    else:
        draw.emit(a, b, a_scale, b_scale, a_zero, b_zero, bias)


@generates("ConvInteger", "QLinearConv", "com.microsoft.QLinearConv")
def integer_convolution(draw):
    (space, taps, attributes), (groups, ins, outs), (ours, theirs) = (
        window(draw),
        channels(draw),
        byte_kinds(draw),
    )
    is_last = draw.row != draw.op_type and draw.chance(0.7)
    shape = [draw.between(1, 2), *([*space, groups * ins] if is_last else [groups * ins, *space])]
    attributes |= {
        "group": groups,
        "channels_last": int(is_last) if draw.row != draw.op_type else None,
    }
    x, w = codes(draw, ours, shape), kernel(draw, theirs, [groups * outs, ins, *taps])
    (x_scale, x_zero), (w_scale, w_zero) = grid(draw, ours), grid(draw, theirs, around=0.01)
    if draw.op_type == "ConvInteger":
        draw.tolerance.steps = 0
        draw.emit(
            x, w, *(zero if draw.chance(0.7) else None for zero in (x_zero, w_zero)), **attributes
        )
        return
    w_scale = draw.scale([groups * outs], around=0.01) if draw.chance() else w_scale
    bias = (
        draw.given(draw.rng.integers(-5000, 5000, groups * outs, np.int32), 0.8)
        if draw.chance()
        else None
    )
    result = grid(draw, ours, around=0.1 * (ins * np.prod(taps)) ** 0.5)
    draw.emit(x, x_scale, x_zero, w, w_scale, w_zero, *result, bias, **attributes)


@generates("com.microsoft.QGemm")
def quantized_gemm(draw):
    (ours, theirs), (rows, depth, columns) = (
        byte_kinds(draw),
        (draw.pick(draw.size(1), 33) for _ in range(3)),
    )
    flips = {"transA": draw.between(0, 1), "transB": draw.between(0, 1)}
    a = codes(draw, ours, [rows, depth][:: 1 - 2 * flips["transA"]]), *grid(draw, ours)
    b = (
        kernel(draw, theirs, [depth, columns][:: 1 - 2 * flips["transB"]]),
        *grid(draw, theirs, draw.pick([], [columns]), 0.01),
    )
    bias = (
        draw.given(draw.rng.integers(-5000, 5000, columns, np.int32), 0.8)
        if draw.chance()
        else None
    )
    sums_of(draw, 100 * depth)
    draw.emit(
        *a,
        *b,
        bias,
        *(grid(draw, ours, around=0.1 * depth**0.5) if draw.chance() else ()),
        **flips,
        **draw.sometimes(alpha=0.5),
    )


def operand(draw, kind, shape, *, has_zero=False):
    draw.tolerance.steps = 1
    scale, zero = grid(draw, kind)
    return codes(draw, kind, shape), scale, zero if has_zero or draw.chance(0.8) else None


@generates(
    *(
        f"com.microsoft.QLinear{name}"
        for name in ("Add", "Mul", "LeakyRelu", "Sigmoid", "Softmax", "Where")
    )
)
def quantized_pointwise(draw):
    name, kind, shape = (
        draw.op_type.removeprefix("QLinear"),
        draw.pick("u8", "s8"),
        draw.shape(1, least=1),
    )
    inputs = operand(draw, kind, shape, has_zero=(is_binary := name in ("Add", "Mul", "Where")))
    if is_binary:
        inputs += operand(draw, kind, draw.broadcast_from(shape), has_zero=True)
    if name == "Where":
        inputs = draw.given(draw.tame("bool", shape)), *inputs
    attributes = {
        "LeakyRelu": {"alpha": 0.2},
        "Softmax": {"axis": draw.axis(len(shape)), "opset": draw.pick(11, 13)},
    }
    result = grid(draw, kind, around=0.08)
    if name == "Softmax":
        result = draw.const(1 / 256, "f32"), draw.const(0 if kind == "u8" else -128, kind)
    draw.emit(*inputs, *result, **attributes.get(name, {}))


@generates("com.microsoft.QLinearConcat")
def quantized_concat(draw):
    kind, shape, parts = draw.pick("u8", "s8"), draw.shape(1, least=1), []
    axis = draw.axis(len(shape))
    for _ in range(draw.between(1, 3)):
        shape[axis] = draw.size(1)
        parts += operand(draw, kind, shape, has_zero=True)
    draw.emit(*grid(draw, kind), *parts, axis=axis)


@generates(
    "com.microsoft.QLinearAveragePool",
    "com.microsoft.QLinearGlobalAveragePool",
    "com.microsoft.NhwcMaxPool",
)
def quantized_pool(draw):
    (space, taps, attributes), kind = (
        window(draw, dilates=False, is_pool=True),
        draw.pick("u8", "s8"),
    )
    is_last = draw.op_type == "NhwcMaxPool" or draw.chance()
    shape = [draw.between(1, 2), *([*space, draw.size(1)] if is_last else [draw.size(1), *space])]
    attributes = {} if "Global" in draw.op_type else attributes | {"kernel_shape": taps}
    if draw.op_type == "NhwcMaxPool":
        draw.emit(codes(draw, kind, shape), **attributes)
        return
    attributes |= draw.sometimes(count_include_pad=1) if attributes else {}
    draw.emit(
        *operand(draw, kind, shape, has_zero=True),
        *grid(draw, kind),
        channels_last=int(is_last),
        **attributes,
    )


@generates("com.microsoft.QLinearReduceMean")
def quantized_mean(draw):
    """onnxruntime has no kernel for it, so its reference is the float operator between Q and DQ."""
    kind, shape = draw.pick("u8", "s8"), draw.shape(1, least=1)
    inputs, result = operand(draw, kind, shape, has_zero=True), grid(draw, kind)
    draw.opset, attributes = 17, {"axes": draw.axes(len(shape)), "keepdims": draw.between(0, 1)}
    draw.instead(lambda: draw.q(draw.op("ReduceMean", draw.dq(*inputs), **attributes), *result))
    draw.emit(*inputs, *result, **attributes)


@generates("com.microsoft.MatMulNBits")
def blocked_matmul(draw):
    bits, block, kind = (
        draw.pick(4, 4, 4, 8, 2),
        draw.pick(16, 32, 64),
        draw.pick("f32", "f32", "f32", "f16"),
    )
    depth, rows = draw.pick(block, 3 * block, 2 * block + 6, 9), draw.pick(1, 5, 16, 40)
    blocks, magnitude = -(-depth // block), draw.pick(1, 1, 1e-33, 1e25) if kind == "f32" else 1
    x = draw.given(draw.tame(kind, [*draw.shape(1, 3, least=1), depth]) * TYPES[kind](magnitude))
    weight = draw.weight("u8", [rows, blocks, block * bits // 8])
    scale = draw.scale(draw.pick([rows * blocks], [rows, blocks]), kind, around=2.0**-bits)
    zero = draw.pick(None, "packed", "float" if bits == 4 else None)
    if zero:
        sides = [rows, -(-blocks * bits // 8)]
        zero = (
            draw.weight("u8", sides)
            if zero == "packed"
            else draw.const(draw.rng.uniform(0, 15, rows * blocks), kind)
        )
    groups = None
    if bits == 4 and zero is None and draw.chance(0.2):
        groups = draw.const(draw.rng.integers(0, blocks, depth, np.int32))
    bias = draw.const(draw.tame(kind, [rows]) * magnitude, kind) if draw.chance(0.3) else None
    draw.tolerance.absolute = depth**0.5 * magnitude
    draw.emit(x, weight, scale, zero, groups, bias, K=depth, N=rows, bits=bits, block_size=block)


@generates("com.microsoft.MatMulBnb4")
def bitsandbytes(draw):
    block, depth, rows = draw.pick(16, 64), draw.pick(16, 64, 23), draw.pick(1, 5, 32)
    x = draw.given(draw.tame("f32", [*draw.shape(1, 2, least=1), depth]))
    sums_of(draw, depth)
    stored = (
        draw.weight("u8", [(rows * depth + 1) // 2]),
        draw.scale([-(-rows * depth // block)], around=1),
    )
    draw.emit(x, *stored, K=depth, N=rows, block_size=block, quant_type=draw.between(0, 1))


@generates("com.microsoft.GatherBlockQuantized")
def gather_blocks(draw):
    kind, block, real = (
        draw.pick("u8", "u4", "s4"),
        draw.pick(16, 32),
        draw.pick("f32", "f32", "f16"),
    )
    shape = [draw.size(2), *draw.shape(0, 1, least=1), draw.pick(block, 3 * block, block + 8)]
    bits = draw.pick(4, 8) if kind == "u8" else 4
    rows, axis = (
        (0, len(shape) - 1) if kind == "u8" else (draw.between(0, len(shape) - 1) for _ in range(2))
    )
    sides = [-(-size // block) if n == axis else size for n, size in enumerate(shape)]
    stored = [
        [*each[:-1], -(-each[-1] * bits // 8)] if kind == "u8" else each for each in (shape, sides)
    ]
    indices = draw.given(
        indices_into(draw, shape[rows], draw.shape(0, 2, least=1), draw.pick("s32", "s64"))
    )
    zero = draw.weight(kind, stored[1]) if draw.chance() else None
    attributes = {"gather_axis": rows, "quantize_axis": axis, "block_size": block, "bits": bits}
    draw.emit(draw.weight(kind, stored[0]), indices, draw.scale(sides, real), zero, **attributes)
    draw.must_fail = False  # An index outside the table gives zeros.
