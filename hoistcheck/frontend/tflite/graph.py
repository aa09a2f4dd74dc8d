"""A TFLite model as plain records, apart from the flatbuffer."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray


class UnsupportedError(Exception):
    """One operator cannot be translated. The message, if any, says what form of it."""


@dataclass(frozen=True, eq=False)
class Quantization:
    """A real value is (stored - zero_point) * scale. Arrays of over one element follow `axis`."""

    scale: NDArray[np.float32]
    zero_point: NDArray[np.int32]
    axis: int = 0


@dataclass(frozen=True, eq=False)
class Tensor:
    name: str
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    data: NDArray[Any] | None = None
    quantization: Quantization | None = None
    was_unsigned: bool = False
    """Quantized uint8 is read as int8, with 128 taken from its values and its zero point."""

    @property
    def is_narrow(self) -> bool:
        """Does it stand for f32 values in fewer bits?"""
        return self.quantization is not None or self.dtype.name in ("float16", "bfloat16")

    @property
    def is_per_channel(self) -> bool:
        return self.quantization is not None and self.quantization.scale.size > 1

    def constant(self, what: str) -> NDArray[Any]:
        """Returns the value of an operand that must be known, which is its operator's `what`."""
        if self.data is None:
            raise UnsupportedError(f"its {what} depends on the input's values")
        return self.data

    def as_float(self) -> "Tensor":
        """Returns the f32 tensor that a narrow one stands for. Only one number is ever widened."""
        if not self.is_narrow:
            return self
        data = None
        if self.data is not None and self.data.size == 1:
            data = self.data.astype(np.float32)
            if given := self.quantization:
                data = np.asarray((data - int(given.zero_point[0])) * given.scale[0])
        return Tensor(self.name, np.dtype(np.float32), self.shape, data)

    def as_matrix(self, axis: int) -> "Tensor":
        """Returns a constant with a column for each index along one axis."""
        assert self.data is not None
        quantization = self.quantization
        if quantization and self.is_per_channel:
            if quantization.axis != axis:
                raise UnsupportedError("its scales do not follow its output channels")
            quantization = replace(quantization, axis=1)
        data = np.moveaxis(self.data, axis, -1).reshape(-1, self.shape[axis])
        return replace(self, shape=data.shape, data=data, quantization=quantization)


@dataclass(frozen=True, eq=False)
class Operator:
    kind: str
    """The builtin operator's name, such as CONV_2D."""
    inputs: tuple[Tensor | None, ...]
    """None for an optional input that is left out."""
    outputs: tuple[Tensor, ...]
    options: Any
    """The schema's options table for this kind, or None."""

    @property
    def name(self) -> str:
        """A layer has no name of its own in the file, so it takes its result's."""
        return next((tensor.name for tensor in (*self.outputs, *self.given)), self.kind)

    @property
    def given(self) -> tuple[Tensor, ...]:
        return tuple(tensor for tensor in self.inputs if tensor is not None)

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return (*self.given, *self.outputs)


@dataclass(frozen=True)
class Graph:
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    operators: tuple[Operator, ...]


@dataclass(frozen=True)
class Entry:
    """A subgraph that callers can run, which becomes a public function."""

    function: str
    subgraph: int
    signature: str | None
    input_names: tuple[str, ...]
    output_names: tuple[str, ...]
    """Both in the subgraph's order, which is that of LiteRT's `get_input_details`."""


@dataclass(frozen=True)
class Imported:
    """What the caller of an import learns about the model."""

    input_names: tuple[str, ...]
    output_names: tuple[str, ...]
    """Both are empty if there are several functions."""
    notes: tuple[str, ...]
    is_hybrid: bool
    """Whether a float layer has integer weights, for which LiteRT quantizes the layer's input."""
