"""Generators of the operators that take each element by itself."""

import numpy as np

from tests.frontend.onnx.support import TYPES, onnx_type
from tests.generators.onnx.drawing import ANY, FLOATS, INTEGERS, NUMBERS, generates

FLOAT8 = ("e4m3", "e4m3uz", "e5m2", "e5m2uz")
_ATTRIBUTES = {
    **dict.fromkeys(("Celu", "Elu", "LeakyRelu", "Swish", "ThresholdedRelu"), ("alpha",)),
    "HardSigmoid": ("alpha", "beta"),
    "Selu": ("alpha", "gamma"),
    "Shrink": ("bias", "lambd"),
}
# onnxruntime computes these to an absolute error, so that a small result has few right digits.
_CANCELLING = (
    "Celu",
    "Elu",
    "Selu",
    "Gelu",
    "HardSigmoid",
    "HardSwish",
    "Sigmoid",
    "Mish",
    "Swish",
    "Erf",
)


@generates(
    *(
        "Abs",
        "Acos",
        "Acosh",
        "Asin",
        "Asinh",
        "Atan",
        "Atanh",
        "BitwiseNot",
        "Ceil",
        "Cos",
        "Cosh",
        "Exp",
    ),
    *(
        "Expm1",
        "Floor",
        "IsNaN",
        "Log",
        "Log1p",
        "Neg",
        "Not",
        "Reciprocal",
        "Relu",
        "Round",
        "Sign",
        "Sin",
    ),
    *("Sinh", "Softplus", "Softsign", "Sqrt", "Tan", "Tanh", "IsInf", *_CANCELLING, *_ATTRIBUTES),
)
def unary(draw):
    kind = draw.kind(FLOATS if draw.op_type in ("Erf", "Shrink") else ANY)
    settings = {name: float(draw.rng.uniform(0.1, 2)) for name in _ATTRIBUTES.get(draw.op_type, ())}
    if draw.op_type == "IsInf":
        settings = {f"detect_{name}": draw.between(0, 1) for name in ("positive", "negative")}
    if draw.op_type == "Gelu":
        settings = {"approximate": draw.pick("none", "tanh")}
    draw.tolerance.absolute = 0.1 * (draw.op_type in _CANCELLING)
    if draw.op_type == "Swish" and kind == "f32":
        # There, that error is multiplied by the input.
        draw.by_definition()
    if kind == "f64" and draw.op_type in (
        "Erf",
        "Gelu",
        "HardSwish",
        "HardSigmoid",
        "Selu",
    ):
        draw.tolerance.looser = 1e5  # The references compute these with float32 constants.
    draw.tolerance.exact = draw.op_type in ("Abs", "Ceil", "Floor", "Neg", "Round")
    values = draw.hostile(kind, draw.shape())
    if kind == "f64" and draw.op_type == "Shrink":
        draw.by_definition()  # onnxruntime computes it in float32.
    if kind == "f64" and draw.op_type == "Softplus":
        draw.oracle = lambda: [np.logaddexp(values, 0)]  # The evaluator's exponential overflows.
    x = draw.given(values)
    draw.emit(x, **draw.sometimes(**settings))


def operands(draw, kinds, make=None):
    shape, make = draw.shape(), make or draw.hostile
    shapes = [draw.broadcast_from(shape) if draw.chance(0.6) else shape for _ in kinds]
    return [make(kind, each) for kind, each in zip(kinds, shapes, strict=True)]


@generates(
    *("Add", "And", "BitwiseAnd", "BitwiseOr", "BitwiseXor", "Equal", "Greater", "GreaterOrEqual"),
    *("Less", "LessOrEqual", "Mul", "Or", "Sub", "Xor"),
)
def binary(draw):
    draw.tolerance.exact = True
    draw.emit(*(draw.given(each, 0.25) for each in operands(draw, [draw.kind(ANY)] * 2)))


@generates("Max", "Min", "Mean", "Sum")
def variadic(draw):
    draw.opsets(8)
    make = draw.hostile if draw.op_type in ("Max", "Min") else draw.sprinkled
    draw.tolerance.absolute = 3 * (make != draw.hostile)
    draw.emit(*map(draw.given, operands(draw, [draw.kind(NUMBERS)] * draw.between(1, 4), make)))


