"""Generators of the operators that take each element by itself, and of the reductions."""

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from tests.generators.tflite.drawing import QUANTIZED, generates

FLOAT = ("float", "float")
INT8 = (*FLOAT, "int8")
BYTES = (*INT8, "uint8")
INTEGERS = ("plain int32", "plain int64")
_UNARY = {
    **dict.fromkeys(
        ("CEIL", "COS", "FLOOR", "LOG", "ROUND", "RSQRT", "SIN", "SQRT", "SQUARE"), FLOAT
    ),
    **dict.fromkeys(("ELU", "EXP", "GELU"), INT8),
    **dict.fromkeys(
        (
            "HARD_SWISH",
            "LEAKY_RELU",
            "LOGISTIC",
            "RELU",
            "RELU6",
            "RELU_0_TO_1",
            "RELU_N1_TO_1",
            "TANH",
        ),
        BYTES,
    ),
    **dict.fromkeys(("NEG", "ZEROS_LIKE"), FLOAT + INTEGERS),
    "ABS": (*INT8, "plain int32"),
    "SIGN": (*FLOAT, "plain int32", "plain float64"),
    "LOGICAL_NOT": ("plain bool",),
}
# What LiteRT's vector code makes of NaN here is an accident of its instructions.
_WITHOUT_SPECIALS = (
    "RELU",
    "HARD_SWISH",
    "GELU",
    "ELU",
    "TANH",
    "LOG",
    "EXP",
    "SIN",
    "COS",
    "RSQRT",
    "SQRT",
)
_RESULTS = {
    "LOGISTIC": {"scale": 1 / 256, "zero": -128},
    "TANH": {"scale": 1 / 128, "zero": 0},
    "EXP": {"scale": 0.2, "zero": -128},
}


def fused(draw):
    return {"fusedActivationFunction": draw.pick(0, 0, 1, 2, 3)}


@generates(*_UNARY)
def unary(draw):
    # The delegate's EXP is infinite from 88.4 on, where the true one has not yet overflowed.
    draw.delegates = draw.kind != "EXP"
    draw.forms(*_UNARY[draw.kind])
    x = draw.values(draw.shape(0), specials=not draw.kind.startswith(_WITHOUT_SPECIALS))
    if draw.kind in ("SIN", "COS"):
        # Further out, the default delegate's own reduction loses its digits.
        x = np.where(np.abs(x) < 1000, x, np.float32(3))
    if draw.kind == "LOGISTIC" and x.dtype.kind == "f":
        # It gives NaN for some large numbers.
        x = np.where(np.isfinite(x) & (np.abs(x) > 1e9), np.float32(-200), x)
    if draw.kind in ("SQRT", "RSQRT"):
        # Its estimate is off at the ends of the range.
        x = np.where((np.abs(x) < 1e37) & (np.abs(x) > 0), x, np.float32(2))
    options = {
        "GELU": ("Gelu", {"approximate": draw.chance()}),
        "LEAKY_RELU": ("LeakyRelu", {"alpha": draw.pick(0.2, 1.5)}),
    }
    name, fields = options.get(draw.kind, (None, {}))
    draw.tolerance.absolute = 0.2 * (
        draw.kind in ("GELU", "HARD_SWISH", "LOGISTIC", "SIN", "COS", "LOG")
    )
    draw.emit([draw.given(x)], draw.activation(**_RESULTS.get(draw.kind, {})), name, **fields)


def operands(draw, count=2, *, broadcasts=True, **options):
    shape = draw.shape(0)
    return [
        draw.values(
            draw.broadcast_from(shape) if broadcasts and draw.chance(0.6) else shape, **options
        )
        for _ in range(count)
    ]


