"""Between the types that a file stores and the real values that they stand for."""

import math
from typing import Any

import numpy as np
from ai_edge_litert.schema_py_generated import ActivationFunctionType as Activation

from hoistcheck.frontend.tflite import graph
from hoistcheck.lowering import maths, moves, quantization, tensors
from hoistcheck.lowering.casts import cast, round_to_even
from hoistcheck.lowering.elements import F32, I8, I32, U8, Array, Element, element_of
from hoistcheck.lowering.errors import UnsupportedError
from hoistcheck.lowering.program import current
from hoistcheck.lowering.reductions import converted
from hoistcheck.lowering.scalars import Scalar, reinterpreted, where
from hoistcheck.lowering.structured import elementwise
from hoistcheck.lowering.tensors import Tensor

_RANGES = {
    Activation.NONE: (-math.inf, math.inf),
    Activation.RELU: (0.0, math.inf),
    Activation.RELU_N1_TO_1: (-1.0, 1.0),
    Activation.RELU6: (0.0, 6.0),
}
_ROUNDER = 1.5 * 2**23
"""An f32 this large has no fraction, so adding it rounds to the nearest even integer."""


def constant(tensor: graph.Tensor) -> Tensor:
    assert tensor.data is not None
    element = element_of(tensor.dtype)
    if element.is_integer and element.bits < 8 and tensor.data.dtype == np.uint8:
        return quantization.unpacked_constant(tensor.data, element, tensor.shape, tensor.name)
    return tensors.constant(tensor.data, element, tensor.name)


def per_channel(name: str, vector: Array) -> Tensor:
    """Returns scales, zero points or biases. If they are all the same, that is one number."""
    return tensors.constant(
        vector.flat[0] if np.all(vector == vector.flat[0]) else vector, name=name
    )


def real(x: Tensor, tensor: graph.Tensor) -> Tensor:
    """Returns what a narrow tensor stands for as f32, and any other as it is."""
    if not (given := tensor.quantization):
        return converted(x, F32) if tensor.is_narrow else x
    scale = per_channel(f"{tensor.name}/scale", given.scale)
    zero = per_channel(f"{tensor.name}/zero_point", given.zero_point)
    found = quantization.dequantize(x, scale, zero, F32, given.axis, given.block)
    return found.viewed_as(F32)


def narrowed(x: Tensor, tensor: graph.Tensor, activation: int = Activation.NONE) -> Tensor:
    """Applies a fused activation, and returns what `tensor` stores for such a result."""
    if not tensor.quantization:
        if activation != Activation.NONE:
            x = elementwise(lambda each: activated(each, activation), x)
        return converted(x, element_of(tensor.dtype)) if tensor.is_narrow else x
    factor = float(1 / scale_and_zero(tensor)[0])
    return elementwise(lambda each: rounded(cast(each, F32) * factor, tensor, activation), x)


def activated(x: Scalar, activation: int) -> Scalar:
    if activation == Activation.TANH and x.element.is_float:
        return maths.tanh(x)
    low, high = _real_range(activation)
    x = x.max(low) if math.isfinite(low) else x
    return x.min(high) if math.isfinite(high) else x


def rounded(steps: Scalar, tensor: graph.Tensor, activation: int) -> Scalar:
    """Turns a count of steps into a tensor's integers.

    A comparison and a select are one instruction, where a maximum and a rounding are many.
    """
    if tensor.dtype not in (np.int8, np.int16):
        raise UnsupportedError(f"it quantizes to {tensor.dtype}")
    (low, high), (_, zero) = stored_range(tensor, activation), scale_and_zero(tensor)
    steps = where(steps > low - zero, steps, low - zero)
    steps = where(steps < high - zero, steps, high - zero)
    if not current().is_for_cpu:  # A GPU's driver may cancel the rounder.
        return cast(cast(round_to_even(steps), I32) + zero, element_of(tensor.dtype))
    return cast(cast(steps + _ROUNDER - (_ROUNDER - zero), I32), element_of(tensor.dtype))


def requantized(
    sums: Tensor, offsets: Tensor, scales: Tensor, tensor: graph.Tensor, activation: int
) -> Tensor:
    """Scales exact sums in f32, as LiteRT's default delegate does. Vectors follow the last axis."""
    offsets, scales = (moves.fitted(each, sums.shape) for each in (offsets, scales))
    return elementwise(
        lambda total, plus, by: rounded(cast(total + plus, F32) * by, tensor, activation),
        sums,
        offsets,
        scales,
    )


def scale_and_zero(tensor: graph.Tensor) -> tuple[np.float32, int]:
    """Returns the quantization of an activation."""
    given = tensor.quantization
    if not given or np.ptp(given.scale) or np.ptp(given.zero_point):
        raise UnsupportedError(f"{tensor.name!r} has a scale for each channel")
    return np.float32(given.scale.flat[0]), int(given.zero_point.flat[0])


def same_form(x: graph.Tensor, y: graph.Tensor) -> bool:
    """Do the same bytes mean the same number anywhere in both tensors?"""
    if x.dtype != y.dtype or x.is_per_channel or y.is_per_channel:
        return False
    if x.quantization and y.quantization:
        return scale_and_zero(x) == scale_and_zero(y)
    return not x.quantization and not y.quantization


def is_8_bit(tensor: graph.Tensor) -> bool:
    return tensor.dtype == np.int8 and bool(tensor.quantization) and not tensor.is_per_channel


def activation_of(options: Any) -> int:
    activation: int = getattr(options, "fusedActivationFunction", Activation.NONE)
    return activation


def _real_range(activation: int) -> tuple[float, float]:
    if activation not in _RANGES:
        raise UnsupportedError("its fused activation is not a clamp")
    return _RANGES[activation]


def stored_range(tensor: graph.Tensor, activation: int) -> tuple[int, int]:
    """Returns the least and the greatest integer that an activation lets through."""
    scale, zero = scale_and_zero(tensor)
    steps = np.array(_real_range(activation), np.float32) / scale
    limits = np.iinfo(tensor.dtype)
    low, high = np.clip(np.trunc(steps + np.copysign(0.5, steps)) + zero, limits.min, limits.max)
    return int(low), int(high)


def outer_type(tensor: graph.Tensor) -> Element:
    """Returns the type that a caller knows a tensor by."""
    return U8 if tensor.was_unsigned else element_of(tensor.dtype)


def flipped(x: Tensor, tensor: graph.Tensor) -> Tensor:
    """Turns a quantized uint8 tensor into the int8 that stands for it, or back."""
    if not tensor.was_unsigned:
        return x
    return elementwise(lambda each: reinterpreted(each ^ 128, I8 if x.element == U8 else U8), x)
