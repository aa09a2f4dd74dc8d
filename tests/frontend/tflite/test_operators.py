"""Common forms against LiteRT. The cases share one model, and so one compilation."""

import numpy as np
import pytest
from ai_edge_litert.schema_py_generated import ActivationFunctionType, TensorType

import hoistcheck
from tests.frontend.tflite.models import (
    RELU,
    RELU6,
    SAME,
    VALID,
    Model,
    assert_close,
    random_inputs,
    under_iree,
    under_litert,
)

PADDING = [[0, 0], [1, 2], [2, 0], [0, 1]]


def op(kind, *settings, options=None, **fields):
    """An operator on `x` and some integer constants."""
    return lambda g, x, y: g.op(kind, [x, *map(g.constant, settings)], None, options, **fields)


def pair(kind, options=None, **fields):
    return lambda g, x, y: g.op(kind, [x, y], None, options, **fields)


def ranged(kind, scale, zero, options=None, **fields):
    """LiteRT fixes the quantization of this operator's result."""
    return lambda g, x, y: g.op(kind, [x], g.activation(scale=scale, zero=zero), options, **fields)


def number(g, values):
    if g.is_integer:
        return g.constant(np.multiply(values, 50), g.form, scale=0.02)
    return g.floats(values)


def positive(g, x):
    return g.op("ADD", [g.op("ABS", [x]), number(g, 1)], None, "Add")


def truth(g, kind, *inputs, options=None):
    return g.op(kind, list(inputs), g.tensor("bool"), options)


def logic(g, x, y):
    both = truth(g, "LOGICAL_AND", truth(g, "LESS", x, y), truth(g, "GREATER", x, number(g, 1)))
    return truth(g, "LOGICAL_OR", both, truth(g, "LOGICAL_NOT", truth(g, "LESS_EQUAL", x, y)))


def pool(kind, padding):
    sizes = {"strideW": 2, "strideH": 2, "filterWidth": 3, "filterHeight": 2}
    return op(kind, options="Pool2D", padding=padding, fusedActivationFunction=RELU, **sizes)


def resize(kind, corners, half):
    table = "ResizeBilinear" if kind == "RESIZE_BILINEAR" else "ResizeNearestNeighbor"
    return op(kind, [9, 4], options=table, alignCorners=corners, halfPixelCenters=half)


def last_of(kind, inputs, options, **fields):
    def build(g, x, y):
        given = [x if each is None else g.constant(each) for each in inputs]
        return g.op(kind, given, [g.activation(), g.activation()], options, **fields)[-1]

    return build


def transposed_convolution(g, x, y):
    weight, scale = g.weight(3, 3, 3, 4)
    inputs = [g.constant([2, 12, 12, 3]), weight, x, g.bias(x, 3, scale)]
    return g.op("TRANSPOSE_CONV", inputs, None, "TransposeConv", strideW=2, strideH=2)


def lookup(g, x, y):
    table = g.constant(g.random.integers(-127, 128, (4, 8)), "int8", scale=0.03)
    return g.op("EMBEDDING_LOOKUP", [g.input(5, dtype="int32"), table], g.tensor("float32"))


def one_hot(g, x, y):
    inputs = [g.input(5, dtype="int32"), g.constant(4), g.floats(2), g.floats(0)]
    return g.op("ONE_HOT", inputs, None, "OneHot", axis=-1)


def whole(kind, dtype="int32", options=None):
    return lambda g, x, y: g.op(
        kind, [g.input(17, dtype=dtype), g.constant(-3, dtype)], g.tensor(dtype), options
    )


def index_of(kind, options, dtype):
    code = getattr(TensorType, dtype.upper())
    return lambda g, x, y: g.op(
        kind, [x, g.constant(-1)], g.tensor(dtype), options, outputType=code
    )


def image_bytes(g, x, y):
    image = g.op("CAST", [g.op("MUL", [g.op("ABS", [x]), g.floats(40)])], g.tensor("uint8"))
    return g.op("CAST", [g.op("TRANSPOSE", [image, g.constant([0, 3, 1, 2])], g.like(image))])


def lstm(time_major, clip):
    def build(g, x, y):
        weights = [g.weight(5, size)[0] for size in (3, 5) for _ in range(4)]
        biases = [g.floats(g.random.normal(0, 1, 5)) for _ in range(4)]
        states = [g.activation((4 if time_major else 2, 5)) for _ in range(2)]
        for state in states:
            g.table.tensors[state].isVariable = True
        inputs = [g.input(2, 4, 3), *weights, -1, -1, -1, *biases, -1, -1, *states]
        fields = {"timeMajor": time_major, "cellClip": clip}
        kinds = "UNIDIRECTIONAL_SEQUENCE_LSTM", inputs, None, "UnidirectionalSequenceLSTM"
        return g.op(*kinds, fusedActivationFunction=ActivationFunctionType.TANH, **fields)

    return build


