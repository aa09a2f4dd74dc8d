"""What goes into cutting layers out of a model, and what comes of it, as plain data."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Call:
    """A function, and the shape of each of its inputs."""

    function: str
    shapes: tuple[tuple[int, ...], ...]


@dataclass(frozen=True)
class LayerShape:
    """Layers that differ only in their weights' values."""

    entry_points: tuple[str, ...]
    """The functions that run the first of them, one for each call that it is part of."""
    description: str
    digest: str
    """The same wherever those functions do the same work."""
    members: tuple[tuple[str, ...], ...]
    """For each layer, its candidate's id, and those of its twins in other functions."""
