"""Generators of the layers, in every way that the converter stores them, and of control flow."""

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from flatbuffers import flexbuffers

from tests.frontend.tflite.models import FORMS
from tests.generators.tflite.drawing import generates
from tests.generators.tflite.moves import indices_into
from tests.generators.tflite.pointwise import FLOAT, fused


def layer_input(draw, shape, forms=(*FORMS, "int8", "int16")):
    """Where a float layer has integer weights, LiteRT rounds its input to 8 bits."""
    draw.forms(*forms)
    draw.tolerance.absolute, draw.tolerance.looser = 3, 2000 if draw.form == "dynamic_range" else 1
    return draw.given(draw.values(shape, tame=True), 0)


def sub_byte(draw, shape, block=0):
    """Adds a weight of 4 bits, with a scale for each row or for each block of a row."""
    codes = draw.random.integers(-8, 8, shape).ravel() & 15
    packed = np.append(codes, [0] * (len(codes) % 2)).astype(np.uint8)
    scales = (
        draw.random.uniform(0.5, 1.5, (shape[0], shape[-1] // block if block else 1))
        / 4
        / np.prod(shape[1:]) ** 0.5
    )
    number = draw.tensor(
        "int4", shape, data=packed[::2] | packed[1::2] << 4, scale=None if block else scales
    )
    if block:
        details = schema.BlockwiseQuantizationT(draw.constant(scales, "float16"), -1, block)
        kind = schema.QuantizationDetails.BlockwiseQuantization
        draw.table.tensors[number].quantization = schema.QuantizationParametersT(
            detailsType=kind, details=details
        )
    return number, scales.ravel()


def window(draw, rank=2):
    taps = [draw.between(1, 3) for _ in range(rank)]
    gaps = [draw.pick(1, 1, 2) for _ in taps]
    fields = {f"stride{axis}": draw.between(1, 3) for axis in "DHW"[-rank:]}
    fields |= {f"dilation{axis}Factor": gap for axis, gap in zip("DHW"[-rank:], gaps, strict=True)}
    space = [(size - 1) * gap + draw.pick(1, 2, 4, 7) for size, gap in zip(taps, gaps, strict=True)]
    return space, taps, fields | {"padding": draw.between(0, 1)} | fused(draw)


@generates("CONV_2D", "DEPTHWISE_CONV_2D")
def convolution(draw):
    (space, taps, fields), ins, outs = window(draw), draw.size(), draw.pick(draw.size(), 24)
    groups = draw.pick(1, 1, 2) if draw.kind == "CONV_2D" else 1
    x = layer_input(
        draw,
        [draw.between(1, 2), *space, ins * groups],
        ("float", "int8") if groups > 1 else (*FORMS, "int8", "int16"),
    )
    stride = fields.pop("strideH"), fields.pop("strideW")
    if draw.kind == "DEPTHWISE_CONV_2D":
        multiplier = draw.pick(1, 1, 3)
        draw.output(
            draw.depthwise(
                x, (*taps, ins * multiplier), stride, depthMultiplier=multiplier, **fields
            )
        )
    elif draw.form == "int8" and groups == 1 and draw.chance(0.3):
        weight, scales = sub_byte(draw, (outs, *taps, ins))
        draw.emit(
            [x, weight, draw.bias(x, outs, scales)],
            None,
            "Conv2D",
            strideH=stride[0],
            strideW=stride[1],
            **fields,
        )
    else:
        draw.output(draw.conv(x, (outs * groups, *taps, ins), stride, **fields))


@generates("CONV_3D")
def volume_convolution(draw):
    (space, taps, fields), ins, outs = window(draw, 3), draw.size(), draw.size()
    x = layer_input(draw, [draw.between(1, 2), *space, ins], FLOAT)
    draw.emit(
        [x, draw.weight(*taps, ins, outs, axis=4)[0], draw.bias(x, outs, None)],
        None,
        "Conv3D",
        **fields,
    )


@generates("Convolution2DTransposeBias")
def mediapipe_transpose(draw):
    draw.may_be_dynamic = False
    strides, outs, padding = [draw.between(1, 3) for _ in "hw"], draw.size(), draw.between(1, 2)
    taps = [step + draw.between(0, 2) for step in strides]
    shape = [draw.between(1, 2), draw.between(1, 6), draw.between(1, 6), draw.size()]
    x = layer_input(draw, shape, ("float",))
    ends = strides if padding == 1 else taps
    space = [(n - 1) * step + end for n, step, end in zip(shape[1:3], strides, ends, strict=True)]
    weight, scales = draw.weight(outs, *taps, shape[3])
    inputs, y = [x, weight, draw.bias(x, outs, scales)], draw.activation([shape[0], *space, outs])
    draw.output(draw.op("CUSTOM", inputs, y, custom=draw.kind))
    draw.table.operators[-1].customOptions = np.array([padding, *strides[::-1]], "<i4").view("u1")


@generates("TRANSPOSE_CONV")
def transposed_convolution(draw):
    taps, strides = ([draw.between(1, most) for _ in range(2)] for most in (4, 3))
    shape, outs, is_valid = (
        [draw.between(1, 2), draw.between(1, 6), draw.between(1, 6), draw.size()],
        draw.size(),
        draw.between(0, 1),
    )
    x = layer_input(draw, shape, ("float", "float16", "weight_only", "int8", "int8", "uint8"))
    space = [
        (size - 1) * step + (tap if is_valid else step)
        for size, tap, step in zip(shape[1:], taps, strides, strict=False)
    ]
    weight, scales = draw.weight(outs, *taps, shape[3])
    inputs = [
        draw.setting([shape[0], *space, outs], constant=0.85),
        weight,
        x,
        *[draw.bias(x, outs, scales)] * draw.between(0, 1),
    ]
    draw.emit(
        inputs,
        None,
        "TransposeConv",
        padding=is_valid,
        strideH=strides[0],
        strideW=strides[1],
        **fused(draw),
    )


@generates("FULLY_CONNECTED")
def fully_connected(draw):
    depth, width, fields = (
        draw.pick(draw.size(), 32, 96),
        draw.pick(draw.size(), 40),
        fused(draw) | {"keepNumDims": draw.chance()},
    )
    x = layer_input(draw, [*draw.shape(1, 3), depth])
    if draw.form in ("int8", "dynamic_range") and depth % 2 == 0 and draw.chance(0.6):
        weight, scales = sub_byte(
            draw,
            (width, depth),
            32 * (draw.form != "int8" and depth % 32 == 0 and draw.chance(0.7)),
        )
        draw.emit([x, weight, draw.bias(x, width, scales)], None, "FullyConnected", **fields)
    else:
        draw.output(
            draw.dense(
                x, (width, depth), bias=draw.chance(0.7), per_channel=draw.chance(), **fields
            )
        )


@generates("BATCH_MATMUL")
def batch_matmul(draw):
    batch, (rows, depth, columns) = (
        draw.shape(0, 3)[:3],
        (draw.pick(draw.size(), 33) for _ in range(3)),
    )
    batch, flips = (
        np.minimum(batch, 4).astype(int).tolist(),
        {"adjX": draw.chance(), "adjY": draw.chance()},
    )
    a = layer_input(
        draw,
        [*draw.broadcast_from(batch), *[rows, depth][:: 1 - 2 * flips["adjX"]]],
        (*FLOAT, "int8", "int16", "dynamic_range"),
    )
    shape = [*draw.broadcast_from(batch), *[depth, columns][:: 1 - 2 * flips["adjY"]]]
    if draw.form == "dynamic_range":
        b = draw.constant(draw.random.integers(-127, 128, shape), "int8", scale=0.01 / depth**0.5)
    else:
        b = draw.given(draw.values(shape, tame=True), 0.5, scale=0.01, zero=draw.between(-5, 5))
        draw.tolerance.absolute = depth**0.5
    draw.emit([a, b], draw.activation(scale=0.05 * depth**0.5), "BatchMatMul", **flips)


@generates("EMBEDDING_LOOKUP")
def embedding(draw):
    shape, form = (
        [draw.size(2), draw.pick(2, 8, 64)],
        draw.pick("float", "dynamic_range", "4 bits", "blocks"),
    )
    draw.forms("dynamic_range" if form != "float" else form)
    table = (
        draw.weight(*shape, per_channel=draw.chance())[0]
        if form in FORMS
        else sub_byte(draw, shape, 32 * (form == "blocks" and shape[1] == 64))[0]
    )
    draw.emit([indices_into(draw, shape[0], [draw.size()], ["int32"]), table])


@generates("UNIDIRECTIONAL_SEQUENCE_LSTM")
def lstm(draw):
    draw.may_be_dynamic = False  # Nor is its state.
    batch, length, depth, size, by_time = (
        draw.between(1, 3),
        draw.between(1, 6),
        draw.size(),
        draw.pick(1, 4, 16),
        draw.chance(),
    )
    x = layer_input(
        draw,
        [length, batch, depth] if by_time else [batch, length, depth],
        ("float", "float", "float16", "dynamic_range"),
    )
    weights = [
        draw.weight(size, each, per_channel=False)[0] for each in (depth, size) for _ in range(4)
    ]
    biases, states = (
        [draw.floats(draw.random.normal(0, 0.3, size)) for _ in range(4)],
        [draw.activation([batch, size]) for _ in range(2)],
    )
    for state in states:
        draw.table.tensors[state].isVariable = True
    fields = {
        "fusedActivationFunction": schema.ActivationFunctionType.TANH,
        "cellClip": draw.pick(0.0, 0.5),
        "timeMajor": by_time,
    }
    draw.emit(
        [x, *weights, -1, -1, -1, *biases, -1, -1, *states, -1, -1, -1, -1],
        # Its state is named after its result, and many cases share a module.
        draw.activation(name=f"result_{draw.seed}"),
        "UnidirectionalSequenceLSTM",
        **fields,
    )


def _subgraph(draw, shape):
    """Returns a subgraph from one tensor to one, which may be longer."""
    graph = draw.model.graph(draw.pick("float", "weight_only"))
    x = graph.input(*shape)
    match draw.pick("layer", "longer", "NEG", "SQUARE"):
        case "layer":
            graph.output(graph.dense(x, (shape[1], shape[1])))
        case "longer":
            graph.output(
                graph.op("CONCATENATION", [x, graph.op("NEG", [x])], None, "Concatenation")
            )
        case kind:
            graph.output(graph.op(kind, [x]))
    return graph.index


@generates("IF", "STABLEHLO_COMPOSITE")
def branches(draw):
    shape = [draw.size(), draw.pick(4, 16)]
    x = layer_input(draw, shape, FLOAT)
    if draw.kind == "IF":
        arms = {f"{name}SubgraphIndex": _subgraph(draw, shape) for name in ("then", "else")}
        found = draw.op("IF", [draw.setting([draw.chance()], "bool", 0.2), x], None, "If", **arms)
    else:
        fields = {
            "name": "part",
            "decompositionSubgraphIndex": _subgraph(draw, shape),
            "compositeAttributes": list(flexbuffers.Dumps({})),
        }
        found = draw.op(draw.kind, [x], None, "StableHLOComposite", **fields)
    draw.output(found, draw.op("SHAPE", [found], draw.tensor("int32"), "Shape", outType=2))


@generates("WHILE")
def loop(draw):
    shape = [draw.size(), draw.pick(4, 16)]
    x, test, body = layer_input(draw, shape, FLOAT), draw.model.graph(), draw.model.graph()
    count, _ = test.input(dtype="int32"), test.input(*shape)
    test.output(test.op("LESS", [count, test.constant(4)], test.tensor("bool")))
    body.output(
        body.op(
            "ADD",
            [body.input(dtype="int32"), body.constant(draw.between(1, 3))],
            body.tensor("int32"),
        )
    )
    state = body.input(*shape)
    new = body.op("TANH", [body.dense(state, (shape[1], shape[1]))])
    body.output(
        body.op("CONCATENATION", [state, new], None, "Concatenation") if draw.chance(0.3) else new
    )
    draw.tolerance.looser = 10
    start = draw.setting(draw.between(0, 5), constant=0.5)
    draw.emit(
        [start, x],
        [draw.tensor("int32"), draw.activation()],
        "While",
        condSubgraphIndex=test.index,
        bodySubgraphIndex=body.index,
    )


@generates("ASSIGN_VARIABLE", "CALL_ONCE", "READ_VARIABLE", "VAR_HANDLE")
def variables(draw):
    draw.may_be_dynamic = False
    draw.forms("float", "plain int32")
    shape, start = draw.shape(), draw.model.graph()

    def handle(graph):
        return graph.op(
            "VAR_HANDLE",
            [],
            graph.tensor("resource"),
            "VarHandle",
            sharedName=f"{draw.kind}_{draw.seed}",
        )

    start.op(
        "ASSIGN_VARIABLE",
        [handle(start), start.constant(draw.values(shape, tame=True), draw.dtype)],
        [],
    )
    draw.op("CALL_ONCE", [], [], "CallOnce", initSubgraphIndex=start.index)
    variable = handle(draw)
    for _ in range(draw.between(1, 2)):
        before = draw.op("READ_VARIABLE", [variable], draw.activation(shape))
        draw.op(
            "ASSIGN_VARIABLE",
            [
                variable,
                draw.op(
                    "MUL",
                    [before, draw.given(draw.values(shape, tame=True))],
                    draw.activation(shape),
                    "Mul",
                ),
            ],
            [],
        )
    draw.output(before, draw.op("READ_VARIABLE", [variable], draw.activation(shape)))
