"""A profile, as plain data. Sizes are bytes and times are seconds."""

from dataclasses import dataclass

from hoistcheck.fusion.plans import KernelPlan
from hoistcheck.runtime.records import Measurement, WorkloadReport

RUNTIME = "[runtime]"
GAPS = "[gaps]"
UNATTRIBUTED = "[unattributed]"


@dataclass(frozen=True, kw_only=True)
class TimeRow:
    """One layer's share of a call, or that of a made-up label."""

    name: str
    seconds: float
    made_up: bool = False
    """Whether the name is a bracketed label rather than a layer of the source."""
    dispatches: int = 0
    weight: str | None = None
    """The largest weight that it reads."""
    method: str | None = None
    """How it gets at that weight: a method if the weight is inline, or else its placement."""
    kernels: tuple[KernelPlan, ...] = ()
    """The plans of those of its dispatches that hoistcheck wrote."""
    flops: int | None = None
    """Twice the products that it sums, as the source has them. Null if none, or if unknown."""
    in_integers: bool = False
    """Whether it sums all those products in integers."""
    moved_bytes: int | None = None
    """The buffers that it reads and writes, each counted once. Null for a look-up in a table."""


@dataclass(frozen=True, kw_only=True)
class ScratchRow:
    """The buffers of one layer that are alive at the scratch peak, or a made-up label's bytes."""

    name: str
    bytes: int
    made_up: bool = False
    """Whether the name is a bracketed label rather than a layer of the source."""


@dataclass(frozen=True, kw_only=True)
class Moment:
    """One step of a call: the commands between two barriers."""

    name: str
    """The layer of its first command."""
    seconds: float | None
    """How long it takes. Null if the build was not timed."""
    live_bytes: int
    """What has been written and is still to be read, and the results."""
    allocated_bytes: int


@dataclass(frozen=True)
class Peak:
    """The most that this machine was measured to do, under the driver of a build."""

    flops_per_second: float
    """Of f32 multiply-adds in registers."""
    bytes_per_second: float
    """Of reading a buffer that is larger than the caches."""
    integer_ops_per_second: float | None = None
    """Of the dot instruction that the kernels use. Null if there are no kernels for this CPU."""


@dataclass(frozen=True)
class Profile:
    """Where one call's time and scratch go."""

    time_rows: tuple[TimeRow, ...]
    scratch_rows: tuple[ScratchRow, ...]
    timeline: tuple[Moment, ...]
    notes: tuple[str, ...]


def largest_workload(measured: Measurement) -> WorkloadReport:
    """Returns the workload that a build's scratch, and so its scratch rows, are of."""
    return max(measured.workloads, key=lambda workload: workload.scratch_bytes or 0)
