"""Parameter archives: .irpa, safetensors and GGUF.

The format is told from the contents, whatever the file is called.
"""

import mmap
from dataclasses import dataclass
from pathlib import Path

from hoistcheck.artifacts import indexes
from hoistcheck.artifacts.indexes import Entry as Entry
from hoistcheck.support.errors import InputError
from hoistcheck.support.files import read_head

_READERS = {
    "irpa": indexes.read_irpa,
    "gguf": indexes.read_gguf,
    "safetensors": indexes.read_safetensors,
}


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
    if path.exists() and not (path.is_file() or path.is_dir()):
        raise InputError(f"{path} is a pipe or a device. Save the archive to a file first.")
    kind = _format(path)
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        try:
            archive = Archive(path, kind, len(data), tuple(_READERS[kind](data)))
        except indexes.DamageError as error:
            raise _damaged(path, str(error)) from None
        except RecursionError:
            raise _damaged(path, "its index is nested too deeply") from None
        except indexes.UnsupportedError as error:
            raise InputError(
                f"{path} {error}, which is not supported. Save its tensors as safetensors."
            ) from None
    for entry in archive.entries:
        if (
            entry.length
            and entry.offset is not None
            and entry.offset + entry.length > archive.file_bytes
        ):
            raise _damaged(path, f"{entry.key!r} runs past its end")
    return archive


def _format(path: Path) -> str:
    head = read_head(path, "parameter archive", 64)
    if head.startswith((b"IRPA", b"GGUF")):
        return head[:4].decode().lower()
    if head[8:].lstrip().startswith(b"{"):
        return "safetensors"
    raise InputError(f"{path} is not a parameter archive. Give a .irpa, safetensors or GGUF file.")


def _damaged(path: Path, cause: str) -> InputError:
    return InputError(f"{path} is cut off or damaged: {cause}. Save or download it again.")
