"""Moves large integer constants into globals, as IREE itself does in a later phase.

Global optimization scans every element of an integer constant for its range, several times over.
That is most of its time on a quantized model, and it would be paid again in each of our runs.
"""

from hoistcheck.ir import global_ops, mlir
from hoistcheck.ir.constants import holds_data
from hoistcheck.ir.mlir import Attribute, Operation
from hoistcheck.ir.names import SYMBOL_PREFIX as SYMBOL_PREFIX
from hoistcheck.ir.walking import (
    DISPATCHES,
    children,
    nested_ops,
)

_LEAST_ELEMENTS = 1 << 16
_OPAQUE = DISPATCHES | {"linalg.generic"}


def outline_weights(module: Operation, *, everything: bool = False) -> None:
    """Gives each such constant, or each that holds data, a global that is never inlined."""
    body = module.regions[0].blocks[0]
    top = children(module)
    wanted = holds_data if everything else _is_scanned
    constants = [
        op
        for function in top
        if function.name in ("util.func", "util.initializer")
        for op in nested_ops(function, _OPAQUE)
        if op.name == "arith.constant" and wanted(op.attributes["value"])
    ]
    taken = sum(op.name == "util.global" for op in top)
    symbols: dict[Attribute, str] = {}
    for op in constants:
        value = op.attributes["value"]
        if value not in symbols:
            symbols[value] = f"{SYMBOL_PREFIX}{taken + len(symbols)}"
            with mlir.InsertionPoint.at_block_begin(body), op.location:
                global_ops.define_constant(symbols[value], value)
        with mlir.InsertionPoint(op), op.location:
            op.result.replace_all_uses_with(global_ops.load(symbols[value], value.type))
        op.erase()


def _is_scanned(value: Attribute) -> bool:
    return (
        isinstance(value, mlir.DenseIntElementsAttr)
        and not value.is_splat
        and len(value) >= _LEAST_ELEMENTS
    )
