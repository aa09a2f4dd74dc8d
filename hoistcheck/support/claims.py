"""The files that a command reads and writes, so that no output is an input or another output.

Within `tracking()`, each file that is read is noted with `reads`, and each output with `writes`
before the work starts. Whichever of two claims on one file comes second raises InputError. A file
is known by what it is, not by its name, so links and redirected streams count too.
"""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path

from hoistcheck.support.errors import InputError

STDOUT = Path("-")
MODEL, MODEL_DATA = "model", "model's data"
"""The kinds of input that make up a model."""


@dataclass(frozen=True)
class _Claim:
    path: Path
    role: str
    """What an input is, such as "model", or the option that names an output."""
    bytes: int = 0


@dataclass(frozen=True)
class _Claims:
    """Each claim under each of its file's identities."""

    inputs: dict[object, _Claim] = field(default_factory=dict)
    outputs: dict[object, _Claim] = field(default_factory=dict)


_current: ContextVar[_Claims] = ContextVar("claims")


@contextmanager
def tracking() -> Iterator[None]:
    """Keeps the claims of one command, or of one call of the API."""
    token = _current.set(_Claims())
    try:
        yield
    finally:
        _current.reset(token)


def reads(path: Path, kind: str, descriptor: int | None = None) -> None:
    """Notes an input, such as a "model". `descriptor` is for one that is open and has no name."""
    claims = _current.get(_Claims())
    if not (status := _regular_file(path if descriptor is None else descriptor)):
        return
    claim = _Claim(path, kind, status.st_size)
    if output := claims.outputs.get(_identity(status)):
        raise _replaces_input(output, claim)
    claims.inputs.setdefault(_identity(status), claim)


def writes(path: Path | None, option: str) -> None:
    """Notes the output that `option` names, and refuses one that cannot be written."""
    if path is None:
        return
    if path != STDOUT:
        if path.is_dir():
            raise InputError(f"{path} is a folder. Name a file to write.")
        if path.exists() and not path.is_file():
            return  # A device or a pipe holds nothing that could be lost.
        folder = Path(os.path.realpath(path)).parent
        if not (folder.is_dir() and os.access(folder, os.W_OK)):
            raise InputError(f"cannot write {path}. Name a file in a writable folder.")
    may_write(path, option)


def may_write(path: Path, option: str) -> None:
    """Notes an output whose folder need not exist yet."""
    claims, claim = _current.get(_Claims()), _Claim(path, option)
    for key in _identities(path):
        if source := claims.inputs.get(key):
            raise _replaces_input(claim, source)
        if (other := claims.outputs.setdefault(key, claim)).role != option:
            raise InputError(
                f"{other.role} and {option} would both write {_name(path)}. Name another file."
            )


def any_in(folder: Path) -> bool:
    """Is a claimed file somewhere in a folder, or linked from it?"""
    claims = _current.get(_Claims())
    known = claims.inputs | claims.outputs
    paths = (Path(os.path.realpath(each.path)) for each in known.values() if each.path != STDOUT)
    if any(path.is_relative_to(os.path.realpath(folder)) for path in paths):
        return True
    return any(key in known for entry in folder.glob("*") for key in _identities(entry))


def input_bytes(*kinds: str) -> int:
    """Returns the size of the inputs of some kinds."""
    inputs = _current.get(_Claims()).inputs.values()
    return sum(claim.bytes for claim in inputs if claim.role in kinds)


def _identities(output: Path) -> list[object]:
    """Where an output will be, and the file that is there now."""
    place = STDOUT if output == STDOUT else os.path.normcase(os.path.realpath(output))
    status = _regular_file(1 if output == STDOUT else output)
    return [place, _identity(status)] if status else [place]


def _identity(status: os.stat_result) -> object:
    """The time tells a file from a deleted one whose number it was given."""
    return status.st_dev, status.st_ino, status.st_mtime_ns


def _regular_file(file: Path | int) -> os.stat_result | None:
    with suppress(OSError, ValueError):
        status = os.stat(file)  # noqa: PTH116 (it may be a descriptor)
        if stat.S_ISREG(status.st_mode):
            return status
    return None


def _replaces_input(output: _Claim, source: _Claim) -> InputError:
    alias = "" if source.path == output.path else f" {source.path}"
    return InputError(
        f"{_name(output.path)} is already an input, the {source.role}{alias}, and {output.role} "
        "would write over it. Name another file."
    )


def _name(path: Path) -> str:
    return "stdout" if path == STDOUT else str(path)
