"""The arithmetic of `iree_linalg_ext.dequantize_affine`, as IREE's own decomposition gives it."""

from dataclasses import dataclass
from typing import Any

from iree.compiler import ir, passmanager

from hoistcheck.ir.loops import Loops, read_loops

_OP = "iree_linalg_ext.dequantize_affine"
_PIPELINE = (
    f"builtin.module(func.func(iree-linalg-ext-decompose-aggregated-ops{{filter-ops={_OP}}}))"
)


@dataclass(frozen=True)
class Decomposed:
    """A generic op that computes the same as another op."""

    loops: Loops
    operands: tuple[int, ...]
    """The other op's operand for each of the generic op's inputs."""
    module: Any
    """Holds the generic op."""


class Decompositions:
    """Decomposes a copy of each kind of op once, leaving the module as stock IREE sees it."""

    def __init__(self) -> None:
        self._known: dict[tuple[Any, ...], Decomposed | None] = {}

    def of(self, op: Any) -> Decomposed | None:
        if op.name != _OP:
            return None
        attributes = [(name, op.attributes[name]) for name in op.attributes]
        key = (*attributes, *(operand.type for operand in op.operands))
        if key not in self._known:
            self._known[key] = _decompose(op)
        return self._known[key]


def _decompose(op: Any) -> Decomposed | None:
    types = [operand.type for operand in op.operands]
    module = ir.Module.create()
    signature = ir.TypeAttr.get(ir.FunctionType.get(types, [op.result.type]))
    function = ir.Operation.create(
        "func.func",
        attributes={"sym_name": ir.StringAttr.get("copy"), "function_type": signature},
        regions=1,
        ip=ir.InsertionPoint(module.body),
    )
    block = function.regions[0].blocks.append(*types)
    with ir.InsertionPoint(block):
        copy = op.clone()
        for index, argument in enumerate(block.arguments):
            copy.operands[index] = argument
        ir.Operation.create("func.return", operands=[copy.result])
    passmanager.PassManager.parse(_PIPELINE).run(module.operation)
    generic = block.operations[0].operation
    loops = read_loops(generic) if len(block.operations) == 2 else None
    if not loops:
        return None
    inputs = list(generic.operands)[: loops.inputs]
    return Decomposed(loops, tuple(ir.BlockArgument(value).arg_number for value in inputs), module)