@generates("ADD", "SUB", "MUL")
def arithmetic(draw):
    draw.forms(*BYTES, "int16", *INTEGERS)
    # With no activation, LiteRT's own kernels still clamp to the finite numbers.
    a, b = operands(draw, tame=True)
    inputs = [draw.given(a), draw.given(b, 0.3, scale=0.02, zero=11)]
    result = draw.activation(scale=0.05, zero=draw.between(-30, 30))
    fields = fused(draw) | ({"potScaleInt16": False} if draw.kind != "MUL" else {})
    draw.emit(inputs, result, draw.kind.title(), **fields)


@generates("DIV", "FLOOR_DIV", "FLOOR_MOD")
def division(draw):
    draw.forms(
        *FLOAT, "plain int32", *(("plain int16", "plain int8") if draw.kind != "DIV" else ())
    )
    a, b = operands(draw, specials=False)
    if draw.form == "float":
        a, b = np.clip(a, -1e15, 1e15), np.where(np.abs(b) > 1e-15, b, np.float32(0.1))
    else:
        b = np.where((b == 0) | (b == -1), 3, b).astype(b.dtype)
        if draw.chance(0.1):
            b.reshape(-1)[-1], draw.must_fail = 0, True
    draw.emit([draw.given(a), draw.given(b, 0.3)], None, *(["Div"] if draw.kind == "DIV" else []))


@generates("POW", "ATAN2")
def power(draw):
    draw.forms(*FLOAT, "plain int32" if draw.kind == "POW" else "plain float64")
    a, b = operands(draw, broadcasts=draw.kind == "POW", tame=draw.form == "plain int32")
    if draw.form == "plain int32":
        b = np.abs(b)
    elif draw.kind == "POW" and draw.chance(0.4):
        b = np.asarray(draw.pick(2, 3, 0.5, -1, -2, 0, 1.5), np.float32)
    if draw.kind == "POW" and draw.form == "float":
        # The default delegate makes a product of a constant power, which it clamps.
        a = np.clip(a, -1e10, 1e10)
    draw.tolerance.looser = 3
    draw.emit([draw.given(a), draw.given(b, 0.4)])


@generates("MAXIMUM", "MINIMUM", "SQUARED_DIFFERENCE", "ADD_N", "PRELU")
def binary(draw):
    forms = {
        "SQUARED_DIFFERENCE": (*INT8, "plain int32"),
        "ADD_N": (*FLOAT, "plain int32"),
        "PRELU": BYTES,
    }
    draw.forms(*forms.get(draw.kind, (*BYTES, "int16", *INTEGERS)))
    is_sum = draw.kind == "ADD_N"
    arrays = operands(
        draw, 2 + is_sum, broadcasts=not is_sum, tame=draw.kind in forms, specials=False
    )
    if draw.kind == "PRELU":
        arrays[1] = draw.values(draw.broadcast_from(list(arrays[0].shape)), tame=True)
    draw.tolerance.absolute = 3 * is_sum
    draw.emit(
        [draw.given(each, 0.2) for each in arrays],
        draw.activation(scale=0.2) if draw.kind in forms else None,
    )


@generates(
    "EQUAL",
    "NOT_EQUAL",
    "GREATER",
    "GREATER_EQUAL",
    "LESS",
    "LESS_EQUAL",
    "LOGICAL_AND",
    "LOGICAL_OR",
)
def comparison(draw):
    draw.forms(*(["plain bool"] if "LOGICAL" in draw.kind else (*BYTES, *INTEGERS)))
    draw.tolerance.steps = 0
    draw.emit([draw.given(each, 0.2) for each in operands(draw)], draw.tensor("bool"))


