"""What a module's file tells, as plain data."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from hoistcheck.artifacts.indexes import Entry


@dataclass(frozen=True)
class Row:
    """One label's share of the file and of the constants in memory."""

    name: str
    file_bytes: int
    memory_bytes: int | None


@dataclass(frozen=True)
class ParameterRead:
    """How much of one parameter a module reads."""

    scope: str
    key: str
    bytes: int


@dataclass(frozen=True)
class Port:
    """One input or result."""

    name: str
    kind: Literal["tensor", "scalar", "other"]
    element: str | None = None
    """The MLIR type of a scalar or of a tensor's elements; None if the module does not tell."""
    shape: tuple[int | None, ...] = ()
    """None stands for a dynamic size."""
    dims: tuple[str | None, ...] = ()
    """The name of each axis that has one."""
    limit: int | None = None
    """The bound that an integer input's values stay below, if it is known."""
    updated_by: int | None = None
    """For an input, the position of the result that takes its place in the next call."""
    source_element: str | None = None
    """The source model's type, where that is known. A compiler flag may have narrowed it."""
    window: int | None = None
    """For a cache that keeps only the latest positions, the least length that it may be given."""

    @property
    def type(self) -> str:
        """The type as iree-run-module spells it, such as `?x32xi64`."""
        sizes = ["?" if size is None else str(size) for size in self.shape]
        return "x".join([*sizes, self.element]) if self.element else self.kind


@dataclass(frozen=True)
class Function:
    """An exported function. An asynchronous one also takes two fences, which are not listed."""

    name: str
    inputs: tuple[Port, ...]
    results: tuple[Port, ...]
    asynchronous: bool
    max_context: int | None = None
    """The fixed length of a key/value cache that it updates in place."""
    last_token: bool = False
    """Whether its logits are those of the last token only, where the source gives all."""


@dataclass(frozen=True)
class ParameterFile:
    """A parameter archive (.irpa, safetensors or GGUF), and the scope that it serves."""

    path: Path
    scope: str = ""
    """It can be left out if the module reads only one."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "path", Path(self.path))


@dataclass(frozen=True)
class ArchiveFile:
    """A parameter archive whose index has been read."""

    path: str
    format: str
    scope: str
    entries: tuple[Entry, ...]
