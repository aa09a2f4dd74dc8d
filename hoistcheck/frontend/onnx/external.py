"""External data: tensors that a model keeps in files beside it.

A model names those files itself, so a name is only followed while it stays in the model's folder.
"""

import mmap
import os
from pathlib import Path, PurePosixPath, PureWindowsPath

import numpy as np
import onnx
from numpy.typing import NDArray

from hoistcheck.support.errors import InputError


class DataFiles:
    """The data files of the model at `model`, each mapped once."""

    def __init__(self, model: Path) -> None:
        self._model = model
        self._mapped: dict[Path, NDArray[np.uint8]] = {}

    @property
    def paths(self) -> tuple[Path, ...]:
        """The files that have been read."""
        return tuple(sorted(self._mapped))

    def locate(self, tensor: onnx.TensorProto) -> Path:
        """Returns the file that holds an external tensor."""
        location = _entries(tensor).get("location", "")
        where = f"{self._model} keeps tensor {tensor.name!r} in {location!r}"
        if not isinstance(location, str) or not location or "\0" in location:
            raise InputError(f"{where}, which is not a file name. Export the model again.")
        path = self._model.parent / location
        is_absolute = PurePosixPath(location).is_absolute() or PureWindowsPath(location).drive
        if is_absolute or not self._is_inside(path):
            raise InputError(
                f"{where}, which leads out of the model's folder. "
                "Put the data file itself beside the model, under a relative name."
            )
        if not path.is_file():
            raise InputError(f"{where}, but {path} is missing. Copy it beside the model.")
        return path

    def read(self, tensor: onnx.TensorProto, size: int) -> NDArray[np.uint8]:
        """Returns a view of an external tensor's `size` bytes."""
        path = self.locate(tensor)
        entries = _entries(tensor)
        offset, length = entries.get("offset") or "0", entries.get("length") or str(size)
        if not (_is_count(offset) and _is_count(length)) or int(length) not in (0, size):
            raise InputError(
                f"{self._model}: tensor {tensor.name!r} takes {size:,} bytes, but its external "
                f"data has offset {offset!r} and length {length!r}. Export the model again."
            )
        if path not in self._mapped:
            self._mapped[path] = _map(path)
        data, end = self._mapped[path], int(offset) + size
        if end > data.size:
            if data[:23].tobytes() == b"version https://git-lfs":
                raise InputError(f"{path} is a Git LFS pointer, not data. Run `git lfs pull`.")
            raise InputError(
                f"{path} is cut off: it has {data.size:,} bytes, but tensor {tensor.name!r} "
                f"ends at byte {end:,}. Copy or download it again."
            )
        return data[int(offset) : end]

    def _is_inside(self, path: Path) -> bool:
        """A linked model's real folder counts too: that is how Hugging Face's cache is laid out."""
        if not Path(os.path.normpath(path.absolute())).is_relative_to(
            os.path.normpath(self._model.parent.absolute())
        ):
            return False
        real = Path(os.path.realpath(path))
        return real.is_relative_to(os.path.realpath(self._model.parent)) or (
            real.parent == Path(os.path.realpath(self._model)).parent
        )


def _entries(tensor: onnx.TensorProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in tensor.external_data}


def _is_count(text: str) -> bool:
    return text.isascii() and text.isdigit() and len(text) < 20


def _map(path: Path) -> NDArray[np.uint8]:
    try:
        with path.open("rb") as file:
            if os.fstat(file.fileno()).st_size == 0:
                return np.empty(0, np.uint8)
            return np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Make the data file readable.") from None
