"""Operators that take each element by itself."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import reduce

import numpy as np

from hoistcheck.frontend.onnx.nodes import Node, Row, element_for
from hoistcheck.lowering import arithmetic, casts, maths, moves, scalars, tensors
from hoistcheck.lowering.casts import cast, widened
from hoistcheck.lowering.elements import (
    BOOL,
    F16,
    F32,
    F64,
    POWERS_OF_TWO,
    U8,
    Element,
    arithmetic_type,
    unsigned,
)
from hoistcheck.lowering.errors import MisfitError, UnsupportedError
from hoistcheck.lowering.scalars import Scalar, where
from hoistcheck.lowering.structured import Formula, elementwise
from hoistcheck.lowering.tensors import Tensor


def apply(formula: Formula, *operands: Tensor) -> Tensor:
    """Applies a formula, in float32 for narrower floats. A float result has the first's type."""
    element = operands[0].element

    def rounded(*elements: Scalar) -> Scalar:
        found = formula(*map(widened, elements))
        return cast(found, element) if found.element == arithmetic_type(element) else found

    return elementwise(rounded, *operands)


def _operands(node: Node) -> list[Tensor]:
    """Before opset 7, an attribute said which axes the second input lines up with."""
    first, *others = node[0], *node.inputs[1:]
    node.ignore("broadcast")
    if node.opset < 7 and others and (axis := node.get("axis")) is not None:
        after = first.rank - first.axis(axis) - others[0].rank
        others[0] = moves.reshape(others[0], (*others[0].shape, *[1] * after))
    if any(each.element != first.element for each in others):
        raise MisfitError(
            f"its inputs are {' and '.join(str(x.element) for x in (first, *others))}"
        )
    return [first, *others]


def _plain(formula: Formula) -> Row:
    return Row(lambda node: apply(formula, *_operands(node)))


def _real(formula: Formula, **defaults: float) -> Row:
    """A function of one float, and of some attributes."""

    def lower(node: Node) -> Tensor:
        if not node[0].element.is_float:
            raise UnsupportedError(f"its input is {node[0].element}")
        settings = [node.get(name, default) for name, default in defaults.items()]
        return apply(lambda x: formula(x, *settings), node[0])

    return Row(lower)


def _rounding(formula: Formula) -> Row:
    return _plain(lambda x: formula(x) if x.element.is_float else x)


def _joined(combine: Callable[[Scalar, Scalar], Scalar]) -> Row:
    return _plain(lambda *elements: reduce(combine, elements))


def power(x: Scalar, y: Scalar) -> Scalar:
    """An integer to a negative power is rounded towards zero."""
    if x.element.is_float:
        found = maths.power(x, cast(y, x.element))
        if y.element.is_float or y.number is not None:
            return found
        # A large odd exponent becomes even as a float.
        return where((y & 1).differs(0), maths.with_sign(found, x), found)
    if y.element.is_float:
        return cast(maths.power(cast(x, F64), cast(y, F64)), x.element)
    bits = 6 if y.number is None else min(int(abs(y.number)).bit_length(), 6)
    found = maths.whole_power(x, abs(y) & 63, bits)
    return where(
        (abs(x) > 1) & ((y < 0) | (y > 63)), 0, where(x.equals(0) & y.differs(0), 0, found)
    )


def _shift(node: Node) -> Tensor:
    """A shift by the type's width or more, or by a negative number, leaves only the sign."""
    is_left = node.choice("direction", {"LEFT": True, "RIGHT": False}, None)

    def shifted(x: Scalar, y: Scalar) -> Scalar:
        last = x.element.bits - 1
        count = scalars.reinterpreted(y, unsigned(last + 1))
        by = scalars.reinterpreted(count.min(last), x.element)
        if not is_left and x.element.kind == "signed":
            return x >> by
        return where(count <= last, x << by if is_left else x >> by, 0)

    return elementwise(shifted, *_operands(node))


def clip(x: Scalar, low: scalars.Operand | None, high: scalars.Operand | None) -> Scalar:
    """NaN stays, and a bound that is NaN does nothing."""
    if low is not None:
        x = where(x < low, low, x)
    return x if high is None else where(x > high, high, x)


