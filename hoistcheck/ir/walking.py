"""Finds ops, and reads the attributes that many kinds of op have."""

from collections.abc import Iterator

from hoistcheck.ir import mlir
from hoistcheck.ir.mlir import Attribute, Block, Operation, Value
from hoistcheck.ir.strings import unquoted

DISPATCHES = frozenset({"flow.dispatch.region", "flow.dispatch.workgroups"})


def ops_in(block: Block) -> list[Operation]:
    return [view.operation for view in block.operations]


def children(op: Operation) -> list[Operation]:
    """Returns the ops directly inside `op`, such as a module's functions and globals."""
    return [each for region in op.regions for block in region.blocks for each in ops_in(block)]


def nested_ops(op: Operation, skip: frozenset[str] = frozenset()) -> Iterator[Operation]:
    """Yields the ops inside `op` in order, without entering those named in `skip`."""
    pending = [op]
    while pending:
        current = pending.pop()
        if current is not op:
            yield current
        if current.name not in skip:
            pending += reversed(children(current))


def producer(value: Value) -> Operation | None:
    """Returns the op whose result this is, or None for a block argument."""
    return value.owner.operation if isinstance(value, mlir.OpResult) else None


def attributes_of(op: Operation) -> dict[str, Attribute]:
    return {name: op.attributes[name] for name in op.attributes}


def number_in(attribute: Attribute) -> int | float | None:
    """Returns the value of a scalar attribute, or None for any other."""
    if isinstance(attribute, mlir.IntegerAttr | mlir.FloatAttr | mlir.BoolAttr):
        return attribute.value
    return None


def symbol_name(op: Operation) -> str:
    """Returns the name of a function or a global."""
    return unquoted(str(op.attributes["sym_name"]))


def global_of(op: Operation) -> str:
    """Returns the name of the global that an op loads, stores or takes the address of."""
    return unquoted(str(op.attributes["global"]).removeprefix("@"))


def global_type(op: Operation) -> mlir.Type:
    return mlir.TypeAttr(op.attributes["type"]).value
