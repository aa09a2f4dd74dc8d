"""What a search or an experiment tries and finds, as plain data. Sizes are bytes."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from enum import StrEnum
from functools import cached_property
from typing import Any

from hoistcheck.analysis.records import Placement
from hoistcheck.methods.settings import Activations
from hoistcheck.policy.loading import policy_from_table
from hoistcheck.policy.model import Override, Policy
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
    searched_error: float | None = None
    held_out_error: float | None = None
    """If some inputs are held out of the search, the error on the others and on those."""
    file_bytes: int | None = None
    constants_bytes: int | None = None
    footprint_bytes: int | None = None
    latency_seconds: float | None = None
    """The median of the final rounds, or else the search's figure on the same scale."""
    samples: tuple[float, ...] = ()
    """The latency in each round, summed over the workloads. The final rounds pair up by index."""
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
class Setting:
    """One thing that an override can do with a layer's weight."""

    placement: Placement | None
    """None for a weight that is read as it is stored."""
    widen: str | None = None
    tile: str | None = None
    activations: Activations | None = None
    """None for exact ones."""

    @property
    def label(self) -> str:
        return " ".join(filter(None, (self.widen, self.tile, self.activations))) or str(
            self.placement
        )

    @property
    def table(self) -> dict[str, Any]:
        """Its keys in an `[[override]]`."""
        return {key: str(value) for key, value in vars(self).items() if value}

    @property
    def timed_as(self) -> str:
        """A call takes as long whether a stored weight was folded or made at load."""
        return self.label if self.widen else "stored"

    def override(self, ids: Sequence[str]) -> Override:
        return Override(id=tuple(ids), **{k: v for k, v in vars(self).items() if v})


@dataclass(frozen=True, kw_only=True)
class Variant:
    """One layer under one setting, and what the planner says that it adds to the sizes."""

    setting: Setting
    constants_bytes: int = 0
    file_bytes: int = 0
    held_bytes: int = 0
    """Scratch that may be live throughout a call."""
    shared_bytes: int = 0
    """Scratch that the next layer uses again."""
    seconds: Interval | None = None
    """The time of the layer alone."""


@dataclass(frozen=True)
class Layer:
    """The layers of one shape."""

    name: str
    """The first one's weight."""
    shape: str
    members: tuple[tuple[str, ...], ...]
    """Each layer's candidates."""
    own: tuple[Setting, ...]
    """What the policy that is being tuned does with each."""
    variants: tuple[Variant, ...]
    errors: tuple[float | None, ...] = ()
    """If it was measured, how far the outputs move when each layer alone rounds its input."""

    def seconds(self, setting: Setting) -> float:
        return next(v.seconds.median for v in self.variants if v.seconds and v.setting == setting)

    @property
    def fastest(self) -> Setting:
        return min((variant.setting for variant in self.variants), key=self.seconds)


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
    may_round: bool = False
    """Whether the search could spend that tolerance on activations in 8 bits."""
    has_inputs: bool = False
    """Whether the user gave any values to call the model with."""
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
    layers: tuple[Layer, ...] = ()
    """The shapes of layer that were timed alone."""
    layers_of: str | None = None
    """The trial whose layers those are."""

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
