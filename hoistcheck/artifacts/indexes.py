"""The index of each kind of parameter archive: where its entries lie, without their data.

IREE's runtime has parsers for these, but refuses valid files: a GGUF tensor of a type that is newer
than its table, or a safetensors key with an escape in it. The `gguf` package's reader takes seconds
over a vocabulary, and does not check a header's counts against its file.
"""

import json
import mmap
import struct
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from math import prod
from typing import Any

_IRPA_SPLAT, _IRPA_DATA, _IRPA_EXTERNAL = 1, 2, 3
_IRPA_ENTRY_ALIGNMENT = 16

_GGUF_STRING, _GGUF_ARRAY = 8, 9
_GGUF_SCALARS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_GGUF_ALIGNMENT = 32
# Far above any real file's, and low enough that a damaged header is given up within seconds.
_MOST_TENSORS, _MOST_KEYS, _MOST_STRINGS, _MOST_AXES = 1 << 18, 1 << 16, 1 << 22, 64
_LONGEST_NAME, _LONGEST_KEPT = 1 << 16, 1 << 10
_GGML_BLOCKS = {
    # For each number of elements in a block: each type's code, and the bytes of its block.
    1: {0: 4, 1: 2, 24: 1, 25: 2, 26: 4, 27: 8, 28: 8, 30: 2},
    32: {2: 18, 3: 20, 6: 22, 7: 24, 8: 34, 9: 40, 20: 18, 39: 17},
    64: {40: 36},
    128: {41: 18},
    256: {10: 84, 11: 110, 12: 144, 13: 176, 14: 210, 15: 292, 16: 66, 17: 74, 18: 98, 19: 50}
    | {21: 110, 22: 82, 23: 136, 29: 56, 34: 54, 35: 66},
}
_GGML_TYPES = {
    code: (elements, size)
    for elements, sizes in _GGML_BLOCKS.items()
    for code, size in sizes.items()
}


@dataclass(frozen=True)
class Entry:
    """One parameter."""

    key: str
    offset: int | None
    """Where its data starts in the file. A splat has none."""
    length: int


@dataclass(frozen=True)
class GgufTensor(Entry):
    """A tensor of a GGUF file."""

    offset: int
    code: int
    """ggml's number for its type."""
    shape: tuple[int, ...]
    """In NumPy's order, which is the reverse of the file's."""


@dataclass(frozen=True)
class GgufHeader:
    """What a GGUF file says of itself."""

    metadata: dict[str, object]
    """Numbers, text and tuples of numbers. A long value, or an array of text, is None."""
    tensors: tuple[GgufTensor, ...]


class DamageError(Exception):
    """An index contradicts itself or its file."""


class UnsupportedError(Exception):
    """An archive may be sound, but has something that cannot be read here."""


def read_irpa(data: mmap.mmap) -> Iterator[Entry]:
    """Yields the entries of IREE's own format, which is a chain of headers."""
    base = 0
    while True:
        header = _Cursor(data, base)
        magic, major, minor, _, following, _, count = header.read("4sHHQQQQ")
        if magic != b"IRPA":
            raise DamageError("one of its headers is missing")
        if (major, minor) != (0, 0):
            raise UnsupportedError(f"is in version {major}.{minor} of IREE's format")
        at, names, storage = (base + offset for offset in header.read("6Q")[::2])
        for _ in range(count):
            entry = _Cursor(data, at)
            size, kind, _, name_at, name_size, *_ = entry.read("QIQ5Q")
            if at + size < entry.at:
                raise DamageError("one of its entries is too short")
            key = _Cursor(data, names + name_at).text(name_size)
            if kind == _IRPA_SPLAT:
                yield Entry(key, None, *entry.read("Q"))
            elif kind == _IRPA_DATA:
                offset, length = entry.read("QQ")
                yield Entry(key, storage + offset, length)
            elif kind == _IRPA_EXTERNAL:
                raise UnsupportedError(f"keeps {key!r} in another file")
            at += size + -size % _IRPA_ENTRY_ALIGNMENT
        if not following:
            return
        base += following


