"""A caller's arrays, in the source model's element types, to and from a module's own."""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hoistcheck.artifacts import elements
from hoistcheck.artifacts.records import Port
from hoistcheck.support.errors import InputError

Array = NDArray[Any]


class TensorInfo(NamedTuple):
    """One input or output of a module."""

    name: str
    dtype: np.dtype[Any] | None
    """The source model's element type, or None if the module does not tell."""
    sizes: tuple[int | str | None, ...] | None
    """For each axis its size or, if that is dynamic, its name or None. None if it does not tell."""

    def __repr__(self) -> str:
        if self.dtype is None or self.sizes is None:
            return f"{self.name}: unknown"
        sizes = ("?" if size is None else str(size) for size in self.sizes)
        return f"{self.name}: {self.dtype}[{', '.join(sizes)}]"


def describe(port: Port) -> TensorInfo:
    """Returns what a caller is told of a port."""
    if not port.element:
        return TensorInfo(port.name, None, None)
    names = port.dims or (None,) * len(port.shape)
    sizes = (name if size is None else size for size, name in zip(port.shape, names, strict=True))
    return TensorInfo(port.name, elements.to_dtype(port.source_element or port.element), (*sizes,))


class InputSlot:
    """Checks the values for one input, and puts them into the module's own type."""

    def __init__(self, port: Port, subject: str) -> None:
        self.port, self.info = port, describe(port)
        self._subject = f"input {port.name!r} of {subject}"
        self._own = elements.to_dtype(port.element or "")
        self._fixed = [(axis, size) for axis, size in enumerate(port.shape) if size is not None]
        self._plain = self._own if self._own is self.info.dtype else None
        """The type that needs no conversion."""
        self.last_shape: tuple[int, ...] | None = None
        """One that is known to fit. Most calls have the shapes of the one before."""

    def fit(self, value: Any) -> Array:
        """Returns a value as a contiguous array that the module takes, or raises InputError."""
        if type(value) is not np.ndarray or value.dtype is not self._plain:
            value = self._converted(value)
        shape = value.shape
        if shape != self.last_shape:
            if self._own is not None and not self._allows(shape):
                raise self._mismatch(f"its shape is {list(shape)}")
            self.last_shape = shape
        array: Array = value if value.flags.c_contiguous else value.copy(order="C")
        return array

    def _allows(self, shape: tuple[int, ...]) -> bool:
        return len(shape) == len(self.port.shape) and all(shape[a] == n for a, n in self._fixed)

    def _converted(self, value: Any) -> Array:
        if self.port.kind == "other" or (self.port.element and self._own is None):
            raise InputError(f"{self._subject} is a {self.port.type}, which NumPy cannot hold.")
        try:
            array = np.asarray(value)
        except (ValueError, TypeError, RuntimeError) as error:
            raise self._mismatch(f"it is not an array ({str(error)[:100]})") from None
        wanted, have = self.info.dtype, array.dtype.newbyteorder("=")
        if wanted is None or self._own is None:
            if not elements.from_dtype(have):
                raise InputError(f"{self._subject} is of type {have}. Give an array of numbers.")
            return array.astype(have, copy=False)
        # Python's numbers have no width, and a module without an interface has no signs.
        is_plain_python = isinstance(value, list | tuple | range | int | float)
        is_signless = not self.port.source_element and (self.port.element or "").startswith("i")
        if have != wanted and is_plain_python and have.kind in "biuf":
            return self._exactly(array, self._own)
        if have != wanted and not (is_signless and _differ_in_sign(have, wanted)):
            raise self._mismatch(f"its type is {have}")
        if have.itemsize == self._own.itemsize:
            return array.astype(have, copy=False).astype(self._own, copy=False)
        return self._exactly(array, self._own)

    def _exactly(self, array: Array, dtype: np.dtype[Any]) -> Array:
        """Floats are rounded, and any other change of a value is an error."""
        with np.errstate(all="ignore"):
            converted = array.astype(dtype)
        if dtype.kind in "biu" and not np.array_equal(converted, array):
            raise self._mismatch(f"it has values that {dtype} cannot hold")
        return converted

    def _mismatch(self, fact: str) -> InputError:
        expected = repr(self.info).removeprefix(f"{self.info.name}: ")
        return InputError(f"{self._subject} must be {expected}, and {fact}.")


@cache
def code_of(dtype: np.dtype[Any]) -> int:
    """Returns the HAL's code for an element type."""
    return elements.to_code(elements.from_dtype(dtype) or "")


def to_array(data: NDArray[np.uint8], shape: Sequence[int], code: int, port: Port) -> Array:
    """Returns a copy of a result's bytes in the source's type. Packed elements stay bytes."""
    own, wanted = _result_types(code, port.source_element or port.element)
    return data.copy() if own is None else np.ndarray(shape, own, data).astype(wanted)


@cache
def _result_types(code: int, element: str | None) -> tuple[Any, Any]:
    own, wanted = elements.to_dtype(elements.from_code(code)), elements.to_dtype(element or "")
    if own is None or wanted is None:
        return own, own
    # A type of another width was demoted by a compiler flag. Its sign is still the source's.
    return np.dtype(f"u{own.itemsize}") if own.kind + wanted.kind == "iu" else own, wanted


def _differ_in_sign(first: np.dtype[Any], second: np.dtype[Any]) -> bool:
    return {first.kind, second.kind} == {"i", "u"} and first.itemsize == second.itemsize
