"""How a module is run. Kept apart from NumPy and the runtime, which are slow to import."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from math import isfinite
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hoistcheck.artifacts.records import ParameterFile as ParameterFile
from hoistcheck.support import claims
from hoistcheck.support.errors import InputError

if TYPE_CHECKING:
    from numpy.typing import NDArray

_MAX_SECONDS = 1_000_000


@dataclass(frozen=True)
class Input:
    """An array or a .npy file for one input, or a .npz file for several."""

    source: "Path | NDArray[Any]"
    name: str | None = None
    """The input's name or position. Without one, it is the next input that has no value."""

    def __post_init__(self) -> None:
        if isinstance(self.source, str):
            object.__setattr__(self, "source", Path(self.source))


@dataclass(frozen=True, kw_only=True)
class Workload:
    """One call to measure: a function, and the sizes and values of its inputs.

    Example:
        `RunOptions(workloads=[Workload(prompt=128), Workload(decode=1000)])` times a language
        model's first token, and each next one at a context of 1,000.
    """

    name: str | None = None
    """What reports call it. By default that is made from its function and sizes."""
    function: str | None = None
    """By default each entry point. With `inputs`, `shapes` or tokens, the only one or `main`."""
    inputs: Sequence[Input] = ()
    """Inputs that are not given here are generated."""
    shapes: Mapping[str, Sequence[int]] = field(default_factory=dict)
    """Shapes of generated inputs, by name or position."""
    dims: Mapping[str, int] = field(default_factory=dict)
    """Sizes of the named dimensions that the module has left dynamic."""
    prompt: int | None = None
    """For a language model: a prompt of this many tokens, with an empty cache."""
    decode: int | None = None
    """For a language model: one more token, with this many in the cache."""
    dynamic_size: int | None = None
    """The size of every other dynamic dimension. By default 1, with a note."""
    seed: int = 0
    """For generated inputs."""

    def __post_init__(self) -> None:
        _at_least(0, {"the seed": self.seed, "the dynamic size": self.dynamic_size})
        _at_least(0, {f"dimension {name!r}": size for name, size in self.dims.items()})
        _at_least(0, {"the context to decode at": self.decode})
        _at_least(1, {"the length of the prompt": self.prompt})
        if self.prompt is not None and self.decode is not None:
            raise InputError("a workload is a prompt or a step of decoding. Give one for each.")

    @property
    def step(self) -> str | None:
        """`prompt=N` or `decode=M`, if it is one of those."""
        if self.prompt is not None:
            return f"prompt={self.prompt}"
        return None if self.decode is None else f"decode={self.decode}"


@dataclass(frozen=True, kw_only=True)
class RunOptions(Workload):
    """What to measure, where and for how long. It has the fields of a `Workload` too."""

    driver: str | None = None
    """By default local-sync for a CPU module, and the GPU's driver for another."""
    parameters: Sequence[ParameterFile] = ()
    """The archives that hold the module's external parameters."""
    workloads: Sequence[Workload] = ()
    """Several calls to measure in place of the one. Each takes what it leaves out from here."""
    rounds: int = 6
    """Fresh processes for each module. Six are the fewest that give a 95% interval."""
    sample_seconds: float = 0.25
    """How long each process goes on calling after its first call. It calls at least once more."""
    timeout: float = 120
    """The seconds that a process may take beyond `sample_seconds`."""

    def __post_init__(self) -> None:
        super().__post_init__()
        _at_least(1, {"the number of rounds": self.rounds})
        for name, seconds in (("sample time", self.sample_seconds), ("time limit", self.timeout)):
            if not (isfinite(seconds) and 0 <= seconds <= _MAX_SECONDS):
                raise InputError(f"the {name} is {seconds}. Give 0 to {_MAX_SECONDS:,} seconds.")


def claim_inputs(options: RunOptions) -> None:
    """Claims the files of a run, which are read only after the compiler has written its own."""
    for file in options.parameters:
        claims.reads(file.path, "parameter archive")
    for workload in (options, *options.workloads):
        for given in workload.inputs:
            if isinstance(given.source, Path):
                claims.reads(given.source, "NumPy array")


def _at_least(least: int, values: Mapping[str, int | None]) -> None:
    for name, value in values.items():
        if value is not None and value < least:
            raise InputError(f"{name} is {value}. Give at least {least}.")
