"""The sizes that a function's dynamic tensors take for given inputs, as MLIR folds them."""

from collections.abc import Sequence

from hoistcheck.ir import mlir
from hoistcheck.ir.mlir import Operation, Value
from hoistcheck.ir.mlir_io import run_passes
from hoistcheck.ir.types import shape_of
from hoistcheck.ir.walking import children, nested_ops, producer

_MARK = "hoistcheck.sizes"
_FOLD = "canonicalize,resolve-shaped-type-result-dims,canonicalize,cse"
_MOST_ROUNDS = 4

Dimension = tuple[Value, int]


def resolve_sizes(
    function: Operation, shapes: Sequence[tuple[int, ...]], groups: Sequence[Sequence[Dimension]]
) -> list[list[int] | None]:
    """Returns the sizes in each group, or None if one depends on the inputs' values.

    The module is rewritten on the way, so that no handle into it can be used afterwards.
    """
    static = [[shape_of(tensor)[axis] for tensor, axis in group] for group in groups]
    found = [sizes if min(sizes, default=0) >= 0 else None for sizes in static]
    if None not in found:
        return found
    _fix_inputs(function, shapes)
    with mlir.InsertionPoint(children(function)[-1]):
        for number, group in enumerate(groups):
            if found[number] is None:
                _keep([_size_of(*dimension) for dimension in group], number)
    module = function.parent
    assert module
    run_passes(module, ",".join([_FOLD] * _MOST_ROUNDS))
    for op in nested_ops(module):
        if _MARK in op.attributes:
            makers = [producer(operand) for operand in op.operands]
            constants = [each for each in makers if each and each.name == "arith.constant"]
            if len(constants) == len(makers):
                sizes = [mlir.IntegerAttr(each.attributes["value"]).value for each in constants]
                found[mlir.IntegerAttr(op.attributes[_MARK]).value] = sizes
    return found


def _fix_inputs(function: Operation, shapes: Sequence[tuple[int, ...]]) -> None:
    arguments = dict(zip(function.regions[0].blocks[0].arguments, shapes, strict=False))
    for op in children(function):
        if op.name == "hal.buffer_view.dim" and op.operands[0] in arguments:
            axis = mlir.IntegerAttr(op.attributes["index"]).value
            with mlir.InsertionPoint(op):
                op.result.replace_all_uses_with(_index(arguments[op.operands[0]][axis]))


def _index(number: int) -> Value:
    index = mlir.IndexType.get()
    attributes = {"value": mlir.IntegerAttr.get(index, number)}
    return Operation.create("arith.constant", [index], attributes=attributes).result


def _size_of(tensor: Value, axis: int) -> Value:
    return Operation.create("tensor.dim", [mlir.IndexType.get()], [tensor, _index(axis)]).result


def _keep(sizes: Sequence[Value], number: int) -> None:
    """No pass removes a barrier, so its operands show what they folded to."""
    mark = {_MARK: mlir.IntegerAttr.get(mlir.IndexType.get(), number)}
    Operation.create("util.optimization_barrier", [each.type for each in sizes], sizes, mark)
