"""What reading and repairing a model reports."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Change:
    """One thing that a repair did."""

    repair: str
    """The repair's stable name, such as `double-qdq`."""
    subject: str
    """The node or tensor, as the model names it."""
    detail: str


@dataclass(frozen=True)
class DataFile:
    """Where a saved model's external data goes."""

    draft: Path
    """The file to write."""
    name: str
    """What the model calls it."""


@dataclass(frozen=True)
class Prepared:
    """What the repairs did to a model."""

    changes: tuple[Change, ...]
    warnings: tuple[str, ...]


@dataclass(frozen=True)
class Imported(Prepared):
    """Facts about a model that was imported."""

    weight_bytes: int
    """The source's initializers and Constant nodes."""
    input_names: tuple[str, ...]
    output_names: tuple[str, ...]
    data_files: tuple[Path, ...]
    function: str
    """The entry function's name."""
    operators: dict[str, str]
    """Each node's operator, by its name."""
    dimensions: tuple[str, ...]
    """The names of the inputs' sizes that are still dynamic."""
    flags: tuple[str, ...] = ()
    """Compiler flags that the model needs."""
    allows_rounding: bool = False
    """Whether an `accuracy_level` lets onnxruntime round activations to a narrower type."""


def summarize(changes: Iterable[Change]) -> str:
    """Returns each repair with its count, such as `opset, sub-byte x37`."""
    counts = Counter(change.repair for change in changes)
    return ", ".join(name if count == 1 else f"{name} x{count}" for name, count in counts.items())
