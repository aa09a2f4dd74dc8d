"""Sizes that a module's file tells, as plain data."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Row:
    """One label's share of the file and of the constants in memory."""

    name: str
    file_bytes: int
    memory_bytes: int | None


@dataclass(frozen=True)
class ParameterRead:
    """How much of one parameter a module reads."""

    scope: str
    key: str
    bytes: int
