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
