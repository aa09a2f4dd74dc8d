"""Names for dynamic dimensions in formats that give them none: INPUT.AXIS, such as `image.1`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from hoistcheck.support.errors import InputError

BATCH = "batch"
_MOST_SHOWN = 12


@dataclass(frozen=True)
class Dimension:
    """A dynamic axis of one input of a function."""

    position: int
    input_name: str | None
    axis: int

    @property
    def name(self) -> str:
        return f"{self.input_name or self.position}.{self.axis}"

    @property
    def aliases(self) -> tuple[str, ...]:
        """All that `--dim` may call it, the most particular first."""
        exact = (self.name, f"{self.position}.{self.axis}")
        return (*exact, BATCH) if self.axis == 0 else exact

    def size_in(self, dims: Mapping[str, int]) -> int | None:
        return next((dims[alias] for alias in self.aliases if alias in dims), None)


def check_dims(
    label: str, dims: Mapping[str, int], dimensions: Sequence[Dimension], largest: int
) -> None:
    """Raises InputError unless each of `dims` fixes some dimension at a size that can be held."""
    known = {alias for dimension in dimensions for alias in dimension.aliases}
    for name, size in dims.items():
        if name not in known:
            raise InputError(f"{label} has no dimension {name!r}. {_describe(dimensions)}.")
        if not 0 < size <= largest:
            raise InputError(f"{label}: dimension {name!r} needs a size from 1 to {largest:,}.")


def _describe(dimensions: Sequence[Dimension]) -> str:
    if not dimensions:
        return "All its inputs have fixed sizes, so remove --dim"
    names = list(dict.fromkeys(dimension.name for dimension in dimensions))
    if any(dimension.axis == 0 for dimension in dimensions):
        names.insert(0, BATCH)
    more = f" and {len(names) - _MOST_SHOWN} more" if len(names) > _MOST_SHOWN else ""
    return f"Its inputs have {', '.join(map(repr, names[:_MOST_SHOWN]))}{more}"
