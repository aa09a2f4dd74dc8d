"""Questions that repairs ask about nodes and values."""

from collections.abc import Iterator
from typing import Any

import onnx_ir as ir
from onnx_ir import DataType

from hoistcheck.frontend.onnx.weights import Array
from hoistcheck.support.errors import InputError

MICROSOFT = "com.microsoft"
BYTES = frozenset({DataType.INT8, DataType.UINT8})
FLOAT8_LIMITS = {
    DataType.FLOAT8E4M3FN: 448.0,
    DataType.FLOAT8E4M3FNUZ: 240.0,
    DataType.FLOAT8E5M2: 57344.0,
    DataType.FLOAT8E5M2FNUZ: 57344.0,
}


class MalformedError(Exception):
    """A node breaks its operator's rules. The message says how."""


class UnsupportedError(InputError):
    """A model is valid, but cannot be compiled. The message says why, and what to do."""


def is_op(node: ir.Node | None, *op_types: str, domain: str = "") -> bool:
    """Whether `node` is one of a domain's operators."""
    return node is not None and node.domain == domain and node.op_type in op_types


def made_by(value: ir.Value | None, op_type: str, *further: tuple[int, str]) -> bool:
    """Whether an operator gives `value`, and each of `further` gives that input of the one before.

    A repair uses it to know its own work.
    """
    node = None if value is None else value.producer()
    if node is None or not is_op(node, op_type):
        return False
    return not further or made_by(optional(node, further[0][0]), further[0][1], *further[1:])


def operand(node: ir.Node, index: int) -> ir.Value:
    """Returns an input that the operator requires."""
    value = optional(node, index)
    if value is None:
        raise MalformedError(f"it has no input {index}")
    return value


def optional(node: ir.Node, index: int) -> ir.Value | None:
    """Returns an input that may be left out."""
    return node.inputs[index] if index < len(node.inputs) else None


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    """Returns an attribute's value."""
    return node.attributes[name].value if name in node.attributes else default


def attributes(node: ir.Node, *, without: tuple[str, ...] = ()) -> dict[str, Any]:
    """Returns a node's attributes, to hand on to a new node."""
    return {name: value for name, value in node.attributes.items() if name not in without}


def dtype(value: ir.Value) -> DataType:
    """Returns the element type of a value that is known to have one."""
    if value.dtype is None:
        raise MalformedError(f"the type of {value.name!r} is unknown")
    return value.dtype


def dims(value: ir.Value) -> list[int | None]:
    """Returns a value's sizes, with None for each dynamic one."""
    if value.shape is None:
        raise MalformedError(f"the rank of {value.name!r} is unknown")
    return [size if isinstance(size, int) else None for size in value.shape]


def axis_of(axis: int, rank: int) -> int:
    """Returns an axis counted from the front."""
    if not -rank <= axis < rank:
        raise MalformedError(f"axis {axis} is outside its input's {rank} dimensions")
    return axis % rank


def is_single(value: ir.Value | None) -> bool:
    """Whether a scale or zero point, if there is one, has just one element."""
    return value is None or all(size == 1 for size in dims(value))


def constant_tensor(value: ir.Value) -> ir.TensorProtocol | None:
    """Returns the tensor of an initializer or a Constant node."""
    return ir.convenience.get_const_tensor(value)


def constant(value: ir.Value) -> Array | None:
    """Returns the elements of an initializer or a Constant node."""
    tensor = constant_tensor(value)
    return None if tensor is None else tensor.numpy()


def is_zero(value: ir.Value | None) -> bool:
    """Whether a zero point is left out or is known to be 0 everywhere."""
    if value is None:
        return True
    elements = constant(value)
    return elements is not None and not elements.astype(bool).any()


def is_given(value: ir.Value | None) -> bool:
    """Whether a value is an input, which may hold anything at run time."""
    return value is not None and value.is_graph_input() and not value.is_initializer()


def is_true(value: ir.Value | None) -> bool:
    """Whether a condition is known to hold."""
    elements = None if value is None else constant(value)
    return elements is not None and bool(elements.all())


def is_used(value: ir.Value) -> bool:
    """Whether a node reads a value, or a graph returns it."""
    return bool(value.uses()) or value.is_graph_output()


def is_private(value: ir.Value) -> bool:
    """Whether one input of one node is all that sees a value."""
    return len(value.uses()) == 1 and not value.is_graph_output()


def may_pad_unevenly(node: ir.Node) -> bool:
    """Whether a convolution or pool may pad the two ends of an axis differently."""
    pads = list(attribute(node, "pads", ()))
    is_automatic = str(attribute(node, "auto_pad", "")).startswith("SAME")
    return is_automatic or pads[: len(pads) // 2] != pads[len(pads) // 2 :]


def runtime_inputs(graph: ir.Graph) -> list[ir.Value]:
    """Returns the inputs that a caller gives. IREE takes one with an initializer as a constant."""
    return [value for value in graph.inputs if not value.is_initializer()]


def subgraphs(node: ir.Node) -> Iterator[ir.Graph]:
    """Yields the graphs that a node holds, such as the branches of an If."""
    for held in node.attributes.values():
        if held.type == ir.AttributeType.GRAPH:
            yield held.as_graph()


def values(model: ir.Model) -> Iterator[ir.Value]:
    """Yields every input, initializer and node output."""
    for graph in model.graphs():
        yield from runtime_inputs(graph)
        yield from graph.initializers.values()
        for node in graph:
            yield from node.outputs


def type_name(element_type: DataType | None) -> str:
    """Returns a type as messages spell it."""
    return element_type.name.lower() if element_type else "unknown"
