"""The arrays that a user gives in .npy and .npz files, fitted to a function's inputs."""

import re
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from tokenize import TokenError
from typing import IO

import numpy as np

from hoistcheck.artifacts import elements
from hoistcheck.artifacts.records import Function, Port
from hoistcheck.calling.tensors import Array
from hoistcheck.runtime.options import Input
from hoistcheck.support.errors import InputError
from hoistcheck.support.files import read_head
from hoistcheck.support.text import listed

_Given = tuple[str | None, str, Array]
"""The input that a value is for, if it says; where it came from; and the value."""

_UNREADABLE = (ValueError, OSError, EOFError, MemoryError, SyntaxError, TokenError)


def given_arrays(
    function: Function, inputs: Sequence[Input], subject: str, notes: list[str]
) -> dict[int, Array]:
    """Returns the user's values by position, each in its input's type. It may add to `notes`."""
    names = [port.name for port in function.inputs]
    found = [item for one in inputs for item in _arrays(one, names, notes)]
    arrays = {}
    for index, (source, array) in _assign(found, names, subject).items():
        if can_be_passed(port := function.inputs[index]):
            problem = f"{source} does not fit input {port.name!r} of {subject}"
            arrays[index] = _fitted(array, port, problem)
    return arrays


def can_be_passed(port: Port) -> bool:
    """Is an input a scalar, or a tensor of whole bytes?"""
    return port.kind != "other" and not (port.element and elements.to_dtype(port.element) is None)


def write_npz(sink: IO[bytes], arrays: Mapping[str, Array]) -> None:
    """Saves arrays under any names, some of which `numpy.savez` would take for its options."""
    with zipfile.ZipFile(sink, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                np.save(file, array)


def position_of(key: str, names: Sequence[str], subject: str) -> int:
    """Returns the position of the input that a name or a number stands for."""
    if key in names:
        return names.index(key)
    match = re.fullmatch(r"(?:arr_|input)?([0-9]{1,9})", key)
    if match and int(match[1]) < len(names):
        return int(match[1])
    raise InputError(
        f"{subject} has no input {key!r}. Give a position from 0, or one of: {listed(names)}."
    )


def _assign(
    found: Sequence[_Given], names: Sequence[str], subject: str
) -> dict[int, tuple[str, Array]]:
    """Returns the source and value of each input that was given."""
    given: dict[int, tuple[str, Array]] = {}
    for key, source, array in sorted(found, key=lambda item: item[0] is None):
        free = (index for index in range(len(names)) if index not in given)
        index = next(free, None) if key is None else position_of(key, names, subject)
        if index is None:
            raise InputError(f"{subject} has {len(names)} inputs, so {source} is one too many.")
        if index in given:
            raise InputError(f"input {names[index]!r} of {subject} is given twice. Drop one.")
        given[index] = source, array
    return given


def _arrays(given: Input, names: Sequence[str], notes: list[str]) -> Iterator[_Given]:
    if not isinstance(given.source, Path):
        yield given.name, "the array", np.asarray(given.source)
        return
    loaded = _load(given.source)
    if not isinstance(loaded, dict):
        yield given.name, str(given.source), loaded
        return
    if given.name is not None and len(loaded) != 1:
        raise InputError(f"{given.source} holds {len(loaded)} arrays. Give it without a name.")
    # A module that has lost its inputs' names can only take the arrays in the file's order.
    nameless = all(name == f"input{index}" for index, name in enumerate(names))
    in_order = nameless and not all(re.fullmatch(r"(arr_|input)?[0-9]+", key) for key in loaded)
    if in_order and len(names) > 1 and given.name is None:
        order = listed(list(loaded))
        notes.append(f"The module's inputs have no names, so arrays went in this order: {order}.")
    for key, array in loaded.items():
        yield given.name or (None if in_order else key), f"{key!r} in {given.source}", array


def _load(path: Path) -> Array | dict[str, Array]:
    if not read_head(path, "NumPy array").startswith((b"\x93NUMPY", b"PK")):
        raise InputError(f"{path} is not a .npy or .npz file. Write it with numpy.save.")
    try:
        with path.open("rb") as file:
            loaded = np.load(file, allow_pickle=False)
            if isinstance(loaded, np.ndarray):
                return loaded
            return {key: np.asarray(loaded[key]) for key in loaded.files}
    except (*_UNREADABLE, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"cannot read {path}: {str(error)[:100]}. Save it again.") from None


def check_shape(shape: tuple[int, ...], port: Port, problem: str) -> None:
    """Refuses a shape that an input cannot have. `problem` starts the message."""
    fits = len(shape) == len(port.shape) and all(
        size >= 0 and wanted in (None, size) for size, wanted in zip(shape, port.shape, strict=True)
    )
    if port.element and not fits:
        found = "x".join(map(str, shape)) or "a scalar"
        raise InputError(f"{problem}: it is {found}, and the input is {port.type}.")


def _fitted(array: Array, port: Port, problem: str) -> Array:
    """Returns `array` in the input's type. Floats are rounded; any other change is an error."""
    check_shape(array.shape, port, problem)
    wanted = elements.to_dtype(port.element or elements.from_dtype(array.dtype) or "f32")
    assert wanted is not None
    have = array.dtype
    if have == wanted:
        return array
    # NumPy saves bf16 and fp8 as plain bytes, and a signless input takes unsigned values as bits.
    is_bytes = have.kind == "V" and have.name.startswith("void") and not have.names
    is_unsigned = have.kind == "u" and (port.element or "").startswith("i") and wanted.kind == "i"
    if have.itemsize == wanted.itemsize and have.isnative and (is_bytes or is_unsigned):
        return array.view(wanted)
    if elements.from_dtype(have) and (have.kind != "c" or wanted.kind == "c"):
        with np.errstate(all="ignore"):
            result = array.astype(wanted)
        if wanted.kind in "iub" and np.array_equal(result, array):
            return result
        if wanted.kind not in "iub" and np.array_equal(np.isfinite(result), np.isfinite(array)):
            return result
    raise InputError(f"{problem}: its {have.name} values cannot be held in {port.element}.")
