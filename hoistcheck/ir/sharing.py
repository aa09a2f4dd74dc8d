"""Stores once the constants that have the same bytes in different shapes.

MLIR folds a reshape of a constant into a second constant, and IREE merges only those of one type.
"""

from collections import defaultdict

from hoistcheck.ir import builder, constants, global_ops, mlir
from hoistcheck.ir.mlir import Attribute, Operation
from hoistcheck.ir.mlir_io import printed_devices
from hoistcheck.ir.types import value_type
from hoistcheck.ir.walking import DISPATCHES, children, global_of, nested_ops, symbol_name


def share_reshaped_constants(module: Operation) -> None:
    """Gives such constants one global. Run it once dispatches are formed, or it folds again."""
    if len(printed_devices(module)) > 1:
        return  # A constant is copied to each device that reads it, but a global is not.
    holders, readers = _find_constants(module)
    groups = [group for group in _with_equal_bytes(list(readers)) if len(group) > 1]
    for number, group in enumerate(groups):
        symbol, value = f"__constant_shared_{number}", group[0]
        start = mlir.InsertionPoint.at_block_begin(module.regions[0].blocks[0])
        with start, readers[value][0].location:
            global_ops.define_constant(symbol, value)
        for op in (op for each in group for op in readers[each]):
            with mlir.InsertionPoint(op), op.location:
                load = global_ops.load(symbol, value.type, immutable=True)
                op.result.replace_all_uses_with(builder.view(load, op.result.type))
            op.erase()
        for holder in (op for each in group for op in holders[each]):
            holder.erase()


def _find_constants(
    module: Operation,
) -> tuple[dict[Attribute, list[Operation]], dict[Attribute, list[Operation]]]:
    """Returns, for each value, the private globals that hold it and the ops that give it."""
    functions = [op for op in children(module) if op.name in ("util.func", "util.initializer")]
    ops = [op for function in functions for op in nested_ops(function, skip=DISPATCHES)]
    exposed = {global_of(op) for op in ops if op.name == "util.global.address"}
    holders: dict[Attribute, list[Operation]] = defaultdict(list)
    values = {}
    for op in children(module):
        if op.name == "util.global" and _is_fixed(op) and symbol_name(op) not in exposed:
            values[symbol_name(op)] = op.attributes["initial_value"]
            holders[op.attributes["initial_value"]].append(op)
    readers: dict[Attribute, list[Operation]] = defaultdict(list)
    for op in ops:
        if op.name == "arith.constant" and constants.holds_data(op.attributes["value"]):
            readers[op.attributes["value"]].append(op)
        elif op.name == "util.global.load" and global_of(op) in values:
            readers[values[global_of(op)]].append(op)
    return holders, readers


def _is_fixed(op: Operation) -> bool:
    attributes = op.attributes
    private = "sym_visibility" in attributes and str(attributes["sym_visibility"]) == '"private"'
    if not private or "is_mutable" in attributes or "initial_value" not in attributes:
        return False
    return constants.holds_data(attributes["initial_value"])


def _with_equal_bytes(values: list[Attribute]) -> list[list[Attribute]]:
    by_size: dict[tuple[int, str], list[Attribute]] = defaultdict(list)
    for value in values:
        type_ = value_type(value.type)
        by_size[type_.elements, type_.element].append(value)
    by_key: dict[str | None, list[Attribute]] = defaultdict(list)
    for alike in by_size.values():
        for value in alike if len({each.type for each in alike}) > 1 else ():
            by_key[constants.key_of(value)].append(value)
    return [
        [value for value in group if constants.same_bytes(group[0], value)]
        for group in by_key.values()
    ]
