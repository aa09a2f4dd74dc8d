"""The cache of lowered IR and compiled modules.

An entry is one uncompressed ZIP file, named by a digest of all that determines its content. It
appears by a rename and is never changed, so concurrent runs need no lock, and ZIP's checksums tell
when it is damaged. The entries that were used longest ago go first.
"""

import hashlib
import json
import logging
import os
import re
import shutil
import time
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hoistcheck.support.errors import HoistcheckError, InputError
from hoistcheck.support.files import atomic_output
from hoistcheck.support.units import parse_size

VERSION = 1
"""Part of every key, so that releases with different formats can share a folder."""
DEFAULT_LIMIT = 5_000_000_000

_log = logging.getLogger(__name__)
_ENTRY = re.compile(r"([a-z]+)-[0-9a-f]{40}\.zip")
_DRAFT = re.compile(rf"\.{_ENTRY.pattern}\.[0-9a-f]+\.tmp")
_FACTS = "facts.json"
_ABANDONED_SECONDS = 3600
_DAMAGE = (OSError, EOFError, KeyError, ValueError, RuntimeError, zipfile.BadZipFile, zlib.error)


def digest(*parts: object) -> str:
    """Returns a digest of plain data."""
    text = json.dumps([VERSION, parts], sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest()[:40]


def file_digest(path: Path) -> str:
    """Returns a digest of a file's content."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:40]


@dataclass(frozen=True)
class Entry:
    path: Path
    kind: str
    bytes: int
    used: float


@dataclass(frozen=True)
class Cache:
    """A folder of entries. One that is not `enabled` finds and keeps nothing."""

    folder: Path
    limit: int = DEFAULT_LIMIT
    enabled: bool = True

    @classmethod
    def from_environment(cls) -> "Cache":
        """Returns the user's cache."""
        get = os.environ.get
        home = Path(get("XDG_CACHE_HOME") or Path.home() / ".cache", "hoistcheck")
        try:
            limit = parse_size(get("HOISTCHECK_CACHE_SIZE") or DEFAULT_LIMIT)
        except ValueError as error:
            raise InputError(f"HOISTCHECK_CACHE_SIZE: {error}.") from None
        enabled = get("HOISTCHECK_NO_CACHE", "").strip().lower() in ("", "0", "false", "no")
        return cls(Path(get("HOISTCHECK_CACHE_DIR") or home), limit, enabled)

    def fetch(self, kind: str, key: str, folder: Path) -> dict[str, Any] | None:
        """Copies an entry's files into `folder` and returns its facts, or None if there is none."""
        if not self.enabled:
            return None
        path, written = self._path(kind, key), []
        try:
            with zipfile.ZipFile(path) as archive:
                head = json.loads(archive.read(_FACTS))
                if head["key"] != key:
                    raise ValueError("it has another entry's content")
                for name in head["files"]:
                    written.append(folder / Path(name).name)
                    with archive.open(name) as source, written[-1].open("wb") as sink:
                        shutil.copyfileobj(source, sink, 1 << 20)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except _DAMAGE as error:
            _log.warning("cache entry %s cannot be read (%s), so it is rebuilt.", path, error)
            for file in (path, *written):
                with suppress(OSError):
                    file.unlink()
            return None
        with suppress(OSError):
            os.utime(path)
        return dict(head["facts"])

    def store(self, kind: str, key: str, files: Sequence[Path], facts: dict[str, Any]) -> None:
        """Keeps some files. A cache that cannot be written costs a warning, and nothing else."""
        if not self.enabled or sum(file.stat().st_size for file in files) > self.limit:
            return
        head = {"version": VERSION, "key": key, "files": [f.name for f in files], "facts": facts}
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with atomic_output(self._path(kind, key)) as draft, zipfile.ZipFile(draft, "w") as to:
                to.writestr(_FACTS, json.dumps(head))
                for file in files:
                    to.write(file, file.name)
            self._trim()
        except (OSError, HoistcheckError):
            _log.warning("cannot write to the cache in %s. Set HOISTCHECK_CACHE_DIR.", self.folder)

    def entries(self) -> list[Entry]:
        """Returns the entries, the one that was used last first."""
        return sorted(self._matching(_ENTRY), key=lambda entry: -entry.used)

    def clear(self) -> list[Entry]:
        """Removes and returns the entries. Whatever else is in the folder stays."""
        entries = self.entries()
        for entry in (*entries, *self._abandoned()):
            entry.path.unlink(missing_ok=True)
        return entries

    def _trim(self) -> None:
        total = 0
        for entry in self.entries():
            total += entry.bytes
            if total > self.limit:
                entry.path.unlink(missing_ok=True)
        for draft in self._abandoned():
            draft.path.unlink(missing_ok=True)

    def _abandoned(self) -> list[Entry]:
        """Drafts of runs that were killed. A recent one may still be in the writing."""
        return [d for d in self._matching(_DRAFT) if d.used < time.time() - _ABANDONED_SECONDS]

    def _matching(self, pattern: re.Pattern[str]) -> Iterator[Entry]:
        for path in self.folder.iterdir() if self.folder.is_dir() else ():
            if match := pattern.fullmatch(path.name):
                with suppress(FileNotFoundError):
                    status = path.stat()
                    yield Entry(path, match[1], status.st_size, status.st_mtime)

    def _path(self, kind: str, key: str) -> Path:
        return self.folder / f"{kind}-{key}.zip"