def total(g, terms):
    """Elementwise operators share a dispatch through their sum, which is quicker to compile."""
    return g.op("ADD_N", list(terms))


def unary(*kinds):
    return lambda g, x, y: total(g, (g.op(kind, [x]) for kind in kinds))


def of_positives(g, x, y):
    x = positive(g, x)
    return total(g, [*(g.op(kind, [x]) for kind in ("LOG", "SQRT", "RSQRT")), g.op("POW", [x, y])])


def binary(g, x, y):
    kinds = "MINIMUM", "SQUARED_DIFFERENCE", "DIV", "FLOOR_DIV", "FLOOR_MOD", "ATAN2"
    return total(g, (g.op(kind, [x, positive(g, y)]) for kind in kinds))


def with_options(g, x, y):
    gelus = [g.op("GELU", [x], None, "Gelu", approximate=each) for each in (False, True)]
    filled = g.op("FILL", [g.constant([2, 6, 6, 4]), g.floats(2)])
    filled = g.op("ADD", [filled, g.op("RANGE", [g.floats(n) for n in (1, 3, 0.5)])])
    return total(g, [*gelus, filled, g.op("LEAKY_RELU", [x], None, "LeakyRelu", alpha=0.2)])


def selections(g, x, y):
    larger = g.op("MAXIMUM", [x, y])
    kinds = {"EQUAL": "SELECT", "NOT_EQUAL": "SELECT_V2", "GREATER_EQUAL": "SELECT_V2"}
    return total(g, (g.op(pick, [truth(g, kind, x, larger), x, y]) for kind, pick in kinds.items()))


