"""The values that a lowered function's dynamic sizes have in one call, by MLIR's own folders."""

from collections.abc import Mapping, Sequence

from hoistcheck.ir import builder, mlir, mlir_io
from hoistcheck.ir.graph import Node
from hoistcheck.ir.mlir import Operation, Value
from hoistcheck.ir.walking import children, nested_ops, number_in, producer, symbol_name
from hoistcheck.pipeline.layer_records import Call

Sizes = Mapping[Node, tuple[int, ...]]
"""For a tensor, its dynamic dimensions in order. For an index, its value."""

_PROBE = "hoistcheck.probe"
_FOLD = ",".join(["canonicalize,resolve-shaped-type-result-dims,cse"] * 2 + ["canonicalize"])


def sizes_in_call(module: Operation, call: Call, nodes: Sequence[Node]) -> Sizes:
    """Returns the sizes of those `nodes` that do not depend on data."""
    sizes: dict[Node, tuple[int, ...]] = {
        node: () for node in nodes if node.type.is_static and str(node.type) != "index"
    }
    if not (dynamic := [node for node in dict.fromkeys(nodes) if node not in sizes]):
        return sizes
    probes = [_probe(node, number) for number, node in enumerate(dynamic)]
    copy = module.clone(ip=False).operation
    for probe in probes:
        probe.erase()
    for function in children(copy):
        if function.name == "util.func" and symbol_name(function) in (
            call.function,
            f"{call.function}$async",
        ):
            _bind(function, call.shapes)
    mlir_io.run_passes(copy, _FOLD)
    for op in nested_ops(copy):
        if _PROBE in op.attributes:
            known = [size for size in map(_constant, op.operands) if size is not None]
            if len(known) == len(op.operands):
                sizes[dynamic[mlir.IntegerAttr(op.attributes[_PROBE]).value]] = tuple(known)
    return sizes


def _probe(node: Node, number: int) -> Operation:
    """Returns an op that takes a value's sizes, and that no pass removes."""
    with mlir.InsertionPoint(node.users[0].handle):
        sizes = builder.sizes_of(node.value) if node.type.is_tensor else [node.value]
        values = [size for size in sizes if not isinstance(size, int)]
        mark = {_PROBE: mlir.IntegerAttr.get(mlir.IndexType.get(), number)}
        return Operation.create("util.optimization_barrier", [v.type for v in values], values, mark)


def _bind(function: Operation, shapes: Sequence[tuple[int, ...]]) -> None:
    """Makes the inputs' sizes constants, and removes what hides them from the folders."""
    given = dict(zip(function.regions[0].blocks[0].arguments, shapes, strict=False))
    for op in list(nested_ops(function)):
        with mlir.InsertionPoint(op):
            if op.name == "hal.buffer_view.dim" and op.operands[0] in given:
                size = given[op.operands[0]][mlir.IntegerAttr(op.attributes["index"]).value]
                op.result.replace_all_uses_with(builder.index(size))
            elif op.name == "util.assume.int":
                for result, operand in zip(op.results, op.operands, strict=True):
                    result.replace_all_uses_with(operand)


def _constant(value: Value) -> int | None:
    op = producer(value)
    number = number_in(op.attributes["value"]) if op and op.name == "arith.constant" else None
    return None if number is None else int(number)
