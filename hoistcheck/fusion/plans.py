"""What each kernel of a module will be, as plain data."""

from dataclasses import dataclass
from enum import StrEnum

from hoistcheck.codegen.schedules import Schedule


class Kind(StrEnum):
    MATMUL = "matmul"
    CONV = "conv"
    DEPTHWISE = "depthwise"
    ATTENTION = "attention"
    REDUCE = "reduce"
    """A softmax, a normalization or a pooling."""
    ELEMENTWISE = "elementwise"
    PREPARE = "prepare"
    """Copies another kernel's input into the order and the type that it reads, or rounds it."""


@dataclass(frozen=True)
class Layout:
    """How a kernel's weight is stored."""

    coding: str
    width: int
    """The columns of a panel."""
    sides: tuple[str, ...]
    """The coding of each tensor beside the codes, such as the scales."""
    block: int | None
    """How many rows share their side values, unless all do."""
    bytes: int


@dataclass(frozen=True)
class Unfused:
    """An op that a kernel does not do, and why."""

    layer: str
    reason: str


@dataclass(frozen=True, kw_only=True)
class KernelPlan:
    """One dispatch that hoistcheck writes."""

    name: str
    """What the dispatch's name starts with."""
    kind: Kind
    function: str
    layers: tuple[str, ...]
    """The layers of the source that it does. The dispatch is located at the first."""
    instruction_set: str
    activations: str | None = None
    """The type in which its microkernel reads the input."""
    rounds_in: int | None = None
    """If it rounds the input to that type, how many neighbouring inputs share a scale."""
    instruction: str | None = None
    """What multiplies and adds in its microkernel."""
    schedule: Schedule | None = None
    use: str | None = None
    """The id of the use of a weight that it serves."""
    layout: Layout | None = None
    """None if it has no weight, or reads it where it lies."""
    refused: tuple[Unfused, ...] = ()
