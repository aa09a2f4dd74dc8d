"""`load`, and the module that it returns."""

import os
from collections import abc
from collections.abc import Mapping
from pathlib import Path
from typing import overload

from numpy.typing import ArrayLike

from hoistcheck.artifacts.archives import read_archive
from hoistcheck.artifacts.module import CompiledModule, read_module
from hoistcheck.artifacts.records import ArchiveFile, ParameterFile
from hoistcheck.artifacts.runtime_tools import complaint
from hoistcheck.calling import drivers
from hoistcheck.calling.entry_point import EntryPoint
from hoistcheck.calling.parameters import bind_archives, require_parameters
from hoistcheck.calling.program import RUNTIME_ERRORS, Devices, Program, open_device
from hoistcheck.calling.sequence import PIECE_LENGTH, Sequence
from hoistcheck.calling.tensors import Array, TensorInfo
from hoistcheck.support.errors import InputError, ToolError
from hoistcheck.support.text import listed

PathLike = str | os.PathLike[str]
Parameters = (
    PathLike | ParameterFile | abc.Sequence[PathLike | ParameterFile] | Mapping[str, PathLike]
)

_SMALL_MODEL_BYTES = 1_000_000
"""Below this size, waking other threads usually takes longer than they save."""
_MOST_THREADS = 64
"""What one of the runtime's pools can have."""


class Module:
    """A compiled module, ready to be called. Threads may share it, and their calls take turns.

    Attributes:
        functions: The names of its entry points. `inputs`, `outputs`, `run` and `sequence` are
            those of the only one, or else of `main`.
        driver: The runtime's driver that it runs on.
    """

    def __init__(self, file: CompiledModule, program: Program, driver: str) -> None:
        self.driver, self._label = driver, file.name
        self.functions = tuple(function.name for function in file.entry_points)
        self._entries = {f.name: EntryPoint(program, f, file.name) for f in file.functions}
        self._default = self.functions[0] if len(self.functions) == 1 else "main"

    def function(self, name: str | None = None) -> EntryPoint:
        """Returns an entry point, which has its own `inputs`, `outputs` and `run`."""
        if entry := self._entries.get(name or self._default):
            return entry
        problem = f"no function {name!r}" if name else "no function `main`"
        raise InputError(f"{self._label} has {problem}. Choose from {listed(self.functions)}.")

    @property
    def inputs(self) -> tuple[TensorInfo, ...]:
        """The name, element type and sizes of each input, in order."""
        return self.function().inputs

    @property
    def outputs(self) -> tuple[TensorInfo, ...]:
        """The same for the results."""
        return self.function().outputs

    @overload
    def run(self, inputs: Mapping[str, ArrayLike]) -> dict[str, Array]: ...
    @overload
    def run(self, inputs: abc.Sequence[ArrayLike]) -> list[Array]: ...
    def run(
        self, inputs: Mapping[str, ArrayLike] | abc.Sequence[ArrayLike]
    ) -> dict[str, Array] | list[Array]:
        """Calls the module. The results are new arrays, which belong to the caller.

        Args:
            inputs: A dictionary of arrays by name, or a list of them in order.

        Returns:
            A dictionary for a dictionary, and a list for a list.

        Raises:
            InputError: A name, a type or a shape is wrong, or a check in the module failed.
        """
        return self.function().run(inputs)

    def sequence(
        self, inputs: Mapping[str, ArrayLike] | None = None, *, piece_length: int = PIECE_LENGTH
    ) -> Sequence:
        """Starts a sequence of tokens for a language model, with a cache of its own.

        Args:
            inputs: Those that do not follow from the tokens, such as an encoder's hidden states,
                or a cache to go on from.
            piece_length: The most tokens in one call.
        """
        return Sequence(self.function(), inputs or {}, piece_length)

    def __repr__(self) -> str:
        return f"<hoistcheck.Module {self._label} on {self.driver}>"


def load(
    path: PathLike,
    threads: int | None = None,
    driver: str | None = None,
    parameters: Parameters = (),
) -> Module:
    """Loads any .vmfb. It needs only NumPy and IREE's runtime.

    Args:
        path: The module. It is mapped, so the file must not be written to while it is in use.
        threads: How many run a call on a CPU. By default one for each physical core, or just the
            caller's own if the module and its parameters are under 1 MB.
        driver: One of the runtime's drivers, or a device's URI. By default the one that the module
            was compiled for.
        parameters: The archives that hold its weights: a path, several, or a dictionary of them
            by scope.

    Raises:
        InputError: The file is no module, this machine cannot run it, or a parameter is missing.
    """
    return open_module(Path(path), threads, driver, _as_files(parameters), "parameters=FILE")


def open_module(
    path: Path,
    threads: int | None,
    driver: str | None,
    files: abc.Sequence[ParameterFile],
    way: str,
) -> Module:
    """Does the work of `load`. `way` is how a message says to give an archive."""
    if threads is not None and (not isinstance(threads, int) or not 0 < threads <= _MOST_THREADS):
        raise InputError(f"the number of threads is {threads!r}. Give 1 to {_MOST_THREADS}.")
    file = read_module(path, quickly=True)
    if obstacle := drivers.why_not_runnable(file, driver, _probe):
        raise InputError(f"{file.name} cannot run here, because {obstacle}.")
    archives = bind_archives(file, files, read_archive)
    require_parameters(file, archives, way)
    driver = _with_threads(file, archives, driver, threads)
    try:
        devices = Devices(
            (driver, *drivers.other_drivers(file, driver)), threads, keeps_scratch=True
        )
        program = Program(devices, str(path), devices.parameters(archives))
    except RUNTIME_ERRORS as error:
        kind = InputError if "FAILED_PRECONDITION" in str(error) else ToolError
        raise kind(f"{file.name} cannot be loaded: {complaint(str(error))}.") from None
    return Module(file, program, driver)


def _with_threads(
    file: CompiledModule,
    archives: abc.Sequence[ArchiveFile],
    driver: str | None,
    threads: int | None,
) -> str:
    """Returns the driver to use. On a CPU, local-sync has one thread and local-task a pool."""
    chosen = drivers.choose_driver(file, driver, _probe)
    if driver is None and drivers.is_cpu_driver(chosen):
        size = file.file_bytes + sum(entry.length for each in archives for entry in each.entries)
        is_alone = threads == 1 or (threads is None and size < _SMALL_MODEL_BYTES)
        return "local-sync" if is_alone else "local-task"
    if threads not in (None, 1) and not chosen.startswith("local-task"):
        raise InputError(f"the driver {chosen} has no threads to set. Leave out one or the other.")
    return chosen


def _probe(driver: str) -> str | None:
    try:
        open_device(driver)
    except RUNTIME_ERRORS as error:
        return f"there is no {driver} device ({complaint(str(error))})"
    return None


def _as_files(parameters: Parameters) -> list[ParameterFile]:
    if isinstance(parameters, Mapping):
        return [ParameterFile(Path(path), scope) for scope, path in parameters.items()]
    several = (
        [parameters] if isinstance(parameters, str | os.PathLike | ParameterFile) else parameters
    )
    return [e if isinstance(e, ParameterFile) else ParameterFile(Path(e)) for e in several]
