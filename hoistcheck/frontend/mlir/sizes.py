"""Fixes the dynamic sizes of a module's inputs.

An argument gets the fixed type, and a cast gives the body the type that it had. IREE's own
canonicalization then carries the sizes through the function.
"""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from hoistcheck.frontend.dimensions import Dimension, check_dims
from hoistcheck.ir import builder, mlir, mlir_io
from hoistcheck.ir.mlir import Operation, Type, Value
from hoistcheck.ir.walking import children
from hoistcheck.support.compiler_messages import shorten
from hoistcheck.support.errors import InputError

_LARGEST_SIZE = 2**63 - 1
# The bindings have no class for this type. Its printed form starts with the sizes.
_TORCH_TENSOR = re.compile(r"(!torch\.vtensor<\[)([?\d,]+)(\].*)")


def fix_sizes(path: Path, label: str, dims: Mapping[str, int], output: Path) -> Path:
    """Writes the module to `output` as bytecode, with the locations that it has in `path`."""
    with mlir_io.opened(path, label) as module:
        functions = [(op, list(_dimensions(op))) for op in children(module) if _is_entry(op)]
        check_dims(label, dims, [each for _, found in functions for each in found], _LARGEST_SIZE)
        for function, dimensions in functions:
            for dimension in dimensions:
                if size := dimension.size_in(dims):
                    _fix(function, dimension, size)
        try:
            module.verify()
        except mlir.MLIRError as error:
            raise InputError(
                f"{label}: --dim cannot fix the inputs of a function that another one calls, or "
                f"that a result is tied to. Write the sizes in the file.\n{shorten(str(error))}"
            ) from None
        mlir_io.save(module, output)
    return output


def _is_entry(op: Operation) -> bool:
    if op.name not in ("func.func", "util.func") or not len(op.regions[0].blocks):
        return False
    given = "sym_visibility" in op.attributes
    return not given or mlir.StringAttr(op.attributes["sym_visibility"]).value == "public"


def _dimensions(function: Operation) -> Iterator[Dimension]:
    for position, argument in enumerate(function.regions[0].blocks[0].arguments):
        for axis, size in enumerate(_shape(argument.type)):
            if size < 0:
                yield Dimension(position, _input_name(function, position), axis)


def _input_name(function: Operation, position: int) -> str | None:
    if "arg_attrs" not in function.attributes:
        return None
    given = mlir.DictAttr(mlir.ArrayAttr(function.attributes["arg_attrs"])[position])
    if "iree.abi.name" not in given:
        return None
    return mlir.StringAttr(given["iree.abi.name"]).value_bytes.decode(errors="replace")


def _shape(type_: Type) -> list[int]:
    if isinstance(type_, mlir.RankedTensorType):
        return type_.shape
    match = _TORCH_TENSOR.fullmatch(str(type_))
    return [-1 if size == "?" else int(size) for size in match[2].split(",")] if match else []


def _fix(function: Operation, dimension: Dimension, size: int) -> None:
    body = function.regions[0].blocks[0]
    argument = body.arguments[dimension.position]
    with mlir.InsertionPoint.at_block_begin(body), function.location:
        _retype(argument, dimension.axis, size)
    results = mlir.FunctionType(mlir.TypeAttr(function.attributes["function_type"]).value).results
    signature = mlir.FunctionType.get([each.type for each in body.arguments], results)
    function.attributes["function_type"] = mlir.TypeAttr.get(signature)


def _retype(argument: Value, axis: int, size: int) -> None:
    old, shape = argument.type, _shape(argument.type)
    shape[axis] = size
    new: Type
    if isinstance(old, mlir.RankedTensorType):
        cast, new = "tensor.cast", mlir.RankedTensorType.get(shape, old.element_type)
    else:
        sizes = ",".join("?" if each < 0 else str(each) for each in shape)
        text = _TORCH_TENSOR.sub(lambda match: f"{match[1]}{sizes}{match[3]}", str(old))
        cast, new = "torch.tensor_static_info_cast", Type.parse(text)
    uses = list(argument.uses)
    argument.set_type(new)
    as_before = builder.create(cast, old, argument)
    for use in uses:
        use.owner.operation.operands[use.operand_number] = as_before
