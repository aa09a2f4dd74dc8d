"""Element types under their three names: MLIR's, the HAL's and NumPy's."""

import numpy as np

# A HAL element type is a numerical kind in the top byte and a bit width in the bottom one.
_FAMILIES = (
    ("i", 0x10, "int", (8, 16, 32, 64)),
    ("si", 0x11, "int", (8, 16, 32, 64)),
    ("ui", 0x12, "uint", (8, 16, 32, 64)),
    ("f", 0x21, "float", (16, 32, 64)),
    ("bf", 0x22, "bfloat", (16,)),
)
_TYPES = {
    f"{prefix}{bits}": (kind << 24 | bits, f"{numpy_name}{bits}")
    for prefix, kind, numpy_name, widths in _FAMILIES
    for bits in widths
} | {
    "i1": (0x13000008, "bool"),
    "complex<f32>": (0x23000040, "complex64"),
    "complex<f64>": (0x23000080, "complex128"),
    "f8E5M2": (0x24000008, "float8_e5m2"),
    "f8E4M3FN": (0x25000008, "float8_e4m3fn"),
    "f8E5M2FNUZ": (0x26000008, "float8_e5m2fnuz"),
    "f8E4M3FNUZ": (0x27000008, "float8_e4m3fnuz"),
    "f8E8M0FNU": (0x28000008, "float8_e8m0fnu"),
}
_BY_CODE = {code: name for name, (code, _) in _TYPES.items()}
_BY_NUMPY_NAME = {numpy_name: name for name, (_, numpy_name) in reversed(_TYPES.items())}


def from_code(code: int) -> str:
    """Returns the MLIR name of a HAL element type, or the code in hex if it has none here."""
    return _BY_CODE.get(code, f"{code:#010x}")


def from_dtype(dtype: np.dtype[np.generic]) -> str | None:
    """Returns the MLIR name of a NumPy type."""
    return from_numpy_name(dtype.name)


def from_numpy_name(name: str) -> str | None:
    """Returns the MLIR name of the NumPy type with a name, such as `uint8`."""
    return _BY_NUMPY_NAME.get(name)


def to_code(element: str) -> int:
    """Returns the HAL's code for an MLIR type that has a NumPy type."""
    return _TYPES[element][0]


def to_dtype(element: str) -> np.dtype[np.generic] | None:
    """Returns the NumPy type of an MLIR type. Packed sub-byte types have none."""
    if element not in _TYPES:
        return None
    name = _TYPES[element][1]
    if name.startswith(("bfloat", "float8")):
        import ml_dtypes

        scalar: type[np.generic] = getattr(ml_dtypes, name)
        return np.dtype(scalar)
    return np.dtype(name)
