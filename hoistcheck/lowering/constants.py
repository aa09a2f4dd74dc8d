"""The constants of a module that is being written. Equal bytes are stored once.

The text has a placeholder for each. Its data goes in after parsing, so that a large weight is a
view of the model's file and is never copied.
"""

import re
import zlib
from dataclasses import dataclass, field

import numpy as np

from hoistcheck.ir import mlir
from hoistcheck.ir.walking import children
from hoistcheck.lowering.elements import Array

PLACEHOLDER = "hoistcheck.constant"
"""The attribute that holds a placeholder's number."""

_LARGEST_INLINE = 1024
_SAMPLED_BYTES = 4096
_ALIGNMENT = 8


@dataclass(frozen=True)
class Stored:
    """Some data, in the shape in which it was first asked for."""

    number: int
    data: Array
    name: str


@dataclass
class Constants:
    """All the constants of one module."""

    stored: list[Stored] = field(default_factory=list)
    _similar: dict[tuple[object, ...], list[Stored]] = field(default_factory=dict)

    def add(self, data: Array, name: str) -> Stored:
        data = np.asarray(data, order="C")
        raw = _bytes(data)
        key = data.dtype, data.size, zlib.crc32(raw[:_SAMPLED_BYTES].data)
        similar = self._similar.setdefault(key, [])
        for each in similar:
            other = _bytes(each.data)
            if other.ctypes.data == raw.ctypes.data or other.data == raw.data:
                return each
        similar.append(Stored(len(self.stored), data, name))
        self.stored.append(similar[-1])
        return similar[-1]

    def fill_in(self, module: mlir.Operation) -> None:
        """Gives the placeholders at the start of each function their data."""
        values: dict[int, mlir.Attribute] = {}
        for function in children(module):
            if function.name not in ("util.func", "util.initializer"):
                continue
            for op in children(function):
                attributes = op.attributes
                if PLACEHOLDER not in attributes:
                    break
                number = mlir.IntegerAttr(attributes[PLACEHOLDER]).value
                if number not in values:
                    values[number] = _attribute(self.stored[number], op.results[0].type)
                attributes["value"] = values[number]
                del attributes[PLACEHOLDER]


def _bytes(data: Array) -> Array:
    return data.reshape(-1).view(np.uint8)


def _attribute(stored: Stored, type_: mlir.Type) -> mlir.Attribute:
    data = stored.data
    if data.dtype == np.bool_:
        return mlir.DenseElementsAttr.get(data.reshape(data.shape).copy())
    # IREE cannot write out a resource of 8-bit floats.
    if data.nbytes <= _LARGEST_INLINE or data.dtype.name.startswith("float8"):
        return mlir.DenseElementsAttr.get(data.view(f"u{data.itemsize}").copy(), type=type_)
    name = "_" + re.sub(r"[^A-Za-z0-9_.]", "_", stored.name)
    return mlir.DenseResourceElementsAttr.get_from_buffer(
        _bytes(data), name, type_, alignment=_ALIGNMENT
    )
