"""What a search needs of the compiler and the runtime. Tests put a formula in their place."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from numpy.typing import NDArray

from hoistcheck.toolchain.flags import Flags
from hoistcheck.tuning.records import Layer, Recipe, Trial
from hoistcheck.tuning.search.contenders import Survey


class OutOfTimeError(Exception):
    """The time limit stopped a compilation. That says nothing about its trial."""


@dataclass(frozen=True)
class Reading:
    """A trial with its sizes and samples, and the outputs of its first call."""

    trial: Trial
    outputs: tuple[NDArray[Any], ...] | None = None
    held_out: Collection[int] = ()
    """The positions of the outputs that come from inputs which the search does not use."""


class Evaluator(Protocol):
    """Builds and measures one model."""

    deadline: float | None
    """When compilations are stopped, on the clock of `time.monotonic`."""

    @property
    def width(self) -> int:
        """How many builds it can make at a time."""

    @property
    def flags(self) -> Flags:
        """The user's flags."""

    @property
    def known_flags(self) -> Collection[str]:
        """The names of those that the compiler has."""

    def survey(self, flags: tuple[str, ...]) -> Survey:
        """Analyses the model under a policy's flags, or raises HoistcheckError."""

    def fingerprint(self, recipe: Recipe) -> str:
        """Returns the identity of a policy's build, whether or not it can be built."""

    def build(self, recipes: Sequence[Recipe]) -> None:
        """Compiles, and returns when nothing of it runs any longer."""

    def measure(self, recipes: Sequence[Recipe], rounds: int | None = None) -> list[Reading]:
        """Measures builds in turns. One that did not compile or run gives a failed trial.

        A search gives the most `rounds`, and gets the outputs too. The final rounds give none.
        """

    def time_layers(self, recipe: Recipe, rounds: bool = False) -> list[Layer]:
        """Times each shape of layer in a recipe's build alone, under each of its variants.

        With `rounds`, those include activations in 8 bits, and it measures their errors too.
        """
