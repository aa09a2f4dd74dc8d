"""The layout of a .vmfb: a size-prefixed FlatBuffer, alone or as the first member of a ZIP.

The FlatBuffer holds the VM's bytecode and a list of read-only data segments. A segment lies inside
the FlatBuffer or, in a ZIP, after it. Nothing here says what a segment is for.
"""

import mmap
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import IO

from hoistcheck.artifacts.interface import ATTRIBUTE
from hoistcheck.support.errors import InputError
from hoistcheck.support.files import read_head

_ZIP_MAGIC = b"PK\x03\x04"
_ZIP_HEADER_BYTES = 30
_ZIP64_FIELD_BYTES = 20
_SEGMENT_ALIGNMENT = 64
_MAX_NAME_BYTES = 1 << 20

# Field numbers in IREE's bytecode_module_def.fbs. A union takes two.
_MODULE_DEPENDENCIES, _MODULE_EXPORTS, _MODULE_SIGNATURES, _MODULE_SEGMENTS = 5, 7, 8, 9
_MODULE_BYTECODE = 14
_SEGMENT_DATA, _SEGMENT_OFFSET, _SEGMENT_LENGTH = 2, 3, 4
_DEPENDENCY_FLAGS, _DEPENDENCY_IS_OPTIONAL = 2, 2


@dataclass(frozen=True)
class Span:
    """A range of a file's bytes."""

    offset: int
    length: int

    @property
    def end(self) -> int:
        return self.offset + self.length


@dataclass(frozen=True)
class Export:
    """An exported function, as the FlatBuffer describes it."""

    name: str
    ordinal: int
    convention: str
    """The VM's calling convention, such as `0rri_r`."""
    declaration: str
    """The source signature, or "" where the compiler left none."""
    interface: str
    """What a front end wrote about its ports, or ""."""


@dataclass(frozen=True)
class Container:
    """Where things are in a .vmfb."""

    flatbuffer: Span
    bytecode: Span
    segments: tuple[Span, ...]
    extent_fields: tuple[Span, ...]
    """Where the segments' offsets and lengths are written."""
    padding_bytes: int
    exports: tuple[Export, ...]
    dependencies: tuple[str, ...]


class _DamageError(Exception):
    """The file contradicts itself."""


def damaged(path: Path, cause: str) -> InputError:
    """Returns the error for a module that cannot be read."""
    return InputError(f"{path} is cut off or damaged: {cause}. Compile or copy it again.")


@contextmanager
def open_container(path: Path) -> Iterator[tuple[mmap.mmap, Container]]:
    """Maps a .vmfb and yields its bytes and layout, having touched none of its segments."""
    if path.exists() and not (path.is_file() or path.is_dir()):
        raise InputError(f"{path} is a pipe or a device. Save the module to a file first.")
    head = read_head(path, "compiled module")
    zipped = head.startswith(_ZIP_MAGIC)
    start = _ZIP_HEADER_BYTES + _integer(head[26:28]) + _integer(head[28:30]) if zipped else 0
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        if data[start + 8 : start + 12] != b"IREE":
            if zipped and len(data) < start + 12:
                raise damaged(path, "it ends inside its first header")
            raise InputError(
                f"{path} is not a compiled IREE module (.vmfb). "
                "Make one with `hoistcheck compile MODEL -o OUT.vmfb`."
            )
        try:
            container = _read(data, start, _zip_overhead(file, len(data)) if zipped else 0)
        except _DamageError as error:
            raise damaged(path, str(error)) from None
        yield data, container


def write_skeleton(data: mmap.mmap, container: Container, sink: IO[bytes]) -> None:
    """Writes the module with every segment emptied, as a sparse file where that is possible."""
    whole = container.flatbuffer
    inside = sorted(
        (s for s in container.segments if s.length and s.end <= whole.end), key=lambda s: s.offset
    )
    for before, after in pairwise([Span(whole.offset, 0), *inside, Span(whole.end, 0)]):
        sink.seek(before.end - whole.offset)
        sink.write(data[before.end : after.offset])
    for field in container.extent_fields:
        sink.seek(field.offset - whole.offset)
        sink.write(bytes(field.length))
    sink.truncate(whole.length + _SEGMENT_ALIGNMENT)


def _integer(data: bytes) -> int:
    return int.from_bytes(data, "little")


def _zip_overhead(file: IO[bytes], size: int) -> int:
    """Returns the bytes of a ZIP's headers and directory, without the padding in the headers."""
    try:
        with zipfile.ZipFile(file) as archive:
            members, directory = archive.infolist(), archive.start_dir
    except (zipfile.BadZipFile, ValueError, OSError, NotImplementedError, OverflowError):
        raise _DamageError("its ZIP directory is missing or unreadable") from None
    names = sum(len(member.filename.encode()) for member in members)
    return names + len(members) * (_ZIP_HEADER_BYTES + _ZIP64_FIELD_BYTES) + size - directory


