"""Reading users' files with short errors, and writing outputs atomically."""

import errno
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from hoistcheck.support import claims
from hoistcheck.support.claims import STDOUT as STDOUT
from hoistcheck.support.errors import InputError, ToolError
from hoistcheck.support.temporary import temporary_path, unlocked_path
from hoistcheck.support.text import decode, encode, spell_stray_bytes

DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)

_LFS_POINTER = b"version https://git-lfs"


def read_head(path: Path, kind: str, size: int = 4096) -> bytes:
    """Returns a file's first bytes, having checked that it can hold a `kind`, such as "model".

    Every reader of a user's file starts here, so this is where the file is claimed as an input.
    """
    claims.reads(path, kind)
    try:
        with path.open("rb") as file:
            head = file.read(size)
    except FileNotFoundError:
        raise InputError(f"{path} does not exist. Check the path of the {kind}.") from None
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Give a readable {kind} file.") from None
    if not head:
        raise InputError(f"{path} is empty, not a {kind}. Save or download it again.")
    if head.startswith(_LFS_POINTER):
        raise InputError(
            f"{path} is a Git LFS pointer ({path.stat().st_size} bytes), not a {kind}. "
            "Run `git lfs pull`."
        )
    return head


def read_text(path: Path, kind: str, limit: int = 1 << 26) -> str:
    """Returns a text file of up to `limit` bytes, whatever its byte order mark and line ends."""
    data = read_head(path, kind, limit + 1)
    if len(data) > limit:
        raise InputError(f"{path} is over {limit >> 20} MiB, the limit for a {kind}.")
    try:
        text = decode(data)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}:{line}: not UTF-8 text. Save the {kind} as UTF-8.") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def check_version(label: str | Path, found: object, newest: int, way_out: str = "") -> None:
    """Refuses a file whose format is newer than this release's. `way_out` is a second remedy."""
    if isinstance(found, int) and found > newest:
        other = f", or {way_out}" if way_out else ""
        raise InputError(
            f"{label} has format version {found}, and this release reads up to {newest}. "
            f"Upgrade hoistcheck{other}."
        )


@contextmanager
def utf8_name(path: Path) -> Iterator[str]:
    """Yields a name for a file or folder that exists, for a library that takes only UTF-8."""
    if spell_stray_bytes(str(path)) == str(path):
        yield str(path)
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield f"/dev/fd/{descriptor}"
    finally:
        os.close(descriptor)


@contextmanager
def temporary_folder() -> Iterator[Path]:
    """Yields a new folder, which is removed when the block ends, or else by the next run."""
    with temporary_path(Path(tempfile.gettempdir()), "hoistcheck") as folder:
        folder.mkdir(0o700)
        yield folder


@contextmanager
def atomic_output(path: Path, *, locked: bool = True) -> Iterator[Path]:
    """Yields a path to write, which replaces `path` only if the block succeeds.

    A draft that is `locked` is removed by the next run if this one is killed. That takes filelock,
    which a device that only calls modules does not have.
    """
    if path.is_dir():
        raise InputError(f"{path} is a folder. Name a file to write.")
    try:
        is_special = path.exists() and not path.is_file()
        with _in_place(path) if is_special else _renamed(path, locked) as draft:
            yield draft
    except OSError as error:
        if error.errno in DISK_FULL and not path.is_char_device():
            raise full_disk(Path(os.path.realpath(path)).parent) from None
        raise ToolError(f"cannot write {path}: {error.strerror or error}.") from None


def full_disk(*folders: Path) -> ToolError:
    """Returns the error for a write that found no room, in a folder or among temporary files."""
    temporary = Path(tempfile.gettempdir())
    places = filter(Path.is_dir, (temporary, *folders))
    fullest = min(places, key=lambda each: shutil.disk_usage(each).free)
    if fullest.is_relative_to(temporary) and fullest.stat().st_dev == temporary.stat().st_dev:
        return ToolError(
            f"there is no room to write in {temporary}. Free some, or set TMPDIR to a larger disk."
        )
    return ToolError(f"there is no room to write in {fullest}. Free some, or write elsewhere.")


def write_text(path: Path, text: str) -> None:
    """Writes `text` to `path` atomically, as UTF-8."""
    with atomic_output(path) as draft:
        draft.write_bytes(encode(text))


@contextmanager
def _renamed(path: Path, locked: bool) -> Iterator[Path]:
    target, place = Path(os.path.realpath(path)), temporary_path if locked else unlocked_path
    with ExitStack() as stack:
        try:
            draft = stack.enter_context(place(target.parent, f".{target.name[:48]}"))
            draft.touch(exist_ok=False)
        except (FileNotFoundError, NotADirectoryError, PermissionError) as error:
            raise InputError(
                f"cannot write {path}: {error.strerror}. Name a file in a writable folder."
            ) from None
        yield draft
        draft.replace(target)


@contextmanager
def _in_place(path: Path) -> Iterator[Path]:
    """For /dev/null and pipes, which a rename would replace."""
    with temporary_folder() as folder:
        draft = folder / "output"
        yield draft
        with draft.open("rb") as source, path.open("wb") as sink:
            shutil.copyfileobj(source, sink)
