"""The result of comparing outputs, as plain data."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Agreement:
    """A build's outputs against a reference's."""

    reference: str
    """A policy, or the source format's own runtime."""
    passed: bool
    error: float | None
    """The least tolerance that passes, or null if none does."""
    summary: str
    workload: str | None = None
    """Which workload it is about, if there are several."""


@dataclass(frozen=True, kw_only=True)
class Verification:
    """A new module against its source's own runtime."""

    verified: bool
    """False if they could not be compared. A module that disagrees is never written."""
    summary: str
    error: float | None = None
    """The largest difference of an output, as a share of its largest value."""
