"""A model in its own format, as far as a compiled module is held to it.

An `Original` loads its format's native libraries, so it is made only in a worker.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from numpy.typing import NDArray

from hoistcheck.frontend.base import Source

Array = NDArray[Any]


class Behaviour(Enum):
    """What an operator makes of a small error in its inputs."""

    SMOOTH = auto()
    SUMS = auto()
    """A product or a convolution. A kernel starts here, and may take on what follows."""
    WIDENS = auto()
    """A dequantization, which belongs to the layer that reads it."""
    ROUNDS = auto()
    """Its result can flip by a step."""
    AMPLIFIES = auto()
    """The error can grow without bound, as near a pole."""
    JUMPS = auto()
    """Its result can change by any amount, as at a tie."""
    HIDES = auto()
    """It rounds or jumps inside, where no value can be seen."""
    RANDOM = auto()
    """Its result is not determined."""
    MEASURES = auto()
    """It reads only sizes."""


@dataclass(frozen=True)
class Step:
    """A node of the main graph. Values go by keys that the `Original` knows."""

    name: str
    behaviour: Behaviour
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]


@dataclass(frozen=True)
class Dataflow:
    """A function's steps, in an order in which they can run."""

    inputs: tuple[str, ...]
    steps: tuple[Step, ...]
    outputs: tuple[str, ...]


class RejectedError(Exception):
    """The format's runtime cannot load a model, or fails on some inputs."""


class Original(ABC):
    """One function of a model."""

    def __init__(self, source: Source, function: str) -> None:
        assert source.original
        self.source, self.path, self.function = source, source.original, function

    @abstractmethod
    def dataflow(self) -> Dataflow: ...

    @abstractmethod
    def run(self, inputs: Sequence[Array]) -> list[Array]:
        """Returns the outputs under the format's own runtime, from its initial state."""

    @abstractmethod
    def values(self, inputs: Sequence[Array], keys: Sequence[str]) -> dict[str, Array]:
        """Returns those of some values of the same call that are tensors."""

    @abstractmethod
    def import_cut(self, fed: Mapping[str, Array], wanted: Sequence[str], output: Path) -> None:
        """Writes MLIR whose results are the `wanted` values, as their own nodes compute them.

        Whatever reads a value of `fed` reads a further input instead, which is like that array.
        """

    def random_outputs(self) -> dict[int, str]:
        """For each output that is not determined, names the step that makes it so."""
        flow, causes = self.dataflow(), dict[str, str]()
        for step in flow.steps:
            cause = next((causes[key] for key in step.inputs if key in causes), None)
            if cause or step.behaviour is Behaviour.RANDOM:
                causes |= dict.fromkeys(step.outputs, cause or step.name)
        return {number: causes[key] for number, key in enumerate(flow.outputs) if key in causes}


def load_original(source: Source, function: str) -> Original:
    assert source.frontend.original
    found: Original = resolve_name(source.frontend.original)(source, function)
    return found
