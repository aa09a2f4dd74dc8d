"""What an entry of the registry is: the types of an operator's results, and how to compute them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import onnx
import onnx_ir as ir
from onnx import TensorProto, helper

from hoistcheck.frontend.onnx.editing import Builder

Shape = list[Any]
"""Each size is a number, a name, or None."""


@dataclass(frozen=True)
class Call:
    """What inference knows of one node."""

    inputs: Sequence[onnx.TypeProto | None]
    find_attribute: Callable[[str], onnx.AttributeProto | None]

    def has(self, index: int) -> bool:
        return index < len(self.inputs) and self.inputs[index] is not None

    def dtype(self, index: int) -> int:
        return int(self._type(index).tensor_type.elem_type)

    def shape(self, index: int) -> Shape:
        return shape_of(self._type(index))

    def get(self, name: str, default: Any = None) -> Any:
        found = self.find_attribute(name)
        return default if found is None else helper.get_attribute_value(found)

    def _type(self, index: int) -> onnx.TypeProto:
        found = self.inputs[index] if index < len(self.inputs) else None
        if found is None:
            raise ValueError("the type is unknown")
        return found


def shape_like(op_type: str, shapes: Sequence[Shape], **attributes: Any) -> Shape:
    """Returns the shape that a standard operator gives."""
    types = {
        f"x{index}": helper.make_tensor_type_proto(TensorProto.FLOAT, shape)
        for index, shape in enumerate(shapes)
    }
    node = helper.make_node(op_type, list(types), ["y"], **attributes)
    # ReduceMean has an `axes` attribute only until opset 18.
    schema = onnx.defs.get_schema(op_type, 17 if op_type == "ReduceMean" else 22)
    return shape_of(onnx.shape_inference.infer_node_outputs(schema, node, types)["y"])


def shape_of(proto: onnx.TypeProto) -> Shape:
    """Returns the shape in a type."""
    shape = ir.serde.deserialize_type_proto_for_shape(proto)
    if shape is None:
        raise ValueError("the rank is unknown")
    return [size if isinstance(size, int) else size.value for size in shape]


def _first_shape(call: Call) -> list[Shape]:
    return [call.shape(0)]


def _first_dtype(call: Call) -> list[int]:
    return [call.dtype(0)]


@dataclass(frozen=True)
class Operator:
    """An operator that IREE lacks or gets wrong. By default its result is like its first input."""

    spell_out: Callable[[ir.Node, Builder], Sequence[ir.Value]]
    """Returns every result that the operator can have, computed by standard operators."""
    shapes: Callable[[Call], list[Shape]] = _first_shape
    dtypes: Callable[[Call], list[int]] = _first_dtype
    """The last holds for all further results."""
