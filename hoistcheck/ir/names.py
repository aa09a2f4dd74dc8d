"""The names that weights have in the user's model, found before lowering drops them."""

from collections.abc import Mapping
from pathlib import PurePath

from hoistcheck.ir import constants, mlir
from hoistcheck.ir.mlir import Operation
from hoistcheck.ir.walking import (
    nested_ops,
    symbol_name,
)

Names = Mapping[str, tuple[str, ...]]
"""The names of each constant, by its identity."""

_VALUE_ATTRIBUTES = ("value", "values", "initial_value", "torch.onnx.value")


def find_names(module: Operation) -> Names:
    """Names each constant after its global, its named location, or else its line and column."""
    names: dict[str, dict[str, None]] = {}
    for op in nested_ops(module):
        if len(op.operands):
            continue
        attributes = op.attributes
        for label in _VALUE_ATTRIBUTES:
            if label in attributes and (key := constants.key_of(attributes[label])):
                resource = constants.resource_name(attributes[label])
                # Lowering from ONNX turns resources into dense constants.
                converted = resource and label == "torch.onnx.value"
                dense = constants.resource_fingerprint(op) if converted else None
                name = _name(op, resource.removeprefix("_") if resource and converted else resource)
                for identity in filter(None, (key, dense)):
                    names.setdefault(identity, {})[name] = None
    return {key: tuple(filter(None, found)) for key, found in names.items()}


def _name(op: Operation, resource: str | None) -> str:
    if "sym_name" in op.attributes:
        return symbol_name(op)
    if isinstance(op.location, mlir.NameLoc) or not resource:
        return describe_location(op.location)
    return resource


def describe_location(location: mlir.Location) -> str:
    """Returns a location's first name, or its file name, line and column, or nothing."""
    pending = [location]
    while pending:
        location = pending.pop()
        if isinstance(location, mlir.NameLoc) and location.name_str:
            return location.name_str
        if isinstance(location, mlir.FileLineColLoc):
            return f"{PurePath(location.filename).name}:{location.start_line}:{location.start_col}"
        if isinstance(location, mlir.CallSiteLoc):
            pending += [location.caller, location.callee]
        elif isinstance(location, mlir.FusedLoc):
            pending += reversed(location.locations)
    return ""
