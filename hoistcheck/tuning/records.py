"""What a search or an experiment tries and finds, as plain data. Sizes are bytes."""

from dataclasses import asdict, dataclass, field
from enum import StrEnum
from functools import cached_property
from typing import Any

from hoistcheck.policy.loading import policy_from_table
from hoistcheck.policy.model import Policy
from hoistcheck.runtime.records import Interval
from hoistcheck.runtime.statistics import Ratio
from hoistcheck.tuning.options import Limits
from hoistcheck.version import tool_versions

SCHEMA = 1


@dataclass(frozen=True)
class Recipe:
    """A policy to try."""

    name: str
    table: dict[str, Any]
    """The content of its file."""
    notes: tuple[str, ...] = ()
    """For each override, the weights that it is about."""
    axes: dict[str, Any] = field(default_factory=dict)
    """Its place in an experiment's grid."""

    @cached_property
    def policy(self) -> Policy:
        return policy_from_table(self.table, self.name)

    @property
    def flags(self) -> tuple[str, ...]:
        return tuple(self.table.get("flags", ()))


class Status(StrEnum):
    """How a trial ended."""

    OK = "ok"
    FAILED = "failed"
    """It did not compile or run."""
    WRONG = "wrong"
    """Its outputs are beyond the tolerance."""


@dataclass(frozen=True, kw_only=True)
class Trial:
    """One build and its figures. A figure that could not be had is None."""

    recipe: Recipe
    fingerprint: str
    """The same for all policies that give the same build."""
    status: Status = Status.OK
    failure: str | None = None
    output_error: float | None = None
    file_bytes: int | None = None
    constants_bytes: int | None = None
    footprint_bytes: int | None = None
    latency_seconds: float | None = None
    """The median of the final rounds, or else the search's figure on the same scale."""
    samples: tuple[float, ...] = ()
    """The latency in each fresh process. Those of the final rounds pair up by index."""
    interval: Interval | None = None
    """Around the latency, for a trial that was in the final rounds."""
    ratio: Ratio | None = None
    """Its latency over the baseline's in those rounds."""

    @property
    def name(self) -> str:
        return self.recipe.name

    @property
    def ok(self) -> bool:
        return self.status is Status.OK

    @property
    def memory_bytes(self) -> int | None:
        """The footprint, or the constants where scratch memory cannot be counted."""
        return self.constants_bytes if self.footprint_bytes is None else self.footprint_bytes


@dataclass(frozen=True)
class Skipped:
    """A contender that was given no trial."""

    name: str
    reason: str


@dataclass(frozen=True, kw_only=True)
class Tuning:
    """The trials on one model, all timed on one machine."""

    model: str
    flags: tuple[str, ...]
    """The user's flags for iree-compile, which every trial had."""
    arguments: tuple[str, ...] = ()
    """hoistcheck's own arguments that give this model, such as `--dim`."""
    machine: str
    limits: Limits
    tolerance: float
    trials: tuple[Trial, ...]
    skipped: tuple[Skipped, ...] = ()
    reference: str | None = None
    """The trial that the others' outputs were compared with."""
    baseline: str | None = None
    """The trial that ratios are taken over."""
    winner: Trial | None = None
    """None if nothing fits. With no limit, the fastest."""
    nearest: Trial | None = None
    """If nothing fits, the trial that comes closest."""
    front: tuple[str, ...] = ()
    """The trials that no other beats in both memory and latency, smallest first."""

    def to_json(self) -> dict[str, Any]:
        """Returns what `tune --json` prints."""
        return {"schema": SCHEMA, "versions": tool_versions()} | self.as_table()

    def as_table(self) -> dict[str, Any]:
        chosen = {"winner": self.winner, "nearest": self.nearest}
        trials = [
            {"name": t.name, "policy": t.recipe.table, "axes": t.recipe.axes} | asdict(t)
            for t in self.trials
        ]
        for trial in trials:
            del trial["recipe"]
        names = {key: trial and trial.name for key, trial in chosen.items()}
        return asdict(self) | names | {"trials": trials}