@generates("BITWISE_XOR", "RIGHT_SHIFT")
def bitwise(draw):
    draw.forms(*(f"plain {sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32)))
    draw.emit([draw.given(each, 0.2) for each in operands(draw)])


@generates("SELECT", "SELECT_V2")
def select(draw):
    draw.forms(*BYTES, *INTEGERS, "plain bool")
    shape, is_plain = draw.shape(), draw.kind == "SELECT"

    def operand_shape():
        return shape if is_plain else draw.broadcast_from(shape)

    condition = draw.random.random(draw.pick(shape, shape[:1]) if is_plain else operand_shape())
    condition = condition < 0.5
    both = [draw.given(draw.values(operand_shape())) for _ in range(2)]
    draw.emit([draw.setting(condition, "bool", 0.1), *both])


@generates("CAST")
def cast(draw):
    types = (
        "float32",
        "float32",
        "int8",
        "uint8",
        "int16",
        "uint16",
        "int32",
        "uint32",
        "int64",
        "bool",
        "float16",
        "float64",
    )
    draw.forms(f"plain {draw.pick(*types)}")
    x, target = draw.values(draw.shape(0), specials=False), draw.pick(*types)
    if (
        "float" in draw.form
        and "int" in target
        and (draw.form, target) != ("plain float32", "uint8")
    ):
        # C leaves a float that is out of range undefined.
        limits, wide = np.iinfo(target), x.astype(np.float64)
        x = np.where((wide >= limits.min * 0.99) & (wide <= limits.max * 0.99), x, 1).astype(
            x.dtype
        )
    draw.emit([draw.given(x)], draw.tensor(target))


@generates("QUANTIZE", "DEQUANTIZE")
def change_form(draw):
    start, target = (
        draw.pick(*QUANTIZED, "float" if draw.kind == "QUANTIZE" else "plain float16"),
        draw.pick("int8", "uint8"),
    )
    draw.forms(start)
    x = draw.given(
        np.clip(draw.values(draw.shape(), specials=False), -1000, 1000)
        if start == "float"
        else draw.values(draw.shape())
    )
    draw.forms("float" if draw.kind == "DEQUANTIZE" else "int8" if start == "int16" else target)
    draw.emit([x], draw.activation(scale=draw.pick(0.03, 0.05, 0.011), zero=draw.between(-30, 30)))


@generates("SUM", "MEAN", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD", "REDUCE_ALL", "REDUCE_ANY")
def reduction(draw):
    forms = {
        "REDUCE_PROD": FLOAT + INTEGERS,
        "REDUCE_ALL": ["plain bool"],
        "REDUCE_ANY": ["plain bool"],
    }
    draw.forms(*forms.get(draw.kind, BYTES + INTEGERS))
    shape, is_extreme = draw.shape(), draw.kind in ("REDUCE_MAX", "REDUCE_MIN")
    x = draw.values(shape, tame=not is_extreme, specials=False)
    if draw.kind == "REDUCE_PROD":
        x = (np.sign(x) + x / 50).astype(x.dtype)
    axes = [draw.axis(len(shape)) for _ in range(draw.between(1, 3))]
    draw.tolerance.absolute, draw.tolerance.looser = 0 if is_extreme else x.size**0.5, 2
    result = draw.activation(scale=0.3 if draw.kind == "SUM" else 0.03)
    draw.emit([draw.given(x), draw.setting(axes)], result, "Reducer", keepDims=draw.chance())


@generates("ARG_MAX", "ARG_MIN")
def position(draw):
    draw.forms(*BYTES, "plain int32", "plain bool")
    shape, kind = draw.shape(), draw.pick("int32", "int64")
    inputs = [
        draw.given(draw.values(shape, specials=False)),
        draw.setting(draw.axis(len(shape)), draw.pick("int32", "int64")),
    ]
    draw.tolerance.steps = 0
    draw.emit(
        inputs,
        draw.tensor(kind),
        draw.kind.title().replace("_", ""),
        outputType=getattr(schema.TensorType, kind.upper()),
    )


@generates("CUMSUM")
def running_sum(draw):
    draw.forms(*FLOAT, *INTEGERS)
    shape, draw.tolerance.absolute = draw.shape(), 5
    inputs = [draw.given(draw.values(shape, tame=True)), draw.setting(draw.axis(len(shape)))]
    draw.emit(inputs, None, "Cumsum", exclusive=draw.chance(), reverse=draw.chance())


@generates("SOFTMAX", "LOG_SOFTMAX", "L2_NORMALIZATION")
def along_rows(draw):
    draw.forms(*BYTES)
    x = draw.values(draw.shape(), tame=True)
    if draw.form == "float":
        x = x * np.float32(draw.pick(1, 10, 1000, 1e-9))
    draw.tolerance.absolute, draw.tolerance.looser = (
        draw.kind == "LOG_SOFTMAX",
        30 if np.abs(x).max() > 99 else 3,
    )
    match draw.kind:
        case "SOFTMAX":
            draw.tolerance.absolute = 1e-25
            draw.emit(
                [draw.given(x)],
                draw.activation(scale=1 / 256, zero=-128),
                "Softmax",
                beta=draw.pick(1.0, 1.0, 0.5),
            )
        case "LOG_SOFTMAX":
            draw.emit([draw.given(x)], draw.activation(scale=16 / 256, zero=127))
        case _:
            draw.emit([draw.given(x)], draw.activation(scale=1 / 128, zero=0), "L2Norm")


@generates("AVERAGE_POOL_2D", "MAX_POOL_2D", "L2_POOL_2D")
def pool(draw):
    draw.forms(*(FLOAT if draw.kind == "L2_POOL_2D" else (*BYTES, "int16")))
    taps = [draw.between(1, 4) for _ in range(2)]
    shape = [draw.between(1, 2), *(size + draw.pick(0, 0, 1, 4, 9) for size in taps), draw.size()]
    strides = {"strideH": draw.between(1, 3), "strideW": draw.between(1, 3)}
    draw.tolerance.absolute = 1
    x = draw.given(draw.values(shape, tame=True))
    draw.emit(
        [x],
        None,
        "Pool2D",
        padding=draw.between(0, 1),
        filterHeight=taps[0],
        filterWidth=taps[1],
        **strides,
        **fused(draw),
    )


@generates("LOCAL_RESPONSE_NORMALIZATION")
def local_response(draw):
    fields = {
        "radius": draw.between(0, 3),
        "bias": 1.5,
        "alpha": 0.3,
        "beta": draw.pick(0.5, 1.0, 0.75),
    }
    draw.emit(
        [draw.given(draw.values(draw.shape(4), tame=True))],
        None,
        "LocalResponseNormalization",
        **fields,
    )


@generates("DENSIFY")
def densify(draw):
    """Compressed rows, of single elements or of blocks."""
    rows, columns, block = draw.size(), draw.size(), draw.pick((), (1, 4), (2, 2))
    is_kept = draw.random.random((rows, columns)) < 0.4
    is_kept[0, 0] = True
    kept = draw.values([is_kept.sum(), *block], specials=False)
    levels = [schema.DimensionMetadataT() for _ in range(2 + len(block))]
    for level, size in zip(levels, (rows, 0, *block), strict=True):
        level.denseSize = size
    levels[1].format = schema.DimensionType.SPARSE_CSR
    tables = np.r_[0, is_kept.sum(1).cumsum()], np.nonzero(is_kept)[1]
    for name, numbers in zip(("arraySegments", "arrayIndices"), tables, strict=True):
        vector = schema.Int32VectorT()
        vector.values = numbers.tolist()
        vars(levels[1]).update({name: vector, f"{name}Type": schema.SparseIndexVector.Int32Vector})
    shape = np.multiply((rows, columns), block or 1).tolist()
    tensor = draw.table.tensors[stored := draw.given(kept, 1)]
    tensor.shape, tensor.sparsity = shape, schema.SparsityParametersT()
    tensor.sparsity.traversalOrder = list(range(len(levels)))
    tensor.sparsity.blockMap, tensor.sparsity.dimMetadata = list(range(len(block))), levels
    dense = draw.op("DENSIFY", [stored], draw.activation(shape))
    draw.output(draw.op("ADD", [dense, draw.given(draw.values(shape, tame=True), 0)]))
