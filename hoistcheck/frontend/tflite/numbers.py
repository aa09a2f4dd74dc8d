"""Between the types that a file stores and the real values that they stand for."""

from typing import Any

import numpy as np
from ai_edge_litert.schema_py_generated import ActivationFunctionType as Activation

from hoistcheck.frontend.tflite.function import Function, Operand, Value, element_type
from hoistcheck.frontend.tflite.graph import Tensor, UnsupportedError

_RANGES = {
    Activation.NONE: (-np.inf, np.inf),
    Activation.RELU: (0.0, np.inf),
    Activation.RELU_N1_TO_1: (-1.0, 1.0),
    Activation.RELU6: (0.0, 6.0),
}
_ROUNDER = 1.5 * 2**23
"""An f32 this large has no fraction, so adding it rounds to the nearest even integer."""


def real(function: Function, tensor: Tensor) -> Value:
    """Returns a narrow tensor as f32, and any other as it is."""
    stored, given = function.stored(tensor), tensor.quantization
    if not given:
        return function.map("convert", "f32", stored) if tensor.is_narrow else stored
    if tensor.dtype.kind == "u":
        raise UnsupportedError(f"it reads quantized {tensor.dtype}")
    operands = {"scale": function.per_channel(f"{tensor.name}/scale", given.scale, given.axis)}
    if given.zero_point.any():
        name = f"{tensor.name}/zero_point"
        operands["zero_point"] = function.per_channel(name, given.zero_point, given.axis)
    return function.map("dequantize", "f32", stored, **operands)


def narrowed(function: Function, value: Value, tensor: Tensor) -> Value:
    """Returns what `tensor` stores for a result of `real`'s kind."""
    element = element_type(tensor.dtype)
    if not tensor.quantization:
        return function.map("convert", element, value) if tensor.is_narrow else value
    scale, _ = scale_and_zero(tensor)
    return function.map("quantize", element, value, scale=1 / scale, **rounding(tensor))


def scale_and_zero(tensor: Tensor) -> tuple[np.float32, int]:
    """Returns the quantization of an activation."""
    given = tensor.quantization
    if not given or np.ptp(given.scale) or np.ptp(given.zero_point):
        raise UnsupportedError(f"{tensor.name!r} has a scale for each channel")
    return given.scale[0], int(given.zero_point[0])


def same_form(x: Tensor, y: Tensor) -> bool:
    """Do the same bytes mean the same number anywhere in both tensors?"""
    if x.dtype != y.dtype or x.is_per_channel or y.is_per_channel:
        return False
    if x.quantization and y.quantization:
        return scale_and_zero(x) == scale_and_zero(y)
    return not x.quantization and not y.quantization


def activation_of(options: Any) -> int:
    activation: int = getattr(options, "fusedActivationFunction", Activation.NONE)
    return activation


def real_range(activation: int) -> tuple[float, float]:
    if activation not in _RANGES:
        raise UnsupportedError("its fused activation is not a clamp")
    return _RANGES[activation]


def activated(function: Function, x: Value, activation: int, bias: Value | None = None) -> Value:
    """Adds a bias along the last axis, and applies a fused activation."""
    bounds = zip(("low", "high"), real_range(activation), strict=True)
    operands: dict[str, Operand] = {"bias": bias} if bias else {}
    operands |= {name: np.float32(bound) for name, bound in bounds if np.isfinite(bound)}
    if operands and x.element != "f32":
        raise UnsupportedError("it has a fused activation on plain integers")
    return function.map("activate", "f32", x, **operands) if operands else x


def stored_range(tensor: Tensor, activation: int) -> tuple[int, int]:
    """Returns the least and the greatest integer that an activation lets through."""
    scale, zero = scale_and_zero(tensor)
    steps = np.array(real_range(activation), np.float32) / scale
    limits = np.iinfo(tensor.dtype)
    low, high = np.clip(np.trunc(steps + np.copysign(0.5, steps)) + zero, limits.min, limits.max)
    return int(low), int(high)


def rounding(tensor: Tensor, activation: int = Activation.NONE) -> dict[str, Operand]:
    """Returns the operands with which a formula turns a count of steps into a tensor's integers."""
    if tensor.dtype not in (np.int8, np.int16):
        raise UnsupportedError(f"it quantizes to {tensor.dtype}")
    (low, high), (_, zero) = stored_range(tensor, activation), scale_and_zero(tensor)
    return {
        "low": np.float32(low - zero),
        "high": np.float32(high - zero),
        "rounder": np.float32(_ROUNDER),
        "offset": np.float32(_ROUNDER - zero),
    }


def flipped(function: Function, value: Value, tensor: Tensor) -> Value:
    """Turns the bits of a quantized uint8 tensor into the int8 that stands for it, or back."""
    return function.map("flip", "i8", value, sign=np.int8(-128)) if tensor.was_unsigned else value