def _clip(node: Node) -> Tensor:
    x, bounds = node[0], []
    for index, name in enumerate(("min", "max"), 1):
        given, number = node.optional(index), node.get(name)
        if given is None and number is not None:
            given = tensors.constant(number, arithmetic_type(x.element))
        bounds.append(given and moves.reshape(given, ()))

    def formula(element: Scalar, *others: Scalar) -> Scalar:
        rest = iter(others)
        return clip(element, *(None if each is None else next(rest) for each in bounds))

    return apply(formula, x, *filter(None, bounds))


def _cast_to(node: Node, element: Element) -> Tensor:
    x, saturate = node[0], bool(node.get("saturate", 1))
    rounding = node.choice("round_mode", ("up", "down", "nearest"), "up")
    if x.element == element:
        return x
    if element == POWERS_OF_TWO:
        return elementwise(
            lambda e: replace(casts.to_power(cast(e, F32), rounding, saturate), element=element), x
        )
    return elementwise(lambda each: cast(each, element, saturate=saturate), x)


def _bit_cast(node: Node) -> Tensor:
    x, element = node[0], element_for(node.required("to"))
    widths = {8 if each == BOOL else each.bits for each in (x.element, element)}
    if len(widths) > 1 or any(
        each.bits in (2, 4) or each == POWERS_OF_TWO for each in (x.element, element)
    ):
        raise UnsupportedError(f"it turns {x.element} into {element}")

    def formula(each: Scalar) -> Scalar:
        each = cast(each, U8) if x.element == BOOL else each
        found = scalars.reinterpreted(each, U8 if element == BOOL else element)
        return cast(found, element)

    return elementwise(formula, x)


def _is_infinite(node: Node) -> Tensor:
    signs = [
        sign for sign, name in ((1, "positive"), (-1, "negative")) if node.get(f"detect_{name}", 1)
    ]
    wanted = [sign * math.inf for sign in signs] or [math.nan]
    return apply(lambda x: reduce(Scalar.__or__, map(x.equals, wanted)), node[0])


def _gelu(node: Node) -> Tensor:
    return apply(
        node.choice("approximate", {"none": maths.gelu, "tanh": maths.gelu_tanh}, "none"), node[0]
    )


def _sign(x: Scalar) -> Scalar:
    """onnxruntime gives 0 for a NaN in float16, and keeps any other."""
    found = maths.sign(widened(x))
    return cast(where(maths.is_nan(found), 0, found) if x.element == F16 else found, x.element)


def _shrink(node: Node) -> Tensor:
    bias, bound = node.get("bias", 0.0), node.get("lambd", 0.5)

    def formula(x: Scalar) -> Scalar:
        real = x if x.element.is_float else cast(x, F32)
        return cast(
            where(real < -bound, real + bias, where(real > bound, real - bias, 0)), x.element
        )

    return apply(formula, node[0])


def _error_function(x: Scalar) -> Scalar:
    return maths.erf(x) if x.element.is_float else cast(maths.erf(cast(x, F32)), x.element)


def _prelu(node: Node) -> Tensor:
    x, slope = node[0], node[1]
    if node.opset < 7 and slope.rank == 1 and x.rank > 2:
        slope = moves.along(slope, 1, x.rank)
    return apply(lambda each, by: where(each > 0, each, each * by), x, slope)


def _where(node: Node) -> Tensor:
    if node[0].element != BOOL:
        raise MisfitError(f"its condition is {node[0].element}")
    return elementwise(where, node[0], node[1], node[2])


