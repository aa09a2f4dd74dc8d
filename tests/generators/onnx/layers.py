"""Generators of matmuls, convolutions, poolings and normalizations."""

import numpy as np

from tests.frontend.onnx.support import TYPES
from tests.generators.onnx.drawing import FLOATS, generates
from tests.generators.onnx.indexing import spoilt


def sums_of(draw, count):
    """Allows for the rounding of so many terms of order 1."""
    draw.tolerance.absolute = max(count, 1) ** 0.5


def weight(draw, kind, shape):
    """Adds a float operand that is mostly a constant, and is often stored in fewer bits."""
    if kind == "f32" and draw.opset >= 13 and 0 not in shape and draw.chance(0.4):
        if draw.chance(0.25):
            return draw.op("Cast", draw.const(draw.tame("f16", shape)), to=1)
        axis, stored = draw.between(0, len(shape) - 1), draw.pick("s8", "u8")
        sides = [shape[axis]] if draw.chance() else []
        zero = draw.zero(stored, sides) if draw.chance() else None
        return draw.dq(draw.weight(stored, shape), draw.scale(sides, around=0.008), zero, axis=axis)
    return draw.given(draw.tame(kind, shape), 0.7)


def matmul_shapes(draw, least=0):
    batch = draw.shape(0, 2, least)
    rows, depth, columns = (draw.pick(draw.size(least), draw.size(least), 32, 50) for _ in range(3))
    left = [depth] if draw.chance(0.1) else [*draw.broadcast_from(batch), rows, depth]
    right = (
        [depth]
        if draw.chance(0.1)
        else [*draw.pick([], draw.broadcast_from(batch)), depth, columns]
    )
    return left, right, depth


@generates("MatMul")
def matmul(draw):
    kind, (left, right, depth) = (
        draw.kind((*FLOATS, "f32", "s32", "s64", "u32")),
        matmul_shapes(draw),
    )
    sums_of(draw, depth)
    draw.emit(draw.given(draw.sprinkled(kind, left)), weight(draw, kind, right))


def gemm_operands(draw, kind):
    rows, depth, columns = (draw.pick(draw.size(1), 33) for _ in range(3))
    flips = {"transA": draw.between(0, 1), "transB": draw.between(0, 1)}
    a = draw.given(draw.tame(kind, [rows, depth][:: 1 - 2 * flips["transA"]]))
    b = weight(draw, kind, [depth, columns][:: 1 - 2 * flips["transB"]])
    has_bias = draw.opset < 11 or draw.chance(0.8)
    bias = (
        draw.given(draw.tame(kind, draw.broadcast_from([rows, columns])), 0.6) if has_bias else None
    )
    sums_of(draw, 4 * depth)
    return (a, b, bias), flips | draw.sometimes(
        alpha=draw.pick(0.5, -2.0), beta=draw.pick(0.0, 0.25, 1.0)
    )


@generates("Gemm")
def gemm(draw):
    inputs, attributes = gemm_operands(draw, draw.kind(FLOATS))
    draw.emit(*inputs, **attributes)


@generates("Einsum")
def einsum(draw):
    kind, sizes = (
        draw.pick("f32", "f32", "f64", "s64"),
        {letter: draw.pick(1, 2, 3, 5, 16) for letter in "abcdE"},
    )
    terms = [
        "".join(draw.rng.choice(list(sizes), draw.between(1, 3), draw.chance(0.15)))
        for _ in range(draw.between(1, 3))
    ]
    dots, batch = ("...", draw.shape(1, 2, 1)) if draw.chance(0.25) else ("", [])
    kept = "".join(
        letter for letter in draw.rng.permutation(sorted(set("".join(terms)))) if draw.chance(0.6)
    )
    equation = ",".join(dots + term for term in terms) + (
        f" -> {dots}{kept}" if draw.chance(0.8) else ""
    )
    sums_of(draw, 4 * np.prod([sizes[letter] for letter in set("".join(terms))]))
    draw.emit(
        *(draw.given(draw.tame(kind, [*batch, *map(sizes.get, term)]), 0.3) for term in terms),
        equation=equation,
    )


