"""A model's tensors as constants, which are views of mapped files.

MLIR wants each field of a format's blocks in one piece. So the fields are copied to a scratch file,
one tensor at a time and bit for bit. Plain floats are read from the model's own file.
"""

import tempfile
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from hoistcheck.artifacts.indexes import GgufTensor
from hoistcheck.frontend.gguf.formats import CODES, FORMATS
from hoistcheck.frontend.gguf.reading import Model
from hoistcheck.lowering import indexing, tensors
from hoistcheck.lowering.elements import Array
from hoistcheck.lowering.tensors import Tensor

_ALIGNMENT = 64

_Place = tuple[int, np.dtype[Any], tuple[int, ...]]


class Weights:
    """All of a model's tensors, each of which must have a format."""

    def __init__(self, model: Model, folder: Path) -> None:
        self._tensors = model.tensors
        self._fields: dict[str, dict[str, Array]] = {}
        places: dict[str, dict[str, _Place]] = {}
        with tempfile.TemporaryFile(dir=folder) as scratch:
            for path, held in model.files.items():
                data = np.memmap(path, mode="r")
                for tensor in held:
                    found = FORMATS[tensor.code]
                    if found.block_size > 1:
                        places[tensor.key] = _copy_fields(path, tensor, scratch)
                    else:
                        place = tensor.offset, found.block[CODES], tensor.shape
                        self._fields[tensor.key] = {CODES: _viewed(data, *place)}
            if places:
                data = np.memmap(scratch, mode="r")
            for name, fields in places.items():
                self._fields[name] = {field: _viewed(data, *at) for field, at in fields.items()}

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def numbers(self, name: str) -> Array:
        """Returns a tensor of plain floats, to be computed with at compile time."""
        return self._fields[name][CODES].astype(np.float64)

    def values(self, name: str) -> Tensor:
        """Returns a tensor as float32."""
        return FORMATS[self._tensors[name].code].dequantize(self._constants(name))

    def rows(self, name: str, indices: Tensor) -> Tensor:
        """Returns some rows as float32. No other row is widened."""
        fields = {
            field: indexing.gather(constant, indices, 0, wraps=False)
            for field, constant in self._constants(name).items()
        }
        return FORMATS[self._tensors[name].code].dequantize(fields)

    def _constants(self, name: str) -> dict[str, Tensor]:
        """The codes have the tensor's own name, and each other field's name follows that."""
        return {
            field: tensors.constant(data, name=name if field == CODES else f"{name}.{field}")
            for field, data in self._fields[name].items()
        }


def _copy_fields(path: Path, tensor: GgufTensor, scratch: BinaryIO) -> dict[str, _Place]:
    """Maps the tensor by itself, so that its pages are given back before the next is read."""
    found, places = FORMATS[tensor.code], {}
    shape = (*tensor.shape[:-1], tensor.shape[-1] // found.block_size)
    blocks = np.memmap(path, found.block, "r", tensor.offset, shape)
    for field in found.block.names or ():
        scratch.write(bytes(-scratch.tell() % _ALIGNMENT))
        data = np.ascontiguousarray(blocks[field])
        places[field] = scratch.tell(), data.dtype, data.shape
        scratch.write(data.data)
    return places


def _viewed(data: Array, offset: int, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Array:
    return np.ndarray(shape, dtype, data, offset)
