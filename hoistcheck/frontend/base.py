"""What every front end provides. Nothing outside frontend/ knows which format a model came in."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from hoistcheck.frontend.options import OnnxOptions

if TYPE_CHECKING:
    from numpy.typing import NDArray


@dataclass(frozen=True)
class Source:
    """A model as MLIR, in text or bytecode."""

    path: Path
    label: str
    """What messages call the model."""
    frontend: "Frontend"
    imported: bool = False
    """Whether a front end wrote the MLIR, rather than the user."""
    from_stdin: bool = False
    input_names: tuple[str, ...] = ()
    output_names: tuple[str, ...] = ()
    data_files: tuple[Path, ...] = ()
    """Other files that are part of the model."""
    flags: tuple[str, ...] = ()
    """Compiler flags that the model needs. The user's own setting of one takes precedence."""
    original: Path | None = None
    """The file that was opened. For a pipe, it is a copy of what came through."""
    reference_rounds: bool = False
    """Whether the format's own runtime rounds activations to 8 bits where the MLIR does not."""
    operators: Mapping[str, str] = field(default_factory=dict)
    """Each node's operator, by the name that its ops have as their location."""
    dimensions: tuple[str, ...] = ()
    """The names of the inputs' sizes that are still dynamic."""
    options: OnnxOptions = field(default_factory=OnnxOptions)


class Frontend(ABC):
    """One format of model file."""

    reference: ClassVar[str | None] = None
    """The runtime that `run_reference` uses, if the format has one."""
    original: ClassVar[str | None] = None
    """Its `Original`, as `module:class`, if a new module can be verified against that runtime."""
    unverifiable: ClassVar[str] = (
        "MLIR has no runtime of its own. `hoistcheck report` compares with stock"
    )
    """Why it cannot, if it has no `original`."""

    @abstractmethod
    def recognises(self, head: bytes, path: Path) -> bool:
        """Is a file that starts with these bytes in this format?"""

    @abstractmethod
    def open(self, path: Path, label: str, options: OnnxOptions, folder: Path) -> Source:
        """Returns the model as MLIR. Any file that this takes goes into `folder`."""

    def run_reference(
        self, source: Source, inputs: Sequence["NDArray[Any]"], function: str | None = None
    ) -> Sequence["NDArray[Any]"]:
        """Returns the outputs of the original file under the format's own runtime.

        `function` is the compiled function's name, for a model that has several.
        """
        raise NotImplementedError