def window(draw, *, dilates=True, rank=None, is_pool=False):
    """Returns an image's spatial sizes, a window's, and the attributes of its movement."""
    rank = rank or draw.pick(1, 2, 2, 2, 3)
    taps = [draw.between(1, 3 if rank == 3 else 4) for _ in range(rank)]
    padding = draw.pick("pads", "pads", "pads", None, "VALID", "SAME_UPPER", "SAME_LOWER")
    is_same = str(padding).startswith("SAME")
    # onnxruntime does not dilate together with automatic padding, and crops where a stride skips.
    dilations = [draw.pick(1, 1, 2, 3) if dilates and not is_same else 1 for _ in taps]
    strides = [draw.between(1, min(3, size) if is_same else 3) for size in taps]
    attributes = {"strides": strides, "dilations": dilations if dilates else None}
    if padding == "pads":
        attributes["pads"] = [draw.between(0, size - is_pool) for size in taps * 2]
    else:
        attributes["auto_pad"] = padding
    space = [
        (size - 1) * gap + draw.pick(1, 2, 4, 7, 3 if rank == 3 else 18)
        for size, gap in zip(taps, dilations, strict=True)
    ]
    return space, taps, attributes


def channels(draw):
    """Returns the groups, and the inputs and outputs of each."""
    return draw.pick(
        (1, draw.size(1), draw.size(1)),
        (1, 8, 24),
        (draw.size(2), 1, 1),
        (draw.size(2), 1, 2),
        (2, 3, 4),
    )


def convolution_operands(draw, kind):
    (space, taps, attributes), (groups, ins, outs) = window(draw), channels(draw)
    x = draw.given(draw.tame(kind, [draw.between(1 - draw.may_be_empty, 2), groups * ins, *space]))
    bias = draw.given(draw.tame(kind, [groups * outs]), 0.8) if draw.chance() else None
    sums_of(draw, 2 * ins * np.prod(taps))
    attributes |= {"group": groups} | draw.sometimes(kernel_shape=taps)
    return (x, weight(draw, kind, [groups * outs, ins, *taps]), bias), attributes


@generates("Conv")
def convolution(draw):
    inputs, attributes = convolution_operands(draw, draw.pick("f32", "f32", "f32", "f16"))
    draw.emit(*inputs, **attributes)


@generates("ConvTranspose")
def transposed_convolution(draw):
    draw.opsets(11)
    (_, taps, attributes), (groups, ins, outs) = window(draw, is_pool=True), channels(draw)
    space, kind = [draw.between(2, 5) + size for size in taps], draw.pick("f32", "f32", "f16")
    if draw.chance(0.3):
        attributes["output_padding"] = [
            draw.between(0, stride - 1) for stride in attributes["strides"]
        ]
    elif "pads" in attributes and draw.chance(0.3):
        reach = (
            (np.array(space) - 1) * attributes["strides"]
            + (np.array(taps) - 1) * attributes["dilations"]
            + 1
        )
        attributes["output_shape"] = (reach - attributes.pop("pads")[: len(taps)]).tolist()
    x = draw.given(draw.tame(kind, [draw.between(1, 2), groups * ins, *space]))
    bias = draw.given(draw.tame(kind, [groups * outs]), 0.8) if draw.chance() else None
    sums_of(draw, 2 * ins * np.prod(taps))
    draw.emit(x, weight(draw, kind, [groups * ins, outs, *taps]), bias, group=groups, **attributes)


@generates("Col2Im")
def columns_to_image(draw):
    space, taps, attributes = window(draw, rank=draw.pick(2, 2, 3))
    attributes.pop("auto_pad", None)
    padded = np.add(space, np.reshape(attributes.get("pads", [0] * 2 * len(taps)), (2, -1)).sum(0))
    places = (padded - (np.array(taps) - 1) * attributes["dilations"] - 1) // attributes[
        "strides"
    ] + 1
    x = draw.tame("f32", [draw.between(1, 2), draw.between(1, 3) * np.prod(taps), np.prod(places)])
    sums_of(draw, np.prod(taps))
    draw.emit(draw.given(x), draw.setting(space), draw.setting(taps), **attributes)
    if len(taps) == 3:
        draw.by_definition()  # onnxruntime's result here is not the sum that ONNX defines.


