"""Operators that move or pick elements without computing any."""

from math import prod

import numpy as np

from hoistcheck.frontend.tflite import numbers
from hoistcheck.frontend.tflite.function import Function, Value, tensor_type
from hoistcheck.frontend.tflite.graph import Operator, Tensor, UnsupportedError


def _read(function: Function, x: Tensor, y: Tensor) -> Value:
    """Returns `x` as it is stored if `y` stores values in the same way, and else as f32."""
    return function.stored(x) if numbers.same_form(x, y) else numbers.real(function, x)


def _written(function: Function, value: Value, x: Tensor, y: Tensor) -> list[Value]:
    return [value if numbers.same_form(x, y) else numbers.narrowed(function, value, y)]


def change_type(function: Function, operator: Operator) -> list[Value]:
    (x,), (y,) = operator.given, operator.outputs
    return _written(function, _read(function, x, y), x, y)


def reshape(function: Function, operator: Operator) -> list[Value]:
    (x, *settings), (y,) = operator.given, operator.outputs
    for setting in settings:
        setting.constant("shape")
    if prod(x.shape) != prod(y.shape) or not prod(x.shape):
        raise UnsupportedError("its tensor is empty, or its shape is not known")
    return _written(function, function.reshaped(_read(function, x, y), y.shape), x, y)


def fill(function: Function, operator: Operator) -> list[Value]:
    (shape, x), (y,) = operator.given, operator.outputs
    shape.constant("shape")
    value = _read(function, x, y)
    (filled,) = function.emit("fill", {"x": value}, [tensor_type(y.shape, value.element)])
    return _written(function, filled, x, y)


def count(function: Function, operator: Operator) -> list[Value]:
    (y,), (start, _, step) = operator.outputs, (each.constant("range") for each in operator.given)
    return [function.constant(y.name, (start + step * np.arange(y.shape[0])).astype(y.dtype))]


def pad(function: Function, operator: Operator) -> list[Value]:
    (x, padding, *fillers), (y,) = operator.given, operator.outputs
    value, keeps_form = _read(function, x, y), numbers.same_form(x, y)
    filler = (y if keeps_form else y.as_float()).dtype.type(0)
    if fillers:
        given = fillers[0] if keeps_form else fillers[0].as_float()
        filler = given.constant("filler").flat[0]
    elif keeps_form and y.quantization:
        filler = y.dtype.type(numbers.scale_and_zero(y)[1])
    padded = function.padded(value, padding.constant("padding").tolist(), filler)
    return _written(function, padded, x, y)


def gather(function: Function, operator: Operator) -> list[Value] | None:
    if operator.kind == "EMBEDDING_LOOKUP":
        (indices, x), axis = operator.given, 0
    elif getattr(operator.options, "batchDims", 0):
        return None
    else:
        (x, indices), axis = operator.given, getattr(operator.options, "axis", 0)
    (y,) = operator.outputs
    picked = _pick(function, _read(function, x, y), function.stored(indices), axis % len(x.shape))
    return _written(function, picked, x, y)


def _pick(function: Function, x: Value, indices: Value, axis: int) -> Value:
    shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    operands = {"x": x, "indices": indices}
    return function.emit("gather", operands, [tensor_type(shape, x.element)], axis=axis)[0]


def resize_nearest(function: Function, operator: Operator) -> list[Value]:
    """The converter rounds to the nearest pixel where LiteRT rounds down."""
    (x, size), (y,), options = operator.given, operator.outputs, operator.options
    size.constant("size")
    corners = bool(options and options.alignCorners)
    offset = np.float32(0.5 if options and options.halfPixelCenters else 0)
    value = _read(function, x, y)
    for axis, what in ((1, "rows"), (2, "columns")):
        before, after = x.shape[axis], y.shape[axis]
        step = (before - 1) / (after - 1) if corners and after > 1 else before / after
        places = (np.arange(after, dtype=np.float32) + offset) * np.float32(step)
        indices = np.floor(places + 0.5 if corners else places).astype(np.int32)
        value = _pick(function, value, function.constant(f"{y.name}/{what}", indices), axis)
    return _written(function, value, x, y)
