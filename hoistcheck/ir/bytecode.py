"""Finds the blobs of resources in a file of MLIR bytecode, without reading them.

The bindings give a blob only as printed hex. The format is in MLIR's docs/BytecodeFormat.md.
"""

import mmap
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

_MAGIC = b"ML\xefR"
_STRINGS, _RESOURCES, _RESOURCE_OFFSETS = 0, 5, 6
_BLOB = 0


def find_blobs(path: Path) -> dict[str, tuple[int, int]]:
    """Returns the offset and size of each blob by its name. The file must be sound, or be text."""
    with path.open("rb") as file:
        if file.read(len(_MAGIC)) != _MAGIC:
            return {}
        sections = dict(_sections(file, path.stat().st_size))
        if _RESOURCE_OFFSETS not in sections:
            return {}
        strings = _strings(file, sections[_STRINGS])
        blobs, at = {}, sections[_RESOURCES].start
        for name, size, kind in list(_entries(file, sections[_RESOURCE_OFFSETS])):
            if kind == _BLOB and size:
                file.seek(at)
                alignment, length = _number(file), _number(file)
                blobs[strings[name]] = file.tell() + -file.tell() % alignment, length
            at += size
        return blobs


def make_mappable(path: Path) -> None:
    """Pads the producer's name, if LLVM would otherwise read resources into unaligned memory.

    It maps a file only if that has four pages or more, and ends inside a page.
    """
    size, page = path.stat().st_size, mmap.PAGESIZE
    if (size < 4 * page or size % page == 0) and find_blobs(path):
        content, padding = path.read_bytes(), 4 * page + (0 if size % page else page // 2)
        end = content.index(b"\0", len(_MAGIC) + 1)
        path.write_bytes(content[:end] + b" " * padding + content[end:])


def _sections(file: BinaryIO, end: int) -> Iterator[tuple[int, range]]:
    _number(file)  # The version.
    while file.read(1) not in (b"\0", b""):  # The producer's name.
        pass
    while file.tell() < end:
        is_aligned, id_ = divmod(file.read(1)[0], 0x80)
        length = _number(file)
        alignment = _number(file) if is_aligned else 1
        start = file.seek(-file.tell() % alignment, os.SEEK_CUR)
        yield id_, range(start, file.seek(length, os.SEEK_CUR))


def _strings(file: BinaryIO, section: range) -> list[str]:
    file.seek(section.start)
    lengths = [_number(file) for _ in range(_number(file))]
    return [file.read(length)[:-1].decode(errors="backslashreplace") for length in lengths[::-1]]


def _entries(file: BinaryIO, section: range) -> Iterator[tuple[int, int, int]]:
    """Yields the name, size and kind of each resource, in the order of their data."""
    file.seek(section.start)
    _number(file)  # How many of the groups belong to no dialect.
    while file.tell() < section.stop:
        _number(file)  # The group's owner.
        for _ in range(_number(file)):
            yield _number(file), _number(file), file.read(1)[0]


def _number(file: BinaryIO) -> int:
    """The trailing zeros of the first byte count the bytes that follow."""
    first = file.read(1)
    if not first[0]:
        return int.from_bytes(file.read(8), "little")
    size = (first[0] & -first[0]).bit_length()
    return int.from_bytes(first + file.read(size - 1), "little") >> size
