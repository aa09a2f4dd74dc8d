"""The names that weights have in the user's model, found before lowering drops them."""

from collections.abc import Mapping
from pathlib import PurePath

from hoistcheck.ir import constants, mlir
from hoistcheck.ir.mlir import Operation
from hoistcheck.ir.strings import first_string
from hoistcheck.ir.walking import (
    nested_ops,
    symbol_name,
)

Names = Mapping[str, tuple[str, ...]]
"""The names of each constant, by its identity."""


def find_names(module: Operation) -> Names:
    """Names each constant after its global, its named location, or else its line and column."""
    names: dict[str, dict[str, None]] = {}
    for op in nested_ops(module):
        value = None if len(op.operands) else constants.value_of(op)
        if value is None or not (key := constants.key_of(value)):
            continue
        identities, resource = [key], constants.resource_name(value)
        if resource and "torch.onnx.value" in op.attributes:
            # Lowering from ONNX turns resources into dense constants.
            identities.append(constants.fingerprint(constants.data_of(op) or b""))
            resource = resource.removeprefix("_")
        for identity in identities:
            names.setdefault(identity, {})[_name(op, resource)] = None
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
        if isinstance(location, mlir.NameLoc) and (name := first_string(location)):
            return name
        if isinstance(location, mlir.FileLineColLoc):
            name = PurePath(first_string(location)).name
            return f"{name}:{location.start_line}:{location.start_col}"
        if isinstance(location, mlir.CallSiteLoc):
            pending += [location.caller, location.callee]
        elif isinstance(location, mlir.FusedLoc):
            pending += reversed(location.locations)
    return ""