def read_safetensors(data: mmap.mmap) -> Iterator[Entry]:
    """Yields the entries of a safetensors file, whose index is JSON."""
    cursor = _Cursor(data, 0)
    try:
        index = json.loads(cursor.text(*cursor.read("Q")))
        spans = {key: each["data_offsets"] for key, each in index.items() if key != "__metadata__"}
        for key, (start, end) in spans.items():
            if not (isinstance(start, int) and isinstance(end, int) and 0 <= start <= end):
                raise DamageError(f"{key!r} has no place in it")
            yield Entry(key, cursor.at + start, end - start)
    except (ValueError, TypeError, KeyError, AttributeError):
        raise DamageError("its index is not a table of tensors") from None


def read_gguf(data: mmap.mmap) -> Iterator[Entry]:
    """Yields the tensors of a GGUF file."""
    return iter(read_gguf_header(data).tensors)


def read_gguf_header(data: mmap.mmap) -> GgufHeader:
    """Reads all that precedes the tensors' data. One of an unknown type reaches up to the next."""
    cursor = _Cursor(data, 4)
    (version,) = cursor.read("I")
    if version not in (2, 3):
        form = f"version {version}" if version & 0xFFFF else "big-endian"
        raise UnsupportedError(f"is {form} GGUF")
    count, keys = cursor.count("Q", _MOST_TENSORS, "tensors"), cursor.count("Q", _MOST_KEYS, "keys")
    metadata = {_gguf_name(cursor): _gguf_value(cursor, *cursor.read("I")) for _ in range(keys)}
    alignment = metadata.get("general.alignment", _GGUF_ALIGNMENT)
    if not isinstance(alignment, int) or alignment < 1:
        raise DamageError("its alignment is not a positive number")
    listed: list[tuple[Any, ...]] = []
    for _ in range(count):
        key, rank = _gguf_name(cursor), cursor.count("I", _MOST_AXES, "axes for one tensor")
        listed.append((key, cursor.read(f"{rank}Q")[::-1], *cursor.read("IQ")))
    base = cursor.at + -cursor.at % alignment
    starts, tensors = sorted(base + each[-1] for each in listed), []
    for key, shape, code, offset in listed:
        if code in _GGML_TYPES:
            block, size = _GGML_TYPES[code]
            length = prod(shape) // block * size
        else:
            following = bisect_right(starts, base + offset)
            length = max((starts[following] if following < count else len(data)) - base - offset, 0)
        tensors.append(GgufTensor(key, base + offset, length, code, shape))
    return GgufHeader(metadata, tuple(tensors))


def _gguf_name(cursor: "_Cursor") -> str:
    return cursor.text(cursor.count("Q", _LONGEST_NAME, "bytes for one name"))


def _gguf_value(cursor: "_Cursor", kind: int) -> object:
    if kind in _GGUF_SCALARS:
        return cursor.read(_GGUF_SCALARS[kind])[0]
    if kind == _GGUF_STRING:
        (size,) = cursor.read("Q")
        if size <= _LONGEST_KEPT:
            return cursor.text(size)
        cursor.skip(size)
    elif kind == _GGUF_ARRAY:
        element, count = cursor.read("IQ")
        if element not in _GGUF_SCALARS:
            cursor.strings += count
            if cursor.strings > _MOST_STRINGS:
                raise DamageError(f"its metadata claims {cursor.strings:,} strings")
            for _ in range(count):
                _gguf_value(cursor, element)
        elif count <= _LONGEST_KEPT:
            return cursor.read(f"{count}{_GGUF_SCALARS[element]}")
        else:
            cursor.skip(count * struct.calcsize(_GGUF_SCALARS[element]))
    else:
        raise DamageError(f"its metadata has a value of type {kind}")
    return None


@dataclass
class _Cursor:
    """Reads little-endian fields one after another."""

    data: mmap.mmap
    at: int
    strings: int = 0
    """How many the arrays so far have held."""

    def skip(self, size: int) -> int:
        """Moves on, and returns where it was."""
        if self.at + size > len(self.data):
            raise DamageError("its index runs past its end")
        self.at += size
        return self.at - size

    def read(self, fields: str) -> tuple[Any, ...]:
        return struct.unpack_from(f"<{fields}", self.data, self.skip(struct.calcsize(f"<{fields}")))

    def count(self, field: str, most: int, what: str) -> int:
        (number,) = self.read(field)
        if number > most:
            raise DamageError(f"its index claims {number:,} {what}")
        return int(number)

    def text(self, size: int) -> str:
        start = self.skip(size)
        return self.data[start : self.at].decode(errors="replace")
