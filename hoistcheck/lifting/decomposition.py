"""The arithmetic of IREE's ops that quantize and dequantize, as its own decomposition gives it."""

from collections.abc import Hashable
from dataclasses import dataclass

from hoistcheck.ir import builder, mlir
from hoistcheck.ir.loops import Loops, read_loops
from hoistcheck.ir.mlir import Operation
from hoistcheck.ir.mlir_io import run_passes
from hoistcheck.ir.walking import attributes_of, ops_in

_OPS = ("iree_linalg_ext.dequantize_affine", "iree_linalg_ext.quantize_affine")


@dataclass(frozen=True)
class Decomposed:
    """A generic op that computes the same as another op."""

    loops: Loops
    operands: tuple[int, ...]
    """The other op's operand for each of the generic op's inputs."""
    module: mlir.Module
    """Holds the generic op."""


class Decompositions:
    """Decomposes a copy of each kind of op once, leaving the module as stock IREE sees it."""

    def __init__(self) -> None:
        self._known: dict[Hashable, Decomposed | None] = {}

    def of(self, op: Operation) -> Decomposed | None:
        if op.name not in _OPS:
            return None
        key = (op.name, *attributes_of(op).items(), *(operand.type for operand in op.operands))
        if key not in self._known:
            self._known[key] = _decompose(op)
        return self._known[key]


def _decompose(op: Operation) -> Decomposed | None:
    module, block = builder.alone_in_module(op)
    decompose = f"iree-linalg-ext-decompose-aggregated-ops{{filter-ops={op.name}}}"
    run_passes(module.operation, f"func.func({decompose})")
    generic, *rest = ops_in(block)
    loops = read_loops(generic) if len(rest) == 1 else None
    if not loops:
        return None
    inputs = list(generic.operands)[: loops.inputs]
    return Decomposed(
        loops, tuple(mlir.BlockArgument(value).arg_number for value in inputs), module
    )
