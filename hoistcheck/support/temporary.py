"""Temporary files and folders, which the next run removes if the one that made them is killed.

Each has a lock file beside it, held for as long as it is in use. The system releases a lock when
its process dies, so one that can be taken marks something that was left behind.
"""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_LOCK = ".hoistcheck-lock"
_LOCKS = f"*.{'[0-9a-f]' * 8}.tmp{_LOCK}"


@contextmanager
def temporary_path(folder: Path, stem: str) -> Iterator[Path]:
    """Yields an unused path in `folder`, and removes whatever is there when the block ends."""
    from filelock import FileLock

    for lock in folder.glob(_LOCKS):
        # It may be in use, or another user's.
        with suppress(OSError, NotImplementedError), FileLock(lock, timeout=0):
            _remove(lock.with_suffix(""))
            lock.unlink()
    path = _unused(folder, stem)
    lock = path.with_name(path.name + _LOCK)
    held = FileLock(lock, mode=0o600)
    try:
        lock.touch(0o600)  # filelock would make a missing folder.
        with suppress(NotImplementedError):  # Not every file system has locks.
            held.acquire()
        yield path
    finally:
        _remove(path)
        held.release()
        with suppress(OSError):
            lock.unlink()


@contextmanager
def unlocked_path(folder: Path, stem: str) -> Iterator[Path]:
    """The same without the filelock package. What a killed run leaves there stays."""
    path = _unused(folder, stem)
    try:
        yield path
    finally:
        _remove(path)


def _unused(folder: Path, stem: str) -> Path:
    return folder / f"{stem}.{os.urandom(4).hex()}.tmp"


def _remove(path: Path) -> None:
    shutil.rmtree(path, ignore_errors=True)
    with suppress(OSError):
        path.unlink()
