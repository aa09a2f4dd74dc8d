"""Random models of each kind that a repair handles.

A family adds one random case to a `Net` and returns its result. Cases are independent, so many of
them fit in one model, which is compiled once.
"""

import ml_dtypes
import numpy as np

from tests.frontend.onnx.support import TYPES, onnx_type

INTEGERS = ("u2", "s2", "u4", "s4", "u8", "s8", "u16", "s16")
FLOAT8 = ("e4m3", "e4m3uz", "e5m2", "e5m2uz")


def shape_of(net, rank, low=1, high=9):
    return tuple(net.rng.integers(low, high + 1, rank).tolist())


def some_dynamic(net, shape, axes=None):
    axes = range(len(shape)) if axes is None else axes
    return [
        net.name("n") if axis in axes and net.pick(0, 0, 1) else size
        for axis, size in enumerate(shape)
    ]


def granularity(net, shape, *modes):
    """Returns the shape of a tensor's scales, and the attributes that go with them."""
    mode, axis = net.pick(*modes or ("tensor", "axis", "block", "block")), 0
    if mode == "tensor":
        return net.pick((), (), (1,)), {}
    axis = int(net.rng.integers(-len(shape), len(shape)))
    if mode == "axis" or np.prod(shape) <= 16:
        return (shape[axis],), {"axis": axis}
    block, scales = net.pick(2, 3, 4, 5, 16), list(shape)
    scales[axis] = -(-shape[axis] // block)
    return (tuple(scales), {"axis": axis, "block_size": block}) if np.prod(scales) > 1 else ((), {})


def parameters(net, kind, shape=(), around=0.03):
    return net.scale(shape, around=around), net.zero(kind, shape)


def activation(net, kind, shape, dims=None):
    return net.input(kind, shape, dims), *parameters(net, kind)


def kernel(net, kind, shape, scales=()):
    return net.kernel(kind, shape), *parameters(net, kind, scales)


def byte_types(net):
    return net.pick(("u8", "u8"), ("u8", "s8"), ("s8", "s8"))


def dequantized_weight(net, kinds=(*INTEGERS, *FLOAT8)):
    kind, shape = net.pick(*kinds), shape_of(net, net.pick(1, 2, 2, 3, 4), 3, 12)
    shape = (shape[0] * 11,) if len(shape) == 1 else shape
    scales, attributes = granularity(net, shape)
    real = net.pick("f32", "f32", "f16")
    zero = net.pick(None, net.zero(kind, scales), net.zero(kind, scales))
    weight = net.dq(net.weight(kind, shape), net.scale(scales, real), zero, **attributes)
    return net.op("Add", net.input(real, shape), weight)


def quantized_activation(net, kinds=(*INTEGERS, *FLOAT8)):
    kind, shape = net.pick(*kinds), shape_of(net, net.pick(1, 2, 3, 4), 3, 9)
    scales, attributes = granularity(net, shape)
    # Small enough for some elements to saturate.
    around = {"2": 1, "4": 0.3, "8": 0.02, "16": 1e-4}.get(kind[1:], 0.01 if "e4" in kind else 5e-5)
    scale, zero = parameters(net, kind, scales, around)
    steps = net.q(net.input("f32", shape, some_dynamic(net, shape)), scale, zero, **attributes)
    if kind in INTEGERS[4:] and net.pick(0, 0, 1):
        return steps
    return net.dq(steps, scale, zero, **attributes)


def microsoft_qdq(net):
    kind, shape = net.pick(*INTEGERS[2:]), shape_of(net, net.pick(2, 3), 4, 12)
    scales, attributes = granularity(net, shape, "tensor", "axis")
    scale, zero = parameters(net, kind, scales)
    source = net.input("f32", shape)
    steps = net.pick(net.weight(kind, shape), None)
    steps = steps or net.ms("QuantizeLinear", source, scale, zero, **attributes)
    return net.op("Add", source, net.ms("DequantizeLinear", steps, scale, zero, **attributes))


def sub_byte_cast(net):
    kind, shape = net.pick(*INTEGERS[:4]), shape_of(net, net.pick(2, 3), 3, 13)
    way = net.pick("weight", "weight", "moved", "narrowed")
    if way == "narrowed":
        # From a float, only what is in range is defined.
        limits = ml_dtypes.iinfo(TYPES[kind])
        real = net.rng.uniform(limits.min, limits.max, shape).astype(np.float32)
        narrow = net.op(
            "Cast", net.feed(net.pick(real, net.random("s32", shape))), to=onnx_type(kind)
        )
    else:
        narrow = net.weight(kind, shape)
    if way == "moved" and kind[1] == "4":
        narrow, shape = net.op("Transpose", narrow), shape[::-1]
    target = net.pick("f32", "f16", "s32")
    return net.op("Add", net.input(target, shape), net.op("Cast", narrow, to=onnx_type(target)))


def cast(net):
    kind, limit = net.pick(("u8", 255), ("s16", 32767), ("u16", 65535), *((k, 1e5) for k in FLOAT8))
    low = 0 if kind[0] == "u" else -1
    real = net.rng.uniform(low, 1, 200) ** (9 if kind in FLOAT8 else 1) * limit
    narrow = net.op("Cast", net.feed(real.astype(np.float32)), to=onnx_type(kind))
    if kind in FLOAT8:
        return net.op("Cast", narrow, to=onnx_type(net.pick("f16", "f32")))
    return net.pick(narrow, None) or net.op("Cast", narrow, to=onnx_type("f32"))


def qlinear_concat(net):
    kind, shape = net.pick("u8", "s8"), shape_of(net, net.pick(2, 3, 4), 4, 8)
    axis, inputs = int(net.rng.integers(-len(shape), len(shape))), []
    for source in ("input", *(net.pick("input", "weight", "made") for _ in range(net.pick(1, 2)))):
        own = list(shape)
        own[axis] = net.pick(1, 3, 4)
        scale, zero = parameters(net, kind)
        if source == "made":
            part = net.q(net.op("Relu", net.input("f32", own)), scale, zero)
        else:
            part = net.input(kind, own) if source == "input" else net.weight(kind, own)
        inputs.insert(net.pick(0, len(inputs)), (part, scale, zero))
    flat = [name for triple in inputs for name in triple]
    return net.ms("QLinearConcat", *parameters(net, kind), *flat, axis=axis)


def qgemm(net):
    (left, right), (m, k, n) = byte_types(net), shape_of(net, 3, 8, 20)
    trans_a, trans_b = net.pick(0, 0, 1), net.pick(0, 1)
    a = activation(net, left, (k, m) if trans_a else (m, k))
    b = kernel(net, right, (n, k) if trans_b else (k, n), net.pick((), (n,)))
    bias = net.pick(None, net.weight("s32", net.pick((n,), (m, n), (1, n), (m, 1))))
    result = net.pick((), parameters(net, left, around=1))
    alpha = net.pick({}, {"alpha": 0.7})
    return net.ms("QGemm", *a, *b, bias, *result, transA=trans_a, transB=trans_b, **alpha)


def window(net, rank):
    attributes = {"strides": [net.pick(1, 2) for _ in range(rank)]}
    way = net.pick("none", "even", "uneven", "SAME_UPPER", "SAME_LOWER")
    if way.startswith("SAME"):
        attributes["auto_pad"] = way
    elif way != "none":
        pads = [net.pick(0, 1) for _ in range(2 * rank)]
        attributes["pads"] = pads[:rank] * 2 if way == "even" else pads
    return attributes


def convolution(net):
    rank, groups = net.pick(1, 2, 2, 2, 3), net.pick(1, 1, 2)
    attributes = window(net, rank) | {"group": groups}
    if "auto_pad" not in attributes:
        attributes["dilations"] = [net.pick(1, 1, 2) for _ in range(rank)]
    image = (2, groups * 2, *shape_of(net, rank, *{1: (40, 50), 2: (7, 11), 3: (5, 6)}[rank]))
    return image, (groups * net.pick(2, 3), 2, *shape_of(net, rank, 2, 3)), attributes


def qlinear_conv(net):
    (left, right), (image, weight, attributes) = byte_types(net), convolution(net)
    scales = net.pick((), weight[:1])
    zero = net.const(np.full(scales, 3 if right == "u8" else 0), right)
    return net.op(
        "QLinearConv",
        *activation(net, left, image, some_dynamic(net, image, [0])),
        *(net.kernel(right, weight), net.scale(scales), zero),
        *parameters(net, left, around=1),
        net.pick(None, net.weight("s32", weight[:1]), net.weight("s32", weight[:1])),
        **attributes,
    )


def conv_integer(net):
    image, weight, attributes = convolution(net)
    source = net.input("u8", image, some_dynamic(net, image, [0, 2]))
    zeros = (net.pick(None, net.zero("u8"), net.zero("u8")) for _ in range(2))
    return net.op("ConvInteger", source, net.weight("u8", weight), *zeros, **attributes)


def integer_matmul(net):
    (left, right), (m, k, n) = byte_types(net), shape_of(net, 3, 8, 16)
    batches = net.pick(((), ()), ((2,), ()), ((2,), (2,)), ((3,), (1,)), ((2, 3), (2, 3)))
    shape, columns = (*batches[0], m, k), net.pick((), (n,)) if not batches[1] else ()
    a = activation(net, left, shape, some_dynamic(net, shape, [len(shape) - 2]))
    b = kernel(net, right, (*batches[1], k, n), columns)
    way, bias = net.pick("qlinear", "qlinear", "bare", "float", "dynamic"), net.weight("f32", (n,))
    if way == "qlinear":
        return net.op("QLinearMatMul", *a, *b, *parameters(net, left, around=1))
    if way == "bare":
        return net.op("MatMulInteger", a[0], b[0])
    if way == "float":
        return net.ms("MatMulIntegerToFloat", a[0], b[0], a[1], b[1], a[2], b[2], bias)
    return net.ms("DynamicQuantizeMatMul", net.input("f32", shape), *b, net.pick(None, bias))


def qdq_matmul(net):
    """Its input is read twice, as in a residual connection."""
    (left, right), size = byte_types(net), net.pick(8, 13)
    shape = (*net.pick((1, 5), (5, 1), (2, 3, 4), (1, 2, 1, 3)), size)
    x = net.dq(*activation(net, left, shape, some_dynamic(net, shape, range(len(shape) - 1))))
    weight = net.dq(*kernel(net, right, (size, size), net.pick((), (size,))))
    return net.op("Add", net.op("MatMul", x, weight), x)


def channels_last(net):
    kind, image = net.pick("u8", "s8"), (4, *shape_of(net, 2, 5, 9), 16)
    source, result = activation(net, kind, image), parameters(net, kind)
    way, attributes = net.pick("average", "global", "max", "conv"), window(net, 2)
    if way == "global":
        return net.ms("QLinearGlobalAveragePool", *source, *result, channels_last=1)
    if way == "conv":
        weight, result = kernel(net, kind, (5, 16, 3, 3)), parameters(net, kind, around=2)
        return net.ms("QLinearConv", *source, *weight, *result, channels_last=1, **attributes)
    attributes["kernel_shape"] = [3, net.pick(2, 3)]
    if way == "max":
        return net.ms("NhwcMaxPool", source[0], **attributes)
    attributes["count_include_pad"] = net.pick(0, 1)
    return net.ms("QLinearAveragePool", *source, *result, channels_last=1, **attributes)


def other_qlinear(net):
    kind, shape = net.pick("u8", "s8"), shape_of(net, 3, 6, 9)
    a, result = activation(net, kind, shape), parameters(net, kind)
    way = net.pick("softmax", "where", "leaky", "sigmoid", "add")
    if way == "softmax":
        result = net.const(1 / 256, "f32"), net.const(0 if kind == "u8" else -128, kind)
        return net.ms("QLinearSoftmax", *a, *result, axis=net.pick(-1, 1), opset=net.pick(11, 13))
    if way == "where":
        condition = net.feed(net.rng.random(shape) < 0.5)
        return net.ms("QLinearWhere", condition, *a, *kernel(net, kind, shape[1:]), *result)
    if way == "add":
        return net.ms("QLinearAdd", *a, *kernel(net, kind, shape[1:]), *result)
    return net.ms("QLinearLeakyRelu" if way == "leaky" else "QLinearSigmoid", *a, *result)


def byte_op(net):
    image = (2, 3, *shape_of(net, 2, 5, 9))
    if net.pick(0, 0, 1):
        return net.op("Clip", net.input("u8", image), net.const(20, "u8"), net.const(200, "u8"))
    if net.pick(0, 1):
        source = net.input(net.pick("u8", "s8"), image)
        return net.op("MaxPool", source, kernel_shape=[2, 3], **window(net, 2))
    source = net.input(net.pick("u8", "s8"), image)
    return net.op("Resize", source, None, net.const([1, 1, 2, 2], "f32"), mode="linear")


def gather_blocks(net):
    kind, block = net.pick("s4", "u4", "u8"), net.pick(16, 32)
    shape = [*shape_of(net, net.pick(1, 1, 2), 5, 20), net.pick(16, 32, 40, 48, 64)]
    rows, axis, bits = 0, -1, net.pick(2, 4, 4, 8) if kind == "u8" else 4
    if kind != "u8":
        shape[-1] += net.pick(0, 0, 1)
        rows, axis = net.pick((0, -1), (0, -1), (0, 0), (1, 0), (-1, -1))
    scales = list(shape)
    scales[axis] = -(-shape[axis] // block)

    def stored(sizes):
        return [*sizes[:-1], -(-sizes[-1] * bits // 8)] if kind == "u8" else sizes

    picks = shape_of(net, net.pick(1, 2), 1, 4)
    indices = net.rng.integers(-shape[rows], shape[rows], picks, net.pick(np.int32, np.int64))
    return net.ms(
        "GatherBlockQuantized",
        net.weight(kind, stored(shape)),
        net.feed(indices, some_dynamic(net, picks)),
        net.scale(scales, net.pick("f32", "f32", "f16")),
        net.pick(None, net.weight(kind, stored(scales))),
        gather_axis=rows,
        quantize_axis=axis,
        block_size=block,
        **({"bits": bits} if kind == "u8" else {}),
    )


def packed_matmul(net):
    k, n, block = net.pick(32, 40, 48, 64), net.pick(7, 16), net.pick(16, 32)
    shape = (*shape_of(net, net.pick(1, 2), 1, 3), k)
    source = net.input("f32", shape, some_dynamic(net, shape, range(len(shape) - 1)))
    sizes, way = {"K": k, "N": n, "block_size": block}, net.pick("plain", "plain", "groups", "bnb")
    if way == "bnb":
        weight, scale = net.weight("u8", (k * n // 2,)), net.scale((-(-k * n // block),))
        return net.ms("MatMulBnb4", source, weight, scale, quant_type=net.pick(0, 1), **sizes)
    if way == "groups":
        k, shape = 64, (*shape[:-1], 64)
        source, sizes = net.input("f32", shape), sizes | {"K": 64}
    bits, count = 4 if way == "groups" else net.pick(2, 4, 4, 8), -(-k // block)
    groups = net.const(net.rng.permutation(k) // block, "s32") if way == "groups" else None
    zeros = (n, -(-count * bits // 8))
    zero = net.weight("u8", net.pick(zeros, (int(np.prod(zeros)),)))
    if groups:
        # With a group index, onnxruntime 1.32 ignores packed zero points.
        zero = net.weight("f32", (n, count))
    return net.ms(
        "MatMulNBits",
        source,
        net.weight("u8", (n, count, block * bits // 8)),
        net.scale(net.pick((n, count), (n * count,))),
        net.pick(None, zero),
        groups,
        net.pick(None, net.weight("f32", (n,))),
        bits=bits,
        **sizes,
    )


def double_qdq(net):
    kind = net.pick(*INTEGERS[2:])
    value, first = net.input("f32", (8, 16)), parameters(net, kind, around=0.1)
    for _ in range(net.pick(1, 2)):
        value = net.dq(net.q(value, *first), *first)
    second = net.pick(first, first, parameters(net, kind, around=0.1))
    steps = net.q(value, *second)
    return net.op("Sum", *(net.dq(steps, *second) for _ in range(net.pick(1, 2, 3))))


def payload(net, shape, real):
    way = net.pick("plain", "splat", "cast", "dq", "dq", "fake") if shape else "plain"
    if way == "plain":
        return net.weight(real, shape)
    if way == "splat":
        return net.const(np.full(shape, 1.5), real)
    if way == "cast":
        return net.op("Cast", net.weight("s8", shape), to=onnx_type(real))
    kind = net.pick("s8", "u8", "s4")
    scales, attributes = granularity(net, shape)
    scale, zero = net.scale(scales, real), net.zero(kind, scales)
    if way == "dq" or real != "f32":
        return net.dq(net.weight(kind, shape), scale, zero, **attributes)
    return net.dq(
        net.q(net.weight(real, shape), scale, zero, **attributes), scale, zero, **attributes
    )


def transposed_binary(net):
    shape, real = shape_of(net, net.pick(2, 3, 4), 2, 5), net.pick("f32", "f32", "f16")
    order = net.rng.permutation(len(shape)).tolist()
    value = net.op("Transpose", net.input(real, shape), perm=order)
    for _ in range(net.pick(1, 1, 2)):
        own = [net.pick(shape[axis], shape[axis], 1) for axis in order]
        inputs = [value, payload(net, tuple(own[net.pick(0, 0, 1, len(own)) :]), real)]
        value = net.op(net.pick("Add", "Sub", "Mul", "Max"), *inputs[:: net.pick(1, -1)])
    back = net.pick(np.argsort(order), net.rng.permutation(len(shape)))
    return net.op("Transpose", value, perm=back.tolist())


def in_branches(net):
    """Each branch reads a weight of the outer graph, and one of its own."""
    kind, shape = net.pick("s4", "u4", "u8"), (16, net.pick(9, 12))
    outer, source = net.weight(kind, shape), net.input("f32", shape)

    def build():
        blocks = {"axis": 0, "block_size": 4}
        first = net.dq(outer, *parameters(net, kind, (4, shape[1])), **blocks)
        second = net.dq(net.weight("s4", shape), net.scale())
        return net.op("Add", net.op("Mul", source, first), second)

    condition = net.feed(np.array(net.pick(True, False)))
    return net.op("If", condition, then_branch=net.branch(build), else_branch=net.branch(build))


# Each family with the opset that it is built for, and a repair that it must set off.
FAMILIES = {
    byte_op: (17, "byte-ops"),
    cast: (21, "casts"),
    channels_last: (17, "channels-last"),
    conv_integer: (13, "integer-conv"),
    dequantized_weight: (25, "dequantize"),
    double_qdq: (21, "double-qdq"),
    gather_blocks: (21, "gather-blocks"),
    in_branches: (21, "sub-byte"),
    integer_matmul: (17, "integer-matmul"),
    microsoft_qdq: (17, "microsoft-qdq"),
    other_qlinear: (17, "decompose"),
    packed_matmul: (17, "packed-matmul"),
    qdq_matmul: (17, "qdq-matmul"),
    qgemm: (13, "decompose"),
    qlinear_concat: (13, "decompose"),
    qlinear_conv: (17, "integer-conv"),
    quantized_activation: (25, "quantize"),
    sub_byte_cast: (25, "sub-byte"),
    transposed_binary: (21, "transposes"),
}
