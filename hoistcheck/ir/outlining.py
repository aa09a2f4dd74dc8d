"""Moves large integer constants into globals, as IREE itself does in a later phase.

Global optimization scans every element of an integer constant for its range, several times over.
That is most of its time on a quantized model, and it would be paid again in each of our runs.
"""

from typing import Any

from iree.compiler import ir

from hoistcheck.ir.constants import holds_data
from hoistcheck.ir.mlir_io import nested_ops

SYMBOL_PREFIX = "__constant_outlined_"

_LEAST_ELEMENTS = 1 << 16
_OPAQUE = frozenset({"flow.dispatch.region", "flow.dispatch.workgroups", "linalg.generic"})


def outline_weights(module: Any, *, everything: bool = False) -> None:
    """Gives each such constant, or each that holds data, a global that is never inlined."""
    body = module.regions[0].blocks[0]
    top = [view.operation for view in body.operations]
    wanted = holds_data if everything else _is_scanned
    constants = [
        op
        for function in top
        if function.name in ("util.func", "util.initializer")
        for op in nested_ops(function, _OPAQUE)
        if op.name == "arith.constant" and wanted(op.attributes["value"])
    ]
    taken = sum(op.name == "util.global" for op in top)
    symbols: dict[Any, str] = {}
    for op in constants:
        value = op.attributes["value"]
        if value not in symbols:
            symbols[value] = f"{SYMBOL_PREFIX}{taken + len(symbols)}"
            attributes = {
                "sym_name": ir.StringAttr.get(symbols[value]),
                "sym_visibility": ir.StringAttr.get("private"),
                "type": ir.TypeAttr.get(value.type),
                "initial_value": value,
                "inlining_policy": ir.Attribute.parse("#util.inline.never"),
            }
            start = ir.InsertionPoint.at_block_begin(body)
            ir.Operation.create("util.global", attributes=attributes, loc=op.location, ip=start)
        attributes = {"global": ir.FlatSymbolRefAttr.get(symbols[value])}
        load = ir.Operation.create(
            "util.global.load",
            [value.type],
            [],
            attributes,
            loc=op.location,
            ip=ir.InsertionPoint(op),
        )
        op.result.replace_all_uses_with(load.result)
        op.erase()


def _is_scanned(value: Any) -> bool:
    dense = isinstance(value, ir.DenseIntElementsAttr) and not value.is_splat
    return dense and len(value) >= _LEAST_ELEMENTS
