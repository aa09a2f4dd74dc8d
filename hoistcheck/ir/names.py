"""The names that weights have in the user's model, found before lowering drops them."""

from collections.abc import Mapping
from pathlib import PurePath

from hoistcheck.ir import constants, mlir
from hoistcheck.ir.mlir import Attribute, Operation
from hoistcheck.ir.strings import first_string
from hoistcheck.ir.walking import (
    nested_ops,
    symbol_name,
)

SYMBOL_PREFIX = "__constant_outlined_"
"""Starts the name of each global that we make for one of the model's constants."""

Names = Mapping[str, tuple[str, ...]]
"""The names of each constant, by its identity."""


def find_names(module: Operation) -> Names:
    """Names each constant after its global, its named location, or else its line and column."""
    names: dict[str, dict[str, None]] = {}
    for op in nested_ops(module):
        value = None if len(op.operands) else constants.value_of(op)
        if value is None or not (key := constants.key_of(value)):
            continue
        identities = [key]
        if constants.resource_name(value) and "torch.onnx.value" in op.attributes:
            # Lowering from ONNX turns resources into dense constants.
            identities.append(constants.fingerprint(constants.data_of(op) or b""))
        for identity in identities:
            names.setdefault(identity, {})[name_of(op, value)] = None
    return {key: tuple(filter(None, found)) for key, found in names.items()}


def name_of(op: Operation, value: Attribute) -> str:
    """Returns the name of a constant op or a global that has this value."""
    if "sym_name" in op.attributes and not symbol_name(op).startswith(SYMBOL_PREFIX):
        return symbol_name(op)
    resource = constants.resource_name(value)
    if isinstance(op.location, mlir.NameLoc) or not resource:
        return describe_location(op.location)
    return resource.removeprefix("_") if "torch.onnx.value" in op.attributes else resource


def describe_location(location: mlir.Location) -> str:
    """Returns a location's first name, or else its first file name, line and column, or nothing."""
    pending, place = [location], ""
    while pending:
        location = pending.pop()
        if isinstance(location, mlir.NameLoc) and (name := first_string(location)):
            return name
        if isinstance(location, mlir.FileLineColLoc) and not place:
            name = PurePath(first_string(location)).name
            place = f"{name}:{location.start_line}:{location.start_col}"
        if isinstance(location, mlir.CallSiteLoc):
            pending += [location.caller, location.callee]
        elif isinstance(location, mlir.FusedLoc):
            pending += reversed(location.locations)
    return place
