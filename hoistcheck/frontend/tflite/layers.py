"""Convolutions and fully connected layers, as linalg.

The TOSA converter would requantize through 64-bit products, which round unlike LiteRT's default
delegate. Here an integer layer sums exactly and then scales in f32, as that delegate does.
"""

from collections.abc import Callable
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np
from ai_edge_litert.schema_py_generated import Padding

from hoistcheck.frontend.tflite import numbers
from hoistcheck.frontend.tflite.function import Function, Value, tensor_type
from hoistcheck.frontend.tflite.graph import Operator, Tensor, UnsupportedError

Contraction = Callable[[Value, Value, str, np.generic], Value]
"""Takes the input, the weight, the type of the sums and the stored value of zero."""


@dataclass(frozen=True)
class Window:
    """How a filter moves over an image's height and width."""

    size: tuple[int, ...]
    strides: tuple[int, int]
    dilations: tuple[int, int]
    same: bool

    @classmethod
    def of(cls, options: Any, size: tuple[int, ...]) -> "Window":
        dilations = getattr(options, "dilationHFactor", 1), getattr(options, "dilationWFactor", 1)
        same = options.padding == Padding.SAME
        return cls(size, (options.strideH, options.strideW), dilations, same)

    def padding(self, x: Tensor, y: Tensor) -> list[tuple[int, int]]:
        """Returns the rows and the columns to add before and after. An odd one goes after."""
        axes = zip(x.shape[1:3], y.shape[1:3], self.size, self.strides, self.dilations, strict=True)
        totals = [
            max((outputs - 1) * stride + (size - 1) * dilation + 1 - inputs, 0) if self.same else 0
            for inputs, outputs, size, stride, dilation in axes
        ]
        return [(total // 2, total - total // 2) for total in totals]


def matmul(function: Function, x: Value, weight: Value, element: str = "f32") -> Value:
    """Multiplies rows by a weight that has a row for each output."""
    result = tensor_type((x.shape[0], weight.shape[0]), element)
    return function.emit("matmul", {"x": x, "w": weight}, [result], sum=element)[0]


def convolution(function: Function, operator: Operator) -> list[Value] | None:
    x, weight, *_ = operator.given
    (y,) = operator.outputs
    channels, depthwise = x.shape[3], operator.kind == "DEPTHWISE_CONV_2D"
    if weight.data is None or (not depthwise and weight.shape[3] != channels):
        return None
    window = Window.of(operator.options, weight.shape[1:3])
    filter_shape, sums_shape = (*window.size, channels, y.shape[3]), y.shape
    if not depthwise or channels == 1:
        name = "conv_2d_nhwc_hwcf"
    elif channels == y.shape[3]:
        name, filter_shape = "depthwise_conv_2d_nhwc_hwc", (*window.size, channels)
    else:
        each = (channels, y.shape[3] // channels)
        name, filter_shape = "depthwise_conv_2d_nhwc_hwcm", (*window.size, *each)
        sums_shape = (*y.shape[:3], *each)

    def contract(image: Value, filter_: Value, element: str, zero: np.generic) -> Value:
        operands = {
            "x": function.padded(image, [(0, 0), *window.padding(x, y), (0, 0)], zero),
            "w": function.reshaped(filter_, filter_shape),
        }
        result = tensor_type(sums_shape, element)
        (sums,) = function.emit("window", operands, [result], name=name, window=window, sum=element)
        return function.reshaped(sums, y.shape)

    # A filter is widened as a matrix and then reshaped. With nothing between the two, IREE would
    # merge a float16 filter's extension into the convolution, where no policy can place it.
    return [_layer(function, operator, weight.as_matrix(3 if depthwise else 0), 1, contract)]


def fully_connected(function: Function, operator: Operator) -> list[Value] | None:
    x, weight, *_ = operator.given
    if getattr(operator.options, "weightsFormat", 0):
        raise UnsupportedError("its weights are shuffled")
    depth = weight.shape[1]

    def contract(left: Value, right: Value, element: str, zero: np.generic) -> Value:
        rows = function.reshaped(left, (prod(x.shape) // depth, depth))
        return matmul(function, rows, right, element)

    result = _layer(function, operator, weight, 0, contract)
    return [function.reshaped(result, operator.outputs[0].shape)]


def _layer(
    function: Function, operator: Operator, weight: Tensor, axis: int, contract: Contraction
) -> Value:
    """`weight` is a matrix, and `axis` is its axis of output channels."""
    x, _, *rest = operator.given
    (y,), bias = operator.outputs, next(iter(rest), None)
    activation = numbers.activation_of(operator.options)
    if _is_integer(x, weight, bias, y):
        return _integer_layer(function, x, weight, axis, bias, y, activation, contract)
    inputs = numbers.real(function, x), numbers.real(function, weight)
    if any(value.element != "f32" for value in inputs):
        raise UnsupportedError("its integers have no scale")
    sums = contract(*inputs, "f32", np.float32(0))
    offsets = function.reshaped(numbers.real(function, bias), sums.shape[-1:]) if bias else None
    return numbers.narrowed(function, numbers.activated(function, sums, activation, offsets), y)


def _is_integer(x: Tensor, weight: Tensor, bias: Tensor | None, y: Tensor) -> bool:
    """Do the sums fit in 32 bits? Those of 16-bit activations may not, and are made in f32."""
    quantized = all(tensor.quantization for tensor in (x, weight, y))
    constant = weight.data is not None and (bias is None or bias.data is not None)
    return quantized and constant and x.dtype == weight.dtype == np.int8


def _integer_layer(
    function: Function,
    x: Tensor,
    weight: Tensor,
    axis: int,
    bias: Tensor | None,
    y: Tensor,
    activation: int,
    contract: Contraction,
) -> Value:
    assert weight.quantization
    assert weight.data is not None
    (x_scale, x_zero), (y_scale, _) = numbers.scale_and_zero(x), numbers.scale_and_zero(y)
    given, factors = weight.quantization, function.stored(weight)
    if given.zero_point.any():
        zero_point = given.zero_point.astype(np.int16)
        center = function.per_channel(f"{weight.name}/zero_point", zero_point, axis)
        factors = function.map("center", "i16", factors, zero_point=center)
    sums = contract(function.stored(x), factors, "i32", np.int8(x_zero))

    # sum((x - z) * w) is sum(x * w) - z * sum(w), and the second term belongs in the bias.
    depth = weight.shape[1 - axis]
    totals = weight.data.sum(axis=1 - axis, dtype=np.int64) - depth * given.zero_point
    offsets = -x_zero * totals
    if bias and bias.data is not None:
        offsets += bias.data.ravel()
    last, bias_name = len(sums.shape) - 1, bias.name if bias else f"{weight.name}/bias"
    return function.map(
        "requantize",
        f"i{8 * y.dtype.itemsize}",
        sums,
        bias=function.per_channel(bias_name, offsets.astype(np.int32), last),
        scale=function.per_channel(f"{weight.name}/scale", x_scale * given.scale / y_scale, last),
        **numbers.rounding(y, activation),
    )