def _read(data: mmap.mmap, start: int, zip_bytes: int) -> Container:
    whole = Span(start, 4 + _integer(data[start : start + 4]))
    if whole.end > len(data):
        raise _DamageError(f"it has {len(data):,} bytes and needs at least {whole.end:,}")
    module = _Table(data, whole, start + 4)
    base = whole.end + -whole.end % _SEGMENT_ALIGNMENT
    located = [_locate(table, base) for table in module.tables(_MODULE_SEGMENTS)]
    segments = tuple(span for span, _ in located)
    bytecode = module.vector(_MODULE_BYTECODE)
    spans = sorted((s for s in (*segments, bytecode) if s.length), key=lambda s: s.offset)
    if any(before.end > after.offset for before, after in pairwise(spans)):
        raise _DamageError("its data segments overlap")
    outside = sum(span.length for span in spans if span.offset >= whole.end)
    padding = len(data) - whole.length - outside - zip_bytes
    if padding < 0 or any(span.end > len(data) for span in spans):
        raise _DamageError("its data segments run past its end")
    signatures = module.tables(_MODULE_SIGNATURES)
    return Container(
        flatbuffer=whole,
        bytecode=bytecode,
        segments=segments,
        extent_fields=tuple(field for _, fields in located for field in fields if field.length),
        padding_bytes=padding,
        exports=tuple(_export(table, signatures) for table in module.tables(_MODULE_EXPORTS)),
        dependencies=tuple(
            table.text(0)
            for table in module.tables(_MODULE_DEPENDENCIES)
            if not table.number(_DEPENDENCY_FLAGS, 4) & _DEPENDENCY_IS_OPTIONAL
        ),
    )


class _Table:
    """A FlatBuffer table whose every read is checked against the buffer's bounds."""

    def __init__(self, data: mmap.mmap, bounds: Span, pointer: int) -> None:
        self._data, self._bounds = data, bounds
        self._start = pointer + self._read(pointer, 4)
        self._slots = self._start - self._read(self._start, 4, signed=True)
        """Where the table's vtable is: two sizes, and then each field's offset."""

    def _checked(self, offset: int, length: int) -> Span:
        if offset < self._bounds.offset or offset + length > self._bounds.end:
            raise _DamageError("its tables point outside the file")
        return Span(offset, length)

    def _read(self, offset: int, width: int, *, signed: bool = False) -> int:
        span = self._checked(offset, width)
        return int.from_bytes(self._data[span.offset : span.end], "little", signed=signed)

    def _slot(self, field: int) -> int:
        entry = 4 + 2 * field
        return self._read(self._slots + entry, 2) if entry < self._read(self._slots, 2) else 0

    def scalar(self, field: int, width: int) -> Span:
        slot = self._slot(field)
        return self._checked(self._start + slot, width) if slot else Span(0, 0)

    def number(self, field: int, width: int) -> int:
        span = self.scalar(field, width)
        return _integer(self._data[span.offset : span.end])

    def vector(self, field: int, width: int = 1) -> Span:
        slot = self._slot(field)
        if not slot:
            return Span(self._bounds.offset, 0)
        start = self._start + slot + self._read(self._start + slot, 4)
        return self._checked(start + 4, self._read(start, 4) * width)

    def text(self, field: int) -> str:
        span = self.vector(field)
        if span.length > _MAX_NAME_BYTES:
            raise _DamageError(f"it has a name of {span.length:,} bytes")
        return self._data[span.offset : span.end].decode(errors="replace")

    def tables(self, field: int) -> list["_Table"]:
        span = self.vector(field, 4)
        return [_Table(self._data, self._bounds, at) for at in range(span.offset, span.end, 4)]


def _locate(segment: _Table, base: int) -> tuple[Span, list[Span]]:
    """Returns a segment's bytes, and the fields that say where they are."""
    inside = segment.vector(_SEGMENT_DATA)
    length = segment.number(_SEGMENT_LENGTH, 8)
    if inside.length:
        return inside, [Span(inside.offset - 4, 4)]
    fields = [segment.scalar(_SEGMENT_OFFSET, 8), segment.scalar(_SEGMENT_LENGTH, 8)]
    return Span(base + segment.number(_SEGMENT_OFFSET, 8), length), fields


def _export(table: _Table, signatures: list[_Table]) -> Export:
    ordinal = table.number(1, 4)
    if ordinal >= len(signatures):
        raise _DamageError("it exports a function that it does not have")
    signature = signatures[ordinal]
    attributes = {pair.text(0): pair.text(1) for pair in signature.tables(1)}
    declaration = attributes.get("iree.abi.declaration", "")
    return Export(
        table.text(0), ordinal, signature.text(0), declaration, attributes.get(ATTRIBUTE, "")
    )
