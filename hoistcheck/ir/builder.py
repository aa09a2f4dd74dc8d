"""Creates tensor and linalg ops at the current insertion point."""

from collections.abc import Callable, Mapping, Sequence
from math import prod
from typing import Any

from iree.compiler import ir

from hoistcheck.ir.loops import iterator_types
from hoistcheck.ir.mlir_io import nested_ops

Operand = tuple[Any, Any]
"""A value, and how loops index it: an affine map, or the loop of each dimension."""


def create(name: str, type_: Any, *operands: Any, **attributes: Any) -> Any:
    """Returns the result of a new op."""
    return ir.Operation.create(name, [type_], list(operands), attributes).result


def clone(op: Any, replacements: Mapping[Any, Any]) -> Any:
    """Returns a copy of an op that reads other values, in its regions too."""
    copy = op.clone().operation
    replace_inputs(copy, replacements)
    return copy


def replace_inputs(op: Any, replacements: Mapping[Any, Any], *, nested: bool = True) -> None:
    for each in (op, *(nested_ops(op) if nested else ())):
        for position, value in enumerate(each.operands):
            if value in replacements:
                each.operands[position] = replacements[value]


def constant(attribute: Any) -> Any:
    return create("arith.constant", attribute.type, value=attribute)


def index(number: int) -> Any:
    return constant(ir.IntegerAttr.get(ir.IndexType.get(), number))


def size_of(value: Any, dim: int) -> Any:
    """Returns a dimension as a number, or as a value if it is dynamic."""
    size = value.type.shape[dim]
    return size if size >= 0 else create("tensor.dim", ir.IndexType.get(), value, index(dim))


def sizes_of(value: Any) -> list[Any]:
    return [size_of(value, dim) for dim in range(value.type.rank)]


def empty(sizes: Sequence[Any], element: Any) -> Any:
    dynamic = [size for size in sizes if not isinstance(size, int)]
    return create("tensor.empty", ir.RankedTensorType.get(_static(sizes), element), *dynamic)


def zeros(sizes: Sequence[Any], element: Any) -> Any:
    kind = ir.FloatAttr if isinstance(element, ir.FloatType) else ir.IntegerAttr
    zero, init = constant(kind.get(element, 0)), empty(sizes, element)
    return _structured("linalg.fill", [zero], init, {}, lambda arguments: arguments[0])


def generic(
    inputs: Sequence[Operand],
    output: Operand,
    loops: int,
    body: Callable[[Sequence[Any]], Any],
    reductions: frozenset[int] = frozenset(),
) -> Any:
    """Returns the result of a `linalg.generic`. `body` maps its arguments to what it yields."""
    maps = [
        indexing
        if isinstance(indexing, ir.AffineMap)
        else ir.AffineMap.get(loops, 0, [ir.AffineDimExpr.get(loop) for loop in indexing])
        for _, indexing in (*inputs, output)
    ]
    attributes = {
        "indexing_maps": ir.ArrayAttr.get([ir.AffineMapAttr.get(each) for each in maps]),
        "iterator_types": iterator_types(loops, reductions),
    }
    return _structured("linalg.generic", [v for v, _ in inputs], output[0], attributes, body)


def _structured(
    name: str,
    inputs: list[Any],
    init: Any,
    attributes: dict[str, Any],
    body: Callable[[Sequence[Any]], Any],
) -> Any:
    segments = {"operandSegmentSizes": ir.DenseI32ArrayAttr.get([len(inputs), 1])}
    op = ir.Operation.create(name, [init.type], [*inputs, init], attributes | segments, regions=1)
    types = [getattr(value.type, "element_type", value.type) for value in (*inputs, init)]
    block = op.regions[0].blocks.append(*types)
    with ir.InsertionPoint(block):
        ir.Operation.create("linalg.yield", operands=[body(list(block.arguments))])
    return op.result


def reshape(value: Any, shape: Sequence[int]) -> Any:
    """Reshapes a static tensor by way of one dimension. The canonicalizer joins the two steps."""
    if list(value.type.shape) == list(shape):
        return value
    element, elements = value.type.element_type, prod(shape)
    flat = [elements] * (elements > 1)
    if value.type.rank != len(flat):
        groups = _groups(value.type.rank, len(flat))
        type_ = ir.RankedTensorType.get(flat, element)
        value = create("tensor.collapse_shape", type_, value, reassociation=groups)
    if len(shape) == len(flat):
        return value
    return create(
        "tensor.expand_shape",
        ir.RankedTensorType.get(list(shape), element),
        value,
        reassociation=_groups(len(shape), len(flat)),
        static_output_shape=ir.DenseI64ArrayAttr.get(list(shape)),
    )


def bitcast(value: Any, shape: Sequence[int], element: Any) -> Any:
    """Returns a static tensor's bytes as another type."""
    type_ = ir.RankedTensorType.get(list(shape), element)
    segments = ir.DenseI32ArrayAttr.get([1, 0, 0])
    return create("flow.tensor.bitcast", type_, value, operandSegmentSizes=segments)


def _groups(rank: int, count: int) -> Any:
    return ir.Attribute.parse(str([list(range(rank))] * count))


def extract_slice(value: Any, dim: int, start: int, size: int) -> Any:
    """Returns a range of one dimension."""
    sizes = sizes_of(value)
    sizes[dim] = size
    type_ = ir.RankedTensorType.get(_static(sizes), value.type.element_type)
    return _slice_op("tensor.extract_slice", type_, [value], sizes, dim, start)


def insert_slice(part: Any, whole: Any, dim: int, start: int) -> Any:
    return _slice_op("tensor.insert_slice", whole.type, [part, whole], sizes_of(part), dim, start)


def _slice_op(
    name: str, type_: Any, tensors: list[Any], sizes: list[Any], dim: int, start: int
) -> Any:
    dynamic = [size for size in sizes if not isinstance(size, int)]
    return create(
        name,
        type_,
        *tensors,
        *dynamic,
        operandSegmentSizes=ir.DenseI32ArrayAttr.get([1] * len(tensors) + [0, len(dynamic), 0]),
        static_offsets=ir.DenseI64ArrayAttr.get([start * (d == dim) for d in range(len(sizes))]),
        static_sizes=ir.DenseI64ArrayAttr.get(_static(sizes)),
        static_strides=ir.DenseI64ArrayAttr.get([1] * len(sizes)),
    )


def _static(sizes: Sequence[Any]) -> list[int]:
    return [size if isinstance(size, int) else ir.ShapedType.get_dynamic_size() for size in sizes]


def arithmetic(verb: str, left: Any, right: Any) -> Any:
    """Returns `left` and `right` combined by add, sub, mul or div, in their own type."""
    suffix = "f" if isinstance(left.type, ir.FloatType) else "i"
    return create(f"arith.{verb}{suffix}", left.type, left, right)


def convert(value: Any, type_: Any, *, unsigned: bool = False) -> Any:
    """Casts an integer to any number type, or a float to another float."""
    if value.type == type_:
        return value
    wider = type_.width > value.type.width
    if isinstance(value.type, ir.FloatType):
        name = "extf" if wider else "truncf"
    elif isinstance(type_, ir.FloatType):
        name = "uitofp" if unsigned else "sitofp"
    else:
        name = ("extui" if unsigned else "extsi") if wider else "trunci"
    return create(f"arith.{name}", type_, value)
