"""The result of comparing outputs, as plain data."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Agreement:
    """A build's outputs against a reference's."""

    reference: str
    """A policy, or onnxruntime."""
    passed: bool
    error: float | None
    """The least tolerance that passes, or null if none does."""
    summary: str
