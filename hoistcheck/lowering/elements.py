"""The types of a tensor's elements. MLIR's integers have no sign, so it is kept here."""

from dataclasses import dataclass
from typing import Any, Literal

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from hoistcheck.lowering.errors import UnsupportedError

Array = NDArray[Any]


@dataclass(frozen=True)
class Element:
    """One type of element."""

    name: str
    """As NumPy and ml_dtypes spell it."""
    mlir: str
    kind: Literal["float", "signed", "unsigned", "bool"]
    bits: int
    dtype: np.dtype[Any]
    """What holds it in memory. For a type of under 8 bits, that is a wider one."""

    @property
    def is_float(self) -> bool:
        return self.kind == "float"

    @property
    def is_integer(self) -> bool:
        return self.kind in ("signed", "unsigned")

    @property
    def limits(self) -> tuple[int, int]:
        """The least and the greatest value of an integer or a truth value."""
        low = -(1 << self.bits - 1) if self.kind == "signed" else 0
        return low, low + (1 << self.bits) - 1

    def __str__(self) -> str:
        return self.name


def _integer(name: str, bits: int) -> Element:
    held = max(bits, 8)
    kind: Literal["signed", "unsigned"] = "signed" if name == "int" else "unsigned"
    return Element(f"{name}{bits}", f"i{held}", kind, bits, np.dtype(f"{name}{held}"))


def _float(dtype: Any, mlir: str) -> Element:
    dtype = np.dtype(dtype)
    return Element(dtype.name, mlir, "float", 8 * dtype.itemsize, dtype)


BOOL = Element("bool", "i1", "bool", 1, np.dtype(np.bool_))
INDEX = Element("index", "index", "signed", 64, np.dtype(np.int64))
I2, I4, I8, I16, I32, I64 = (_integer("int", bits) for bits in (2, 4, 8, 16, 32, 64))
U2, U4, U8, U16, U32, U64 = (_integer("uint", bits) for bits in (2, 4, 8, 16, 32, 64))
F16, F32, F64 = _float(np.float16, "f16"), _float(np.float32, "f32"), _float(np.float64, "f64")
BF16 = _float(ml_dtypes.bfloat16, "bf16")
FLOAT8 = (
    _float(ml_dtypes.float8_e4m3fn, "f8E4M3FN"),
    _float(ml_dtypes.float8_e4m3fnuz, "f8E4M3FNUZ"),
    _float(ml_dtypes.float8_e5m2, "f8E5M2"),
    _float(ml_dtypes.float8_e5m2fnuz, "f8E5M2FNUZ"),
)
F4 = Element("float4_e2m1fn", "f32", "float", 4, F32.dtype)
POWERS_OF_TWO = Element("float8_e8m0fnu", "f32", "float", 8, F32.dtype)

_INTEGERS = I2, I4, I8, I16, I32, I64, U2, U4, U8, U16, U32, U64
_BY_NAME = {
    each.name: each for each in (BOOL, *_INTEGERS, F16, BF16, F32, F64, *FLOAT8, F4, POWERS_OF_TWO)
}


def element_of(dtype: Any) -> Element:
    """Returns the element type that a NumPy type stands for."""
    name = np.dtype(dtype).name
    if name not in _BY_NAME:
        raise UnsupportedError(f"IREE lacks the type {'string' if name == 'object' else name}")
    return _BY_NAME[name]


def unsigned(bits: int) -> Element:
    return _BY_NAME[f"uint{bits}"]


def signed(bits: int) -> Element:
    return _BY_NAME[f"int{bits}"]


def holder_of(element: Element) -> Element:
    """Returns the type in which a tensor of these elements is passed in and out."""
    return element_of(element.dtype)


def arithmetic_type(element: Element) -> Element:
    """Narrow floats are computed in float32, as the formats' own runtimes do."""
    return F32 if element.is_float and element.bits < 32 else element
