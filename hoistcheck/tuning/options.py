"""What a search must meet, and how much it may spend. Quick to import."""

from dataclasses import dataclass
from math import isfinite
from pathlib import Path

from hoistcheck.support.errors import InputError

_MOST_SECONDS = 1_000_000


@dataclass(frozen=True, kw_only=True)
class Limits:
    """The most that a build may take. Each is named after the figure that it limits."""

    constants_bytes: int | None = None
    file_bytes: int | None = None
    footprint_bytes: int | None = None
    latency_seconds: float | None = None

    def __post_init__(self) -> None:
        for name, limit in self.given.items():
            if not isinstance(limit, int | float) or not isfinite(limit) or limit < 0:
                raise InputError(f"the limit {name} is {limit!r}. Give a number, 0 or more.")

    @property
    def given(self) -> dict[str, float]:
        return {name: limit for name, limit in vars(self).items() if limit is not None}

    @property
    def sizes(self) -> dict[str, float]:
        return {name: limit for name, limit in self.given.items() if name.endswith("_bytes")}

    @property
    def wants_smallest(self) -> bool:
        """With a limit on latency alone, memory is what there is to gain."""
        return self.latency_seconds is not None and not self.sizes


@dataclass(frozen=True, kw_only=True)
class TuneOptions:
    """How trials are run."""

    trials: int = 16
    """The most builds to try."""
    time_limit: float | None = None
    """The seconds after which the search stops and its best trials are measured again."""
    tolerance: float | None = None
    """How far an output may be from stock's, as a part of its largest value. By default it
    follows from the model's types, as for a report. Only one that is given lets layers round
    their inputs to 8 bits."""
    log: Path | None = None
    """The trial log, from which a run resumes."""
    jobs: int | None = None
    """Compilations at a time. By default one a core up to four, or a cluster's threads."""
    scheduler: str | None = None
    """The address of a dask.distributed scheduler to compile on."""
    compile_timeout: float = 1800
    """The seconds after which a compilation counts as hung."""

    def __post_init__(self) -> None:
        for name, count in (("trials", self.trials), ("jobs", self.jobs)):
            if count is not None and count < 1:
                raise InputError(f"the number of {name} is {count}. Give at least 1.")
        for name, value in (
            ("time limit", self.time_limit or 0),
            ("compile timeout", self.compile_timeout),
            ("tolerance", self.tolerance or 0),
        ):
            if not 0 <= value <= _MOST_SECONDS:
                raise InputError(f"the {name} is {value}. Give 0 to {_MOST_SECONDS:,}.")
