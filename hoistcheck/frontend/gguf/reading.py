"""The headers of a GGUF file, or of all the parts of a split one, checked against their files."""

import mmap
import re
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from hoistcheck.artifacts import indexes
from hoistcheck.artifacts.indexes import DamageError, GgufHeader, GgufTensor
from hoistcheck.support import claims
from hoistcheck.support.errors import InputError
from hoistcheck.support.files import read_head
from hoistcheck.support.units import format_size

MAGIC = b"GGUF"

_PART = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.gguf)", re.IGNORECASE | re.DOTALL)


@dataclass(frozen=True)
class Model:
    """One model's metadata, and where its tensors lie."""

    label: str
    metadata: Mapping[str, object]
    tensors: Mapping[str, GgufTensor]
    files: Mapping[Path, tuple[GgufTensor, ...]]


def read_model(path: Path, label: str) -> Model:
    """Any part of a split model stands for all of them."""
    given = _read_header(path, label, claims.MODEL)
    headers = _read_parts(path, label, given)
    metadata = next(iter(headers.values())).metadata
    tensors: dict[str, GgufTensor] = {}
    for tensor in (each for header in headers.values() for each in header.tensors):
        if tensors.setdefault(tensor.key, tensor) is not tensor:
            raise _damaged(label, f"it has two tensors named {tensor.key!r}")
    if (count := metadata.get("split.tensors.count", len(tensors))) != len(tensors):
        raise _damaged(label, f"it should have {count!r} tensors, and has {len(tensors)}")
    return Model(label, metadata, tensors, {file: each.tensors for file, each in headers.items()})


def _read_parts(path: Path, label: str, given: GgufHeader) -> dict[Path, GgufHeader]:
    count = given.metadata.get("split.count", 1)
    if count in (0, 1):
        return {path: given}
    named = _PART.fullmatch(path.name)
    if not named or int(named[3]) != count or not 0 < int(named[2]) <= int(named[3]):
        raise InputError(
            f"{label} is one of {count!r} parts of a model, and its name does not lead to the "
            "others. Keep the names that they came with, such as model-00001-of-00003.gguf."
        )
    headers = {}
    for number in range(int(named[3])):
        part = path.with_name(f"{named[1]}-{number + 1:05}-of-{named[3]}{named[4]}")
        if not part.exists():
            raise InputError(f"{label} is split, and {part} is missing. Put all its parts there.")
        header = given if part == path else _read_header(part, str(part), claims.MODEL_DATA)
        if (header.metadata.get("split.no"), header.metadata.get("split.count")) != (number, count):
            raise InputError(f"{part} is not part {number + 1} of {count}. Download it again.")
        headers[part] = header
    return headers


def _read_header(path: Path, label: str, kind: str) -> GgufHeader:
    if not read_head(path, kind).startswith(MAGIC):
        raise InputError(
            f"{label} is not a GGUF file: it does not start with the format's identifier. "
            "Download it again, or give it the name of its own format."
        )
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        try:
            header = indexes.read_gguf_header(data)
            _check_places(header.tensors, len(data))
        except DamageError as error:
            raise _damaged(label, str(error)) from None
        except RecursionError:
            raise _damaged(label, "its metadata is nested too deeply") from None
        except indexes.UnsupportedError as error:
            raise InputError(
                f"{label} {error}, which is not supported. Get it as little-endian GGUF of "
                "version 2 or 3."
            ) from None
    return header


def _check_places(tensors: tuple[GgufTensor, ...], size: int) -> None:
    ordered = sorted(tensors, key=lambda each: (each.offset, each.length))
    for tensor in ordered:
        if tensor.offset + tensor.length > size:
            raise DamageError(f"{tensor.key!r} runs past its end, at {format_size(size)}")
    for first, second in pairwise(ordered):
        if first.offset + first.length > second.offset:
            raise DamageError(f"{first.key!r} runs into {second.key!r}")


def _damaged(label: str, cause: str) -> InputError:
    return InputError(f"{label} is cut off or damaged: {cause}. Download or convert it again.")
