"""Creates tensor and linalg ops at the current insertion point."""

from collections.abc import Callable, Mapping, Sequence
from math import prod
from typing import Literal

from hoistcheck.ir import mlir
from hoistcheck.ir.loops import Indexing, indexing_maps, iterator_types
from hoistcheck.ir.mlir import Attribute, Block, Operation, Type, Value
from hoistcheck.ir.types import element_bits, element_of, shape_of
from hoistcheck.ir.walking import (
    nested_ops,
)

Size = int | Value
Operand = tuple[Value, Indexing]
"""A value, and how loops index it: an affine map, or the loop of each dimension."""
Body = Callable[[Sequence[Value]], Value]
"""Maps the arguments of a structured op's block to what it yields."""
Verb = Literal["add", "sub", "mul", "div"]


def create(name: str, type_: Type, *operands: Value, **attributes: Attribute) -> Value:
    """Returns the result of a new op."""
    return Operation.create(name, [type_], list(operands), attributes).result


def clone(op: Operation, replacements: Mapping[Value, Value]) -> Operation:
    """Returns a copy of an op that reads other values, in its regions too."""
    copy = op.clone().operation
    replace_inputs(copy, replacements)
    return copy


def replace_inputs(
    op: Operation, replacements: Mapping[Value, Value], *, nested: bool = True
) -> None:
    for each in (op, *(nested_ops(op) if nested else ())):
        for position, value in enumerate(each.operands):
            if value in replacements:
                each.operands[position] = replacements[value]


def alone_in_module(op: Operation) -> tuple[mlir.Module, Block]:
    """Returns a new module, and the body of its one function, which only runs a copy of `op`."""
    types = [operand.type for operand in op.operands]
    module = mlir.Module.create()
    signature = mlir.TypeAttr.get(mlir.FunctionType.get(types, [op.result.type]))
    attributes: dict[str, Attribute] = {
        "sym_name": mlir.StringAttr.get("copy"),
        "function_type": signature,
    }
    with mlir.InsertionPoint(module.body):
        function = Operation.create("func.func", attributes=attributes, regions=1)
    block = function.regions[0].blocks.append(*types)
    with mlir.InsertionPoint(block):
        copy = op.clone().operation
        for position, argument in enumerate(block.arguments):
            copy.operands[position] = argument
        Operation.create("func.return", operands=[copy.result])
    return module, block


def constant(attribute: Attribute) -> Value:
    return create("arith.constant", attribute.type, value=attribute)


def parsed_constant(text: str, type_: str) -> Value:
    """Returns a scalar constant, from its text in MLIR."""
    return constant(
        mlir.Attribute.parse(text if text in ("true", "false") else f"{text} : {type_}")
    )


def integer(number: int, type_: Type) -> Value:
    return constant(mlir.IntegerAttr.get(type_, number))


def index(number: int) -> Value:
    return integer(number, mlir.IndexType.get())


def loop_index(loop: int) -> Value:
    """Returns the position along one loop of the structured op that is being built."""
    dim = mlir.IntegerAttr.get(mlir.IntegerType.get_signless(64), loop)
    return create("linalg.index", mlir.IndexType.get(), dim=dim)


def extract(tensor: Value, position: Sequence[Value]) -> Value:
    return create("tensor.extract", element_of(tensor), tensor, *position)


def size_of(value: Value, dim: int) -> Size:
    """Returns a dimension as a number, or as a value if it is dynamic."""
    size = shape_of(value)[dim]
    return size if size >= 0 else dimension(value, dim)


def dimension(value: Value, dim: int) -> Value:
    return create("tensor.dim", mlir.IndexType.get(), value, index(dim))


def as_index(value: Value) -> Value:
    type_ = mlir.IndexType.get()
    return value if value.type == type_ else create("arith.index_cast", type_, value)


def from_index(value: Value, type_: Type) -> Value:
    return create("arith.index_cast", type_, value)


def tensor_type(sizes: Sequence[Size], element: Type) -> Type:
    return mlir.RankedTensorType.get(_static(sizes), element)


def sizes_of(value: Value) -> list[Size]:
    return [size_of(value, dim) for dim in range(len(shape_of(value)))]


def empty(sizes: Sequence[Size], element: Type) -> Value:
    return create("tensor.empty", tensor_type(sizes, element), *_dynamic(sizes))


def zeros(sizes: Sequence[Size], element: Type) -> Value:
    is_float = isinstance(element, mlir.FloatType)
    zero = constant(mlir.FloatAttr.get(element, 0)) if is_float else integer(0, element)
    return filled(sizes, zero)


def filled(sizes: Sequence[Size], scalar: Value) -> Value:
    init = empty(sizes, scalar.type)
    return _structured("linalg.fill", [scalar], init, {}, lambda arguments: arguments[0])


def generic(
    inputs: Sequence[Operand],
    output: Operand,
    loops: int,
    body: Body,
    reductions: frozenset[int] = frozenset(),
) -> Value:
    """Returns the result of a `linalg.generic`."""
    attributes = {
        "indexing_maps": indexing_maps([indexing for _, indexing in (*inputs, output)], loops),
        "iterator_types": iterator_types(loops, reductions),
    }
    return _structured("linalg.generic", [v for v, _ in inputs], output[0], attributes, body)


def _structured(
    name: str,
    inputs: list[Value],
    init: Value,
    attributes: dict[str, Attribute],
    body: Body,
) -> Value:
    segments = {"operandSegmentSizes": mlir.DenseI32ArrayAttr.get([len(inputs), 1])}
    op = Operation.create(name, [init.type], [*inputs, init], attributes | segments, regions=1)
    types = [element_of(value) for value in (*inputs, init)]
    block = op.regions[0].blocks.append(*types)
    with mlir.InsertionPoint(block):
        Operation.create("linalg.yield", operands=[body(list(block.arguments))])
    return op.result