ACTIVATIONS: dict[str, tuple[Formula, dict[str, float]]] = {
    "Affine": (lambda x, alpha, beta: x * alpha + beta, {"alpha": 1.0, "beta": 0.0}),
    "Celu": (lambda x, alpha: where(x > 0, x, maths.expm1(x / alpha) * alpha), {"alpha": 1.0}),
    "Elu": (lambda x, alpha: where(x < 0, maths.expm1(x) * alpha, x), {"alpha": 1.0}),
    "HardSigmoid": (
        lambda x, alpha, beta: (x * alpha + beta).max(0).min(1),
        {"alpha": 0.2, "beta": 0.5},
    ),
    "HardSwish": (lambda x: x * (x * (1 / 6) + 0.5).max(0).min(1), {}),
    "LeakyRelu": (lambda x, alpha: where(x < 0, x * alpha, x), {"alpha": float(np.float32(0.01))}),
    "Mish": (lambda x: x * maths.tanh(maths.softplus(x)), {}),
    "ParametricSoftplus": (
        lambda x, alpha, beta: maths.softplus(x * beta) * alpha,
        {"alpha": 1.0, "beta": 1.0},
    ),
    "Relu": (lambda x: x.max(0), {}),
    "ScaledTanh": (
        lambda x, alpha, beta: maths.tanh(x * beta) * alpha,
        {"alpha": 1.0, "beta": 1.0},
    ),
    "Selu": (
        lambda x, alpha, gamma: where(x > 0, x, maths.expm1(x) * alpha) * gamma,
        {"alpha": 1.67326319217681884765625, "gamma": 1.05070102214813232421875},
    ),
    "Sigmoid": (maths.sigmoid, {}),
    "Softplus": (maths.softplus, {}),
    "Softsign": (lambda x: x / (abs(x) + 1), {}),
    "Swish": (lambda x, alpha: x * maths.sigmoid(x * alpha), {"alpha": 1.0}),
    "Tanh": (maths.tanh, {}),
    "ThresholdedRelu": (lambda x, alpha: where(x > alpha, x, 0), {"alpha": 1.0}),
}
"""Each with its attributes and their defaults. Recurrent layers name these too."""

_ONLY_IN_LAYERS = ("Affine", "ParametricSoftplus", "ScaledTanh")
_FUNCTIONS = (
    *("Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Cos", "Cosh", "Exp", "Expm1", "Log"),
    *("Log1p", "Sin", "Sinh", "Sqrt", "Tan"),
)

ROWS = {
    **{name: _real(getattr(maths, name.lower())) for name in _FUNCTIONS},
    **{
        name: _real(formula, **defaults)
        for name, (formula, defaults) in ACTIVATIONS.items()
        if name not in _ONLY_IN_LAYERS
    },
    "Abs": _plain(abs),
    "Add": _plain(Scalar.__add__),
    "And": _plain(Scalar.__and__),
    "BitCast": Row(_bit_cast, "types of under 8 bits"),
    "BitShift": Row(_shift),
    "BitwiseAnd": _plain(Scalar.__and__),
    "BitwiseNot": _plain(Scalar.__invert__),
    "BitwiseOr": _plain(Scalar.__or__),
    "BitwiseXor": _plain(Scalar.__xor__),
    "Cast": Row(lambda node: _cast_to(node, element_for(node.required("to")))),
    "CastLike": Row(lambda node: _cast_to(node, node[1].element)),
    "Ceil": _rounding(maths.ceil),
    "Clip": Row(_clip),
    "Div": Row(lambda node: arithmetic.divide(*_operands(node))),
    "Equal": _plain(Scalar.equals),
    "Erf": _plain(_error_function),
    "Floor": _rounding(maths.floor),
    "Gelu": Row(_gelu),
    "Greater": _plain(Scalar.__gt__),
    "GreaterOrEqual": _plain(Scalar.__ge__),
    "IsInf": Row(_is_infinite),
    "IsNaN": _plain(maths.is_nan),
    "Less": _plain(Scalar.__lt__),
    "LessOrEqual": _plain(Scalar.__le__),
    "Max": _joined(Scalar.max),
    "Mean": _plain(lambda *elements: reduce(Scalar.__add__, elements) / len(elements)),
    "Min": _joined(Scalar.min),
    "Mod": Row(
        lambda node: arithmetic.remainder(*_operands(node), floored=not node.get("fmod")), "float64"
    ),
    "Mul": _plain(Scalar.__mul__),
    "Neg": _plain(Scalar.__neg__),
    "Not": _plain(Scalar.__invert__),
    "Or": _plain(Scalar.__or__),
    "Pow": Row(lambda node: apply(power, node[0], node[1])),
    "PRelu": Row(_prelu),
    "Reciprocal": _real(lambda x: 1 / x),
    "Relu": _plain(lambda x: x.max(0)),
    "Round": _rounding(casts.round_to_even),
    "Shrink": Row(_shrink),
    "Sign": Row(lambda node: elementwise(_sign, node[0])),
    "Sub": _plain(Scalar.__sub__),
    "Sum": _joined(Scalar.__add__),
    "Where": Row(_where),
    "Xor": _plain(Scalar.__xor__),
}
