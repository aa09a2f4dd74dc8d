"""Chooses how each operator is translated.

An operator that only moves or picks integers keeps them. Any other runs in f32, between the
dequantization of its narrow inputs and the quantization of its results. That one rule covers
int8, uint8, int16, float16 and dynamic-range forms of every operator that has a float form.
"""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from hoistcheck.frontend.tflite import arithmetic, converter, layers, moves, numbers, recurrent
from hoistcheck.frontend.tflite.function import Function, Value
from hoistcheck.frontend.tflite.graph import Operator, Tensor, UnsupportedError

Translation = Callable[[Function, Operator], list[Value] | None]
"""Returns an operator's results, or None to leave this form of it to the converter."""

OWN: dict[str, Translation] = {
    "ADD": arithmetic.add,
    "AVERAGE_POOL_2D": arithmetic.mean,
    "CAST": arithmetic.cast,
    "CONV_2D": layers.convolution,
    "DEPTHWISE_CONV_2D": layers.convolution,
    "DEQUANTIZE": moves.change_type,
    "EMBEDDING_LOOKUP": moves.gather,
    "EXPAND_DIMS": moves.reshape,
    "FILL": moves.fill,
    "FLOOR_DIV": arithmetic.floor_division,
    "FLOOR_MOD": arithmetic.floor_division,
    "FULLY_CONNECTED": layers.fully_connected,
    "GATHER": moves.gather,
    "GELU": arithmetic.gelu,
    "MEAN": arithmetic.mean,
    "PAD": moves.pad,
    "PADV2": moves.pad,
    "QUANTIZE": moves.change_type,
    "RANGE": moves.count,
    "RESHAPE": moves.reshape,
    "RESIZE_NEAREST_NEIGHBOR": moves.resize_nearest,
    "SOFTMAX": arithmetic.softmax,
    "SQUEEZE": moves.reshape,
    "SUB": arithmetic.add,
    "UNIDIRECTIONAL_SEQUENCE_LSTM": recurrent.lstm,
}

# The converter gets some operators wrong, so it is given only those that the tests hold to LiteRT.
_MOVES = """
    BATCH_TO_SPACE_ND BROADCAST_TO CONCATENATION DEPTH_TO_SPACE GATHER_ND MAX_POOL_2D MIRROR_PAD
    PACK REVERSE_V2 SLICE SPACE_TO_BATCH_ND SPACE_TO_DEPTH SPLIT SPLIT_V STRIDED_SLICE TILE
    TRANSPOSE UNPACK
"""
_COMPUTES = """
    ABS ADD_N ARG_MAX ARG_MIN ATAN2 BATCH_MATMUL CEIL COS DIV ELU EQUAL EXP FLOOR
    GREATER GREATER_EQUAL HARD_SWISH L2_NORMALIZATION LEAKY_RELU LESS LESS_EQUAL LOG LOGICAL_AND
    LOGICAL_NOT LOGICAL_OR LOGISTIC LOG_SOFTMAX MAXIMUM MINIMUM MUL NEG NOT_EQUAL ONE_HOT POW
    PRELU REDUCE_ALL REDUCE_ANY REDUCE_MAX REDUCE_MIN REDUCE_PROD RELU RELU6 RELU_0_TO_1
    RELU_N1_TO_1 RESIZE_BILINEAR ROUND RSQRT SELECT SELECT_V2 SIGN SIN SQRT SQUARE
    SQUARED_DIFFERENCE SUM TANH TRANSPOSE_CONV ZEROS_LIKE
"""
_SHAPE_OPERANDS = {"BROADCAST_TO": 1, "RESIZE_BILINEAR": 1, "TILE": 1, "TRANSPOSE_CONV": 0}
"""The converter would take these from the result's shape, even where a call could change them."""
CONVERTED_MOVES = frozenset(_MOVES.split())
SUPPORTED = CONVERTED_MOVES.union(_COMPUTES.split(), OWN)


def translate(function: Function, operator: Operator, folder: Path) -> list[Value]:
    """Appends an operator to a function, and returns its results as the file stores them."""
    if operator.kind not in SUPPORTED:
        raise UnsupportedError
    if operator.kind in OWN and (results := OWN[operator.kind](function, operator)):
        return results
    if operator.kind in _SHAPE_OPERANDS:
        operator.given[_SHAPE_OPERANDS[operator.kind]].constant("shape")
    if operator.kind in CONVERTED_MOVES and _keeps_form(operator):
        module = converter.convert(_retyped(operator, _signed), folder)
        positions = converter.arguments(operator)
        return function.splice(module, [function.stored(operator.given[n]) for n in positions])
    in_float = _retyped(operator, Tensor.as_float)
    module = converter.convert(in_float, folder)
    values = [numbers.real(function, operator.given[n]) for n in converter.arguments(in_float)]
    activation = numbers.activation_of(operator.options)
    wide = (numbers.activated(function, v, activation) for v in function.splice(module, values))
    return [numbers.narrowed(function, *pair) for pair in zip(wide, operator.outputs, strict=True)]


def _keeps_form(operator: Operator) -> bool:
    """Do the same bytes mean the same in every result, and in every operand but the indices?"""
    y = operator.outputs[0]
    data = [tensor for tensor in operator.tensors if tensor.dtype not in (np.int32, np.int64)]
    if operator.kind == "MAX_POOL_2D" and y.dtype != np.int8:
        return False
    plain = y.dtype.kind in "iu" and not numbers.activation_of(operator.options)
    return plain and all(numbers.same_form(tensor, y) for tensor in data)


def _signed(tensor: Tensor) -> Tensor:
    """The converter would give plain uint8 a type of its own. Moving bytes needs no sign."""
    return replace(tensor, dtype=np.dtype(np.int8)) if tensor.dtype == np.uint8 else tensor


def _retyped(operator: Operator, change: Callable[[Tensor], Tensor]) -> Operator:
    inputs = tuple(tensor and change(tensor) for tensor in operator.inputs)
    return replace(operator, inputs=inputs, outputs=tuple(map(change, operator.outputs)))
