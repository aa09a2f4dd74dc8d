"""Generators of attention, and of the fused operators that come with it."""

import numpy as np

from tests.frontend.onnx.support import TYPES
from tests.generators.onnx.drawing import generates
from tests.generators.onnx.indexing import indices_into
from tests.generators.onnx.layers import (
    convolution_operands,
    gemm_operands,
    offset,
    sums_of,
    vectors,
    weight,
)
from tests.generators.onnx.quantized import codes, grid, kernel


def real(draw, *shape, kind="f32", constant=0.0, fixed=(-1,)):
    """The width of a head must be fixed."""
    draw.tolerance.absolute, draw.tolerance.looser = 3, 2
    return draw.given(draw.tame(kind, shape), constant, fixed)


def angles(draw, rows, pairs, kind="f32"):
    turns = draw.rng.uniform(0, 6, (rows, pairs))
    return draw.const(np.cos(turns), kind), draw.const(np.sin(turns), kind)


@generates("com.microsoft.GroupQueryAttention")
def group_query(draw):
    batch, keys, group, size = (
        draw.between(1, 2),
        draw.between(1, 2),
        draw.between(1, 3),
        draw.pick(8, 16, 16, 32, 64),
    )
    kind, rotates = draw.pick("f32", "f32", "f16"), size % 16 == 0 and draw.chance()
    earlier = draw.pick(0, 0, 3, 20)
    length = draw.pick(1, 2, 5, 19) if batch == 1 or not earlier else 1
    total, heads = earlier + length, keys * group
    lasts = np.full(batch, total - 1, np.int32)
    lasts[0] -= batch > 1 and earlier > 0
    names = ["batch", "length"] if draw.dynamic and draw.chance(0.8) else [batch, length]
    is_shared = earlier > 0 and not rotates and draw.chance(0.15)

    def tokens(count, rows=length):
        return draw.feed(
            draw.tame(kind, [batch, rows, count * size]),
            [names[0], names[1] if rows else None, count * size],
        )

    if is_shared or draw.chance(0.7):
        new = [tokens(heads), *(tokens(keys, 0 if is_shared else length) for _ in "kv")]
    else:
        new = [tokens(heads + 2 * keys), None, None]
    past = [
        real(draw, batch, keys, total if is_shared else earlier, size, kind=kind, fixed=(1, 3))
        for _ in "kv"
    ]
    if draw.chance(0.1):
        lasts[0], draw.must_fail = draw.pick(-1, total, 2**31 - 1), True
    tables = (
        angles(
            draw, total + draw.between(0, 3), size // draw.pick(2, 2, 4 if size >= 32 else 2), kind
        )
        if rotates
        else (None, None)
    )
    has_positions = rotates and draw.chance(0.3)
    positions = draw.rng.integers(0, total - length + 1, [batch, length])
    bias = real(draw, 1, heads, length, total, kind=kind) if draw.chance(0.15) else None
    sink = draw.const(draw.tame(kind, heads)) if draw.chance(0.15) else None
    attributes = {"num_heads": heads, "kv_num_heads": keys, "do_rotary": int(rotates)}
    extras = {
        "scale": 0.2,
        "softcap": 3.0,
        "local_window_size": 4,
        "rotary_interleaved": 1,
        "smooth_softmax": 1,
    }
    attributes |= {name: value for name, value in extras.items() if draw.chance(0.25)}
    draw.emit(
        *new,
        *past,
        draw.given(lasts, 0),
        draw.setting(total, "s32", 0.3),
        *tables,
        draw.given(positions, 0) if has_positions else None,
        bias,
        sink,
        count=3,
        **attributes,
    )


def _mask(draw, batch, length, total):
    if draw.chance(0.4):
        return None
    if draw.chance(0.3):
        return draw.given(draw.rng.integers(1, total + 1, batch, np.int32), 0)
    kept = (draw.rng.random(draw.pick([batch, total], [batch, length, total])) < 0.7).astype(
        np.int32
    )
    kept[..., 0] = 1
    return draw.given(kept, 0)