@generates("AveragePool", "LpPool", "MaxPool")
def pool(draw):
    name = draw.op_type
    draw.opsets({"AveragePool": 11, "LpPool": 18, "MaxPool": 12}[name])
    space, taps, attributes = window(
        draw, dilates=name != "AveragePool" or draw.opset >= 19, is_pool=True
    )
    kind, shape = (
        draw.kind(("f32", "f32", "f16", "s8", "u8")),
        [draw.between(1, 2), draw.size(1), *space],
    )
    attributes |= (
        draw.sometimes(ceil_mode=draw.between(0, 1)) if "auto_pad" not in attributes else {}
    )
    count = draw.between(1, 2) if name == "MaxPool" else 1
    if name == "MaxPool":
        # A window that lies in the padding has no maximum.
        attributes["dilations"] = (
            None if "pads" in attributes or attributes.get("ceil_mode") else attributes["dilations"]
        )
        x, own = draw.hostile(kind, shape, specials=False), {"storage_order": draw.between(0, 1)}
        x = np.maximum(x, np.iinfo(x.dtype).min + 1) if count == 2 and kind in ("s8", "u8") else x
    else:
        x, own = (
            draw.tame(kind, shape),
            {"p": draw.between(1, 3)}
            if name == "LpPool"
            else {"count_include_pad": draw.between(0, 1)},
        )
        sums_of(draw, 1)
    draw.emit(draw.given(x), count=count, kernel_shape=taps, **attributes, **draw.sometimes(**own))


@generates("GlobalAveragePool", "GlobalLpPool", "GlobalMaxPool")
def global_pool(draw):
    sums_of(draw, 1)
    x = draw.tame(draw.pick("f32", "f32", "f16"), draw.shape(3, 5, least=1))
    name, order = draw.given(x), draw.between(1, 3) if draw.op_type == "GlobalLpPool" else None
    draw.emit(name, p=order)
    if order and x[0, 0].size > 10_000:
        # onnxruntime adds term by term in float32, and loses the small ones.
        sums = (np.abs(x.astype(float)) ** order).sum(tuple(range(2, x.ndim)), keepdims=True)
        draw.oracle = lambda: [(sums ** (1 / order)).astype(x.dtype)]


@generates("MaxUnpool")
def max_unpool(draw):
    shape, taps = (
        [draw.between(1, 2), draw.between(1, 3), draw.size(1), draw.size(1)],
        [draw.between(1, 3), 2],
    )
    count = np.prod(shape) * np.prod(taps)
    indices = spoilt(draw, draw.rng.permutation(count)[: np.prod(shape)].reshape(shape), count)
    draw.oracle = list if draw.must_fail else None
    draw.emit(
        draw.given(draw.hostile("f32", shape)),
        draw.given(indices, 0.3),
        kernel_shape=taps,
        strides=taps,
    )


def offset(draw, kind, shape):
    """Returns activations whose mean may be well above their spread."""
    draw.tolerance.absolute, draw.tolerance.looser = 3, 3
    return (draw.tame(kind, shape) + draw.pick(0, 0, 3)).astype(TYPES[kind])


def vectors(draw, kind, shape, count):
    return [draw.given(draw.tame(kind, shape), 0.7) for _ in range(count)]


@generates("BatchNormalization")
def batch_normalization(draw):
    shape, kind = draw.shape(2, 5, least=2), draw.kind(FLOATS)
    variance = draw.given(np.abs(draw.tame(kind, shape[1:2])) + TYPES[kind](0.1), 0.7)
    inputs = draw.given(offset(draw, kind, shape)), *vectors(draw, kind, shape[1:2], 3), variance
    if draw.opset >= 14 and kind == "f32" and len(shape) > 2 and draw.chance(0.3):
        draw.emit(*inputs, count=3, training_mode=1, **draw.sometimes(momentum=0.7))
        return
    draw.emit(*inputs, **draw.sometimes(epsilon=0.01))


@generates("InstanceNormalization", "GroupNormalization")
def instance_normalization(draw):
    shape, kind = [*draw.shape(2, 4, least=1), draw.size(4)], draw.pick("f32", "f32", "f16")
    groups = (
        draw.between(1, 3) if draw.op_type == "GroupNormalization" and draw.opsets(21) else None
    )
    shape[1] *= groups or 1
    x = draw.given(offset(draw, kind, shape))
    draw.emit(
        x, *vectors(draw, kind, shape[1:2], 2), num_groups=groups, **draw.sometimes(epsilon=0.01)
    )


@generates("LayerNormalization", "RMSNormalization", "com.microsoft.SimplifiedLayerNormalization")
def layer_normalization(draw):
    shape, kind = [*draw.shape(0, 3), draw.size(4)], draw.pick("f32", "f32", "f16")
    axis, is_centred = draw.pick(-1, draw.axis(len(shape))), draw.op_type == "LayerNormalization"
    axis = axis if 0 not in shape[axis:] else -1
    own = vectors(draw, kind, shape[axis:], draw.between(1, 1 + is_centred))
    count = draw.pick(1, 3) if is_centred and kind == "f32" else 1
    draw.emit(
        draw.given(offset(draw, kind, shape)),
        *own,
        count=count,
        axis=axis,
        **draw.sometimes(epsilon=0.01),
    )


