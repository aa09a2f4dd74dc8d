"""What a measurement found, as plain data. Sizes are bytes, and times are seconds.

A figure that could not be had is None, and one of the measurement's notes says why.
"""

from dataclasses import dataclass
from typing import Literal

from hoistcheck.artifacts.records import ParameterRead, Port, Row

SCHEMA = 1


@dataclass(frozen=True)
class Interval:
    """A median and the range that holds the true one with probability `confidence`."""

    median: float
    low: float
    high: float
    confidence: float


@dataclass(frozen=True)
class Resident:
    """A process's memory as the operating system sees it.

    All but the first figure are growth since just before the module was opened.
    """

    process_peak_bytes: int
    """The peak RSS, with Python, the runtime and the inputs."""
    peak_bytes: int
    load_peak_bytes: int
    mapped_bytes: int
    """File pages after the last call. The system can drop them and read them again."""
    anonymous_bytes: int
    """The other pages after the last call."""


@dataclass(frozen=True)
class Sample:
    """What one fresh process saw."""

    load_seconds: float
    first_call_seconds: float
    latency_seconds: float
    """The median of the calls after the first."""
    calls: int
    rss: Resident | None


@dataclass(frozen=True)
class Machine:
    """Where a measurement was made."""

    system: str
    architecture: str
    cpu: str
    cores: int
    memory_bytes: int
    python: str


@dataclass(frozen=True)
class ArchiveUse:
    """How much of a parameter archive a module reads."""

    path: str
    scope: str
    file_bytes: int
    used_bytes: int
    overhead_bytes: int
    """The archive's headers, index and padding."""
    padding_bytes: int = 0
    """The part of that which lies between and after the entries."""


@dataclass(frozen=True, kw_only=True)
class WorkloadReport:
    """The memory and time of one call."""

    name: str
    function: str
    kind: Literal["call", "prompt", "decode"] = "call"
    """A prompt's latency is the time to the first token, and decoding's that of each next one."""
    inputs: tuple[str, ...] = ()
    """The type of each input, with its dynamic sizes filled in."""
    assumed_sizes: bool = False
    """Whether a dynamic size was given no value, and so took a default."""
    state_bytes: int | None = None
    """The inputs that a caller keeps between calls, such as a key/value cache."""
    scratch_bytes: int | None = None
    latency_seconds: Interval | None = None
    samples: tuple[Sample, ...] = ()
    failure: str | None = None
    """Why it could not be measured, if it is an entry point that was not asked for by name."""
    ports: tuple[Port, ...] = ()
    """The function's inputs as it declares them."""
    max_context: int | None = None
    """The fixed length of a cache that is updated in place."""


@dataclass(frozen=True, kw_only=True)
class Measurement:
    """The file, memory and latency of one module.

    With several workloads, its memory is the largest of theirs, and its times are the first's.
    """

    module: str
    file_bytes: int
    embedded_bytes: int
    """Tensor data in the file."""
    parameter_bytes: int | None
    """The external parameters that it reads, each counted once."""
    load_bytes: int | None = None
    """What initialization allocates and keeps, less plain copies of the two above."""
    scratch_bytes: int | None = None
    """The most that one call has allocated at a time, its results included."""
    constants_bytes: int | None = None
    """Embedded, parameter and load bytes."""
    footprint_bytes: int | None = None
    """Constants and scratch."""
    state_bytes: int | None = None
    """What is kept between calls. The part that a caller keeps is not in the footprint."""
    rows: tuple[Row, ...]
    segments: tuple[int, ...] = ()
    """The size of each block of embedded tensors."""
    parameters: tuple[ParameterRead, ...] = ()
    """Largest first."""
    archives: tuple[ArchiveUse, ...] = ()
    formats: tuple[str, ...]
    function: str | None = None
    driver: str | None = None
    inputs: tuple[str, ...] = ()
    """The type of each input that was passed, such as `1x32xi64`."""
    seed: int | None = None
    latency_seconds: Interval | None = None
    load_seconds: Interval | None = None
    rss: Resident | None = None
    """Each figure's median over the samples."""
    samples: tuple[Sample, ...] = ()
    """One for each round. Those of modules that were measured side by side pair up by index."""
    workloads: tuple[WorkloadReport, ...] = ()
    machine: Machine
    failure: str | None = None
    """How the run failed, if it did and the caller chose to go on."""
    notes: tuple[str, ...] = ()

    @property
    def round_seconds(self) -> tuple[float, ...]:
        """For each round, the time of one call of each workload that ran."""
        runs = [each.samples for each in self.workloads if each.samples] or [self.samples]
        return tuple(sum(s.latency_seconds for s in each) for each in zip(*runs, strict=True))
