"""A node as its row of the table sees it: lowered inputs, attributes and an opset."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
import onnx_ir as ir

from hoistcheck.frontend.onnx import graphs, weights
from hoistcheck.frontend.options import OnnxOptions
from hoistcheck.lowering import casts, quantization, readback, tensors
from hoistcheck.lowering.elements import POWERS_OF_TWO, U8, Element, element_of
from hoistcheck.lowering.errors import MisfitError, UnsupportedError
from hoistcheck.lowering.sizes import Size
from hoistcheck.lowering.structured import elementwise
from hoistcheck.lowering.tensors import Tensor

Value = Tensor | tuple[Tensor, ...] | None
"""A tensor, a sequence of them, or an optional value that is empty."""
Results = Tensor | Sequence[Value]

_FEW_ELEMENTS = 64
"""Up to this many elements, the code to unpack a constant is larger than the wider constant."""


class Scope(Protocol):
    """The values of a graph that is being lowered."""

    @property
    def options(self) -> OnnxOptions: ...

    def run(
        self, graph: ir.Graph, inputs: Sequence[Value], opset: int | None = None
    ) -> list[Value]:
        """Lowers a graph that may read this one's values."""


@dataclass
class Node:
    """It notes what its row reads, so that anything else can be refused rather than ignored."""

    source: ir.Node
    values: Sequence[Value]
    opset: int
    scope: Scope
    _read: set[str | int] = field(default_factory=set)

    @property
    def inputs(self) -> list[Tensor]:
        """All that are given."""
        return [x for index in range(len(self.values)) if (x := self.optional(index)) is not None]

    def value(self, index: int) -> Value:
        self._read.add(index)
        return self.values[index] if index < len(self.values) else None

    def optional(self, index: int) -> Tensor | None:
        found = self.value(index)
        if isinstance(found, tuple):
            raise MisfitError(f"its input {index} is a sequence")
        return found

    def __getitem__(self, index: int) -> Tensor:
        found = self.optional(index)
        if found is None:
            raise MisfitError(f"it has no input {index}")
        return found

    def get(self, name: str, default: Any = None) -> Any:
        """Returns an attribute."""
        self._read.add(name)
        return graphs.attribute(self.source, name, default)

    def required(self, name: str) -> Any:
        found = self.get(name)
        if found is None:
            raise MisfitError(f"it has no attribute {name}")
        return found

    def choice(self, name: str, options: Mapping[Any, Any] | Sequence[str], default: Any) -> Any:
        """Returns an attribute that must be one of some options, or what that option stands for."""
        found = self.get(name, default)
        if found not in options:
            raise UnsupportedError(f"its {name} is {found!r}")
        return options[found] if isinstance(options, Mapping) else found

    def element(self, name: str, default: Element) -> Element:
        """Returns an attribute that names an element type."""
        return element_for(number) if (number := self.get(name)) else default

    def sizes(self, name: str, index: int) -> list[Size] | None:
        """Returns integers that are an attribute in early opsets, and an input in later ones."""
        given, listed = self.optional(index), self.get(name)
        if given is not None:
            return readback.read(given, name)
        return None if listed is None else np.ravel(listed).tolist()

    def wants(self, index: int) -> bool:
        """Whether anything reads a result."""
        return index < len(self.source.outputs) and graphs.is_used(self.source.outputs[index])

    def ignore(self, *parts: str | int) -> None:
        """Names attributes and inputs that cannot change the results."""
        self._read.update(parts)

    def unread(self) -> list[str]:
        given = [n for n, value in enumerate(self.source.inputs) if value is not None]
        return [
            f"input {part}" if isinstance(part, int) else f"attribute {part}"
            for part in (*self.source.attributes, *given)
            if part not in self._read
        ]


@dataclass(frozen=True)
class Row:
    """One accepted operator. Its lowering is also its size rule."""

    lower: Callable[[Node], Results]
    refuses: str = ""
    """The forms that it does not take, for the manual."""


def element_for(number: int) -> Element:
    """Returns the element type that ONNX gives a number."""
    try:
        dtype = ir.DataType(number)
        return element_of(dtype.numpy())
    except (TypeError, ValueError):
        raise UnsupportedError(f"IREE lacks ONNX's element type {number}") from None


def onnx_type(element: Element) -> ir.DataType:
    return ir.DataType.from_numpy(np.dtype(element.name))


def constant(tensor: ir.TensorProtocol, name: str = "") -> Tensor:
    """Returns a model's constant. A weight of under 8 bits stays packed."""
    element, shape = element_for(tensor.dtype), tensor.shape.numpy()
    if (
        tensor.size <= _FEW_ELEMENTS
        or element.bits == 8 * element.dtype.itemsize
        or element.bits == 1
    ):
        return tensors.constant(tensor.numpy(), element, name)
    data = weights.raw_bytes(tensor)
    if element == POWERS_OF_TWO:
        codes = tensors.constant(data.reshape(shape), U8, name)
        return elementwise(casts.from_exponent, codes).viewed_as(element)
    return quantization.unpacked_constant(data, element, shape, name)