@generates("com.microsoft.Attention", "com.microsoft.QAttention")
def projecting_attention(draw):
    batch, length, heads, size = (
        draw.between(1, 2),
        draw.size(1),
        draw.between(1, 3),
        draw.pick(4, 8),
    )
    width, earlier = heads * size, draw.pick(0, 0, 3)
    past = real(draw, 2, batch, heads, earlier, size, fixed=(0, 2, 4)) if earlier else None
    bias, mask = real(draw, 3 * width, constant=1), _mask(draw, batch, length, earlier + length)
    attributes = {"num_heads": heads, "count": 2 if earlier else 1} | draw.sometimes(
        unidirectional=1, scale=0.3
    )
    if draw.op_type == "Attention":
        matrix = draw.const(draw.tame("f32", [width, 3 * width]) / np.float32(width**0.5))
        draw.emit(real(draw, batch, length, width), matrix, bias, mask, past, **attributes)
        return
    (x_scale, x_zero), (w_scale, w_zero) = (
        grid(draw, "u8", around=0.005),
        grid(draw, "s8", around=0.004),
    )
    x, matrix = codes(draw, "u8", [batch, length, width]), kernel(draw, "s8", [width, 3 * width], 1)
    draw.emit(x, matrix, bias, x_scale, w_scale, mask, x_zero, w_zero, past, **attributes)


@generates("com.microsoft.MultiHeadAttention")
def multi_head(draw):
    batch, length, heads, size = (
        draw.between(1, 2),
        draw.size(1),
        draw.between(1, 3),
        draw.pick(4, 16),
    )
    is_cross, earlier = draw.chance(0.4), draw.pick(0, 0, 3)
    rows, earlier = (draw.size(1), 0) if is_cross else (length, earlier)
    given = [real(draw, batch, count, heads * size) for count in (length, rows, rows)]
    bias = real(draw, 3 * heads * size, constant=1) if draw.chance() else None
    extra = (
        real(draw, draw.pick(1, batch), heads, length, rows + earlier) if draw.chance(0.3) else None
    )
    past = [real(draw, batch, heads, earlier, size, fixed=(1, 3)) for _ in "kv"] if earlier else []
    attributes = draw.sometimes(scale=0.3) | ({} if is_cross else draw.sometimes(unidirectional=1))
    draw.emit(
        *given,
        bias,
        _mask(draw, batch, length, rows + earlier),
        extra,
        *past,
        count=1 + len(past),
        num_heads=heads,
        **attributes,
    )


@generates("Attention")
def standard_attention(draw):
    draw.opsets(23, 24)
    batch, length, rows, keys, group = (
        draw.between(1, 2),
        draw.size(1),
        draw.size(1),
        draw.between(1, 2),
        draw.between(1, 2),
    )
    size, earlier, is_flat = draw.pick(4, 16), draw.pick(0, 0, 3), draw.chance()
    attributes = draw.sometimes(scale=0.3) | ({"softcap": 2.0} if draw.chance(0.2) else {})
    if draw.chance(0.4):
        rows, attributes["is_causal"] = length, 1
    counts = [(length, keys * group), (rows, keys), (rows, keys)]
    given = [
        real(draw, batch, n, heads * size)
        if is_flat
        else real(draw, batch, heads, n, size, fixed=(1, 3))
        for n, heads in counts
    ]
    attributes |= {"q_num_heads": keys * group, "kv_num_heads": keys} if is_flat else {}
    mask = draw.tame(
        draw.pick("f32", "bool"),
        draw.pick([length, rows + earlier], [batch, 1, length, rows + earlier]),
    )
    mask[..., 0] = 1
    past = [real(draw, batch, keys, earlier, size, fixed=(1, 3)) for _ in "kv"] if earlier else []
    draw.emit(
        *given,
        draw.given(mask, 0.3) if draw.chance() else None,
        *past,
        count=1 + len(past),
        **attributes,
    )


