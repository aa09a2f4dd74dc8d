"""A report, as plain data. Every view is drawn from these, and their fields are the JSON's keys.

Sizes are bytes and times are seconds. The docstrings also go into the published schema.
"""

from dataclasses import asdict, dataclass
from typing import Any

from hoistcheck.analysis.records import Placement, Step
from hoistcheck.artifacts.records import Row
from hoistcheck.profiling.records import Moment, Peak, ScratchRow, TimeRow
from hoistcheck.runtime.records import Measurement
from hoistcheck.verify.records import Agreement

SCHEMA = 1

CODE = "[code]"
METADATA = "[metadata]"
PADDING = "[padding]"
UNATTRIBUTED = "[unattributed]"


@dataclass(frozen=True, kw_only=True)
class WeightRow(Row):
    """The bytes of one source weight in every form that is kept, or those of a made-up label."""

    id: str
    """Stays the same from one revision of a model to the next."""
    made_up: bool = False
    """Whether this is [code], [metadata], [padding] or [unattributed] rather than a weight."""
    archive_bytes: int = 0
    """Its share of the parameter archives' files."""
    parameter_bytes: int = 0
    load_bytes: int = 0
    source_type: str = ""
    source_bytes: int = 0
    """The weight before hoisting, with any scales and zero points that were folded into it."""
    stored_type: str = ""
    """The type of each form that is kept."""
    growth_bytes: int = 0
    """Its bytes in memory less its source's."""
    placement: Placement | None = None
    """Null for a weight that is used as it is."""
    rule: str | None = None
    reason: str | None = None
    candidate: str | None = None
    """The id of the candidate that the placement, rule and reason belong to."""


@dataclass(frozen=True, kw_only=True)
class Chain:
    """A candidate, and the tensors that lead to it."""

    id: str
    name: str
    function: str
    source_type: str
    source_bytes: int
    result_type: str
    result_bytes: int
    steps: tuple[Step, ...]


@dataclass(frozen=True, kw_only=True)
class Choice:
    """What one policy does with one candidate."""

    id: str
    placement: Placement
    rule: str
    reason: str
    net_bytes: int


@dataclass(frozen=True, kw_only=True)
class BuildReport(Measurement):
    """One policy's module."""

    policy: str
    flags: tuple[str, ...] = ()
    """What iree-compile was given."""
    weight_bytes: int | None = None
    """The model's constants, parameters and variables before hoisting. Null for a bare module."""
    estimated: bool = False
    """Whether load and scratch bytes, and the sums that hold them, were read from the IR."""
    rows: tuple[WeightRow, ...]
    decisions: tuple[Choice, ...] = ()
    outputs: tuple[Agreement, ...] = ()
    time_rows: tuple[TimeRow, ...] = ()
    """With a profile, where the time of one call goes."""
    scratch_rows: tuple[ScratchRow, ...] = ()
    """With a profile, what fills `scratch_bytes`."""
    timeline: tuple[Moment, ...] = ()
    """With a profile, the scratch in each step of that call."""
    peak: Peak | None = None

    @property
    def growth_bytes(self) -> int | None:
        """The constants less the source weights, without the padding that aligns them."""
        if self.weight_bytes is None or self.constants_bytes is None:
            return None
        padding = sum(r.memory_bytes or 0 for r in self.rows if r.made_up and r.name == PADDING)
        return self.constants_bytes - padding - self.weight_bytes

    @property
    def passed(self) -> bool:
        """Whether its outputs agree with every reference."""
        return all(agreement.passed for agreement in self.outputs)


@dataclass(frozen=True, kw_only=True)
class Report:
    """Policies side by side, for one model."""

    schema: int = SCHEMA
    """The format's version."""
    versions: dict[str, str]
    """Of hoistcheck and IREE."""
    model: str
    arguments: tuple[str, ...] = ()
    """The options and compiler flags that the user gave for the model."""
    tolerance: float | None = None
    """How far an output may differ, as a share of its largest value."""
    builds: tuple[BuildReport, ...]
    """The first is the reference for the others' outputs and latency."""
    candidates: tuple[Chain, ...] = ()
    """The values that the builds' decisions are about."""

    @property
    def passed(self) -> bool:
        """Whether every comparison of outputs passed."""
        return all(build.passed for build in self.builds)

    def to_json(self) -> dict[str, Any]:
        """Returns what `report --json` prints."""
        return asdict(self)
