"""Parameter archives: .irpa, safetensors and GGUF.

The runtime's own parsers list the entries, in a worker, so that a damaged file cannot take this
process down. The format is told from the contents, whatever the file is called.
"""

from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from hoistcheck.artifacts.runtime_tools import worker_complaint
from hoistcheck.support import workers
from hoistcheck.support.errors import InputError
from hoistcheck.support.files import read_head

_TIME_LIMIT = 120


@dataclass(frozen=True)
class Entry:
    """One parameter."""

    key: str
    offset: int | None
    """Where its data starts in the file. A splat has none."""
    length: int


@dataclass(frozen=True)
class Archive:
    """The index of a parameter archive."""

    path: Path
    format: str
    file_bytes: int
    entries: tuple[Entry, ...]

    @property
    def overhead_bytes(self) -> int:
        """The bytes that are no entry's data: headers, the index and padding."""
        data = reached = 0
        stored = ((e.offset, e.offset + e.length) for e in self.entries if e.offset is not None)
        for start, end in sorted(stored):
            data += max(0, end - max(start, reached))
            reached = max(reached, end)
        return self.file_bytes - data

    @property
    def padding_bytes(self) -> int:
        """The overhead from the first entry's data on."""
        offsets = [e.offset for e in self.entries if e.offset is not None and e.length]
        return self.overhead_bytes - min(offsets, default=self.overhead_bytes)


def read_archive(path: Path) -> Archive:
    """Lists an archive's entries, without reading their data."""
    kind = _format(path)
    status = path.stat()
    stamp = status.st_dev, status.st_ino, status.st_mtime_ns, status.st_ctime_ns
    return _listed(path, kind, status.st_size, stamp)


@lru_cache(maxsize=16)
def _listed(path: Path, kind: str, size: int, _stamp: tuple[int, ...]) -> Archive:
    """Listing takes a process, and a report asks for one archive several times."""
    try:
        entries = workers.call(f"{__name__}:_entries", path, kind, timeout=_TIME_LIMIT).value
    except workers.WorkerError as error:
        raise _damaged(path, worker_complaint(error)) from None
    for entry in entries:
        if entry.offset is not None and entry.offset + entry.length > size:
            raise _damaged(path, f"{entry.key!r} runs past its end")
    return Archive(path, kind, size, entries)


def _entries(path: Path, kind: str) -> tuple[Entry, ...]:
    from iree._runtime.libs import _runtime

    index = _runtime.ParameterIndex()
    index.load(str(path), format=kind)
    return tuple(
        Entry(key, entry.file_storage[1] if entry.is_file else None, entry.length)
        for key, entry in index.items()
    )


def _format(path: Path) -> str:
    head = read_head(path, "parameter archive", 64)
    if head.startswith((b"IRPA", b"GGUF")):
        return head[:4].decode().lower()
    if head[8:9] == b"{":
        return "safetensors"
    raise InputError(f"{path} is not a parameter archive. Give a .irpa, safetensors or GGUF file.")


def _damaged(path: Path, cause: str) -> InputError:
    return InputError(f"{path} is cut off or damaged: {cause}. Save or download it again.")