@generates("RotaryEmbedding", "com.microsoft.RotaryEmbedding")
def rotary(draw):
    batch, length, heads, size = (
        draw.between(1, 2),
        draw.size(1),
        draw.between(1, 3),
        draw.pick(4, 16),
    )
    kind, turned = draw.pick("f32", "f32", "f16"), draw.pick(size, size // 2)
    x = (
        real(draw, batch, length, heads * size, kind=kind)
        if draw.chance()
        else real(draw, batch, heads, length, size, kind=kind, fixed=(1, 3))
    )
    positions = draw.rng.integers(0, 20, [batch, length])
    if draw.chance(0.1):
        positions[0, 0], draw.must_fail = draw.pick(20, 2**40), True
    positions, tables = draw.given(positions, 0.2), angles(draw, 20, turned // 2, kind)
    attributes = {
        "num_heads": heads,
        "rotary_embedding_dim": turned if turned < size else None,
    } | draw.sometimes(interleaved=1)
    draw.emit(
        x,
        *((*tables, positions) if draw.row == draw.op_type else (positions, *tables)),
        **attributes,
    )


@generates(*(f"com.microsoft.{name}" for name in ("Gelu", "BiasGelu", "FastGelu", "QuickGelu")))
def gelu(draw):
    shape = [*draw.shape(0, 3), draw.size(1)]
    has_bias = draw.op_type == "BiasGelu" or (draw.op_type == "FastGelu" and draw.chance())
    x = draw.given(np.clip(draw.hostile("f32", shape, specials=False), -1e10, 1e10))
    draw.tolerance.absolute = 0.3
    draw.emit(
        x,
        *vectors(draw, "f32", shape[-1:], has_bias),
        alpha=draw.pick(None, 1.0) if draw.op_type == "QuickGelu" else None,
    )


@generates("SwiGLU", "GeGLU")
def gated(draw):
    shape, kind = draw.shape(1), draw.pick("f32", "f32", "f16")
    attributes = {"alpha": 0.7} if draw.op_type == "SwiGLU" else {"approximate": "tanh"}
    draw.emit(
        *(real(draw, *shape, kind=kind, fixed=()) for _ in "ab"), **draw.sometimes(**attributes)
    )


@generates("com.microsoft.SkipLayerNormalization", "com.microsoft.SkipSimplifiedLayerNormalization")
def skip_normalization(draw):
    shape, kind = [*draw.shape(1, 2, least=1), draw.size(4)], draw.pick("f32", "f32", "f16")
    count = draw.between(1, 2 if "Simplified" in draw.op_type else 3)
    x, skip = (draw.given(offset(draw, kind, shape)) for _ in range(2))
    draw.emit(x, skip, *vectors(draw, kind, shape[-1:], count), **draw.sometimes(epsilon=0.01))


@generates("com.microsoft.EmbedLayerNormalization", "com.microsoft.QEmbedLayerNormalization")
def embedding(draw):
    shape, width, has_segments = [draw.between(1, 2), draw.size(1)], draw.pick(8, 20), draw.chance()
    words = draw.given(indices_into(draw, 30, shape, "s32", wraps=False), 0)
    segments = draw.given(draw.rng.integers(0, 2, shape, np.int32), 0) if has_segments else None
    mask = draw.given(
        (np.arange(shape[1]) < draw.rng.integers(1, 9, [shape[0], 1])).astype(np.int32), 0
    )
    shapes = [[30, width], [20, width], [2, width] if has_segments else None, [width], [width]]
    draw.tolerance.absolute, draw.tolerance.looser = 10, 3
    if draw.op_type.startswith("Embed"):
        draw.emit(
            words,
            segments,
            *(each and draw.const(draw.tame("f32", each)) for each in shapes),
            mask,
            count=2,
            epsilon=1e-5,
        )
        return
    sides = [
        each and make()
        for make in (lambda: draw.scale(around=0.01), lambda: draw.zero("u8"))
        for each in shapes
    ]
    draw.emit(
        words,
        segments,
        *(each and draw.weight("u8", each) for each in shapes),
        mask,
        *sides,
        count=2,
        epsilon=1e-5,
    )


@generates("com.microsoft.FusedMatMul", "com.microsoft.TransposeMatMul")
def fused_matmul(draw):
    batch, (rows, depth, columns) = draw.shape(0, 2, least=1), (draw.size(1) for _ in range(3))
    flips = {"transA": draw.between(0, 1), "transB": draw.between(0, 1)}
    a = draw.given(draw.tame("f32", [*batch, *[rows, depth][:: 1 - 2 * flips["transA"]]]))
    b = weight(draw, "f32", [*draw.pick([], batch), *[depth, columns][:: 1 - 2 * flips["transB"]]])
    sums_of(draw, depth)
    draw.emit(a, b, **flips, **draw.sometimes(alpha=0.5))


@generates("com.microsoft.FusedGemm", "com.microsoft.FusedConv")
def fused_activation(draw):
    inputs, attributes = (gemm_operands if draw.op_type == "FusedGemm" else convolution_operands)(
        draw, "f32"
    )
    name = draw.pick("Relu", "Tanh", "Sigmoid", "LeakyRelu")
    if name == "LeakyRelu":
        attributes |= (
            {"activation_alpha": 0.2}
            if draw.op_type == "FusedGemm"
            else {"activation_params": [0.2]}
        )
    draw.emit(*inputs, activation=name, **attributes)


@generates("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss")
def loss(draw):
    draw.opsets(13)
    shape = [draw.size(2), draw.size(2), *draw.shape(0, 2, least=1)]
    targets = draw.rng.integers(0, shape[1], [shape[0], *shape[2:]]).astype(draw.pick("i4", "i8"))
    weights = draw.given(np.abs(draw.tame("f32", shape[1:2])) + 0.1, 0.5) if draw.chance() else None
    ignored = draw.pick(None, 1, -100)
    targets.reshape(-1)[:2] = 0, 0 if ignored is None else ignored
    x, reduction = real(draw, *shape, fixed=()), draw.pick("none", "sum", "mean")
    sums_of(draw, targets.size)
    draw.emit(x, draw.given(targets), weights, reduction=reduction, ignore_index=ignored)


@generates("CausalConvWithState")
def causal_convolution(draw):
    draw.opsets(29, 29)
    batch, depth, length, taps, gap = (
        draw.between(1, 2),
        draw.size(1),
        draw.size(1),
        draw.between(2, 4),
        draw.between(1, 2),
    )
    state = real(draw, batch, depth, (taps - 1) * gap, fixed=(1, 2)) if draw.chance() else None
    given = (
        real(draw, batch, depth, length, fixed=(1,)),
        real(draw, depth, 1, taps, constant=1),
        real(draw, depth, constant=1),
    )
    draw.emit(*given, state, count=2, dilation=gap, **draw.sometimes(activation="silu"))


@generates("GroupedMatMul")
def grouped_matmul(draw):
    rows, depth, columns, groups, picks = (draw.size(1) for _ in range(5))
    is_flipped = draw.between(0, 1)
    weights = real(draw, groups, *[depth, columns][:: 1 - 2 * is_flipped], constant=0.7)
    indices = draw.given(draw.rng.integers(0, groups, [rows, picks]))
    draw.emit(
        real(draw, rows, depth),
        weights,
        indices,
        real(draw, groups, columns, constant=0.7) if draw.chance() else None,
        transB=is_flipped,
    )


@generates("LinearAttention")
def linear_attention(draw):
    draw.opsets(29, 29)
    batch, length, keys, group, size = (
        draw.between(1, 2),
        draw.between(1, 5),
        draw.between(1, 2),
        draw.between(1, 2),
        draw.pick(4, 8),
    )
    rule = draw.pick("linear", "gated", "delta", "gated_delta")

    def small(*shape, sign=1):
        return draw.given(
            np.abs(draw.tame("f32", shape)) * TYPES["f32"](0.3 * sign), 0, fixed=(-1,)
        )

    given = (
        real(draw, batch, length, keys * group * size),
        small(batch, length, keys * size),
        real(draw, batch, length, keys * size),
    )
    state = real(draw, batch, keys, size, size, fixed=(1, 2, 3)) if draw.chance() else None
    gates = (
        small(batch, length, keys, sign=-1) if "gated" in rule else None,
        small(batch, length, keys) if "delta" in rule else None,
    )
    draw.emit(
        *given,
        state,
        *gates,
        count=2,
        q_num_heads=keys * group,
        kv_num_heads=keys,
        update_rule=rule,
    )
