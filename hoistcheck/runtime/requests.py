"""What is asked of a worker process, and what it answers."""

from dataclasses import dataclass

from hoistcheck.artifacts.records import ArchiveFile
from hoistcheck.runtime.records import Sample


@dataclass(frozen=True)
class Tensor:
    """A tensor's bytes, with the HAL's code for its element type."""

    code: int
    shape: tuple[int, ...]
    data: bytes


Operand = Tensor | int | float


@dataclass(frozen=True, kw_only=True)
class RunModule:
    """Asks for a module to be loaded and called."""

    path: str
    driver: str
    other_drivers: tuple[str, ...] = ()
    """One for each further device that the module needs."""
    workload: int = 0
    """The position of this call among the module's workloads."""
    function: str
    asynchronous: bool
    inputs: tuple[Operand, ...]
    archives: tuple[ArchiveFile, ...]
    seconds: float | None
    """For how long to time calls. None makes a single call."""
    send_outputs: bool = False
    aligned: frozenset[tuple[str, str]] = frozenset()
    """The scope and key of parameters to serve from aligned memory, so that they are mapped."""


@dataclass(frozen=True)
class Ran:
    """The answer to `RunModule`, with the allocator's counts, which hold under local-sync."""

    sample: Sample
    live_bytes: int
    """What loading allocated and still held at its end."""
    scratch_bytes: int
