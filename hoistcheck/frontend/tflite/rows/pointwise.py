"""Operators that take each element by itself."""

import math
from functools import reduce

import numpy as np

from hoistcheck.frontend.tflite import numbers
from hoistcheck.frontend.tflite.calls import Call, Row
from hoistcheck.lowering import arithmetic, maths, moves, readback
from hoistcheck.lowering.casts import cast, round_to_even, widened
from hoistcheck.lowering.elements import BOOL, I8, I32
from hoistcheck.lowering.errors import MisfitError, UnsupportedError
from hoistcheck.lowering.scalars import Scalar, where
from hoistcheck.lowering.structured import Formula, elementwise, full
from hoistcheck.lowering.tensors import Tensor


def _apply(call: Call, formula: Formula) -> Tensor:
    return call.result(elementwise(formula, *map(call.real, range(len(call.values)))))


def _plain(formula: Formula) -> Row:
    return Row(lambda call: _apply(call, formula))


def _real(formula: Formula) -> Row:
    def checked(*elements: Scalar) -> Scalar:
        if not elements[0].element.is_float:
            raise UnsupportedError("its integers have no scale")
        return formula(*elements)

    return _plain(checked)


def _add(call: Call, sign: int) -> Tensor:
    """Adds or subtracts 8-bit tensors in fixed point, as LiteRT's default delegate does."""
    tensors = call.input(0), call.input(1), call.output
    formula = Scalar.__add__ if sign > 0 else Scalar.__sub__
    if not all(map(numbers.is_8_bit, tensors)):
        return _apply(call, formula)
    (a_scale, a_zero), (b_scale, b_zero), (y_scale, y_zero) = map(numbers.scale_and_zero, tensors)
    ratios = np.array([a_scale, sign * b_scale]) / y_scale
    # The larger factor gets 21 bits, which leaves room for two products and their zero points.
    shift = 21 - int(np.frexp(np.abs(ratios).max())[1])
    if not 13 <= shift <= 30:
        return _apply(call, formula)
    a_factor, b_factor = (int(factor) for factor in np.rint(np.ldexp(ratios, shift)))
    bias = (1 << shift - 1) - a_factor * a_zero - b_factor * b_zero
    low, high = numbers.stored_range(call.output, call.activation)

    def total(a: Scalar, b: Scalar) -> Scalar:
        steps = (cast(a, I32) * a_factor + cast(b, I32) * b_factor + bias) >> shift
        return cast((steps + y_zero).clamp(low, high), I8)

    return elementwise(total, call[0], call[1])


def _divide(call: Call) -> Tensor:
    return call.result(arithmetic.divide(call.real(0), call.real(1)))


def _floor_divide(call: Call) -> Tensor:
    a, b = call.real(0), call.real(1)
    if b.element.is_float and not a.is_empty:
        readback.require_each(lambda y: y.differs(0), b, cause="it divides by zero")
    return call.result(arithmetic.floor_divide(a, b))


def _power(call: Call) -> Tensor:
    if not call.real(1).element.is_float:
        readback.require_each(lambda y: y >= 0, call[1], cause="an integer's exponent is negative")
        return _apply(call, lambda x, y: maths.whole_power(x, y, 31))
    return _apply(call, maths.power)


def _cast(call: Call) -> Tensor:
    """A cast reads and writes the stored numbers, whatever their scale. A float saturates."""
    element = numbers.outer_type(call.output)

    def formula(x: Scalar) -> Scalar:
        if not x.element.is_float or not element.is_integer:
            return cast(x, element)
        x, (low, high) = widened(x), element.limits
        inside = cast(where((x > low) & (x < high), x, 0), element)
        return where(x >= high, high, where(x <= low, low, inside))

    return numbers.flipped(
        elementwise(formula, numbers.flipped(call[0], call.input(0))), call.output
    )


def _select(call: Call) -> list[Tensor]:
    """SELECT takes a vector as a condition for each row."""
    condition = call[0]
    if condition.element != BOOL:
        raise MisfitError(f"its condition is {condition.element}")
    if call.operator.kind == "SELECT" and condition.rank == 1 and call[1].rank > 1:
        condition = moves.along(condition, 0, call[1].rank)
    (found,) = call.moved(lambda a, b: elementwise(where, condition, a, b), 1, 2)
    # LiteRT leaves a result of one element in whatever shape the file gives it.
    is_single = found.count == 1 and math.prod(call.output.shape) == 1
    return [moves.reshape(found, call.output.shape) if is_single else found]


