"""Tensor data that is kept out of the protobuf.

A large tensor is a `Weight`: a view of bytes, often of a mapped file, that serializes as a mere
reference. So ONNX's tools work on a small skeleton of the model, whatever the model's size.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray

Array = NDArray[Any]

SMALL_BYTES = 1024
"""Tensors up to this size stay in the skeleton, as shape inference may need their values."""


class Weight(ir.ExternalTensor):
    """A tensor whose bytes, in the layout of `raw_data`, are in `data`."""

    def __init__(self, data: Array, dtype: ir.DataType, shape: Sequence[int], name: str) -> None:
        super().__init__(f"#{id(self)}", None, None, dtype, shape=ir.Shape(shape), name=name)
        self.data = data

    def numpy(self) -> Array:
        return _decode(self.data, self.dtype, self.shape.numpy())

    def tobytes(self) -> bytes:
        return self.data.tobytes()


def from_bytes(
    data: Array, dtype: ir.DataType, shape: Sequence[int], name: str = ""
) -> ir.TensorProtocol:
    """Returns a tensor over `data`, a flat uint8 array in the layout of `raw_data`."""
    if data.size > SMALL_BYTES:
        return Weight(data, dtype, shape, name)
    return ir.Tensor(_decode(data.copy(), dtype, shape), dtype, name=name)


def from_array(array: Array) -> ir.TensorProtocol:
    """Returns a tensor of the array's own element type."""
    array = np.asarray(array, order="C")
    tensor = ir.Tensor(array)
    data = raw_bytes(tensor) if tensor.dtype.bitwidth < 8 else array.reshape(-1).view(np.uint8)
    return from_bytes(data, tensor.dtype, array.shape)


def raw_bytes(tensor: ir.TensorProtocol) -> Array:
    """Returns a tensor's bytes as a flat uint8 array, with no copy of a `Weight`."""
    if isinstance(tensor, Weight):
        return tensor.data
    return np.frombuffer(tensor.tobytes(), np.uint8)


def typed_bytes(tensor: onnx.TensorProto) -> Array:
    """Returns the bytes of a tensor that keeps its data in a typed field."""
    return raw_bytes(ir.Tensor(onnx.numpy_helper.to_array(tensor), ir.DataType(tensor.data_type)))


def byte_count(dtype: ir.DataType, shape: Sequence[int]) -> int:
    """Returns the size of a tensor's packed data."""
    return (math.prod(shape) * dtype.bitwidth + 7) // 8


def tensors(model: ir.Model) -> Iterator[ir.TensorProtocol]:
    """Yields every initializer and tensor attribute."""
    for graph in model.graphs():
        for value in graph.initializers.values():
            if value.const_value is not None:
                yield value.const_value
        for node in graph:
            for attribute in node.attributes.values():
                if attribute.type == ir.AttributeType.TENSOR:
                    yield attribute.as_tensor()


def by_location(model: ir.Model) -> dict[str, Weight]:
    """Returns the model's weights, keyed by the reference that stands for each in a skeleton."""
    return {str(t.location): t for t in tensors(model) if isinstance(t, Weight)}


def attach(model: ir.Model, weights: dict[str, Weight]) -> None:
    """Puts `weights` in place of the references in a model that was read from a skeleton."""

    def resolve(tensor: ir.TensorProtocol, owner: str) -> ir.TensorProtocol:
        if not isinstance(tensor, ir.ExternalTensor):
            return tensor
        weight = weights[str(tensor.location)]
        return Weight(weight.data, weight.dtype, weight.shape.numpy(), tensor.name)

    map_tensors(model, resolve)


def map_tensors(
    model: ir.Model, convert: Callable[[ir.TensorProtocol, str], ir.TensorProtocol]
) -> None:
    """Replaces each tensor with what `convert` makes of it and of its owner's name."""
    for graph in model.graphs():
        for name, value in graph.initializers.items():
            if value.const_value is not None:
                value.const_value = convert(value.const_value, name)
        for node in graph:
            for name, attribute in list(node.attributes.items()):
                if attribute.type == ir.AttributeType.TENSOR:
                    tensor = convert(attribute.as_tensor(), str(node.name))
                    node.attributes[name] = ir.AttrTensor(name, tensor)


def _decode(data: Array, dtype: ir.DataType, shape: Sequence[int]) -> Array:
    if dtype.bitwidth < 8:
        return ir.PackedTensor(data, dtype, shape=ir.Shape(shape)).numpy()
    return data.view(dtype.numpy()).reshape(shape)
