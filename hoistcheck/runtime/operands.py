"""Arrays to and from the raw form in which a worker takes and returns them."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from hoistcheck.artifacts import elements
from hoistcheck.artifacts.records import Port
from hoistcheck.calling import tensors
from hoistcheck.runtime.requests import Operand, Tensor


def to_operand(array: NDArray[Any], port: Port) -> Operand:
    """Returns an input that already has its port's type."""
    if port.kind == "scalar":
        return float(array) if array.dtype.kind == "f" else int(array)
    return Tensor(elements.to_code(_element(array, port)), array.shape, array.tobytes())


def to_array(operand: Operand | None, port: Port) -> NDArray[Any]:
    """Returns a result. Packed sub-byte elements come as bytes, and a non-tensor as no elements."""
    if not isinstance(operand, Tensor):
        return np.empty(0) if operand is None else np.asarray(operand)
    return tensors.to_array(
        np.frombuffer(operand.data, np.uint8), operand.shape, operand.code, port
    )


def _element(array: NDArray[Any], port: Port) -> str:
    return port.element or elements.from_dtype(array.dtype) or "f32"
