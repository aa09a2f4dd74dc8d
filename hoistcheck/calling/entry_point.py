"""One function of a loaded module, called with arrays by name or by position."""

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any, overload

import numpy as np
from numpy.typing import ArrayLike

from hoistcheck.artifacts.records import Function, Port
from hoistcheck.artifacts.runtime_tools import complaint, status_code
from hoistcheck.calling import tensors
from hoistcheck.calling.program import (
    RUNTIME_ERRORS,
    SCALARS,
    Program,
    View,
    frees_tensors_on_failure,
    result,
)
from hoistcheck.calling.tensors import Array, InputSlot
from hoistcheck.support.errors import HoistcheckError, InputError, ToolError
from hoistcheck.support.text import listed

_REFUSALS = ("FAILED_PRECONDITION", "INVALID_ARGUMENT", "OUT_OF_RANGE")
"""The codes with which a module's own checks fail."""
_MAPPINGS = (dict, Mapping)
"""The first is far quicker to test for."""


class EntryPoint:
    """A function of a module.

    Attributes:
        name: What the module calls it.
        inputs: The name, element type and sizes of each input, in the function's order.
        outputs: The same for its results.
    """

    def __init__(self, program: Program, function: Function, label: str) -> None:
        self.name, self.signature = function.name, function
        self.subject = f"{function.name} in {label}"
        self._program, self._function = program, program.lookup(function.name)
        self._slots = [InputSlot(port, self.subject) for port in function.inputs]
        self.inputs = tuple(slot.info for slot in self._slots)
        self.outputs = tuple(map(tensors.describe, function.results))
        self._input_names = [port.name for port in function.inputs]
        self._output_names = [port.name for port in function.results]
        self._name_set = set(self._input_names)

    @overload
    def run(self, inputs: Mapping[str, ArrayLike]) -> dict[str, Array]: ...
    @overload
    def run(self, inputs: Sequence[ArrayLike]) -> list[Array]: ...
    def run(
        self, inputs: Mapping[str, ArrayLike] | Sequence[ArrayLike]
    ) -> dict[str, Array] | list[Array]:
        """Calls the function. The results are new arrays, which belong to the caller.

        Args:
            inputs: A dictionary of arrays by name, or a list of them in order.

        Returns:
            A dictionary for a dictionary, and a list for a list.

        Raises:
            InputError: A name, a type or a shape is wrong, or a check in the module failed.
        """
        if isinstance(inputs, _MAPPINGS):
            return dict(zip(self._output_names, self._run(self._named(inputs)), strict=False))
        return self._run(self._listed(inputs))

    @frees_tensors_on_failure
    def _run(self, values: Sequence[ArrayLike]) -> list[Array]:
        results = self.call([self.upload(index, value) for index, value in enumerate(values)])
        ports = enumerate(self.signature.results)
        return [self.download(result(results, index), port) for index, port in ports]

    def upload(self, index: int, value: ArrayLike) -> View | int | float:
        """Checks a value for the input at a position, and returns it as an argument for `call`."""
        slot = self._slots[index]
        before, array = slot.last_shape, slot.fit(value)
        if slot.last_shape is not before:
            self._program.devices.drop_kept()
        if slot.port.kind == "scalar":
            return array.item()
        try:
            return self._program.devices.upload(array, array.shape, tensors.code_of(array.dtype))
        except RUNTIME_ERRORS as error:
            raise self._failure(error) from None

    def call(self, arguments: Sequence[Any]) -> Any:
        """Calls with what is already on the device, and leaves the results there."""
        try:
            return self._program.call(self._function, arguments, self.signature.asynchronous)
        except RUNTIME_ERRORS as error:
            raise self._failure(error) from None

    def download(self, value: View | int | float | None, port: Port) -> Array:
        """Returns a result as an array. One that is neither a tensor nor a scalar is empty."""
        if value is None or isinstance(value, SCALARS):
            return np.asarray(() if value is None else value, tensors.describe(port).dtype)
        data = self._program.devices.bytes_of(value)
        return tensors.to_array(data, value.shape, value.element_type, port)

    def download_last_row(self, view: View, port: Port) -> Array:
        """Returns the last row of a tensor, and copies no other."""
        data, shape = self._program.devices.bytes_of(view), view.shape
        row = data[-(data.size // prod(shape[:-1])) :]
        return tensors.to_array(row, shape[-1:], view.element_type, port)

    def position(self, name: str) -> int:
        """Returns the position of the input with a name."""
        if name not in self._name_set:
            known = listed(self._input_names)
            raise InputError(f"{self.subject} has no input {name!r}. Its inputs are {known}.")
        return self._input_names.index(name)

    def _named(self, inputs: Mapping[str, ArrayLike]) -> list[ArrayLike]:
        if inputs.keys() != self._name_set:
            for name in inputs:
                self.position(name)
            missing = (info for info in self.inputs if info.name not in inputs)
            raise InputError(f"{self.subject} also needs {listed(map(repr, missing), '; ')}.")
        return [inputs[name] for name in self._input_names]

    def _listed(self, inputs: Sequence[ArrayLike]) -> Sequence[ArrayLike]:
        is_list = isinstance(inputs, list | tuple)
        if not is_list or len(inputs) != len(self._slots):
            given = f"a list of {len(inputs)}" if is_list else f"one {type(inputs).__name__}"
            raise InputError(
                f"{self.subject} was given {given}. Give a dictionary or a list with its "
                f"inputs: {listed(map(repr, self.inputs), '; ')}."
            )
        return inputs

    def _failure(self, error: Exception) -> HoistcheckError:
        code = status_code(str(error))
        kind = InputError if code in _REFUSALS else ToolError
        return kind(f"{self.subject} failed: {complaint(str(error))} ({code or 'no status'}).")