def _leaky(call: Call) -> Tensor:
    return _apply(call, lambda x: where(x < 0, x * call.option("alpha"), x))


def _shift(x: Scalar, y: Scalar) -> Scalar:
    return x >> y.clamp(0, x.element.bits - 1)


def _zeros_like(call: Call) -> Tensor:
    return numbers.flipped(full(call[0].shape, 0, numbers.outer_type(call.output)), call.output)


ROWS = {
    "ABS": _plain(abs),
    "ADD": Row(lambda call: _add(call, 1)),
    "ADD_N": _plain(lambda *elements: reduce(Scalar.__add__, elements)),
    "ATAN2": _real(maths.atan2),
    "BITWISE_XOR": _plain(Scalar.__xor__),
    "CAST": Row(_cast),
    "CEIL": _real(maths.ceil),
    "COS": _real(maths.cos),
    "DENSIFY": Row(lambda call: call[0]),
    "DEQUANTIZE": Row(lambda call: call.moved(lambda x: x, 0)),
    "DIV": Row(_divide),
    "ELU": _real(lambda x: where(x < 0, maths.expm1(x), x)),
    "EQUAL": _plain(Scalar.equals),
    "EXP": _real(maths.exp),
    "FLOOR": _real(maths.floor),
    "FLOOR_DIV": Row(_floor_divide),
    "FLOOR_MOD": Row(
        lambda call: call.result(arithmetic.remainder(call.real(0), call.real(1), floored=True))
    ),
    "GELU": Row(
        lambda call: _apply(call, maths.gelu_tanh if call.option("approximate") else maths.gelu)
    ),
    "GREATER": _plain(Scalar.__gt__),
    "GREATER_EQUAL": _plain(Scalar.__ge__),
    "HARD_SWISH": _real(lambda x: x * (x * (1 / 6) + 0.5).max(0).min(1)),
    "LEAKY_RELU": Row(_leaky),
    "LESS": _plain(Scalar.__lt__),
    "LESS_EQUAL": _plain(Scalar.__le__),
    "LOG": _real(maths.log),
    "LOGICAL_AND": _plain(Scalar.__and__),
    "LOGICAL_NOT": _plain(Scalar.__invert__),
    "LOGICAL_OR": _plain(Scalar.__or__),
    "LOGISTIC": _real(maths.sigmoid),
    "MAXIMUM": _plain(Scalar.max),
    "MINIMUM": _plain(Scalar.min),
    "MUL": _plain(Scalar.__mul__),
    "NEG": _plain(Scalar.__neg__),
    "NOT_EQUAL": _plain(Scalar.differs),
    "POW": Row(_power),
    "PRELU": _real(lambda x, slope: where(x < 0, x * slope, x)),
    "QUANTIZE": Row(
        lambda call: call.moved(lambda x: x, 0),
        "a result of 32 bits, or with a scale for each channel",
    ),
    "RELU": _plain(lambda x: x.max(0)),
    "RELU6": _plain(lambda x: x.max(0).min(6)),
    "RELU_0_TO_1": _plain(lambda x: x.max(0).min(1)),
    "RELU_N1_TO_1": _plain(lambda x: x.max(-1).min(1)),
    "RIGHT_SHIFT": _plain(_shift),
    "ROUND": _real(round_to_even),
    "RSQRT": _real(lambda x: 1 / maths.sqrt(x)),
    "SELECT": Row(_select),
    "SELECT_V2": Row(_select),
    "SIGN": _plain(maths.sign),
    "SIN": _real(maths.sin),
    "SQRT": _real(maths.sqrt),
    "SQUARE": _plain(lambda x: x * x),
    "SQUARED_DIFFERENCE": _plain(lambda a, b: (a - b) * (a - b)),
    "SUB": Row(lambda call: _add(call, -1)),
    "TANH": _real(maths.tanh),
    "ZEROS_LIKE": Row(_zeros_like),
}
