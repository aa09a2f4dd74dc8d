"""The choices and defaults of a report. Kept apart from the packages that are slow to import."""

from dataclasses import dataclass
from enum import StrEnum

DEFAULT_POLICIES = ("stock", "compact")
TOP = 10


class By(StrEnum):
    """What the rows of a table stand for."""

    WEIGHT = "weight"
    LAYER = "layer"
    TYPE = "type"
    PLACEMENT = "placement"
    RULE = "rule"


@dataclass(frozen=True)
class View:
    """How rows are grouped, and how many are shown."""

    by: By = By.WEIGHT
    top: int | None = None
    """The rows before the "others" row. 0 shows all, and None leaves it to the format."""
    depth: int | None = None
    """The parts of a name that make its layer. By default, those up to its first number."""

    @property
    def rows(self) -> int:
        """`top`, for a format that people read."""
        return TOP if self.top is None else self.top