@generates("LpNormalization")
def lp_normalization(draw):
    shape = draw.shape(1, least=1)
    x = draw.tame(draw.pick("f32", "f64"), shape)
    x = np.where(draw.rng.random(shape) < 0.3, 0, x).astype(x.dtype)
    draw.emit(draw.given(x), **draw.sometimes(axis=draw.axis(len(shape)), p=draw.between(1, 2)))


@generates("MeanVarianceNormalization")
def mean_variance_normalization(draw):
    shape = [*draw.shape(3, 3, least=1), draw.size(8)]
    axes = sorted({3, *draw.rng.integers(0, 4, 2).tolist()})
    draw.emit(draw.given(offset(draw, "f32", shape)), **draw.sometimes(axes=axes))


@generates("LRN")
def local_response(draw):
    settings, size = (
        draw.sometimes(alpha=0.3, beta=draw.pick(0.5, 1.0, 0.6), bias=2.0),
        draw.pick(1, 3, 5),
    )
    draw.emit(draw.given(draw.tame("f32", draw.shape(4, 4, least=1))), size=size, **settings)


@generates("RNN", "GRU", "LSTM", "com.microsoft.DynamicQuantizeLSTM")
def recurrent(draw):
    name, is_quantized = (
        draw.op_type.removeprefix("DynamicQuantize"),
        draw.op_type.startswith("Dynamic"),
    )
    length, batch, depth, size = (
        draw.between(1, 6),
        draw.between(1, 3),
        draw.size(1),
        draw.pick(1, 3, 8, 16, 32, 48),
    )
    direction = draw.pick("forward", "reverse", "bidirectional")
    ways, width = 1 + (direction == "bidirectional"), size * {"RNN": 1, "GRU": 3, "LSTM": 4}[name]
    attributes = {"hidden_size": size, "direction": direction}
    if not is_quantized and draw.chance(0.3):
        count = ways * {"RNN": 1, "GRU": 2, "LSTM": 3}[name]
        attributes["activations"] = [
            draw.pick("Tanh", "Sigmoid", "Softsign", "HardSigmoid") for _ in range(count)
        ]
        if hard := attributes["activations"].count("HardSigmoid") * (name != "RNN"):
            attributes |= {"activation_alpha": [0.3] * hard, "activation_beta": [0.4] * hard}
        else:
            attributes["activations"] = [
                each.removeprefix("Hard") for each in attributes["activations"]
            ]
    flag = {"GRU": "linear_before_reset", "LSTM": "input_forget"}.get(name)
    attributes |= ({flag: 1} if flag and draw.chance(0.4) else {}) | (
        {"clip": 0.8} if draw.chance(0.2) else {}
    )

    def maybe(array, constant=0.7):
        return draw.given(array, constant) if draw.chance() else None

    def small(*shape):
        return draw.tame("f32", shape) * np.float32(0.4)

    x, lengths = (
        draw.given(draw.tame("f32", [length, batch, depth])),
        draw.rng.integers(1, length + 1, batch, np.int32),
    )
    rest = [
        maybe(small(ways, 2 * width)),
        maybe(lengths, 0.2),
        maybe(small(ways, batch, size), 0.2),
    ]
    rest += [maybe(small(ways, batch, size), 0.2), maybe(small(ways, 3 * size))] * (name == "LSTM")
    draw.tolerance.absolute, draw.tolerance.looser = 1, 3
    if is_quantized:
        # onnxruntime rounds the hidden states of a whole batch on one grid.
        draw.tolerance.looser, sides = 5000 if batch > 1 else 100, draw.pick([ways], [ways, width])
        weights = [draw.kernel("s8", [ways, each, width]) for each in (depth, size)]
        rest += [
            each
            for _ in range(2)
            for each in (draw.scale(sides, around=0.003), draw.const(np.zeros(sides, "i1")))
        ]
    else:
        weights = [draw.given(small(ways, width, each), 0.8, fixed=True) for each in (depth, size)]
    draw.emit(x, *weights, *rest, count=2 + (name == "LSTM"), **attributes)
