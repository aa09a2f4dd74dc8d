"""Puts a stand-in in the place of each large resource, and brings one back where it is needed."""

import re
from pathlib import Path

from hoistcheck.ir import builder, constants, global_ops, mlir, set_aside
from hoistcheck.ir.bytecode import find_blobs
from hoistcheck.ir.mlir import Attribute, Operation
from hoistcheck.ir.names import SYMBOL_PREFIX, name_of
from hoistcheck.ir.types import value_type
from hoistcheck.ir.walking import DISPATCHES, nested_ops

_PLAIN_NAME = re.compile(r'[^"\\]*')


def set_resources_aside(module: Operation, path: Path) -> None:
    """Makes each large resource of whole-byte elements a global that points into the file."""
    blobs = find_blobs(path)
    holders = [op for op in nested_ops(module, skip=DISPATCHES) if not len(op.operands)]
    for number, op in enumerate(holders):
        value = constants.value_of(op)
        name = None if value is None else constants.resource_name(value)
        if value is None or name not in blobs or not _PLAIN_NAME.fullmatch(name):
            continue
        (offset, size), type_ = blobs[name], value_type(value.type)
        if size < set_aside.LEAST_BYTES or type_.bits % 8 or size != type_.bytes:
            continue
        identity = f"resource:{name}"
        if "torch.onnx.value" in op.attributes:
            # Lowering from ONNX would make it a dense constant.
            with path.open("rb") as file:
                file.seek(offset)
                identity = constants.fingerprint(file.read(size))
        place = set_aside.Place("model", offset, size, identity)
        _replace(op, value, place, f"{SYMBOL_PREFIX}aside_{number}", module)


def _replace(
    op: Operation, value: Attribute, place: set_aside.Place, symbol: str, module: Operation
) -> None:
    type_ = _signless(value.type)
    stand_in = constants.parameter(set_aside.SCOPE, place.key, type_)
    if op.name == "util.global":
        if type_ == value.type and "is_mutable" not in op.attributes:
            op.attributes["initial_value"] = stand_in
        return
    is_torch = op.name.startswith("torch.")
    if len(op.results) != 1 or not (is_torch or op.result.type == type_):
        return
    start = mlir.InsertionPoint.at_block_begin(module.regions[0].blocks[0])
    with start, mlir.Location.name(name_of(op, value)):
        global_ops.define_constant(symbol, stand_in)
    with mlir.InsertionPoint(op), op.location:
        loaded = global_ops.load(symbol, type_)
        op.result.replace_all_uses_with(
            builder.to_torch(loaded, op.result.type) if is_torch else loaded
        )
    op.erase()


def _signless(type_: mlir.Type) -> mlir.Type:
    tensor = mlir.ShapedType(type_)
    if not isinstance(tensor.element_type, mlir.IntegerType):
        return type_
    element = mlir.IntegerType.get_signless(tensor.element_type.width)
    return mlir.RankedTensorType.get(tensor.shape, element)


def brought_back(place: set_aside.Place, type_: mlir.Type) -> Attribute:
    """Returns what was set aside as a dense constant."""
    return mlir.DenseElementsAttr.get(set_aside.read(place), type=type_)
