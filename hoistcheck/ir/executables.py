"""Hand-made executables, and the ops that call them from tensor code."""

from collections.abc import Sequence

from hoistcheck.ir import builder, mlir
from hoistcheck.ir.mlir import Operation, Type, Value
from hoistcheck.ir.walking import ops_in


def define(module: Operation, text: str) -> None:
    """Adds the `stream.executable` in some text to a module."""
    parsed = mlir.Module.parse(text)
    with mlir.InsertionPoint.at_block_begin(module.regions[0].blocks[0]):
        builder.clone(ops_in(parsed.body)[0], {})


def dispatch(
    symbol: str,
    workload: Sequence[Value],
    operands: Sequence[Value],
    type_: Type,
    sizes: Sequence[builder.Size],
    scratch: Sequence[tuple[Type, builder.Size]] = (),
) -> Value:
    """Returns the first result of a call to the export that has its executable's name.

    `sizes` has each of its dimensions. `scratch` has the element and length of each other result.
    """
    tensors = [each for each in operands if isinstance(each.type, mlir.ShapedType)]
    results = [(type_, sizes), *((builder.tensor_type([n], each), [n]) for each, n in scratch)]
    groups = (
        workload,
        operands,
        [size for each in tensors for size in _dynamic(each.type, builder.sizes_of(each))],
        [size for result in results for size in _dynamic(*result)],
    )
    call = Operation.create(
        "flow.dispatch",
        results=[each for each, _ in results],
        operands=[value for group in groups for value in group],
        attributes={
            "entry_points": mlir.Attribute.parse(f"[@{symbol}::@{symbol}]"),
            "operandSegmentSizes": mlir.DenseI32ArrayAttr.get(list(map(len, groups))),
        },
    )
    return call.results[0]


def reshaped(value: Value, type_: Type, sizes: Sequence[builder.Size]) -> Value:
    """Returns the same elements in a shape that may be dynamic."""
    if value.type == type_:
        return value
    before, after = _dynamic(value.type, builder.sizes_of(value)), _dynamic(type_, sizes)
    if not before and not after:
        return builder.reshape(value, mlir.ShapedType(type_).shape)
    segments = mlir.DenseI32ArrayAttr.get([1, len(before), len(after)])
    return builder.create(
        "flow.tensor.reshape", type_, value, *before, *after, operandSegmentSizes=segments
    )


def _dynamic(type_: Type, sizes: Sequence[builder.Size]) -> list[Value]:
    pairs = zip(mlir.ShapedType(type_).shape, sizes, strict=True)
    return [builder.index(s) if isinstance(s, int) else s for static, s in pairs if static < 0]