def reshape(value: Value, shape: Sequence[int]) -> Value:
    """Reshapes a static tensor by way of one dimension. The canonicalizer joins the two steps."""
    if shape_of(value) == list(shape):
        return value
    element, elements = element_of(value), prod(shape)
    flat = [elements] if elements > 1 else []
    if len(shape_of(value)) != len(flat):
        groups = _groups(len(shape_of(value)), len(flat))
        type_ = mlir.RankedTensorType.get(flat, element)
        value = create("tensor.collapse_shape", type_, value, reassociation=groups)
    if len(shape) == len(flat):
        return value
    return create(
        "tensor.expand_shape",
        mlir.RankedTensorType.get(list(shape), element),
        value,
        reassociation=_groups(len(shape), len(flat)),
        static_output_shape=mlir.DenseI64ArrayAttr.get(list(shape)),
    )


def bitcast(value: Value, shape: Sequence[int], element: Type) -> Value:
    """Returns a static tensor's bytes as another type."""
    type_ = mlir.RankedTensorType.get(list(shape), element)
    segments = mlir.DenseI32ArrayAttr.get([1, 0, 0])
    return create("flow.tensor.bitcast", type_, value, operandSegmentSizes=segments)


def view(value: Value, type_: Type) -> Value:
    """Returns a static tensor in another shape, by an op that is not folded into a constant."""
    if value.type == type_:
        return value
    segments = mlir.DenseI32ArrayAttr.get([1, 0, 0])
    return create("flow.tensor.reshape", type_, value, operandSegmentSizes=segments)


def to_torch(value: Value, type_: Type) -> Value:
    return create("torch_c.from_builtin_tensor", type_, value)


def _groups(rank: int, count: int) -> Attribute:
    return mlir.Attribute.parse(str([list(range(rank))] * count))


def extract_slice(value: Value, dim: int, start: Size, size: Size) -> Value:
    """Returns a range of one dimension."""
    sizes = sizes_of(value)
    sizes[dim] = size
    type_ = mlir.RankedTensorType.get(_static(sizes), element_of(value))
    return _slice_op("tensor.extract_slice", type_, [value], sizes, dim, start)


def insert_slice(part: Value, whole: Value, dim: int, start: int) -> Value:
    return _slice_op("tensor.insert_slice", whole.type, [part, whole], sizes_of(part), dim, start)


def _slice_op(
    name: str, type_: Type, tensors: list[Value], sizes: Sequence[Size], dim: int, start: Size
) -> Value:
    offsets = [start if each == dim else 0 for each in range(len(sizes))]
    moved, dynamic = _dynamic(offsets), _dynamic(sizes)
    segments = [1] * len(tensors) + [len(moved), len(dynamic), 0]
    return create(
        name,
        type_,
        *tensors,
        *moved,
        *dynamic,
        operandSegmentSizes=mlir.DenseI32ArrayAttr.get(segments),
        static_offsets=mlir.DenseI64ArrayAttr.get(_static(offsets)),
        static_sizes=mlir.DenseI64ArrayAttr.get(_static(sizes)),
        static_strides=mlir.DenseI64ArrayAttr.get([1] * len(sizes)),
    )


def _static(sizes: Sequence[Size]) -> list[int]:
    return [size if isinstance(size, int) else mlir.ShapedType.get_dynamic_size() for size in sizes]


def _dynamic(sizes: Sequence[Size]) -> list[Value]:
    return [size for size in sizes if not isinstance(size, int)]


def dispatch(type_: Type, sizes: Sequence[Size], body: Callable[[], Value]) -> Value:
    """Returns the result of one dispatch, which holds just the ops that `body` creates."""
    dynamic = _dynamic(sizes)
    segments = {"operandSegmentSizes": mlir.DenseI32ArrayAttr.get([len(dynamic), 0])}
    region = Operation.create("flow.dispatch.region", [type_], dynamic, segments, regions=2)
    with mlir.InsertionPoint(region.regions[0].blocks.append()):
        Operation.create("flow.return", operands=[body()])
    return region.result


def unsigned_op(
    verb: Literal["divui", "remui", "shli", "minui", "shrui", "ori", "xori"],
    left: Value,
    right: Value,
) -> Value:
    return create(f"arith.{verb}", left.type, left, right)


def reinterpret(value: Value, type_: Type) -> Value:
    """Returns a scalar's bits as another type of the same width."""
    return create("arith.bitcast", type_, value)


def arithmetic(verb: Verb, left: Value, right: Value) -> Value:
    """Returns `left` and `right` combined by add, sub, mul or div, in their own type."""
    suffix = "f" if isinstance(left.type, mlir.FloatType) else "i"
    return create(f"arith.{verb}{suffix}", left.type, left, right)


def convert(value: Value, type_: Type, *, unsigned: bool = False) -> Value:
    """Casts an integer to any number type, or a float to another float."""
    if value.type == type_:
        return value
    wider = element_bits(type_) > element_bits(value.type)
    if isinstance(value.type, mlir.FloatType):
        name = "extf" if wider else "truncf"
    elif isinstance(type_, mlir.FloatType):
        name = "uitofp" if unsigned else "sitofp"
    else:
        name = ("extui" if unsigned else "extsi") if wider else "trunci"
    return create(f"arith.{name}", type_, value)