@generates("Div", "Mod")
def division(draw):
    kind = draw.kind([each for each in NUMBERS if each != "f64" or draw.op_type == "Div"])
    a, b = operands(draw, [kind] * 2)
    if kind in INTEGERS:
        # The reference traps where the quotient overflows.
        b = np.where(
            (b == 0) | ((b.astype(object) == -1) & bool((a == np.iinfo(a.dtype).min).any())), 3, b
        ).astype(a.dtype)
        if a.size and b.size and draw.chance(0.05):
            b.reshape(-1)[-1], draw.must_fail, draw.oracle = 0, True, list
    fmod = (
        None
        if draw.op_type == "Div"
        else int(kind in FLOATS or (kind not in ("s64", "u64") and draw.chance()))
    )
    draw.emit(draw.given(a), draw.given(b, 0.3), fmod=fmod)


@generates("Pow")
def power(draw):
    kind = draw.kind((*FLOATS, "s32", "s64"))
    other = kind if draw.opset < 12 or draw.chance() else draw.pick("f32", "s32", "s64")
    a, b = operands(draw, [kind, other], draw.hostile if kind in FLOATS else draw.tame)
    if kind in INTEGERS:
        b = np.abs(np.round(b))
    elif draw.chance(0.4):
        b = np.asarray(draw.pick(2, 3, 0.5, -1, -2, 0, 1, 1.5, -0.5, 5, 200)).astype(b.dtype)
    if other == "s64":
        b = np.clip(b, -(2**53), 2**53)  # The reference takes a larger exponent to be even.
    draw.tolerance.looser = 3
    draw.emit(draw.given(a), draw.given(b, 0.5))


@generates("BitShift")
def shift(draw):
    kind = draw.kind(INTEGERS)
    a, b = operands(draw, [kind] * 2)
    b = np.asarray(b % (8 * b.itemsize), b.dtype)
    draw.emit(draw.given(a), draw.given(b, 0.4), direction=draw.pick("LEFT", "RIGHT"))


@generates("PRelu")
def prelu(draw):
    kind, shape = draw.kind(FLOATS), draw.shape()
    draw.emit(
        draw.given(draw.hostile(kind, shape)),
        draw.given(draw.tame(kind, draw.broadcast_from(shape)), 0.6),
    )


@generates("Where")
def where(draw):
    draw.emit(*map(draw.given, operands(draw, ["bool", *[draw.kind(ANY, 1)] * 2])))


@generates("Clip")
def clip(draw):
    kind = draw.kind(NUMBERS)
    x, bounds = draw.given(draw.hostile(kind, draw.shape())), draw.tame(kind, 2)
    if draw.opset < 11:
        draw.emit(x, min=float(bounds.min()), max=float(bounds.max()))
        return
    # onnxruntime takes a bound that is left out for the greatest finite number.
    is_finite = kind in INTEGERS
    draw.emit(
        x,
        *(draw.given(each, 0.6) if not is_finite or draw.chance(0.8) else None for each in bounds),
    )


@generates("Cast", "CastLike")
def cast(draw):
    draw.opsets(21, 23)
    start, target = (
        draw.pick(*ANY, "bf16", draw.pick(*FLOAT8), draw.pick("s4", "u4")) for _ in range(2)
    )
    if start in ("s4", "u4", *FLOAT8) or target in ("s4", "u4", *FLOAT8):
        start, target = draw.pick((start, "f32"), ("f32", target), ("f16", target))
    x = draw.hostile(start, draw.shape())
    if target in (*INTEGERS, "s4", "u4") and "float" in x.dtype.name:
        # C leaves a float that is out of range undefined.
        low, high = (
            (0, 7)
            if target in ("s4", "u4")
            else np.clip(np.iinfo(TYPES[target]).min, -(2.0**60), 0),
            0,
        )
        low, high = (
            (0, 7)
            if target in ("s4", "u4")
            else (low, min(np.iinfo(TYPES[target]).max * 0.99, 2.0**60))
        )
        wide = x.astype(np.float64)
        x = np.where(
            (wide >= low) & (wide <= high), np.round(wide) if target[1] == "4" else wide, 1
        ).astype(x.dtype)
    saturate = draw.between(0, 1) if target in FLOAT8 else None
    draw.tolerance.exact = start != "f64" or target != "f16"
    if draw.op_type == "Cast":
        found = draw.op("Cast", draw.given(x), to=onnx_type(target), saturate=saturate)
    else:
        found = draw.op("CastLike", draw.given(x), draw.const([0], target), saturate=saturate)
    # Widening it again shows a rounding that is left out.
    draw.output(
        found if target in ANY and draw.chance(0.7) else draw.op("Cast", found, to=onnx_type("f32"))
    )


@generates("BitCast")
def bit_cast(draw):
    kinds = draw.pick(
        ("u8", "s8"), ("u16", "s16", "f16"), ("u32", "s32", "f32"), ("u64", "s64", "f64")
    )
    draw.emit(
        draw.given(draw.hostile(draw.pick(*kinds), draw.shape())), to=onnx_type(draw.pick(*kinds))
    )
