"""The files that a run will write, checked before it spends any time."""

import os
from collections.abc import Iterable
from pathlib import Path

from hoistcheck.support.errors import InputError


def log_beside(path: Path) -> Path | None:
    """Returns the default trial log that goes with a file. A device or a pipe has none."""
    if not path.name or path.is_relative_to("/dev") or (path.exists() and not path.is_file()):
        return None
    return path.with_name(f"{path.stem.lstrip('-') or 'stdin'}.trials.jsonl")


def check_outputs(outputs: Iterable[Path | None], inputs: Iterable[Path | None]) -> None:
    """Raises InputError for an output that cannot be written, or would replace another file."""
    taken = {os.path.realpath(path) for path in inputs if path}
    for path in filter(None, outputs):
        if path.is_dir():
            raise InputError(f"{path} is a folder. Name a file to write.")
        if path.exists() and not path.is_file():
            continue
        real = Path(os.path.realpath(path))
        if not real.parent.is_dir() or not os.access(real.parent, os.W_OK):
            raise InputError(f"cannot write {path}. Name a file in a writable folder.")
        if str(real) in taken:
            raise InputError(f"{path} is already an input or an output. Name another file.")
        taken.add(str(real))
