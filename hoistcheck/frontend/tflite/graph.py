"""A TFLite model as plain records, apart from the flatbuffer."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, eq=False)
class Quantization:
    """A real value is (stored - zero_point) * scale. Arrays of over one element follow `axis`."""

    scale: NDArray[Any]
    zero_point: NDArray[np.int32]
    axis: int = 0
    block: int = 0
    """If not 0, the arrays have the tensor's rank, and an element for so many along the axis."""


@dataclass(frozen=True, eq=False)
class Tensor:
    name: str
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    """As the file has it, which holds only for inputs and constants."""
    data: NDArray[Any] | None = None
    """For a type of under 8 bits, the packed bytes."""
    quantization: Quantization | None = None
    was_unsigned: bool = False
    """Quantized uint8 is read as int8, with 128 taken from its values and its zero point."""
    is_state: bool = False
    """Whether it is a recurrent layer's own state, which starts as zeros."""

    @property
    def is_narrow(self) -> bool:
        """Does it stand for f32 values in fewer bits?"""
        return self.quantization is not None or self.dtype.name in ("float16", "bfloat16")

    @property
    def is_per_channel(self) -> bool:
        return self.quantization is not None and self.quantization.scale.size > 1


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
    flags: tuple[str, ...]
    operators: dict[str, str]
    """Each layer's operator, by its name."""
