"""Builds one MLIR function by splicing in small ones, each of which is a step of an operator."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import jinja2
import numpy as np
from numpy.typing import NDArray

from hoistcheck.frontend.tflite.graph import Tensor, UnsupportedError
from hoistcheck.ir import builder, global_ops, mlir
from hoistcheck.ir.types import element_of, shape_of
from hoistcheck.ir.walking import children, nested_ops

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_ELEMENTS = {"bool": "i1", "bfloat16": "bf16"}


def element_type(dtype: np.dtype[Any]) -> str:
    """Returns MLIR's name for a type. Integers are signless."""
    short = dtype.name.removeprefix("u").replace("int", "i").replace("float", "f")
    return _ELEMENTS.get(dtype.name, short)


def tensor_type(shape: Sequence[int], element: str) -> str:
    return f"tensor<{''.join(f'{size}x' for size in shape)}{element}>"


def type_of(tensor: Tensor) -> str:
    return tensor_type(tensor.shape, element_type(tensor.dtype))


@dataclass(frozen=True)
class Value:
    """A tensor in the function."""

    handle: mlir.Value
    axis: int | None = None
    """For a vector that `Function.map` spreads over a larger tensor, the axis that it follows."""

    @property
    def type(self) -> str:
        return str(self.handle.type)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(shape_of(self.handle))

    @property
    def element(self) -> str:
        return str(element_of(self.handle))


Operand = Value | np.generic
"""For `Function.map`: a tensor, or one number for all of its elements."""


class Function:
    """The body of a function, which grows at the current insertion point."""

    def __init__(self) -> None:
        self.values: dict[Tensor, Value] = {}
        self.layer = ""
        """The name that new ops get as their location."""

    def stored(self, tensor: Tensor) -> Value:
        """Returns a tensor in the type that the file gives it."""
        if tensor not in self.values:
            if tensor.data is None:
                raise UnsupportedError(f"nothing gives {tensor.name!r} a value")
            self.values[tensor] = self.constant(tensor.name, tensor.data)
        return self.values[tensor]

    def constant(self, name: str, data: NDArray[Any]) -> Value:
        type_ = mlir.Type.parse(tensor_type(data.shape, element_type(data.dtype)))
        if data.dtype == np.bool_:
            attribute = mlir.DenseElementsAttr.get(np.array(data, order="C"))
        else:
            bits = np.ascontiguousarray(data).view(f"u{data.itemsize}")
            attribute = mlir.DenseElementsAttr.get(bits, type=type_)
        with mlir.Location.name(name):
            return Value(builder.constant(attribute))

    def per_channel(self, name: str, vector: NDArray[Any], axis: int) -> Operand:
        """Returns an operand of `map` that has a number for each index along one axis."""
        if np.all(vector == vector.flat[0]):
            first: np.generic = vector.flat[0]
            return first
        return Value(self.constant(name, vector).handle, axis)

    def unused_variable(self, name: str) -> str:
        """Returns `name`, or one like it if another layer has taken it."""
        while name in mlir.SymbolTable(_module()):
            name += "_"
        return name

    def load(self, variable: str, tensor: str) -> Value:
        """Returns the value of a variable, which lasts from one call to the next."""
        type_ = mlir.Type.parse(tensor)
        with mlir.Location.name(variable):
            return Value(global_ops.load(_declared(variable, type_), type_))

    def store(self, variable: str, value: Value) -> None:
        with mlir.Location.name(variable):
            global_ops.store(_declared(variable, value.handle.type), value.handle)

    def reshaped(self, x: Value, shape: Sequence[int]) -> Value:
        with mlir.Location.name(self.layer):
            return Value(builder.reshape(x.handle, shape))

    def padded(self, x: Value, padding: Sequence[Sequence[int]], filler: np.generic) -> Value:
        """`padding` has the elements to add before and after, for each axis."""
        low, high = zip(*padding, strict=True)
        if not any(low + high):
            return x
        result = tensor_type(
            [sum(each) for each in zip(low, x.shape, high, strict=True)], x.element
        )
        return self.emit("pad", {"x": x}, [result], low=low, high=high, filler=_literal(filler))[0]

    def map(self, formula: str, element: str, x: Value, **others: Operand) -> Value:
        """Applies one of the formulas in formulas.mlir.jinja to each element, with broadcasting."""
        tensors = {name: each for name, each in others.items() if isinstance(each, Value)}
        tensors = {"x": x, **tensors}
        shape = np.broadcast_shapes(*(each.shape for each in tensors.values() if each.axis is None))
        numbers = {name: each for name, each in others.items() if not isinstance(each, Value)}
        elements = {name: each.element for name, each in tensors.items()}
        elements |= {name: element_type(each.dtype) for name, each in numbers.items()}
        (result,) = self.emit(
            "map",
            tensors,
            [tensor_type(shape, element)],
            rank=len(shape),
            indices=[_indices(each, shape) for each in tensors.values()],
            formula=formula,
            numbers={name: _literal(number) for name, number in numbers.items()},
            elements={"y": element, **elements},
        )
        return result

    def emit(
        self, template: str, operands: Mapping[str, Value], results: Sequence[str], **facts: object
    ) -> list[Value]:
        """Appends the ops of a template, which returns values of the types in `results`."""
        text = _TEMPLATES.get_template(f"{template}.mlir.jinja").render(
            operands=operands, results=results, **operands, **facts
        )
        return self.splice(_parsed(text, mlir.Context.current), list(operands.values()))

    def splice(self, module: mlir.Module, operands: Sequence[Value]) -> list[Value]:
        """Appends the ops of a module's first function, and returns what it returns."""
        copy = module.body.operations[0].operation.clone(ip=False).operation
        block = copy.regions[0].blocks[0]
        for argument, operand in zip(block.arguments, operands, strict=True):
            argument.replace_all_uses_with(operand.handle)
        location = mlir.Location.name(self.layer)
        for op in nested_ops(copy):
            op.location = location
        *body, end = children(copy)
        results = [Value(value) for value in end.operands]
        for op in body:
            mlir.InsertionPoint.current.insert(op.detach_from_parent())
        copy.erase()
        return results


def _indices(value: Value, shape: tuple[int, ...]) -> str:
    """Returns where an operand is read for the element (d0, d1, ...) of a result."""
    if value.axis is not None:
        return f"d{value.axis}"
    axes = enumerate(value.shape, len(shape) - len(value.shape))
    return ", ".join(f"d{axis}" if size == shape[axis] else "0" for axis, size in axes)


def _module() -> mlir.Operation:
    module = mlir.InsertionPoint.current.block.owner.operation.parent
    assert module
    return module


def _declared(variable: str, type_: mlir.Type) -> str:
    """Returns `variable`, having given it a global that starts as zeros."""
    if variable not in mlir.SymbolTable(_module()):
        zero = 0.0 if isinstance(mlir.ShapedType(type_).element_type, mlir.FloatType) else 0
        zeros = mlir.Attribute.parse(f"dense<{zero}> : {type_}")
        with mlir.InsertionPoint.at_block_begin(_module().regions[0].blocks[0]):
            global_ops.define(variable, type_, is_mutable=mlir.UnitAttr.get(), initial_value=zeros)
    return variable


@cache
def _parsed(text: str, context: mlir.Context) -> mlir.Module:
    return mlir.Module.parse(text, context)


def _literal(number: np.generic) -> str:
    """A float is written as its bits, which is exact and serves for infinities too."""
    if isinstance(number, np.floating):
        return f"0x{int(number.view(f'u{number.itemsize}')):0{2 * number.itemsize}X}"
    return str(int(number.item()))
