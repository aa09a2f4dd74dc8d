"""Operators that the converter lacks in some form, computes otherwise than LiteRT, or slowly."""

from math import prod

import numpy as np

from hoistcheck.frontend.tflite import numbers
from hoistcheck.frontend.tflite.function import Function, Value, element_type, tensor_type
from hoistcheck.frontend.tflite.graph import Operator, Tensor


def cast(function: Function, operator: Operator) -> list[Value]:
    """A cast reads and writes the stored numbers, whatever their scale."""
    (x,), (y,) = operator.given, operator.outputs
    value = numbers.flipped(function, function.stored(x), x)
    element = element_type(y.dtype)
    if element != value.element:
        unsigned = x.was_unsigned or x.dtype.kind in "ub"
        value = function.map("cast_unsigned" if unsigned else "convert", element, value)
    return [numbers.flipped(function, value, y)]


def add(function: Function, operator: Operator) -> list[Value] | None:
    """Adds or subtracts 8-bit tensors in fixed point, as LiteRT's default delegate does."""
    (a, b), (y,) = operator.given, operator.outputs
    if not all(map(_is_8_bit, (a, b, y))):
        return None
    (a_scale, a_zero), (b_scale, b_zero), (y_scale, y_zero) = map(numbers.scale_and_zero, (a, b, y))
    ratios = np.array([a_scale, b_scale if operator.kind == "ADD" else -b_scale]) / y_scale
    # The larger factor gets 21 bits, which leaves room for two products and their zero points.
    shift = 21 - int(np.frexp(np.abs(ratios).max())[1])
    if not 13 <= shift <= 30:
        return None
    a_factor, b_factor = (int(factor) for factor in np.rint(np.ldexp(ratios, shift)))
    low, high = numbers.stored_range(y, numbers.activation_of(operator.options))
    settings = {
        "x_factor": a_factor,
        "other_factor": b_factor,
        "bias": (1 << (shift - 1)) - a_factor * a_zero - b_factor * b_zero,
        "shift": shift,
        "zero_point": y_zero,
        "low": low,
        "high": high,
    }
    operands = {name: np.int32(number) for name, number in settings.items()}
    return [function.map("add", "i8", function.stored(a), other=function.stored(b), **operands)]


def _is_8_bit(tensor: Tensor) -> bool:
    return tensor.dtype == np.int8 and bool(tensor.quantization) and not tensor.is_per_channel


def mean(function: Function, operator: Operator) -> list[Value] | None:
    """Averages over whole axes in one dispatch, where the converter takes three."""
    x, (y,), axes = operator.given[0], operator.outputs, _averaged_axes(operator)
    if not axes:
        return None
    count, activation = prod(x.shape[n] for n in axes), numbers.activation_of(operator.options)
    if _is_8_bit(x) and _is_8_bit(y) and count < 2**23:
        (x_scale, x_zero), (y_scale, _) = numbers.scale_and_zero(x), numbers.scale_and_zero(y)
        result = function.map(
            "requantize",
            "i8",
            _sum(function, function.stored(x), axes, "i32"),
            bias=np.int32(-x_zero * count),
            scale=np.float32(x_scale / y_scale / count),
            **numbers.rounding(y, activation),
        )
    elif x.as_float().dtype == np.float32:
        sums = _sum(function, numbers.real(function, x), axes, "f32")
        means = function.map("scale", "f32", sums, scale=np.float32(1 / count))
        result = numbers.narrowed(function, numbers.activated(function, means, activation), y)
    else:
        return None
    return [function.reshaped(result, y.shape)]


def _averaged_axes(operator: Operator) -> set[int]:
    """Returns none for a pool whose window moves."""
    x, options = operator.given[0], operator.options
    if operator.kind == "MEAN":
        axes = operator.given[1].data
        return set() if axes is None else {int(axis) % len(x.shape) for axis in axes.flat}
    covers = (options.filterHeight, options.filterWidth) == x.shape[1:3]
    return {1, 2} if covers and operator.outputs[0].shape[1:3] == (1, 1) else set()


def _sum(function: Function, x: Value, axes: set[int], element: str) -> Value:
    result = tensor_type([size for n, size in enumerate(x.shape) if n not in axes], element)
    return function.emit("sum", {"x": x}, [result], axes=sorted(axes), sum=element)[0]


def floor_division(function: Function, operator: Operator) -> list[Value]:
    """The converter multiplies by a reciprocal, and gives a fraction for a remainder."""
    a, b = (numbers.real(function, tensor) for tensor in operator.given)
    result = function.map(operator.kind.lower(), a.element, a, other=b)
    return [numbers.narrowed(function, result, operator.outputs[0])]


def gelu(function: Function, operator: Operator) -> list[Value] | None:
    """The converter has only the approximate form."""
    if getattr(operator.options, "approximate", False):
        return None
    result = function.map("gelu", "f32", numbers.real(function, operator.given[0]))
    return [numbers.narrowed(function, result, operator.outputs[0])]


def softmax(function: Function, operator: Operator) -> list[Value]:
    x = numbers.real(function, operator.given[0])
    if (beta := operator.options.beta) != 1:
        x = function.map("scale", "f32", x, scale=np.float32(beta))
    (result,) = function.emit("softmax", {"x": x}, [x.type])
    return [numbers.narrowed(function, result, operator.outputs[0])]
