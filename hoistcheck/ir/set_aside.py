"""Large constants whose bytes stay on disk while a model is compiled.

In the IR each is a global with a parameter in a scope of our own, whose key says where its bytes
are: in the model's own file, or in a file that takes the constants which rewrites make.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path

SCOPE = "hoistcheck.aside"
LEAST_BYTES = 1 << 16

_files: ContextVar[dict[str, Path]] = ContextVar("files")


@dataclass(frozen=True)
class Place:
    """Where one constant's bytes are."""

    file: str
    """`model` or `made`."""
    offset: int
    size: int
    identity: str

    @property
    def key(self) -> str:
        return f"{self.file} {self.offset} {self.size} {self.identity}"

    @classmethod
    def from_key(cls, key: str) -> "Place":
        file, offset, size, identity = key.split(" ", 3)
        return cls(file, int(offset), int(size), identity)


@contextmanager
def using(model: Path, made: Path) -> Iterator[None]:
    """Within the block, constants are read from these files and large new ones go to `made`."""
    token = _files.set({"model": model, "made": made})
    try:
        yield
    finally:
        _files.reset(token)


def path_of(place: Place) -> Path:
    return _files.get()[place.file]


def read(place: Place) -> bytes:
    with path_of(place).open("rb") as file:
        file.seek(place.offset)
        return file.read(place.size)


def write(data: memoryview, identify: Callable[[memoryview], str]) -> Place | None:
    """Sets a new constant aside, if it is large and this compilation does so."""
    files = _files.get(None)
    if not files or len(data) < LEAST_BYTES:
        return None
    with files["made"].open("ab") as file:
        place = Place("made", file.tell(), len(data), identify(data))
        file.write(data)
    return place