FLOAT = {
    "smooth": unary("NEG", "EXP", "SIN", "COS", "SQUARE", "ELU"),
    "steps": unary("FLOOR", "CEIL", "ROUND", "SIGN", "ZEROS_LIKE"),
    "clamps": unary("RELU", "RELU_N1_TO_1", "RELU_0_TO_1"),
    "of positives": of_positives,
    "binary": binary,
    "with options": with_options,
    "selections": selections,
    **{
        kind: lambda g, x, y, kind=kind: truth(
            g, kind, truth(g, "LESS", x, y), g.constant([0]), options="Reducer"
        )
        for kind in ("REDUCE_ANY", "REDUCE_ALL")
    },
    **{
        kind: op(kind, [-1], options="Reducer")
        for kind in ("SUM", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD")
    },
    **{
        f"{kind}, corners {corners}, half {half}": resize(kind, corners, half)
        for kind in ("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR")
        for corners, half in ((False, False), (True, False), (False, True))
    },
    "AVERAGE_POOL_2D of all": op(
        "AVERAGE_POOL_2D",
        options="Pool2D",
        padding=VALID,
        fusedActivationFunction=RELU,
        strideW=1,
        strideH=1,
        filterWidth=6,
        filterHeight=6,
    ),
    "LOG_SOFTMAX": op("LOG_SOFTMAX"),
    "L2_NORMALIZATION": op("L2_NORMALIZATION", options="L2Norm"),
    "PADV2": lambda g, x, y: g.op("PADV2", [x, g.constant(PADDING, "int64"), g.floats([-7])]),
    "MIRROR_PAD": op("MIRROR_PAD", PADDING, options="MirrorPad", mode=1),
    "SPLIT": last_of("SPLIT", [3, None], "Split", numSplits=2),
    "SPLIT_V": last_of("SPLIT_V", [None, [1, -1], 3], "SplitV", numSplits=2),
    "UNPACK": last_of("UNPACK", [None], "Unpack", num=2),
    "PACK": pair("PACK", "Pack", valuesCount=2, axis=1),
    "SLICE": op("SLICE", [0, 1, 2, 0], [1, -1, 2, 3]),
    "TILE": op("TILE", [1, 2, 1, 2]),
    "REVERSE_V2": op("REVERSE_V2", [1]),
    "BROADCAST_TO": op("BROADCAST_TO", [2, 2, 6, 6, 4]),
    "SPACE_TO_DEPTH": op("SPACE_TO_DEPTH", options="SpaceToDepth", blockSize=2),
    "DEPTH_TO_SPACE": op("DEPTH_TO_SPACE", options="DepthToSpace", blockSize=2),
    "BATCH_TO_SPACE_ND": op("BATCH_TO_SPACE_ND", [2, 1], [[1, 0], [0, 2]]),
    "GATHER_ND": op("GATHER_ND", [[1, 3], [0, 2]]),
    "GATHER in batches": lambda g, x, y: g.op(
        "GATHER", [x, g.input(2, 3, dtype="int32")], None, "Gather", axis=1, batchDims=1
    ),
    "EXPAND_DIMS": lambda g, x, y: g.op(
        "SQUEEZE", [g.op("EXPAND_DIMS", [x, g.constant(1)])], None, "Squeeze"
    ),
    "EMBEDDING_LOOKUP": lookup,
    "ONE_HOT": one_hot,
    "ARG_MAX": index_of("ARG_MAX", "ArgMax", "int64"),
    "ARG_MIN": index_of("ARG_MIN", "ArgMin", "int32"),
    "logic": logic,
    "plain uint8": image_bytes,
    "integer FLOOR_DIV": whole("FLOOR_DIV"),
    "integer FLOOR_MOD": whole("FLOOR_MOD"),
    "64-bit MUL": whole("MUL", "int64", "Mul"),
    "LSTM": lstm(False, 0),
    "LSTM, time first and clipped": lstm(True, 0.3),
}
FLOAT16 = {
    "POW of a negative base": lambda g, x, y: g.op("POW", [x, g.floats(3)]),
    "PRELU": lambda g, x, y: g.op("PRELU", [x, g.floats(g.random.random((1, 1, 4)))]),
    "BATCH_MATMUL": lambda g, x, y: g.op(
        "BATCH_MATMUL", [x, g.weight(5, 4)[0]], None, "BatchMatMul", adjY=True
    ),
}
EXACT = {
    "SUB": lambda g, x, y: g.op("SUB", [number(g, [0.2, 1, -1, 2]), x], None, "Sub"),
    "PAD": op("PAD", PADDING),
    "RESHAPE": op("RESHAPE", [4, -1]),
    "TRANSPOSE": op("TRANSPOSE", [0, 3, 1, 2]),
    "CONCATENATION": pair("CONCATENATION", "Concatenation", axis=-1),
    "SPACE_TO_BATCH_ND": op("SPACE_TO_BATCH_ND", [2, 2], [[1, 1], [0, 2]]),
    "MAX_POOL_2D": op(
        "MAX_POOL_2D", options="Pool2D", strideW=2, strideH=1, filterWidth=3, filterHeight=2
    ),
    "STRIDED_SLICE": op(
        "STRIDED_SLICE",
        *([1, 1, 0, 0], [2, 5, 0, 4], [1, 2, 1, 3]),
        options="StridedSlice",
        endMask=4,
        shrinkAxisMask=1,
    ),
    "GATHER": lambda g, x, y: g.op(
        "GATHER", [x, g.input(2, 3, dtype="int64")], None, "Gather", axis=-2
    ),
}
ROUNDED = {
    "MUL": pair("MUL", "Mul", fusedActivationFunction=RELU6),
    "RELU6": op("RELU6"),
    "HARD_SWISH": op("HARD_SWISH"),
    "LOGISTIC": ranged("LOGISTIC", 1 / 256, -128),
    "TANH": ranged("TANH", 1 / 128, 0),
    "SOFTMAX": ranged("SOFTMAX", 1 / 256, -128, "Softmax", beta=0.7),
    "MEAN": op("MEAN", [1, 2], options="Reducer", keepDims=True),
    "AVERAGE_POOL_2D": pool("AVERAGE_POOL_2D", SAME),
    "MAX_POOL_2D with an activation": pool("MAX_POOL_2D", VALID),
    "TRANSPOSE_CONV": transposed_convolution,
}
CASES = {
    **{name: ("float", build, 0) for name, build in FLOAT.items()},
    **{f"float16 {name}": ("float16", build, 0) for name, build in FLOAT16.items()},
    **{f"int8 {name}": ("int8", build, 0) for name, build in EXACT.items()},
    **{f"int8 {name}, within a step": ("int8", build, 1) for name, build in ROUNDED.items()},
}


def every_case():
    model = Model()
    graph, ports = model.graph(), {}
    for form, build, _ in CASES.values():
        graph.form = form
        if form not in ports:
            ports[form] = graph.input(2, 6, 6, 4), graph.input(2, 6, 6, 4)
        graph.output(build(graph, *ports[form]))
    return model


@pytest.fixture(scope="module")
def outputs(tmp_path_factory):
    """Ours and LiteRT's, from a second call, which also sees the state that the first left."""
    folder = tmp_path_factory.mktemp("operators")
    path = every_case().save(folder / "operators.tflite")
    calls = random_inputs(path, 0), random_inputs(path, 1)
    flags = "--iree-opt-const-eval=false", "--verify=false"
    module = hoistcheck.compile(path, folder / "operators.vmfb", "stock", flags=flags).output
    pairs = zip(under_iree(module, *calls)[1], under_litert(path, *calls)[1], strict=True)
    return dict(zip(CASES, pairs, strict=True))


@pytest.mark.compiles
@pytest.mark.parametrize("case", CASES)
def test_an_operator_gives_what_litert_gives(outputs, case):
    assert_close(*outputs[case], steps=CASES[case][2])
