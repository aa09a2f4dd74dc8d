"""How a module is run. Kept apart from NumPy and the runtime, which are slow to import."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from math import isfinite
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hoistcheck.support.errors import InputError

if TYPE_CHECKING:
    from numpy.typing import NDArray

_MAX_SECONDS = 1_000_000


@dataclass(frozen=True)
class ParameterFile:
    """A parameter archive (.irpa, safetensors or GGUF), and the scope that it serves."""

    path: Path
    scope: str = ""


@dataclass(frozen=True)
class Input:
    """An array or a .npy file for one input, or a .npz file for several."""

    source: "Path | NDArray[Any]"
    name: str | None = None
    """The input's name or position. Without one, it is the next input that has no value."""


@dataclass(frozen=True, kw_only=True)
class Workload:
    """One call to measure: a function, and the sizes and values of its inputs."""

    function: str | None = None
    """By default the only function, or else `main`."""
    inputs: Sequence[Input] = ()
    """Inputs that are not given here are generated."""
    input_names: Sequence[str] = ()
    """The inputs' names in order, for a module that has lost them."""
    shapes: Mapping[str, Sequence[int]] = field(default_factory=dict)
    """Shapes of generated inputs, by name or position."""
    dynamic_size: int | None = None
    """The size of every other dynamic dimension. By default 1, with a note."""
    seed: int = 0


@dataclass(frozen=True, kw_only=True)
class RunOptions(Workload):
    """A workload, with where and for how long to run it."""

    driver: str | None = None
    """By default local-sync for a CPU module, and the GPU's driver for another."""
    parameters: Sequence[ParameterFile] = ()
    rounds: int = 6
    """Fresh processes for each module. Six are the fewest that give a 95% interval."""
    sample_seconds: float = 0.25
    """How long each process goes on calling after its first call. It calls at least once more."""
    timeout: float = 120
    """The seconds that a process may take beyond `sample_seconds`."""

    def __post_init__(self) -> None:
        for name, value, least in (
            ("the number of rounds", self.rounds, 1),
            ("the seed", self.seed, 0),
            ("the dynamic size", self.dynamic_size or 0, 0),
        ):
            if value < least:
                raise InputError(f"{name} is {value}. Give at least {least}.")
        for name, seconds in (("sample time", self.sample_seconds), ("time limit", self.timeout)):
            if not (isfinite(seconds) and 0 <= seconds <= _MAX_SECONDS):
                raise InputError(f"the {name} is {seconds}. Give 0 to {_MAX_SECONDS:,} seconds.")
